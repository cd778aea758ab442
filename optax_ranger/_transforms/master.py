"""float32 master weights for 16-bit parameters."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ranger._core import checks, schema, xla
from optax_ranger._core.leaves import (
    Leaves,
    cast,
    dtype_of,
    is_trained,
    map_numeric,
    per_leaf,
    widen,
    working_dtype,
    zeros,
)
from optax_ranger._transforms import rounding

# Below this power of two, a 65,536th of a weight's last place would leave float32's range.
_LOWEST_EXPONENT = -100


@schema.state(
    "master",
    inner_state=schema.INNER,
    master_weights=schema.weights("master", valid_if="has_master"),
    has_master=schema.PROGRESS,
)
class MasterWeightsState(NamedTuple):
    """The state of `with_master_weights`. Until `has_master`, the parameters stand in."""

    inner_state: optax.OptState
    master_weights: optax.Params
    has_master: jax.Array


def _is_narrow(p: object) -> bool:
    return is_trained(p) and working_dtype(p) != dtype_of(p)


def _unit(p: jax.Array, dtype: jax.typing.DTypeLike) -> xla.Pair:
    """A residual's unit and its reciprocal: for bfloat16, a 65,536th of the last place of `p`."""
    info = jnp.finfo(dtype)  # type: ignore[no-untyped-call]
    # float16 has digits to spare, and needs room, since its subnormals are rounded twice.
    digits = min(info.nmant + 16, 24)
    lowest = (127 + max(info.minexp, _LOWEST_EXPONENT)) << 23
    power = jnp.maximum(rounding.bits_of(p) & 0x7F800000, lowest) - (digits << 23)
    return rounding.from_bits(power), rounding.from_bits((254 << 23) - power)


def _remainder(p: jax.Array, residual: jax.Array) -> jax.Array:
    """What the narrow `p` lacks of its master weight."""
    return cast(residual, np.float32) * _unit(cast(p, np.float32), p.dtype)[0]


def _with_residual(p: jax.Array, residual: jax.Array) -> jax.Array:
    return cast(p, np.float32) + _remainder(p, residual) if _is_narrow(p) else p


def _to_int16(units: jax.Array) -> jax.Array:
    return jnp.clip(units, -(2**15), 2**15 - 1).astype(np.int16)


def _decode(residual: jax.Array, at: schema.Context) -> jax.Array:
    return _with_residual(jnp.asarray(at.param), residual)


def _encode(master: jax.Array, at: schema.Context) -> jax.Array:
    if not _is_narrow(at.param):
        return jnp.zeros_like(master, at.dtype)
    p = cast(at.param, np.float32)
    return _to_int16(jnp.round((master - p) * _unit(p, dtype_of(at.param))[1]))


@schema.state(
    "master",
    inner_state=schema.INNER,
    residual=schema.weights("master")
    .named("master_weights")
    .encoded(schema.Codec(_decode, _encode, needs_param=True)),
    rounding_count=schema.PROGRESS,
)
class CompactMasterWeightsState(NamedTuple):
    """The state of `with_master_weights(compact=True)`."""

    inner_state: optax.OptState
    residual: optax.Params  # master weight minus parameter, as a multiple of `_unit`
    rounding_count: jax.Array


_State = MasterWeightsState | CompactMasterWeightsState


def check_outermost(who: str, inner_state: optax.OptState, params: optax.Params) -> None:
    """Refuses master weights inside `who`, which would show them float32 and so disable them."""

    def is_master(node: object) -> bool:
        return schema.has_role(node, "master")

    has_master = any(map(is_master, jax.tree.leaves(inner_state, is_master)))
    if has_master and any(map(_is_narrow, jax.tree.leaves(params))):
        raise ValueError(
            f"with_master_weights cannot keep small steps from inside {who}. "
            f"Write with_master_weights({who}(...)) instead."
        )


@per_leaf()
def _step(u: jax.Array, p: jax.Array, master: jax.Array) -> xla.Pair:
    u = cast(u, master.dtype)
    master += u
    if p.dtype == master.dtype:
        return u, master
    return xla.round_to(master, p.dtype) - cast(p, master.dtype), master


@per_leaf()
def _compact_step(u: jax.Array, p: jax.Array, residual: jax.Array, seed: jax.Array) -> xla.Pair:
    if not _is_narrow(p):
        return u, residual
    # The small terms are added first, so that steps below float32's last place count too.
    pending, old = _remainder(p, residual) + cast(u, np.float32), cast(p, np.float32)
    new = xla.round_to(old + pending, p.dtype)
    units = (pending - (new - old)) * _unit(new, p.dtype)[1]
    return new - old, _to_int16(rounding.stochastic_floor(units, seed))


def with_master_weights(
    tx: optax.GradientTransformation, *, compact: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Runs `tx` on a float32 copy of 16-bit parameters, so that small steps add up.

    Each update does `master += u` and returns `round(master) - p`, which takes the parameters to
    the rounded master weights (Micikevicius et al., 2018, arXiv:1710.03740). The copy is made at
    the first update, so weights loaded after `init` are honoured; from then on it is the copy
    that counts. Chain nothing that scales updates after it.

    Args:
        tx: The whole optimizer. It sees float32 gradients and parameters.
        compact: Store only what each 16-bit parameter lacks of its master weight, in 2 bytes
            instead of 4. The parameters are then part of the master weights, so a change made to
            them from outside is kept.

    Examples:
        >>> tx = orx.with_master_weights(optax.sgd(1e-3))
        >>> w = jnp.array(1.0, jnp.bfloat16)  # 1 - 0.001 is 1 in bfloat16
        >>> state = tx.init(w)
        >>> for _ in range(100):
        ...     update, state = tx.update(jnp.ones_like(w), state, w)
        ...     w = optax.apply_updates(w, update)
        >>> print(f"{float(w):.2f}")
        0.90
    """
    checks.transformation("tx", tx)
    checks.switch("compact", compact)
    inner = optax.with_extra_args_support(tx)

    def init(params: optax.Params) -> _State:
        inner_state = inner.init(widen(params))
        if compact:
            residual = zeros(params, lambda _: np.int16)
            return CompactMasterWeightsState(inner_state, residual, rounding.init_count())
        return MasterWeightsState(inner_state, zeros(params, working_dtype), jnp.zeros((), bool))

    def update_plain(
        updates: optax.Updates, state: MasterWeightsState, params: optax.Params, **extra: object
    ) -> tuple[optax.Updates, MasterWeightsState]:
        def current(p: jax.Array, master: jax.Array) -> jax.Array:
            if not is_trained(p) or dtype_of(p) == master.dtype:
                return cast(p, master.dtype)
            return jnp.where(state.has_master, master, cast(p, master.dtype))

        weights = map_numeric(current, params, state.master_weights)
        leaves = Leaves(updates, params, rows=True)
        steps, inner_state = leaves.through(inner, state.inner_state, weights, extra)
        master, new = leaves.flatten(weights), {}
        for i in leaves.trained:
            new[i], master[i] = _step(steps[i], leaves.params[i], master[i])
        return leaves.updates(new), MasterWeightsState(
            inner_state, leaves.unflatten(master), jnp.ones_like(state.has_master)
        )

    def update_compact(
        updates: optax.Updates,
        state: CompactMasterWeightsState,
        params: optax.Params,
        **extra: object,
    ) -> tuple[optax.Updates, CompactMasterWeightsState]:
        weights = map_numeric(_with_residual, params, state.residual)
        leaves = Leaves(updates, params, rows=True)
        steps, inner_state = leaves.through(inner, state.inner_state, weights, extra)
        count, residual, new = state.rounding_count + 1, leaves.flatten(state.residual), {}
        seeds = rounding.seeds("master", count, leaves)
        for i in leaves.trained:
            new[i], residual[i] = _compact_step(steps[i], leaves.params[i], residual[i], seeds[i])
        return leaves.updates(new), CompactMasterWeightsState(
            inner_state, leaves.unflatten(residual), count
        )

    def update(
        updates: optax.Updates, state: _State, params: optax.Params = None, **extra_args: object
    ) -> tuple[optax.Updates, _State]:
        checks.has_params("with_master_weights", params)
        expected = CompactMasterWeightsState if compact else MasterWeightsState
        checks.state_class("with_master_weights", state, expected)
        if isinstance(state, CompactMasterWeightsState):
            return update_compact(updates, state, params, **extra_args)
        return update_plain(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(init, update)
