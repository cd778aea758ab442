"""Damage to any of Orbax's files is known for what it is, or changes nothing that is loaded."""

import collections
import random

import jax.numpy as jnp
import numpy as np
import pytest

import optax_ranger as orx
from benchmarks.faults import damage


@pytest.mark.parametrize("name", ["merged", "a file for each array [1]"])
def test_each_file_cut_removed_and_flipped(name, tmp_path):
    values, chance, tally = np.arange(3000.0) ** 1.5, random.Random(0), collections.Counter()
    orx.save(tmp_path / name, 1, {"a": jnp.asarray(values)})
    files = [path for path in (tmp_path / name / "1" / "state").rglob("*") if path.is_file()]
    for path in sorted(files):
        content = path.read_bytes()
        for how in ("cut", "remove", "flip", "flip"):
            damage(path, how, chance)
            try:
                loaded = orx.load(tmp_path / name, step=1)["a"]
                tally[np.array_equal(loaded, np.float32(values))] += 1
            except orx.CheckpointDamaged:
                tally["damaged"] += 1
            path.write_bytes(content)
    assert tally["damaged"] >= 8
    assert tally[False] == 0
