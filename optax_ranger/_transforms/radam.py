"""The direction of rectified Adam."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_ranger._core import checks, masks, schema, xla
from optax_ranger._core.leaves import Leaves, cast, per_leaf, widest_float
from optax_ranger._transforms import moments, storage
from optax_ranger._transforms.moments import Coefficients, Moments
from optax_ranger._transforms.rectifier import rectifier

Unrectified = Literal["momentum", "skip"]


@schema.state("adam", **moments.COUNTS, mu=schema.MOMENT, nu=schema.MOMENT, nu_max=schema.MOMENT)
class ScaleByRAdamState(NamedTuple):
    """The state of `scale_by_radam`."""

    count: jax.Array  # type: ignore[assignment]  # updates since the moments were zero
    mu: optax.Updates
    nu: optax.Updates
    nu_max: optax.Updates | None  # None without AMSGrad
    weight_decay_count: jax.Array  # all updates: a reset must not rewind a schedule


@schema.state("adam", **moments.COUNTS, **storage.compact_fields())
class CompactRAdamState(NamedTuple):
    """The state of `scale_by_radam(compact=True)`. Its moments are the codes of `storage`."""

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates
    nu: optax.Updates
    weight_decay_count: jax.Array
    mu_shift: jax.Array
    rounding_count: jax.Array


@schema.state("adam", **moments.COUNTS, **storage.compact_fields(amsgrad=True))
class CompactAMSGradState(NamedTuple):
    """The same with `amsgrad=True`, where `nu` has another code."""

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates
    nu: optax.Updates
    nu_max: optax.Updates
    weight_decay_count: jax.Array
    mu_shift: jax.Array
    rounding_count: jax.Array


_State = ScaleByRAdamState | CompactRAdamState | CompactAMSGradState


@per_leaf()
def _step(
    g: jax.Array,
    stored: Moments,
    p: jax.Array | None,
    c: Coefficients,
    source: storage.Storage,
    target: storage.Storage,
) -> tuple[jax.Array, Moments]:
    """One leaf's direction, and its moments to store."""
    held, stored = target.store(moments.advance(source.load(stored), g, c), like=stored)
    return target.direction(held, c, p, g), stored


def _rectified(c: Coefficients, tractable: jax.Array, r: jax.Array, skip: bool) -> Coefficients:
    """Scales Adam's step by `r`; before that is possible, makes the denominator 1."""
    size = jnp.where(tractable, r, 0 if skip else 1)
    return c._replace(
        mu=c.mu * size,
        gradient=None if c.gradient is None else c.gradient * size,
        nu=jnp.where(tractable, c.nu, 0),
        root=jnp.where(tractable, c.root, 1),
        eps=jnp.where(tractable, c.eps, 0),
        decay=jnp.where(tractable, c.decay, 0) if skip else c.decay,
    )


def scale_by_radam(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    threshold: ArrayLike = 5.0,
    *,
    nesterov: bool = False,
    amsgrad: bool = False,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: masks.PerLeaf = None,
    unrectified: Unrectified = "momentum",
    eps_before_correction: bool = False,
    mu_dtype: DTypeLike | None = None,
    compact: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The direction of `radam`, before the learning rate and its minus sign.

    It is `r_t·m̂ / (sqrt(v̂ + eps_root) + eps) + weight_decay·p` once `ρ_t >= threshold`, and
    `m̂ + weight_decay·p` until then (Liu et al., 2020, arXiv:1908.03265). The arguments are
    those of `radam`.

    Examples:
        >>> tx = orx.scale_by_radam()
        >>> direction, state = tx.update(jnp.array(3.0), tx.init(jnp.array(1.0)))
        >>> print(f"{direction:.3f}")
        3.000
    """
    moments.check_arguments(b1, b2, eps, eps_root, weight_decay, mask)
    storage.check_arguments(mu_dtype, compact, b1, b2)
    checks.hyperparameter("threshold", threshold, least=4)
    checks.choice("unrectified", unrectified, ("momentum", "skip"))
    compact_class = CompactAMSGradState if amsgrad else CompactRAdamState

    def init(params: optax.Params) -> _State:
        masks.flags("mask", mask, params)
        fields = moments.init_counts() | storage.init(params, mu_dtype, compact, amsgrad)
        if compact:
            return compact_class(**fields, **storage.init_scalars(b1, b2))
        return ScaleByRAdamState(nu_max=fields.pop("nu_max", None), **fields)

    def coefficients(count: jax.Array, decay: ArrayLike) -> Coefficients:
        c = moments.coefficients(count, b1, b2, eps, eps_root, decay, nesterov)
        if eps_before_correction:
            c = c._replace(eps=c.eps * jnp.sqrt(c.nu))
        tractable, r = rectifier(cast(count, widest_float()), moments.Beta.of(b2), threshold)
        return _rectified(c, tractable, r, skip=unrectified == "skip")

    def update(
        updates: optax.Updates, state: _State, params: optax.Params = None, **extra_args: object
    ) -> tuple[optax.Updates, _State]:
        checks.state_class("RAdam", state, compact_class if compact else ScaleByRAdamState)
        leaves = Leaves(updates, params, mirror=getattr(state, "nu_max" if amsgrad else "nu"))
        decayed = moments.decayed_leaves(weight_decay, mask, updates, params)
        count = optax.safe_increment(state.count)
        decay = moments.decay_at(weight_decay, state.weight_decay_count)
        c = xla.stored(coefficients(count, decay))
        store, directions = storage.Store(state, leaves, compact, b1, b2), {}
        for i in leaves.trained:
            g, p = leaves.gradients[i], leaves.params[i] if decayed[i] else None
            directions[i], store.stored[i] = _step(
                g, store.stored[i], p, c, store.source, store.targets[i]
            )
        return leaves.updates(directions), state._replace(
            count=count,
            weight_decay_count=optax.safe_increment(state.weight_decay_count),
            **store.fields(),
        )

    return optax.GradientTransformationExtraArgs(init, update)
