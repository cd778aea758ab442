import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ranger as orx


def weights(**more):
    return {"a": jnp.array([1.0, 2.0]), "b": jnp.array([3.0, 4.0]), **more}


def advance(tx, params, state, steps):
    for _ in range(steps):
        updates, state = tx.update(jax.tree.map(jnp.sin, params), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def trained(tx, steps=7):
    return advance(tx, weights(), tx.init(weights()), steps)


def ranger():
    return orx.ranger(lambda t: 0.1 / (t + 1), sync_period=4, lr_decay=orx.LRDecay())


def split(tx):
    return optax.partition({"x": tx, "y": tx}, {"a": "y", "b": "x"})


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.chain(optax.clip(10.0), tx),
        lambda tx: optax.named_chain(("main", tx), ("average", orx.smooth_params())),
        lambda tx: optax.apply_if_finite(tx, 3),
        orx.with_master_weights,
    ],
)
def test_training_goes_on_unchanged_in_a_wrapper(wrap):
    params, old = trained(ranger())
    tx = wrap(ranger())
    state, _ = orx.carry_over(old, tx.init(params))
    expected = advance(ranger(), params, old, 3)[0]
    chex.assert_trees_all_equal(advance(tx, params, state, 3)[0], expected)


def test_one_optimizer_may_be_split_into_two():
    params, old = trained(ranger())
    tx = split(ranger())
    state, _ = orx.carry_over(old, tx.init(params))
    expected = advance(ranger(), params, old, 3)[0]
    chex.assert_trees_all_equal(advance(tx, params, state, 3)[0], expected)


@pytest.mark.parametrize(("theirs", "ours"), [(optax.lamb, orx.lamb), (optax.radam, orx.radam)])
def test_optax_runs_go_on_with_their_moments_and_schedule(theirs, ours, tmp_path):
    def schedule(t):
        return 0.1 / (t + 1)

    params, old = trained(theirs(schedule, b2=0.9))
    expected = advance(theirs(schedule, b2=0.9), params, old, 3)[0]
    tx = ours(schedule, b2=0.9)
    orx.save(tmp_path, 7, old)
    for source in (old, orx.load(tmp_path)):
        state, afresh = orx.carry_over(source, tx.init(params))
        chex.assert_trees_all_close(advance(tx, params, state, 3)[0], expected, rtol=1e-6)
        assert all(path.startswith("rate_state") for path in afresh)


def test_adams_16_bit_moments_are_widened_and_no_buffer_stands_twice():
    _, old = trained(optax.adam(0.1, mu_dtype=jnp.bfloat16))
    state, afresh = orx.carry_over(old, ranger().init(weights()))
    mu = optax.tree.get(state, "mu")["a"]
    np.testing.assert_array_equal(mu, np.asarray(old[0].mu["a"], np.float32), strict=True)
    assert "slow_snapshot/a" in afresh
    assert orx.status(jax.jit(lambda s: s, donate_argnums=0)(state)).updates == 7


def test_stages_of_one_role_keep_their_order():
    old = trained(optax.chain(optax.trace(0.5), optax.trace(0.9)))[1]
    new = optax.chain(optax.identity(), optax.trace(0.5), optax.trace(0.9)).init(weights())
    state, afresh = orx.carry_over(old, new)
    chex.assert_trees_all_equal(state[1:], old)
    assert afresh == []


def test_an_added_decay_stage_does_not_inherit_the_scale():
    tx = orx.radam(0.1, lr_decay=orx.LRDecay(0.5, [orx.OnEpochEnd()]))
    new = optax.chain(tx, orx.scale_by_lr_decay(orx.LRDecay())).init(weights())
    state, _ = orx.carry_over(orx.end_epoch(tx.init(weights())), new)
    assert [orx.status(stage).scale for stage in state] == [0.5, 1]


@pytest.mark.parametrize("holds_params", [True, False])
def test_a_new_parameter_is_not_pulled_toward_slow_weights_of_zero(holds_params):
    params, old = trained(ranger())
    grown = {**params, "b": jnp.full(3, 5.0), "c": jnp.full(2, 9.0)}
    new = ranger().init(grown)
    if holds_params:
        (_, state), afresh = orx.carry_over((params, old), (grown, new))
        np.testing.assert_array_equal(
            orx.slow_params(state, grown)["a"], orx.slow_params(old, params)["a"]
        )
    else:
        state, afresh = orx.carry_over(old, new)
    slow = orx.slow_params(state, grown)
    assert (slow["b"].tolist(), slow["c"].tolist()) == ([5] * 3, [9] * 2)
    assert [path[-1] for path in afresh if "/mu/" in path] == ["b", "c"]
