"""LAMB's trust ratio, on small leaves and on those large enough to be folded."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ranger as orx
from tests.transforms import formulas, helpers
from tests.transforms.helpers import LARGE, assert_close, gradients_for, normal, ones, run

small_and_large = pytest.mark.parametrize("shape", [(3, 2), LARGE], ids=["small", "large"])
rows = np.float32([[1, 1], [100, 100]])


def first_update(tx, params, gradients=None):
    gradients = jax.tree.map(np.ones_like, params) if gradients is None else gradients
    return jax.jit(lambda g, p: tx.update(g, tx.init(p), p)[0])(gradients, params)


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [
        (LARGE, np.float32, 2e-6),
        ((3, 2**15), np.complex64, 2e-6),
        ((2**16,), np.float64, 1e-13),
        ((257, 257), np.float32, 2e-6),
    ],
)
def test_large_leaf_follows_the_formula(shape, dtype, tolerance):
    p = normal(shape, dtype)
    g = gradients_for(p, 3)
    with jax.enable_x64(dtype == np.float64):
        trace = run(orx.lamb(0.1, weight_decay=0.1), p, g)
    expected = formulas.updates_along(formulas.lamb(0.1, weight_decay=0.1), p, trace.params, g)
    assert_close(trace.updates, expected, tolerance)


@small_and_large
@pytest.mark.parametrize(
    ("dtype", "exponents", "tolerance"),
    [(np.float32, range(-88, 117, 2), 2e-6), (np.float64, range(-480, 481, 16), 1e-13)],
    ids=["float32", "float64"],
)
def test_weights_of_any_size_move_by_the_same_share(shape, dtype, exponents, tolerance):
    p, g, tx = normal(shape, dtype), normal(shape, dtype, seed=1), orx.lamb(0.1)
    expected = formulas.lamb(0.1)(g, p)
    with jax.enable_x64(dtype == np.float64):
        state, update = tx.init(p), jax.jit(tx.update)
        for exponent in exponents:
            updates, _ = update(g, state, p * dtype(2.0**exponent))
            assert_close(updates, expected * 2.0**exponent, tolerance)


@small_and_large
def test_extremes_are_right_when_the_state_is_a_constant(shape):
    sizes = np.float32([1e20, 1e-25])
    weights = sizes[:, None, None] * ones(2, *shape)
    updates = first_update(orx.lamb(0.1, stack_axes=0), weights)
    np.testing.assert_allclose(updates, -0.1 * weights, rtol=2e-6)


def test_float16_norms_do_not_overflow():
    params = [ones(300, 300, dtype=np.float16), ones(*LARGE, dtype=np.float16)]
    for update in first_update(orx.lamb(0.1), params):
        np.testing.assert_array_equal(update, np.full(update.shape, -0.1, np.float16), strict=True)


@small_and_large
def test_tiny_gradients_still_move_weights_by_the_same_share(shape):
    updates = first_update(orx.lamb(0.1), ones(*shape), 1e-30 * ones(*shape))
    assert_close(updates, -0.1 * ones(*shape))


@small_and_large
def test_ratio_is_one_where_either_norm_is_zero(shape):
    zero, one = 0 * ones(*shape), ones(*shape)
    updates = first_update(
        orx.lamb(0.1, stack_axes=0), np.stack([zero, one, zero]), np.stack([one, zero, zero])
    )
    assert_close(updates, np.stack([-0.1 / (1 + 1e-6) * one, zero, zero]))


def test_stacked_layers_each_have_their_own_ratio():
    params = {"first": rows, "second": rows.T, "last": rows.T, "block": {"whole": rows}}
    axes = {"first": 0, "second": np.int64(1), "last": -1, "block": None}
    expected = jax.tree.map(lambda p: -0.1 * p, params)
    expected["block"]["whole"] = np.full((2, 2), -0.1 * np.sqrt(10001 / 2))
    assert_close(first_update(orx.lamb(0.1, stack_axes=axes), params), expected)


def test_stack_axes_may_be_a_function():
    def axes(params):
        return jax.tree.map(lambda p: 0 if p.ndim == 2 else None, params)

    updates = first_update(orx.lamb(0.1, stack_axes=axes), [rows, np.float32([3, 4])])
    assert_close(updates, [-0.1 * rows, np.full(2, -0.5 / np.sqrt(2))])


@pytest.mark.parametrize("axis", [0, 1])
def test_large_stack_equals_its_layers_trained_apart(axis):
    layers = [size * normal((64, 512), seed=size) for size in (1, 100)]
    gradients = gradients_for(layers, 2)
    options = {"weight_decay": 0.01, "trust_bounds": (0, 50)}
    tx = orx.lamb(0.1, stack_axes=axis, **options)
    path = run(tx, np.stack(layers, axis), np.stack(gradients, axis + 1)).params
    expected = helpers.expected_paths(lambda: formulas.lamb(0.1, **options), layers, gradients)
    assert_close(list(np.moveaxis(path, axis + 1, 0)), expected)


def test_the_two_masks_are_independent():
    params = dict.fromkeys(["kernel", "bias", "scale", "table"], np.float32([1e-3, 2e-3]))
    masks = {"mask": orx.exclude("bias", "scale"), "trust_mask": orx.exclude("bias", "table")}
    updates = first_update(orx.lamb(0.1, weight_decay=100.0, **masks), params)
    expected = {
        name: formulas.lamb(0.1, weight_decay=decay, adapted=adapted)(ones(2), params[name])
        for name, decay, adapted in [
            ("kernel", 100, True),
            ("bias", 0, False),
            ("scale", 0, True),
            ("table", 100, False),
        ]
    }
    assert_close(updates, expected)
    assert_close(updates["bias"], [-0.1, -0.1] * ones(2))


@pytest.mark.parametrize(
    ("options", "ratios"),
    [
        ({"norm_bounds": (2, 10)}, [2, 2, 5, 10]),
        ({"norm_bounds": (None, 10)}, [1, 0.5, 5, 10]),
        ({"trust_bounds": [2, float("inf")]}, [2, 2, 5, 50]),
        ({"norm_bounds": (20, None), "trust_bounds": (None, 30)}, [20, 20, 20, 30]),
        ({"trust_bounds": (2, 3), "trust_mask": lambda p: False}, [1, 1, 1, 1]),
    ],
)
def test_bounds_apply_to_the_norm_and_then_to_the_ratio(options, ratios):
    tx = orx.scale_by_lamb(eps=0.0, stack_axes=0, **options)
    assert_close(first_update(tx, np.float32([0, 0.5, 5, 50])), np.float32(ratios))


def test_grad_through_a_large_leaf_matches_finite_differences():
    p, g, d = (normal(LARGE, seed=seed) for seed in range(3))
    p[:128], g[:, :8] = 0, 0
    options = {"eps": 0.1, "weight_decay": 0.1}
    tx = orx.lamb(0.1, **options)

    def outcome(p, g):
        return (tx.update(g, tx.init(p), p)[0] * np.sign(d + np.float32(0.3))).sum()

    def exact(h):
        update = formulas.lamb(0.1, **options)(g + h * along[1], p + h * along[0])
        return (update * np.sign(d + np.float32(0.3))).sum()

    along = formulas.wide(p), formulas.wide(d * (g != 0))
    slopes = jax.jit(jax.grad(outcome, (0, 1)))(p, g)
    assert np.isfinite(slopes).all()
    slope = (formulas.wide(slopes) * along).sum()
    np.testing.assert_allclose(slope, (exact(1e-7) - exact(-1e-7)) / 2e-7, rtol=1e-4)


def test_grad_is_finite_at_zero_and_at_extreme_weights():
    tx = orx.lamb(0.1, stack_axes=0)
    p = np.float32([0, 1, 1e10, 1e-20])[:, None] * ones(4, 3)
    g = np.float32([1, 0, 1, 1])[:, None] * ones(4, 3)
    slopes = jax.grad(lambda p, g: tx.update(g, tx.init(p), p)[0].sum(), (0, 1))
    by_weight, by_gradient = jax.jit(slopes)(p, g)
    assert np.isfinite(by_gradient).all()
    assert_close(by_weight, np.float32([0, 0, -0.1, -0.1])[:, None] * ones(4, 3))


def test_vmap_over_large_leaves_and_bounds():
    p, g, highs = normal((2, *LARGE)), normal((2, *LARGE), seed=1), np.float32([1, 1e6])

    def update(p, g, high):
        tx = orx.lamb(0.1, norm_bounds=(0, high))
        return tx.update(g, tx.init(p), p)[0]

    expected = [formulas.lamb(0.1, norm_bounds=(0, highs[i]))(g[i], p[i]) for i in range(2)]
    assert_close(list(jax.jit(jax.vmap(update))(p, g, highs)), expected)


def test_large_leaves_lower_for_accelerators_under_strict_promotion():
    params = [ones(*LARGE, dtype=t) for t in (np.float32, jnp.bfloat16, np.complex64)]
    tx = orx.lamb(0.1, weight_decay=0.1)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        state = jax.eval_shape(tx.init, params)
        step = functools.partial(helpers.step, tx)
        helpers.assert_lowers_for_accelerators(step, params, state, params)


@pytest.mark.parametrize("compact", [False, True])
def test_recorded_trust_ratios_are_those_of_the_last_update_and_change_none(compact):
    params = {"layers": rows, "twin": 2 * rows, "bias": np.float32([3, 4]), "count": np.int32(3)}
    axes = {"layers": 0, "twin": 0, "bias": None, "count": None}
    options = {
        "eps": 0.0,
        "stack_axes": axes,
        "trust_mask": orx.exclude("bias"),
        "compact": compact,
    }
    gradients = jax.tree.map(lambda p: np.ones((1, *p.shape), p.dtype), params)
    silent, recording = (
        run(orx.scale_by_lamb(record_trust_ratios=on, **options), params, gradients)
        for on in (False, True)
    )
    jax.tree.map(np.testing.assert_array_equal, recording.updates, silent.updates)
    assert getattr(silent.state, "trust_ratios", None) is None
    expected = {"layers": rows[:, 0], "twin": 2 * rows[:, 0], "bias": 1.0, "count": np.zeros(0)}
    assert_close(recording.state.trust_ratios, expected, 0.05 if compact else 2e-6)
