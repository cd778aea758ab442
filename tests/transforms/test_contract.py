"""What every public transformation promises, whatever it computes."""

import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState

import optax_ranger as orx
from tests.transforms import formulas, helpers
from tests.transforms.catalog import CASES, every_transformation
from tests.transforms.helpers import at, expected_paths, gradients_for, normal, run

PARAMS = {"kernel": normal((3, 2))}
GRADIENTS = gradients_for(PARAMS)


def mixed_tree():
    params = {
        "float32": normal((3, 2)),
        "twin": normal((3, 2), seed=1),
        "bfloat16": normal((3, 2), jnp.bfloat16),
        "float16": normal((3, 2), np.float16),
        "complex": normal((3, 2), np.complex64),
        "scalar": normal(()),
        "empty": normal((0, 2)),
    }
    gradients = gradients_for(params)
    trained = list(params)
    counts = np.array([3, 4], np.int32)
    params.update(absent=None, frozen=normal((2,)), integer=counts, float0=counts)
    gradients.update(
        absent=None,
        frozen=None,
        integer=np.ones((8, 2), np.int32),
        float0=np.zeros((8, 2), jax.dtypes.float0),
    )
    return params, gradients, trained


def apply_to_mixed(params, updates):
    """`optax.apply_updates` has no place for a parameter without an update."""
    return {name: p if updates[name] is None else p + updates[name] for name, p in params.items()}


def test_the_catalog_holds_every_public_transformation():
    public = {
        name
        for name, f in vars(orx).items()
        if inspect.isfunction(f)
        and "GradientTransformation" in str(inspect.signature(f).return_annotation)
    }
    assert public == {case.factory.__name__ for case in CASES.values()}


@pytest.mark.slow
@every_transformation
@pytest.mark.accelerator
def test_mixed_tree_is_right_in_one_strict_trace_with_donation(case):
    params, gradients, trained = mixed_tree()
    tx = case.make()
    chex.clear_trace_counter()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    @chex.assert_max_traces(n=1)
    def step(params, state, gradient):
        updates, new_state = tx.update(gradient, state, params)
        chex.assert_trees_all_equal_shapes_and_dtypes(state, new_state)
        return apply_to_mixed(params, updates), new_state, updates

    history = []
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        current = jax.tree.map(jnp.array, params)
        state = tx.init(current)
        for t in range(8):
            donated = current["float32"]
            current, state, updates = step(current, state, at(gradients, t))
            assert donated.is_deleted()
            history.append(jax.tree.map(lambda x: np.array(jnp.copy(x)), (current, updates)))
    later, updates = jax.tree.map(lambda *x: np.stack(x), *history)

    for name in trained:
        expected = formulas.updates_along(
            case.expected(), params[name], later[name], gradients[name]
        )
        assert updates[name].dtype == params[name].dtype
        eps = float(jnp.finfo(params[name].dtype).eps)
        noise = case.tolerance * np.abs(expected).max(initial=0) if case.is_compact else 1e-6
        if case.is_compact and case.factory is orx.with_master_weights:
            # Where the noise has moved a parameter, the formula starts from it, without the half
            # last place that the residual may hold. Each side then rounds by half a place more.
            noise += 1.5 * eps * np.abs(formulas.wide(later[name]))
        # One rounding, on top of the error of float32.
        error = np.abs(formulas.wide(updates[name]) - expected)
        assert (error <= eps / 2 * np.abs(expected) + noise).all(), name
    assert updates["absent"] is updates["frozen"] is None
    np.testing.assert_array_equal(updates["integer"], gradients["integer"], strict=True)
    np.testing.assert_array_equal(updates["float0"], np.zeros((8, 2), np.int32), strict=True)


@every_transformation
def test_update_has_the_wider_dtype_and_state_keeps_its_own(case):
    pairs = [(jnp.bfloat16, jnp.float32), (jnp.float32, jnp.float16), (jnp.float16, jnp.bfloat16)]
    gradients, params = ([np.ones((3, 2), t) for t in side] for side in zip(*pairs, strict=True))
    tx = case.make()
    with jax.numpy_dtype_promotion("strict"):
        state = jax.eval_shape(tx.init, params)
        updates, new_state = jax.eval_shape(tx.update, gradients, state, params)
    assert [u.dtype for u in updates] == [jnp.float32] * 3
    chex.assert_trees_all_equal_shapes_and_dtypes(state, new_state)


@every_transformation
def test_float32_stays_float32_when_float64_is_enabled(case):
    tx = case.make()
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        state = jax.eval_shape(tx.init, PARAMS)
        updates, new_state = jax.eval_shape(tx.update, PARAMS, state, PARAMS)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, new_state)
    assert updates["kernel"].dtype == np.float32
    arrays = [x for x in jax.tree.leaves(state) if x.ndim]
    assert all(x.dtype.itemsize <= 4 for x in arrays)
    sizes = {x.dtype.itemsize for x in arrays if x.shape == PARAMS["kernel"].shape}
    has_lookahead = case.factory in (orx.lookahead, orx.ranger)  # Its sum is bfloat16.
    assert sizes <= ({1, 2} if case.is_compact else {2, 4} if has_lookahead else {4})


@every_transformation
def test_integer_leaf_stays_put_when_its_gradient_was_made_a_float(case):
    params = np.array([30, 40], np.int32)
    tx = optax.chain(optax.add_decayed_weights(0.5), case.make())
    trace = run(tx, params, np.zeros((2, 2), np.int32))
    np.testing.assert_array_equal(trace.params[-1], params, strict=True)


@pytest.mark.slow
@every_transformation
def test_no_intermediate_is_nan(case):
    params = jnp.array([[0.0, 0.0], [0.0, 0.0], [0.0, 0.0]])
    gradients = GRADIENTS["kernel"][:7] * (np.arange(7) > 0)[:, None, None] * np.float32([1, 0])
    expected = formulas.path(case.expected(), params, gradients)[-1]
    tx = case.make()
    # Only outside jit does debug_nans see every operation.
    with jax.debug_nans(True), jax.disable_jit():
        state = tx.init(params)
        for gradient in gradients:
            params, state = helpers.step(tx, params, state, jnp.asarray(gradient))
    case.assert_close(params, expected)


@pytest.mark.slow
@every_transformation
def test_vmap_over_hyperparameters(case):
    numbers = {name: np.array(pair) for name, pair in case.numbers.items()}
    gradients = jax.tree.map(lambda g: np.stack([g, -2 * g]), GRADIENTS)

    def train(numbers, gradients):
        return helpers.scan(case.make(**numbers), PARAMS, gradients).params

    paths = jax.jit(jax.vmap(train))(numbers, gradients)
    for i in range(2):
        make_step = functools.partial(case.expected, **case.values(i))
        case.assert_close(at(paths, i), expected_paths(make_step, PARAMS, at(gradients, i)))


@pytest.mark.slow
@every_transformation
def test_grad_through_training_matches_finite_differences(case):
    p, g, weights = PARAMS["kernel"], GRADIENTS["kernel"], normal((3, 2), seed=7)
    smooth = {k: v for k, v in case.values().items() if isinstance(v, float) and k != "threshold"}
    point = {"p": 0.0, "g": 0.0, **smooth}

    def outcome(train, x):
        numbers = {name: x[name] for name in smooth}
        return (train(numbers, p + x["p"] * weights, g + x["g"] * weights)[-1] * weights).sum()

    def ours(numbers, p, g):
        return helpers.scan(case.make(**numbers), p, g).params

    def exact(numbers, p, g):
        return formulas.path(case.expected(**numbers), p, g)

    differentiate = jax.jit(jax.grad(functools.partial(outcome, ours)))
    if case.is_compact:
        with pytest.raises(TypeError, match="compact=True cannot be differentiated"):
            differentiate(point)
        return
    slopes = differentiate(point)
    for name, value in point.items():
        up, down = (outcome(exact, {**point, name: np.float64(value + h)}) for h in (1e-7, -1e-7))
        np.testing.assert_allclose(slopes[name], (up - down) / 2e-7, 1e-4, 1e-5, err_msg=name)


@pytest.mark.slow
@every_transformation
@pytest.mark.accelerator
def test_train_state_resumes_exactly_through_orbax_and_flax(case, tmp_path):
    params = {**PARAMS, "half": normal((2,), jnp.bfloat16)}
    gradients, tx = gradients_for(params), case.make()
    step = jax.jit(lambda state, gradient: state.apply_gradients(grads=gradient))

    def fresh(params):
        state = TrainState.create(apply_fn=None, params=jax.tree.map(jnp.asarray, params), tx=tx)
        return state.replace(step=jnp.zeros((), jnp.int32))

    def train(state, steps):
        for t in steps:
            state = step(state, at(gradients, t))
        return state

    stopped = train(fresh(params), range(4))
    unbroken = train(stopped, range(4, 8))
    expected = formulas.path(case.expected(), params["kernel"], gradients["kernel"])
    case.assert_close(unbroken.params["kernel"], expected[-1])

    blank = fresh(jax.tree.map(np.zeros_like, params))
    for restored in (
        helpers.through_orbax(tmp_path, stopped, blank),
        serialization.from_bytes(blank, serialization.to_bytes(stopped)),
    ):
        # Through NumPy, so that placement costs no second compilation.
        resumed = train(jax.device_get(restored), range(4, 8))
        chex.assert_trees_all_equal(resumed, unbroken, strict=True)


class Model(nnx.Module):
    def __init__(self):
        self.kernel = nnx.Param(jnp.array(PARAMS["kernel"]))


@pytest.mark.slow
@every_transformation
def test_nnx_optimizer(case):
    model = Model()
    optimizer = nnx.Optimizer(model, case.make(), wrt=nnx.Param)
    chex.clear_trace_counter()

    @nnx.jit
    @chex.assert_max_traces(n=1)
    def step(model, optimizer, gradient):
        optimizer.update(model, nnx.grad(lambda m: (m.kernel[...] * gradient).sum())(model))

    for gradient in GRADIENTS["kernel"]:
        step(model, optimizer, gradient)
    expected = expected_paths(case.expected, PARAMS, GRADIENTS)
    case.assert_close(model.kernel[...], expected["kernel"][-1])


@every_transformation
def test_lowers_for_accelerators_without_float64_or_callbacks(case):
    params = {**PARAMS, "half": normal((2,), jnp.bfloat16)}
    tx = case.make()
    step = functools.partial(helpers.step, tx)
    helpers.assert_lowers_for_accelerators(step, params, jax.eval_shape(tx.init, params), params)
