"""The direction of LAMB."""

import collections
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ranger._core import checks, masks, schema
from optax_ranger._core.leaves import Leaves, cast, per_leaf
from optax_ranger._transforms import moments, norms, trust
from optax_ranger._transforms.moments import Coefficients

_TINY = 2**13


@schema.state(
    "adam",
    count=schema.STATISTIC,
    mu=schema.MOMENT,
    nu=schema.MOMENT,
    weight_decay_count=schema.CLOCK,
)
class ScaleByLambState(NamedTuple):
    """The state of `scale_by_lamb`."""

    count: jax.Array  # type: ignore[assignment]  # updates since the moments were zero
    mu: Any
    nu: Any
    weight_decay_count: jax.Array  # all updates: a reset must not rewind a schedule


class _Layout(NamedTuple):
    """What is static about one leaf."""

    decayed: bool
    adapted: bool
    norm_axes: tuple[int, ...]
    shard_axes: tuple[Any, ...]


@per_leaf()
def _advance(g: Any, m: Any, v: Any, p: Any, c: Coefficients) -> tuple[Any, ...]:
    """The new moments and the parameter, in working precision."""
    g = moments.in_working_dtype(g, m, v)
    return *moments.advance(g, m, v, c.like(g)), cast(p, g.dtype)


def _direction(m: Any, v: Any, p: Any, c: Coefficients, layout: _Layout) -> jax.Array:
    return moments.direction(None, m, v, p if layout.decayed else None, c)


@per_leaf("layout")
def _ratios(
    group: list[tuple[Any, ...]], c: Coefficients, bounds: Any, one: Any, layout: _Layout
) -> list[jax.Array]:
    """The trust ratio of each `(m, v, p)` in `group`."""

    def ratio(m: Any, v: Any, p: Any) -> jax.Array:
        direction = functools.partial(_direction, c=c.like(p), layout=layout)
        sums = (
            norms.squares(lambda p: p, [p], layout.norm_axes, one),
            norms.squares(direction, [m, v, p], layout.norm_axes, one),
        )
        if layout.shard_axes:
            sums = jax.lax.psum(sums, layout.shard_axes)
        return trust.trust_ratio(*sums, *bounds)

    if len(group) == 1:
        return [ratio(*group[0])]
    ratios = jax.vmap(ratio)(*map(jnp.stack, zip(*group, strict=True)))
    # On a CPU, a slice fused into its leaf's update would make that a new kernel to compile.
    return jax.lax.platform_dependent(
        ratios, cpu=lambda ratios: jax.lax.optimization_barrier(list(ratios)), default=list
    )


@per_leaf("layout")
def _update(m: Any, v: Any, p: Any, ratio: Any, c: Coefficients, layout: _Layout) -> jax.Array:
    c = c.like(p)
    if ratio is None:
        return _direction(m, v, p, c, layout)
    if len(layout.norm_axes) < p.ndim:
        ratio = jnp.expand_dims(ratio, layout.norm_axes)
    # The direction is computed again rather than stored for the whole tree. The select changes
    # no number; it only keeps XLA from seeing that the two are the same.
    c = c._replace(nu=jnp.where(ratio >= 0, c.nu, ratio))
    return cast(ratio, p.dtype) * _direction(m, v, p, c, layout)


def _groups(operands: dict[int, tuple[Any, ...]], layouts: list[_Layout]) -> list[list[int]]:
    """The leaves one by one, but tiny ones of one kind together.

    A bias's norms take a dozen kernels, which cost more to compile and to launch than to run.
    Leaves that may be sharded stay apart, since stacking them could move them between devices.
    """
    groups = collections.defaultdict(list)
    for i, arrays in operands.items():
        is_tiny = jnp.size(arrays[0]) <= _TINY and norms.most_shards(arrays) == 1
        groups[(*map(jax.typeof, arrays), layouts[i]) if is_tiny else i].append(i)
    return list(groups.values())


def scale_by_lamb(
    b1: jax.typing.ArrayLike = 0.9,
    b2: jax.typing.ArrayLike = 0.999,
    eps: jax.typing.ArrayLike = 1e-6,
    eps_root: jax.typing.ArrayLike = 0.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    *,
    trust_mask: Any = None,
    norm_bounds: tuple[Any, Any] | None = None,
    trust_bounds: tuple[Any, Any] | None = None,
    stack_axes: Any = None,
    axis_name: Any = None,
    mu_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """The direction of `lamb`, before the learning rate and its minus sign.

    It is `u·‖p‖/‖u‖` for each leaf, with `u = m̂ / (sqrt(v̂ + eps_root) + eps) + weight_decay·p`
    (You et al., 2020, arXiv:1904.00962). The arguments are those of `lamb`.

    Examples:
        >>> params = jnp.array([3.0, 4.0])
        >>> tx = orx.scale_by_lamb()
        >>> direction, state = tx.update(jnp.ones(2), tx.init(params), params)
        >>> print(f"{jnp.linalg.norm(direction):.3f}")
        5.000
    """
    moments.check_arguments(b1, b2, eps, eps_root, weight_decay, mask, mu_dtype)
    masks.check_mask("trust_mask", trust_mask)
    trust.check_bounds("norm_bounds", norm_bounds)
    trust.check_bounds("trust_bounds", trust_bounds)
    trust.check_stack_axes(stack_axes)

    def init(params: Any) -> ScaleByLambState:
        masks.flags("mask", mask, params)
        masks.flags("trust_mask", trust_mask, params)
        trust.norm_axes(stack_axes, params)
        return ScaleByLambState(
            count=jnp.zeros((), jnp.int32),
            mu=moments.init_mu(params, mu_dtype),
            nu=moments.init_nu(params),
            weight_decay_count=jnp.zeros((), jnp.int32),
        )

    def update(
        updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, ScaleByLambState]:
        checks.has_params("LAMB", params)
        count = optax.safe_increment(state.count)
        decay = moments.decay_at(weight_decay, state.weight_decay_count)
        c = moments.coefficients(count, b1, b2, eps, eps_root, decay)
        leaves = Leaves(updates, params)
        columns = zip(
            moments.decayed_leaves(weight_decay, mask, updates, params),
            masks.flags("trust_mask", trust_mask, updates),
            trust.norm_axes(stack_axes, updates),
            trust.shard_axes(axis_name, leaves.params),
            strict=True,
        )
        layouts = [_Layout(*row) for row in columns]
        bounds, one = (norm_bounds, trust_bounds), count > 0
        mu, nu = leaves.of(state.mu), leaves.of(state.nu)
        operands = {
            i: (leaves.gradients[i], mu[i], nu[i], leaves.params[i]) for i in leaves.trained
        }
        new, merging = {}, moments.in_one_vector(c)
        # Group by group: XLA's GPU backend keeps to this order, and so to one leaf's scratch.
        for group in _groups(operands, layouts):
            layout = layouts[group[0]]
            advanced = [_advance(*operands[i], merging if len(group) > 1 else c) for i in group]
            ratios = _ratios(advanced, c, bounds, one, layout) if layout.adapted else []
            for i, (m, v, p), ratio in itertools.zip_longest(group, advanced, ratios):
                new[i] = _update(m, v, p, ratio, c, layout)
                mu[i], nu[i] = cast(m, mu[i].dtype), v
        return leaves.updates(new), ScaleByLambState(
            count=count,
            mu=leaves.tree(mu),
            nu=leaves.tree(nu),
            weight_decay_count=optax.safe_increment(state.weight_decay_count),
        )

    return optax.GradientTransformationExtraArgs(init, update)
