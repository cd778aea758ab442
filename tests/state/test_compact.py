"""Compact states under `carry_over`, `slow_params` and a manifest."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ranger as orx
from tests.state.helpers import read_weights

START = {"w": jnp.linspace(-2, 3, 64, dtype=jnp.bfloat16)}


def optimizer(compact, **options):
    ranger = orx.ranger(0.01, sync_period=4, compact=compact, **options)
    return orx.with_master_weights(ranger, compact=compact)


@functools.cache
def trained(compact, steps=7):
    """Three updates after a sync, so that the slow weights differ from the fast ones."""
    tx = optimizer(compact)

    def step(_, state):
        updates, opt_state = tx.update(jax.tree.map(jnp.sin, state[0]), state[1], state[0])
        return optax.apply_updates(state[0], updates), opt_state

    return jax.lax.fori_loop(0, steps, step, (START, tx.init(START)))


def fresh_state(compact, **options):
    return START, optimizer(compact, **options).init(START)


def plain_values(state):
    lookahead = state[1].inner_state
    moments = lookahead.fast_state.direction_state
    trees = state[1].master_weights, lookahead.slow_snapshot, moments.mu, moments.nu
    return [np.asarray(tree["w"]) for tree in trees]


def assert_near(state, expected):
    """Within the codes' precision: 16 bits below bfloat16, 8 of a few steps, and 4 and 8 bits."""
    master, slow, mu, nu = plain_values(state)
    wanted = plain_values(expected)
    np.testing.assert_allclose(master, wanted[0], rtol=2**-22)
    np.testing.assert_allclose(slow, wanted[1], rtol=2**-22, atol=0.03 * 2**-8)
    np.testing.assert_allclose(mu, wanted[2], rtol=2**-4)
    np.testing.assert_allclose(nu, wanted[3], rtol=2**-8)


@pytest.mark.slow
def test_a_plain_state_survives_a_passage_through_a_compact_one(form):
    compact, fresh = orx.carry_over(form(trained(False)), fresh_state(True))
    assert {path.rpartition("/")[2] for path in fresh} == {
        "mu_shift",
        "rounding_count",
        "lacks_snapshot",
    }
    chex.assert_trees_all_equal_shapes_and_dtypes(compact, fresh_state(True))
    plain, fresh = orx.carry_over(form(compact), fresh_state(False))
    assert (fresh, plain[1].inner_state.since_sync) == (["1/inner_state/lacks_travelled"], 3)
    assert_near(plain, trained(False))


@pytest.mark.slow
def test_a_converted_state_gives_the_same_next_update():
    def after_the_sync(compact, state):
        updates, opt_state = jax.jit(optimizer(compact).update)({"w": jnp.ones(64)}, *state[::-1])
        return read_weights((optax.apply_updates(state[0], updates), opt_state), "fast")[0]["w"]

    plain = orx.carry_over(trained(True), fresh_state(False))[0]
    synced = after_the_sync(False, plain)
    assert np.abs(synced - plain[1].master_weights["w"]).max() > 5e-3
    np.testing.assert_allclose(after_the_sync(True, trained(True)), synced, atol=2e-4)


def test_codes_are_copied_as_they_are_into_the_same_storage(form):
    tx = optax.chain(optax.clip(1.0), optimizer(True))
    (params, (_, state)), fresh = orx.carry_over(form(trained(True)), (START, tx.init(START)))
    chex.assert_trees_all_equal((params, state), trained(True))
    assert fresh == []


@pytest.mark.parametrize("compact", [False, True])
def test_moments_keep_their_signs_when_amsgrad_is_turned_on(compact):
    middle, fresh = orx.carry_over(trained(compact), fresh_state(True, amsgrad=True))
    assert any("nu_max" in path for path in fresh)
    expected, _ = orx.carry_over(trained(compact), fresh_state(False))
    assert_near(orx.carry_over(middle, fresh_state(False))[0], expected)


@pytest.mark.parametrize("compact", [False, True])
def test_without_the_parameters_only_the_moments_can_be_converted(compact):
    state, fresh = orx.carry_over(trained(not compact)[1], fresh_state(compact)[1])
    assert not any(path.endswith(("/mu/w", "/nu/w")) for path in fresh)
    params = trained(not compact)[0]
    for which in ("fast", "slow"):
        found = read_weights((params, state), which)[0]["w"]
        np.testing.assert_array_equal(found, np.asarray(params["w"], np.float32))


def test_master_weights_that_were_never_used_are_the_parameters():
    state, _ = orx.carry_over(fresh_state(False), fresh_state(True))
    found = read_weights(state, "fast")[0]["w"]
    np.testing.assert_array_equal(found, np.asarray(START["w"], np.float32))


def test_slow_weights_are_read_through_both_codes(form):
    at_sync = read_weights(trained(True, 4), "fast")[0]["w"]
    slow, keys = read_weights(trained(True), "slow")
    assert (slow["w"].dtype, len(keys)) == (np.float32, 4)
    np.testing.assert_allclose(slow["w"], at_sync, atol=3 * 0.03 * 2**-7)
    assert np.abs(read_weights(trained(True), "fast")[0]["w"] - at_sync).max() > 5e-3
    np.testing.assert_array_equal(
        orx.slow_params(form(trained(True)))["w"], slow["w"].astype(jnp.bfloat16), strict=True
    )


def test_a_sweep_is_converted_member_by_member():
    def twice(state):
        return jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), state)

    state, _ = orx.carry_over(twice(trained(True)), twice(fresh_state(False)))
    expected, _ = orx.carry_over(trained(True), fresh_state(False))
    chex.assert_trees_all_equal(state, twice(expected))


def test_leaves_that_stay_plain_pass_through_unchanged():
    params = {"complex": jnp.array([1 + 2j, -3j]), "count": jnp.int32(3)}
    plain, compact = (orx.ranger(0.1, compact=compact) for compact in (False, True))
    gradients = params | {"count": jnp.int32(0)}
    updates, state = jax.jit(plain.update)(gradients, plain.init(params), params)
    old = optax.apply_updates(params, updates), state
    middle, _ = orx.carry_over(old, (params, compact.init(params)))
    chex.assert_trees_all_close(
        orx.carry_over(middle, (params, plain.init(params)))[0], old, atol=1e-6
    )
