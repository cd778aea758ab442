"""float32 master weights for 16-bit parameters."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ranger as orx
from tests.transforms import formulas, helpers
from tests.transforms.helpers import assert_close, normal, ones, run


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_steps_too_small_for_the_parameters_add_up(dtype):
    tx = orx.with_master_weights(optax.sgd(2.0**-14))
    path = run(tx, ones(dtype=dtype), ones(1000, dtype=dtype)).params
    expected = (1 - 2.0**-14 * np.arange(1, 1001)).astype(dtype)
    np.testing.assert_array_equal(path, expected, strict=True)


def test_a_jump_that_a_16_bit_update_cannot_express_errs_by_that_updates_rounding_once():
    tx = orx.with_master_weights(optax.sgd(1 - 2.0**-12))
    path = run(tx, ones(dtype=jnp.bfloat16), np.array([1, 0, 0], jnp.bfloat16)).params
    np.testing.assert_array_equal(path, np.zeros(3))
    # With float32 gradients, the update is float32 too.
    path = run(tx, ones(dtype=jnp.bfloat16), np.float32([1, 0, 0])).params
    np.testing.assert_array_equal(path, np.full(3, 2.0**-12))


@pytest.mark.parametrize("compact", [False, True])
def test_a_schedule_with_restarts_inside_stops_no_weight(compact):
    factors = 0.5 + 0.5 * np.cos(np.pi * (np.arange(1200) % 100) / 100)
    later = optax.scale_by_schedule(lambda t: jnp.asarray(factors, np.float32)[t])
    tx = orx.with_master_weights(optax.chain(optax.sgd(1e-3), later), compact=compact)
    start = np.array([1, 0.02, -3], jnp.bfloat16)
    path = run(tx, start, ones(1200, 3)).params
    expected = formulas.wide(start) - 1e-3 * np.cumsum(factors)[:, None]
    np.testing.assert_allclose(formulas.wide(path), expected, 2.0**-8, 1e-4)


@pytest.mark.parametrize("compact", [False, True])
def test_master_weights_train_on_from_parameters_that_were_replaced(compact):
    tx = orx.with_master_weights(optax.sgd(2.0**-10), compact=compact)
    step = jax.jit(lambda w, state: helpers.step(tx, w, state, jnp.ones_like(w)))
    start = (2 + normal((8, 4))).astype(jnp.bfloat16)
    w, kept, state = start, np.abs(normal((8, 4))) > 0.5, tx.init(start)
    for t in range(41):
        w, state = step(w * kept if t == 8 else w, state)
    expected = np.where(kept, formulas.wide(start) - 41 * 2.0**-10, -33 * 2.0**-10)
    np.testing.assert_allclose(formulas.wide(w), expected, rtol=2.0**-8)


def test_weights_loaded_after_init_are_honoured():
    tx = orx.with_master_weights(optax.sgd(0.5))
    one = ones(dtype=jnp.bfloat16)
    assert run(tx, 4 * one, one[None], tx.init(one)).params[0] == 3.5


def test_slow_weights_have_the_parameters_dtype():
    tx = orx.with_master_weights(orx.lookahead(optax.sgd(2.0**-10), 16))
    trace = run(tx, ones(dtype=jnp.bfloat16), ones(20, dtype=jnp.bfloat16), watch=orx.slow_params)
    expected = np.array([1] * 15 + [1 - 2.0**-7] * 5, jnp.bfloat16)
    np.testing.assert_array_equal(trace.watched, expected, strict=True)


@pytest.mark.parametrize("wrap", [orx.lookahead, lambda tx: orx.with_learning_rate(tx, 0.1)])
def test_master_weights_inside_a_wrapper_that_would_disable_them_are_refused(wrap):
    tx = wrap(orx.with_master_weights(optax.sgd(0.1)))
    with pytest.raises(ValueError, match=r"Write with_master_weights\("):
        tx.init(ones(dtype=jnp.bfloat16))


def test_float16_training_with_loss_scaling_follows_float32_and_resumes_exactly(tmp_path):
    x, start = normal((32, 4), np.float16), normal((4,), np.float16, seed=1)
    y = (formulas.wide(x) @ [1.0, -2.0, 0.5, 3.0]).astype(np.float16)
    # So small that, unscaled, float16 gradients would be zero.
    weight = 2.0**-30
    tx = optax.apply_if_finite(orx.with_master_weights(orx.ranger(0.05, eps=1e-16)), 20)

    @jax.jit
    def step(carry):
        def scaled_loss(w):
            errors = ((x * w).sum(1) - y).astype(jnp.float32)
            return jnp.mean(errors**2) * (weight * scale)

        w, state, scale = carry
        gradient = jax.grad(scaled_loss)(w).astype(jnp.float32) / scale
        w, state = helpers.step(tx, w, state, gradient)
        return w, state, jnp.where(state.last_finite, scale, scale / 4)

    def train(carry, steps):
        for _ in range(steps):
            carry = step(carry)
        return carry

    fresh = jnp.asarray(start), tx.init(start), jnp.float32(2.0**50)
    stopped = train(fresh, 50)
    w, state, _ = unbroken = train(stopped, 150)
    skipped = int(state.total_notfinite)
    assert 0 < skipped < 10
    assert w.dtype == jnp.float16

    exact, optimizer = formulas.wide(start), formulas.ranger(0.05, eps=1e-16)
    for _ in range(200 - skipped):
        gradient = 2 * weight * formulas.wide(x).T @ (x @ exact - y) / len(x)
        exact = exact + optimizer(gradient, exact)
    assert np.abs(exact - start).min() > 0.2
    assert_close(w, exact, 2.0**-10)

    restored = jax.device_get(helpers.through_orbax(tmp_path, stopped, fresh))
    chex.assert_trees_all_equal(train(restored, 150), unbroken, strict=True)
