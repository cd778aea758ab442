"""Each workaround changes no value, and on a CPU something goes wrong without it.

Those for a GPU or a TPU are justified by `python -m benchmarks.compilers --parts workarounds`.
"""

import functools
import inspect
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optax_ranger as orx
from benchmarks.workarounds import PLAIN, without
from optax_ranger._core import xla
from tests.transforms import helpers
from tests.transforms.helpers import LARGE, assert_close, normal, ones

X, Y = normal(LARGE), normal(LARGE, seed=1)


def test_every_public_workaround_has_a_plain_form():
    functions = {name for name, f in vars(xla).items() if inspect.isfunction(f)}
    public = {name for name in functions if name[0] != "_" and name != "cast"}
    assert public - set(PLAIN) == {"map_stacked", "sum_squares"}  # These are made of the others.


SCALES = np.float32(2), np.float32(0.5)


def square(x, scale):
    return (x * scale) ** 2


def terms(x):
    return tuple(square(x, scale) for scale in SCALES)


USES = {
    "runtime_true": lambda f, x, y: f(jnp.sum(x > 0)) * x,
    "overwrite": lambda f, x, y: f(x, y, jnp.isnan(x[0, 0])),
    "write_in_turn": lambda f, x, y: f([x + y, x - y, x * y], jnp.sum(x > 0, dtype=np.uint32)),
    "merge_small_kernels": lambda f, x, y: [f((x[0, 0], y[0, 0]))(z) for z in (x, x.repeat(2))],
    "upper_half": lambda f, x, y: f(jax.lax.bitcast_convert_type(x, np.uint32)),
    "stored": lambda f, x, y: f((x, y[0, 0])),
    "unstack": lambda f, x, y: f(x[:3]),
    "after": lambda f, x, y: f(y, x, jnp.sum(x > 0, dtype=np.uint32)),
    "on_cpu": lambda f, x, y: f(x + y, otherwise=y + x),
    "shareable": lambda f, x, y: f(x),
}


@pytest.mark.parametrize("name", USES)
def test_these_change_no_bit(name):
    ours, plain = (
        jax.jit(functools.partial(USES[name], f))(X, Y) for f in (getattr(xla, name), PLAIN[name])
    )
    jax.tree.map(np.testing.assert_array_equal, ours, plain)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_round_to_is_numpys_rounding(dtype):
    rounded = jax.jit(xla.round_to, static_argnums=1)(X, dtype)
    normal_range = np.abs(X) > jnp.finfo(dtype).tiny
    np.testing.assert_array_equal(rounded[normal_range], X.astype(dtype)[normal_range])


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        (LARGE, (0, 1)),
        (LARGE, (1,)),
        ((2**16,), (0,)),
        ((7, 5), (0,)),
        ((300, 3, 1001), (0, 2)),
        ((3, 3, 37, 96), (0, 1, 2, 3)),
        ((2,) * 9, tuple(range(1, 9))),
        ((0, 4), (0,)),
        ((3,), ()),
    ],
)
def test_sums_are_the_plain_ones_on_every_platform(shape, axes):
    x = normal(shape)

    @jax.jit
    def sums(x):
        together = tuple(xla.sum_in_one_pass(terms(x), axes))
        [first], [second] = xla._second_if_needed(lambda s: [jnp.sum(square(x, s), axes)], SCALES)
        apart = xla._sum_apart(square, (x, x), SCALES, axes)
        return together, (first, second), xla._sum_as_complex(terms(x), axes), apart

    expected = tuple(term.sum(axes) for term in terms(x.astype(np.float64)))
    assert_close(sums(x), (expected,) * 4, 1e-5)


def test_stacked_leaves_get_their_own_results():
    leaves = dict(enumerate([X[0], X[1, :9], X[2], X, Y, X[3]]))
    groups = xla.stackable(leaves, kinds="aaaaab")
    assert groups == [[0, 2], [1], [3], [4], [5]]
    largest = xla.map_stacked(jnp.max, [leaves[i] for i in groups[0]])
    np.testing.assert_array_equal(largest, [X[0].max(), X[2].max()])


def compiled_step(tx, params):
    step = jax.jit(functools.partial(helpers.step, tx), donate_argnums=(0, 1))
    with jax.default_device(jax.devices("cpu")[0]):
        return step.lower(params, jax.eval_shape(tx.init, params), params).compile()


def temporary_memory(tx, params=X):
    return compiled_step(tx, params).memory_analysis().temp_size_in_bytes


COMPACT_MASTER = orx.with_master_weights(optax.sgd(0.1), compact=True)


def sums_in_every_step(tx):
    entry = compiled_step(tx, X).as_text().split("\nENTRY")[1]
    return entry.count("%concatenate_reduce_fusion")


def kernels(tx):
    """The text of each fused computation for twelve biases, without names."""
    text = compiled_step(tx, [ones(50)] * 12).as_text()
    bodies = re.findall(r"^%\S*(?:fused|wrapped)\S* \(.*?^}", text, re.S | re.M)
    return [re.sub(r"%\S+|param_\S+|, metadata=.*", "", body) for body in bodies]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cost", "tx"),
    [
        ("sum_in_one_pass", temporary_memory, orx.lamb(0.1, compact=True)),
        ("_past_the_library", functools.partial(temporary_memory, params=X.ravel()), orx.lamb(0.1)),
        ("stored", lambda tx: temporary_memory(tx, X.astype(jnp.bfloat16)), COMPACT_MASTER),
        ("_second_if_needed", sums_in_every_step, orx.lamb(0.1)),
        ("write_in_turn", temporary_memory, orx.radam(0.1, compact=True)),
        ("after", lambda tx: temporary_memory(tx, X.astype(jnp.bfloat16)), COMPACT_MASTER),
        ("on_cpu", temporary_memory, orx.ranger(0.1)),
        ("shareable", temporary_memory, orx.ranger(0.1)),
        *(
            pytest.param(
                name,
                lambda tx: len(set(kernels(tx))),
                orx.radam(0.1, compact=True),
                marks=pytest.mark.skipif(
                    jax.__version_info__ < (0, 11), reason="it gains nothing there"
                ),
            )
            for name in ("unstack", "_by_runtime_index")
        ),
    ],
)
def test_without_it_a_step_costs_much_more(name, cost, tx):
    with_it = cost(tx)
    with without(name):
        assert cost(tx) > 1.4 * with_it


def test_without_runtime_true_xla_sees_through_a_disguise():
    def roots(runtime_true):
        def both(x, scale, count):
            disguised = xla._disguised(scale, runtime_true(count))
            return jnp.sqrt(x * scale), jnp.sqrt(x * disguised)

        return jax.jit(both).lower(X, SCALES[0], 1).compile().as_text().count(" sqrt(")

    assert (roots(xla.runtime_true), roots(PLAIN["runtime_true"])) == (2, 1)


@pytest.mark.slow
def test_without_runtime_true_the_norms_overflow_in_jax_0_10_and_no_later():
    def is_right():
        tx, p = orx.lamb(0.1), np.float32(1e20)
        return np.allclose(jax.jit(tx.update)(np.float32(1), tx.init(p), p)[0], -1e19)

    assert is_right()
    with without("runtime_true"):
        assert is_right() == (jax.__version_info__ >= (0, 11))


def test_without_shard_shape_a_sum_cannot_keep_an_explicit_sharding():
    x = helpers.place(ones(2, 64), helpers.cpu_mesh(AxisType.Explicit, x=4), P(None, "x"))

    def total(x):
        return xla.sum_in_one_pass([x], (0, 1))[0]

    assert jax.jit(lambda x: total(x))(x) == x.size
    with (
        mock.patch.object(xla, "shard_shape", PLAIN["shard_shape"]),
        pytest.raises(Exception, match="reshape"),
    ):
        jax.eval_shape(total, x)


@pytest.mark.slow
def test_without_overwrite_donated_buffers_change_places():
    def stay_in_place():
        tx, w = orx.scale_by_lamb(record_trust_ratios=True), jnp.ones(3)
        state = tx.init(w)
        before = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(state)]
        state = jax.jit(lambda state: tx.update(w, state, w)[1], donate_argnums=0)(state)
        return [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(state)] == before

    assert stay_in_place()
    with without("overwrite"):
        assert not stay_in_place()
