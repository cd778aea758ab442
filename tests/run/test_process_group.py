"""A preemption's signal reaches the loader's real worker processes too."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.folders import steps_in
from tests.run import group_worker
from tests.run.helpers import total

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore:The state of step 10 is restored exactly")  # other devices
@pytest.mark.parametrize("kind", ["pipe", "executor", "pool", "grain_workers"])
def test_the_step_is_saved_and_the_run_resumes_to_its_end(kind, tmp_path):
    command = [sys.executable, "-m", "tests.run.group_worker", tmp_path, kind]
    worker = subprocess.Popen(command, cwd=Path(__file__).parents[2], start_new_session=True)
    try:
        assert worker.wait(200) == 143
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
    assert steps_in(tmp_path) == [10]

    def data(epoch):
        is_grain = kind == "grain_workers"
        return group_worker.grain_workers(epoch, abs) if is_grain else iter(range(40))

    run = total(tmp_path, data, epochs=1)
    assert (run.resumed_from, run.step, run.state) == (10, 40, sum(range(40)))
