"""`load_params` on files that the safetensors library wrote, as other programs do."""

import sys

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import save_file

import optax_ranger as orx
from tests.transforms import helpers

KERNEL = np.arange(4).reshape(2, 2).astype(jnp.bfloat16)
HEAD = np.float32([1e6, 2, 3])


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"body.kernel": KERNEL, "head": HEAD, "count": np.array(3, np.int32)}, path)
    return path


def test_without_like_it_gives_nested_dicts_of_numpy_arrays(file):
    found = orx.load_params(str(file))
    expected = {"body": {"kernel": KERNEL}, "head": HEAD, "count": np.array(3, np.int32)}
    chex.assert_trees_all_equal(found, expected, strict=True)
    assert {type(leaf) for leaf in jax.tree.leaves(found)} == {np.ndarray}


def test_like_gives_the_dtypes_and_shardings_and_fresh_leaves_keep_their_values(file):
    rows = NamedSharding(helpers.cpu_mesh(x=2), P("x"))
    like = {
        "body": {"kernel": jax.ShapeDtypeStruct((2, 2), "f", sharding=rows)},
        "head": np.ones(5),
    }
    found = orx.load_params(file, like, fresh=["head"])
    expected = {"body": {"kernel": np.float32(KERNEL)}, "head": np.ones(5)}
    chex.assert_trees_all_equal(found, expected, strict=True)
    assert found["body"]["kernel"].sharding == rows


@pytest.mark.parametrize("boxed", [True, False])
def test_the_name_that_earlier_releases_gave_a_boxed_kernel_is_understood(boxed, tmp_path):
    def tree(x):
        return {"body": {"kernel": nn.Partitioned(x, ("x", None)) if boxed else x}}

    save_file({"body.kernel.value": KERNEL}, tmp_path / "old")
    found = orx.load_params(tmp_path / "old", tree(np.zeros_like(KERNEL)))
    chex.assert_trees_all_equal(found, tree(KERNEL))


def test_a_counter_that_an_earlier_release_exported_is_not_loaded(tmp_path):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 2, use_bias=False, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    old = {"layers.0.kernel": KERNEL, "layers.1.rngs.count": np.array(7, np.uint32)}
    save_file(old, tmp_path / "old")
    orx.load_params(tmp_path / "old", model)
    np.testing.assert_array_equal(model.layers[0].kernel[...], np.float32(KERNEL))
    assert model.layers[1].rngs.count[...] == 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"step": "best"}, ValueError, "model.safetensors is a file.*step='best'"),
        ({"average": 2, "member": 0}, ValueError, "average=2, member=0"),
        ({"weights": "fast", "at": ""}, ValueError, "weights='fast', at=''"),
        ({"fresh": ["head"]}, ValueError, "fresh needs `like`"),
        (
            {"like": {"tail": HEAD}},
            orx.CheckpointMismatch,
            r"(?s)model.safetensors does not fit.*tail: missing.*body.kernel",
        ),
        (
            {"like": {"head": np.ones(4)}},
            orx.CheckpointMismatch,
            r"head: float32\[3\] -> float64\[4",
        ),
        ({"like": {"head": np.ones(3, int)}}, orx.CheckpointMismatch, "head: float32.*int64"),
        ({"like": {"head": np.ones(3, np.float16)}}, ValueError, "head has values that are too"),
    ],
)
def test_a_bad_request_is_refused_by_name(file, options, error, message):
    with pytest.raises(error, match=message):
        orx.load_params(file, **options)


@pytest.mark.parametrize("length", [0, 4, 20, -1])
def test_a_file_that_is_cut_short_is_named(file, length):
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(orx.CheckpointDamaged, match=r"model\.safetensors is damaged"):
        orx.load_params(file)


def test_a_missing_file_and_a_missing_library_are_named(file, monkeypatch):
    with pytest.raises(orx.CheckpointError, match=r"other\.safetensors does not exist"):
        orx.load_params(file.with_stem("other"))
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(orx.CheckpointError, match=r"needs safetensors.*\[export\]"):
        orx.load_params(file)


def test_names_that_cannot_be_nested_need_like(tmp_path):
    saved = {"a": HEAD, "a.b": KERNEL}
    save_file(saved, tmp_path / "file")
    with pytest.raises(orx.CheckpointError, match=r"both a and a\.b"):
        orx.load_params(tmp_path / "file")
    found = orx.load_params(tmp_path / "file", jax.tree.map(np.zeros_like, saved))
    chex.assert_trees_all_equal(found, saved)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_8_bit_floats_keep_their_type(dtype, tmp_path):
    saved = {"head": HEAD, "small": KERNEL.astype(dtype)}
    save_file(saved, tmp_path / "file")
    chex.assert_trees_all_equal(orx.load_params(tmp_path / "file"), saved, strict=True)


def test_a_type_that_cannot_be_read_is_named_and_matters_only_if_it_is_wanted(tmp_path):
    save_file({"head": HEAD, "small": np.ones(2, jnp.float8_e8m0fnu)}, tmp_path / "file")
    with pytest.raises(orx.CheckpointError, match="has small as F8_E8M0"):
        orx.load_params(tmp_path / "file")
    assert (orx.load_params(tmp_path / "file", {"head": 0 * HEAD})["head"] == HEAD).all()
