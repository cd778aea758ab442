import gc
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ranger as orx
from benchmarks import toy
from benchmarks.faults import outcome_of
from optax_ranger._run.probe import Reading


def test_rows_hold_what_was_logged_and_validated_as_strict_json(tmp_path):
    with orx.Run(tmp_path, 0, range(3), epochs=1) as run:
        for _ in run:
            if run.step != 2:
                run.log(a=jnp.bfloat16(0.5), n=jnp.int32(2**30 + 1), ok=jnp.array(True))
                run.log(b=np.float32(2), c=3)
            if run.step == 3:
                run.validate({"loss": math.inf, "confusion": np.eye(2), "sample": "text"})
                assert run.history[-1]["val_loss"] == math.inf
    logged = {"epoch": 1, "a": 0.5, "n": 2**30 + 1, "ok": True, "b": 2.0, "c": 3}
    assert run.history == [{"step": 1, **logged}, {"step": 3, **logged, "val_loss": math.inf}]
    for line in (tmp_path / "history.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)


def test_a_logged_value_may_be_donated_afterwards(tmp_path):
    double = jax.jit(lambda x: 2 * x, donate_argnums=0)
    with orx.Run(tmp_path, jnp.ones(()), range(3), epochs=1) as run:
        for _ in run:
            run.log(x=run.state)
            run.state = double(run.state)
    assert [row["x"] for row in run.history] == [1, 2, 4]


def test_logged_values_may_lie_on_different_devices(tmp_path):
    a, b = (jax.device_put(1.0 + i, device) for i, device in enumerate(jax.devices("cpu")[:2]))
    with orx.Run(tmp_path, 0, range(1), epochs=1) as run:
        for _ in run:
            run.log(a=a, b=b)
    assert run.history == [{"step": 1, "epoch": 1, "a": 1, "b": 2}]


def test_nothing_unready_is_read_between_saves(tmp_path, monkeypatch):
    reads = []
    read = Reading.read
    monkeypatch.setattr(Reading, "is_ready", lambda self: False)
    monkeypatch.setattr(Reading, "read", lambda self: reads.append(run.step) or read(self))
    with orx.Run(tmp_path, toy.create(), toy.batches(), steps=200, save_every=100) as run:
        for batch in run:
            run.state, loss = toy.step(run.state, batch, run.key)
            run.log(loss=loss)
    assert set(reads) == {0, 100, 200}


def test_a_long_run_holds_on_to_no_device_arrays(tmp_path):
    gc.collect()
    before, step = len(jax.live_arrays()), jax.jit(lambda x, key: x + 1)
    with orx.Run(tmp_path, jnp.zeros(()), range(3000), epochs=1) as run:
        for _ in run:
            run.state = step(run.state, run.key).block_until_ready()
            run.log(x=run.state)
            if run.step % 500 == 0:
                assert len(jax.live_arrays()) - before < 150
    assert len(run.history) == 3000


@pytest.mark.parametrize("tail", [b'{"step": 8, "epo', b'{"step": 8}', b"\0\0\0", b'{"step": 8}\n'])
def test_history_is_cut_back_to_the_checkpoint(tail, tmp_path, unbroken):
    toy.train(tmp_path, stop=7)
    with (tmp_path / "history.jsonl").open("ab") as file:
        file.write(tail)
    assert outcome_of(toy.train(tmp_path)) == unbroken()


@pytest.mark.parametrize("scalars", [{"loss": np.zeros(2)}, {"loss": "low"}, {"step": 1}])
def test_log_names_what_it_cannot_take(scalars, tmp_path):
    with orx.Run(tmp_path, 0, range(1), epochs=1) as run:
        for _ in run:
            with pytest.raises((TypeError, ValueError), match=next(iter(scalars))):
                run.log(**scalars)
