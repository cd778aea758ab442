"""Masks by name, and masks wherever Optax and NNX put them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_ranger as orx
from tests.transforms.helpers import assert_close, ones

PARAMS = {
    "Dense_0": {"kernel": ones(2, 2), "bias": ones(2)},
    "LayerNorm_0": {"scale": ones(2)},
    "blocks": [{"gate": ones()}, {"gate": ones(2, 2)}],
}
PATHS = ["Dense_0/bias", "Dense_0/kernel", "LayerNorm_0/scale", "blocks/0/gate", "blocks/1/gate"]


def decayed_paths(tx):
    zeros = jax.tree.map(np.zeros_like, PARAMS)
    updates, _ = jax.jit(tx.update)(zeros, tx.init(PARAMS), PARAMS)
    return [path for path, u in zip(PATHS, jax.tree.leaves(updates), strict=True) if u.any()]


@pytest.mark.parametrize(
    ("mask", "left_out"),
    [
        (orx.exclude(), []),
        (orx.exclude("BIAS", "layernorm", "absent"), ["Dense_0/bias", "LayerNorm_0/scale"]),
        (orx.exclude("blocks/1"), ["blocks/1/gate"]),
        (orx.exclude("bias", "k.rnel"), ["Dense_0/bias"]),
        (orx.exclude(re.compile(r"0/(k|g)"), re.compile("BIAS")), PATHS[1::2]),
        (orx.exclude(min_ndim=1), ["blocks/0/gate"]),
        (orx.exclude("dense", min_ndim=2), PATHS[:4]),
    ],
)
def test_exclude_is_false_for_names_patterns_and_few_axes(mask, left_out):
    assert jax.tree.structure(mask(PARAMS)) == jax.tree.structure(PARAMS)
    assert jax.tree.leaves(mask(PARAMS)) == [path not in left_out for path in PATHS]


def test_exclude_raises_with_real_paths_when_no_name_is_found():
    tx = orx.radam(0.1, weight_decay=0.1, mask=orx.exclude("bais", "batchnorm", min_ndim=1))
    with pytest.raises(ValueError, match=r"'bais'.*Dense_0/bias"):
        decayed_paths(tx)


def test_exclude_gives_each_tree_the_same_answer_in_either_order():
    mask, without_biases = orx.exclude("bias"), {"kernel": np.ones(2)}
    for _ in range(2):
        with pytest.raises(ValueError, match="none of"):
            mask(without_biases)
        assert not mask(PARAMS)["Dense_0"]["bias"]
    assert mask(without_biases | {"bias": None}) == {"kernel": True, "bias": None}


def test_exclude_accepts_a_name_that_a_partition_has_hidden():
    ours = orx.radam(0.1, weight_decay=0.1, mask=orx.exclude("bias"))
    labels = jax.tree.structure(PARAMS).unflatten(["frozen"] * 2 + ["ours"] * 3)
    tx = optax.partition({"ours": ours, "frozen": optax.set_to_zero()}, labels)
    assert decayed_paths(tx) == PATHS[2:]


def test_a_mask_may_be_a_prefix_and_may_cover_hidden_leaves():
    mask = {"Dense_0": True, "LayerNorm_0": False, "blocks": [False, np.True_]}
    tx = optax.masked(orx.radam(0.1, weight_decay=0.1, mask=mask), orx.exclude("kernel"))
    assert decayed_paths(tx) == ["Dense_0/bias", "blocks/1/gate"]


def test_a_mask_function_that_knows_the_tree_survives_tree_map_params():
    tx = orx.lamb(0.1, mask=lambda p: {"w": p["w"].ndim > 1}, stack_axes=lambda p: p["w"].ndim - 1)
    state = optax.tree_map_params(tx, lambda x: x + 1, tx.init({"w": ones(2)}))
    assert_close(state.direction_state.mu, {"w": ones(2)})


def by_rank(params):
    return jax.tree.map(lambda p: p.ndim > 1, params)


@pytest.mark.parametrize("mask", [orx.exclude(min_ndim=2), by_rank], ids=["exclude", "tree.map"])
def test_inject_hyperparams_needs_static_args_for_a_mask(mask):
    for factory, name, options in [
        (orx.radam, "mask", {"learning_rate": 0.1}),
        (orx.ranger, "mask", {"learning_rate": 0.1}),
        (orx.lamb, "mask", {"learning_rate": 0.1}),
        (orx.lamb, "trust_mask", {"learning_rate": 0.1}),
        (orx.centralize_gradients, "mask", {}),
    ]:
        with pytest.raises(ValueError, match="static_args"):
            optax.inject_hyperparams(factory)(**options, **{name: mask}).init(PARAMS)
    tx = optax.inject_hyperparams(orx.radam, ["mask"])(0.1, weight_decay=0.1, mask=mask)
    assert decayed_paths(tx) == ["Dense_0/kernel", "blocks/1/gate"]


@pytest.mark.parametrize(("name", "value"), [("stack_axes", 0), ("mu_dtype", jnp.bfloat16)])
def test_inject_hyperparams_needs_static_args_for_axes_and_dtypes(name, value):
    with pytest.raises(ValueError, match=rf"static_args=\['{name}'\]"):
        optax.inject_hyperparams(orx.lamb)(0.1, **{name: value}).init(ones(2))


def test_a_traced_entry_of_a_mask_names_static_args():
    with pytest.raises(ValueError, match="static_args"):
        jax.jit(lambda flag: orx.radam(0.1, mask=[flag]).init([ones()]))(True)


def by_last_key(params):
    return jax.tree.map_with_path(lambda path, _: path[-1].key != "bias", params)


ENDS_IN_BIAS = orx.exclude(re.compile("bias$"))


@pytest.mark.parametrize(
    "make",
    [
        lambda model: orx.radam(1.0, weight_decay=0.5, mask=ENDS_IN_BIAS),
        lambda model: orx.radam(1.0, weight_decay=0.5, mask=by_last_key),
        lambda model: orx.radam(1.0, weight_decay=0.5, mask=by_rank(nnx.state(model))),
        lambda model: orx.radam(1.0, weight_decay=0.5, mask={"kernel": True, "bias": False}),
        lambda model: orx.lamb(0.5, weight_decay=0.1, mask=by_last_key, trust_mask=by_last_key),
        lambda model: optax.masked(orx.radam(1.0, weight_decay=0.5), ENDS_IN_BIAS),
    ],
    ids=["exclude", "by path", "a State", "a dict", "lamb", "optax.masked"],
)
def test_nnx_paths_are_the_same_at_init_and_update(make):
    one = nnx.initializers.ones
    model = nnx.Linear(2, 2, kernel_init=one, bias_init=one, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, make(model), wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.zeros_like, nnx.state(model)))
    assert_close([model.kernel[...], model.bias[...]], [0.5 * ones(2, 2), ones(2)])
