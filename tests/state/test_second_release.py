"""The states of release 0.2.0 open in every way, in mid-window, and go on as they did there."""

import pickle
import shutil

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import optax_ranger as orx
from tests.state.second_release import END, FOLDER, STOP, run, stacked, start, train
from tests.transforms.helpers import through_orbax

RESULTS = dict(np.load(FOLDER / "results.npz"))


def by_orbax(folder):
    with ocp.CheckpointManager(folder / "orbax") as manager:
        return orx.restore_without_probes(
            lambda like: manager.restore(STOP, args=ocp.args.StandardRestore(like)), start()
        )


READERS = {
    "pickle": lambda folder: pickle.loads((folder / "state.pickle").read_bytes()),
    "flax": lambda folder: serialization.from_bytes(
        start(), (folder / "state.msgpack").read_bytes()
    ),
    "orbax": by_orbax,
    "load": lambda folder: orx.load(folder / "run", start()),
    "carried over": lambda folder: orx.carry_over(orx.load(folder / "run"), start())[0],
    "load into shapes": lambda folder: orx.load(folder / "run", jax.eval_shape(start)),
}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "copy")


def assert_ends_alike(state):
    """To float32's rounding, which may tip a 16-bit weight or a compact state's code over."""
    found = stacked(state["params"])
    np.testing.assert_allclose(found[0], RESULTS["end"][0], rtol=0, atol=2.0**-22)
    np.testing.assert_allclose(found[1], RESULTS["end"][1], rtol=2.0**-7)
    distance = np.linalg.norm(RESULTS["end"][2] - stacked(start()["params"])[2])
    assert np.linalg.norm(found[2] - RESULTS["end"][2]) < 0.003 * distance


def test_with_no_later_stage_training_is_that_of_that_release():
    assert_ends_alike(train(start(), END))


@pytest.mark.parametrize("reader", READERS)
def test_training_goes_on_as_it_did_in_that_release(reader, folder):
    state = READERS[reader](folder)
    assert jax.tree.structure(state) == jax.tree.structure(start())
    chex.assert_trees_all_equal_shapes_and_dtypes(state, start())
    assert_ends_alike(train(state, END - STOP))


def test_a_run_resumes(folder):
    with pytest.warns(UserWarning, match="restored exactly"):
        resumed = run(folder / "run", END)
    assert resumed.resumed_from == STOP
    assert_ends_alike(resumed.state)


def test_the_published_weights_are_the_same():
    np.testing.assert_array_equal(stacked(orx.load_params(FOLDER / "run")), RESULTS["published"])
    slow = orx.slow_params(orx.load(FOLDER / "run"))
    np.testing.assert_array_equal(slow["plain"], RESULTS["published"][0])


@pytest.mark.parametrize("how", ["orbax", "pickle", "flax"])
def test_an_nnx_state_is_restored(how, tmp_path):
    def state(value):
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        found = nnx.state(nnx.Optimizer(model, orx.ranger(0.1), wrt=nnx.Param))
        return jax.tree.map(lambda x: np.full_like(x, value), found)

    old = state(1)
    del old["opt_state"]["travelled"], old["opt_state"]["lacks_travelled"]
    stored = serialization.to_bytes(nnx.to_pure_dict(old))
    restore = {
        "orbax": lambda like: through_orbax(tmp_path / str(len([*tmp_path.iterdir()])), old, like),
        "pickle": lambda like: pickle.loads(pickle.dumps(old)),
        "flax": lambda like: serialization.from_bytes(nnx.to_pure_dict(nnx.State(like)), stored),
    }
    chex.assert_trees_all_equal(orx.restore_without_probes(restore[how], state(2)), state(1))
