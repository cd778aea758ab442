"""The comparison of optimizers: its search, its text and its arithmetic."""

import gzip
import json

import numpy as np
import pytest

from benchmarks.training import search, text, trials


def test_the_search_walks_off_its_first_grid_to_a_best_point_inside():
    losses = {}
    while len(losses) < 30:
        point = search.next_point(losses, 3)
        assert point not in losses
        losses[point] = sum((a - b) ** 2 for a, b in zip(point, (3, -2, 0), strict=True))
    assert search.best(losses) == (3, -2, 0)
    assert not any(search.open_sides(losses))


def test_a_run_reads_no_window_twice_and_none_that_validates(tmp_path):
    letters = np.random.default_rng(0).integers(ord("a"), ord("z"), 100_000, np.uint8)
    (tmp_path / "text.dz").write_bytes(gzip.compress(letters.tobytes()))
    windows, held_out = text.read(tmp_path / "text.dz")
    read = np.concatenate([*text.batches(windows, 1, steps=100, batch_size=8), held_out])
    assert len(np.unique(read, axis=0)) == 800 + len(held_out)


@pytest.mark.parametrize(
    ("target", "share"), [(2.5, 2**-0.5), (1.8, 2**0.2), (1.0, None), (9, None)]
)
def test_the_share_of_steps_is_read_off_runs_of_other_lengths(tmp_path, target, share):
    own = trials.Trials(tmp_path, "large", "adamw")
    own.curve = lambda point, seed, share=1.0: [2 - np.log2(share) + np.abs(point).sum()]
    assert own.share_to_reach(target) == pytest.approx(share)


def test_a_stored_trial_is_not_run_again(tmp_path):
    settings = {"rate": 0.016, "b1": 0.7, "weight_decay": 0.1}
    row = {"settings": settings, "seed": 1, "steps": 640, "losses": [1.5]}
    (tmp_path / "large-adamw.jsonl").write_text(json.dumps(row) + "\n")
    own = trials.Trials(tmp_path, "large", "adamw")
    assert own.curve((0, 0, 0), seed=1) == [1.5]
    with pytest.raises(LookupError, match="lacks the trial"):
        own.curve((0, 0, 0), seed=2)
