"""Lookahead's descendants: slow momentum and primal averaging."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import optax_ranger as orx
from tests.transforms import formulas, helpers, problem
from tests.transforms.helpers import assert_close, normal, ones, run

P, G = {"w": normal((3, 2))}, {"w": normal((9, 3, 2), seed=1)}
nesterov = functools.partial(orx.lookahead, sync_period=3, slow_step_size=0.8, slow_momentum=0.5)
primal = functools.partial(orx.primal_averaging, mu_x=0.9)
both = pytest.mark.parametrize("wrap", [nesterov, primal], ids=["slow momentum", "primal"])


def test_slow_momentum_by_hand():
    # Each window goes 3 down, so b is 3, 4.5 and 5.25, and a sync goes 0.8·(b/2 + 3).
    trace = run(nesterov(optax.sgd(1.0)), 0 * ones(), ones(9), watch=orx.slow_params)
    assert_close(trace.params, -np.array([1, 2, 3.6, 4.6, 5.6, 7.8, 8.8, 9.8, 12.3]))
    assert_close(trace.watched, -np.array([0, 0, 3.6, 3.6, 3.6, 7.8, 7.8, 7.8, 12.3]))


@pytest.mark.parametrize(
    ("mu_x", "mu_y"), [(0.9, 0.7), (0.9967, 0.95), (0, 0.5), (0.5, 0), (0.5, 1)]
)
def test_primal_averaging_follows_the_papers_three_sequences(mu_x, mu_y):
    z = P["w"] - 0.1 * np.cumsum(formulas.wide(G["w"]), 0)
    x = [formulas.wide(P["w"])]
    for each in z:
        x.append(mu_x * x[-1] + (1 - mu_x) * each)
    trace = run(orx.primal_averaging(optax.sgd(0.1), mu_x, mu_y), P, G, watch=orx.slow_params)
    assert_close(trace.watched["w"], np.array(x[1:]))
    assert_close(trace.params["w"], mu_y * np.array(x[1:]) + (1 - mu_y) * z)


def test_no_slow_momentum_adds_no_state_even_when_hyperparameters_are_injected():
    chex.assert_trees_all_equal_structs(
        orx.lookahead(optax.sgd(0.1), slow_momentum=0.0).init(P).fast_state, optax.sgd(0.1).init(P)
    )
    assert "slow_momentum" not in optax.inject_hyperparams(orx.ranger)(0.1).init(P).hyperparams


@both
def test_weights_loaded_after_init_are_honoured(wrap):
    tx, loaded = wrap(optax.sgd(0.1)), {"w": 5 + P["w"]}
    assert_close(orx.slow_params(tx.init(P), loaded), loaded)
    chex.assert_trees_all_equal(run(tx, loaded, G, tx.init(P)).params, run(tx, loaded, G).params)


@pytest.mark.slow
def test_a_steady_factor_trains_alike_after_compact_slow_momentum_and_inside():
    after, inside = problem.after_and_inside(functools.partial(nesterov, compact=True))
    for factors in map(problem.course, problem.STEADY.values()):
        assert problem.shares_apart(after(factors), inside(factors))[0] < 0.003


@pytest.mark.slow
def test_after_primal_averaging_a_steady_factor_is_as_inside_and_a_restart_throws_nothing():
    after, inside = problem.after_and_inside(primal)
    for factors in map(problem.course, problem.STEADY.values()):
        assert problem.shares_apart(after(factors), inside(factors)).max() < 1e-5
    restarts = problem.course(lambda t: np.geomspace(1, 1e-4, 40)[t % 40])
    assert after(restarts).longest_move < 1.5 * inside(problem.course(1)).longest_move


def test_primal_averaging_follows_its_formula_when_its_rates_change():
    mu_x, mu_y = np.linspace(0.5, 0.9, 9), np.float32([0.5] * 4 + [0.9] * 3 + [0.1] * 2)
    x = z = formulas.wide(P["w"])
    expected = []
    for g, a, b in zip(G["w"], mu_x, mu_y, strict=True):
        z = z - 0.1 * g
        x = a * x + (1 - a) * z
        expected.append((b * x + (1 - b) * z, x))
    schedules = (jnp.asarray(mu, np.float32).__getitem__ for mu in (mu_x, mu_y))
    tx = optax.inject_hyperparams(orx.primal_averaging)(optax.sgd(0.1), *schedules)
    trace = run(tx, P, G, watch=orx.slow_params)
    assert_close(np.stack([trace.params["w"], trace.watched["w"]], 1), np.array(expected))


def test_primal_averaging_does_not_take_replaced_weights_for_a_step():
    tx = primal(optax.sgd(0.1))
    state = run(tx, 0 * ones(), 0 * ones(3)).state
    assert_close(run(tx, 5 * ones(), 0 * ones(9), state).params, 5 * ones(9))


def test_the_average_of_clamped_parameters_keeps_their_bounds():
    tx, w = primal(optax.sgd(1.0)), jnp.zeros(3)
    state, step = tx.init(w), jax.jit(functools.partial(helpers.step, tx))
    for _ in range(40):
        w, state = step(w, state, jnp.array([1.0, -1.0, 0.01]))
        w = w.clip(-1, 1)
        assert np.abs(orx.slow_params(state, w)).max() <= 1
    assert_close(w[:2], np.array([-1, 1]))


@pytest.mark.slow
@both
def test_master_weights_keep_its_small_steps(wrap):
    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), P)
    wide = jax.tree.map(lambda x: x.astype(np.float32), half)
    gradients = {"w": np.tile(G["w"][0], (300, 1, 1))}
    found = run(
        orx.with_master_weights(wrap(optax.sgd(1e-3))), half, gradients, watch=orx.slow_params
    )
    expected = run(wrap(optax.sgd(1e-3)), wide, gradients, watch=orx.slow_params)
    np.testing.assert_allclose(
        formulas.wide(found.watched["w"]), expected.watched["w"], 2**-8, 1e-5
    )


@pytest.mark.slow
@both
def test_checkpoints_and_plain_dicts_give_the_slow_weights(wrap, tmp_path):
    trace = run(wrap(orx.radam(0.1)), P, helpers.at(G, np.s_[:8]))
    state = {"params": helpers.at(trace.params, -1), "opt_state": trace.state}
    expected = orx.slow_params(state)
    assert np.abs(expected["w"] - state["params"]["w"]).min() > 1e-4
    orx.save(tmp_path, 8, state)
    assert_close(orx.load_params(tmp_path), expected)
    assert_close(orx.slow_params(serialization.to_state_dict(state)), expected)


@pytest.mark.slow
@both
def test_carry_over_adds_it_to_a_run_and_keeps_it_when_the_chain_changes(wrap):
    def continued(old_tx, new_tx):
        first = run(old_tx, P, helpers.at(G, np.s_[:4]))
        params = helpers.at(first.params, -1)
        (_, state), fresh = orx.carry_over((params, first.state), (params, new_tx.init(params)))
        assert not any(path.endswith("mu/w") for path in fresh)
        assert_close(orx.slow_params(state, params), orx.slow_params(first.state, params))
        return run(new_tx, params, helpers.at(G, np.s_[4:]), state).params

    tx = wrap(orx.radam(0.1))
    continued(orx.radam(0.1), tx)
    unbroken = helpers.at(run(tx, P, G).params, np.s_[4:])
    assert_close(continued(tx, optax.chain(optax.clip(1e3), tx)), unbroken)


def test_a_reset_of_the_fast_optimizer_keeps_the_slow_momentum():
    tx = nesterov(orx.radam(0.1), reset_state=True)
    expected = formulas.lookahead(lambda: formulas.radam(0.1), 3, 0.8, True, 0.5)
    assert_close(run(tx, P, G).params["w"], formulas.path(expected, P["w"], G["w"]))


def test_a_state_with_or_without_slow_momentum_is_refused_by_the_other():
    plain, pushed = orx.ranger(0.1), orx.ranger(0.1, slow_momentum=0.5)
    with pytest.raises(TypeError, match=r"made without slow_momentum.*carry_over"):
        pushed.update(P, plain.init(P), P)
    with pytest.raises(TypeError, match=r"made with slow_momentum.*carry_over"):
        plain.update(P, pushed.init(P), P)


@pytest.mark.parametrize("value", [-0.1, 1.1])
@pytest.mark.parametrize(
    ("wrap", "name"), [(nesterov, "slow_momentum"), (primal, "mu_x"), (primal, "mu_y")]
)
def test_a_rate_outside_its_range_is_named(wrap, name, value):
    with pytest.raises(ValueError, match=name):
        wrap(optax.sgd(0.1), **{name: value})


def test_primal_averaging_refuses_what_would_not_see_its_own_weights():
    with pytest.raises(ValueError, match="radam instead of ranger"):
        primal(orx.ranger(0.1)).init(P)
    with pytest.raises(ValueError, match=r"with_master_weights\(primal_averaging"):
        primal(orx.with_master_weights(optax.sgd(0.1))).init(ones(2, dtype=jnp.bfloat16))
