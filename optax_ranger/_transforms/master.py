"""float32 master weights for 16-bit parameters."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ranger._core import checks, schema, xla
from optax_ranger._core.leaves import (
    DType,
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
from optax_ranger._transforms import residuals, rounding
from optax_ranger._transforms.scaling import handling, probes, table
from optax_ranger._transforms.scaling.handling import Handling
from optax_ranger._transforms.scaling.states import ProbedState


def _is_narrow(p: object) -> bool:
    return is_trained(p) and working_dtype(p) != dtype_of(p)


def _eps(dtype: DType) -> float:
    return float(jnp.finfo(dtype).eps)  # type: ignore[no-untyped-call]


@per_leaf()
def _current(p: jax.Array, master: jax.Array, tolerance: jax.Array, void: jax.Array) -> jax.Array:
    """The master weights, but the parameters if `void`, and where something else has moved them."""
    wide = cast(p, master.dtype)
    if not _is_narrow(p):
        return wide
    distance = jnp.abs(xla.round_to(master, p.dtype) - wide)
    return jnp.where(distance <= jnp.where(void, -1, cast(tolerance, master.dtype)), master, wide)


def _master_weights(master: jax.Array, at: schema.Context) -> jax.Array:
    p = jnp.asarray(at.param)
    if not _is_narrow(p):
        return cast(p, master.dtype)
    reading = probes.reading_at(at)
    how = Handling.of(reading)
    # A state without probes has no note of its longest move, so the largest weight bounds that.
    bound = 2 * _eps(p.dtype) * jnp.max(jnp.abs(cast(p, master.dtype)), initial=0)
    return _current(p, master, jnp.where(reading.is_blank, bound, how.tolerance), how.is_hidden)


@schema.state(
    "master",
    inner_state=schema.INNER,
    master_weights=schema.weights("master", valid_if="has_master").encoded(
        schema.Codec(
            _master_weights, lambda x, at: cast(x, at.dtype), needs_param=True, stores_weights=True
        )
    ),
    has_master=schema.PROGRESS,
    probes=schema.PROBES,
)
class MasterWeightsState(ProbedState):
    """The state of `with_master_weights`. Until `has_master`, the parameters stand in."""

    inner_state: optax.OptState
    master_weights: optax.Params
    has_master: jax.Array
    probes: jax.Array


def _with_residual(p: jax.Array, residual: jax.Array, void: jax.Array | bool) -> jax.Array:
    if not _is_narrow(p):
        return p
    return xla.shareable(cast(p, np.float32) + residuals.decode(p, jnp.where(void, 0, residual)))


def _decode(residual: jax.Array, at: schema.Context) -> jax.Array:
    p = jnp.asarray(at.param)
    if not _is_narrow(p):
        return p
    return _with_residual(p, residual, Handling.of(probes.reading_at(at)).is_hidden)


def _encode(master: jax.Array, at: schema.Context) -> jax.Array:
    if not _is_narrow(at.param):
        return jnp.zeros_like(master, at.dtype)
    p = cast(at.param, np.float32)
    return residuals.encode(master - p, p, dtype_of(at.param))


@schema.state(
    "master",
    inner_state=schema.INNER,
    residual=schema.weights("master")
    .named("master_weights")
    .encoded(schema.Codec(_decode, _encode, needs_param=True)),
    rounding_count=schema.PROGRESS,
    probes=schema.PROBES,
)
class CompactMasterWeightsState(ProbedState):
    """The state of `with_master_weights(compact=True)`."""

    inner_state: optax.OptState
    residual: optax.Params  # master weight minus parameter, coded by `residuals`
    rounding_count: jax.Array
    probes: jax.Array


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


def _plus(x: jax.Array, u: jax.Array, factor: jax.Array) -> jax.Array:
    """`x + factor·u`. For a factor of 1 it is compiled, and so rounded, exactly as `x + u` is."""
    plain = x + cast(u, x.dtype)
    return jnp.where(factor == 1, plain, x + cast(factor, x.dtype) * (plain - x))


@per_leaf()
def _step(
    u: jax.Array, p: jax.Array, master: jax.Array, how: Handling
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The update, the master weights, and the longest move."""
    if not _is_narrow(p):
        return u, master + cast(u, master.dtype), jnp.zeros(())
    master = _plus(master, u, how.factor)
    aim = xla.round_to(master, p.dtype)
    move, rest = xla.shareable(aim - cast(p, master.dtype)), master - aim
    lengths = jax.lax.bitcast_convert_type(jnp.atleast_1d(jnp.abs(move)), np.int32)
    longest = xla.largest_along(lengths, lengths.ndim - 1).max(initial=0)
    return how.update(move, rest), master, rounding.from_bits(longest)


@per_leaf()
def _compact_step(
    u: jax.Array, p: jax.Array, residual: jax.Array, seed: jax.Array, how: Handling
) -> xla.Pair:
    if not _is_narrow(p):
        return u, residual
    # The small terms are added first, so that steps below float32's last place count too.
    factor, old = cast(how.factor, np.float32), cast(p, np.float32)
    carried = residuals.decode(p, jnp.where(how.starts_over, 0, residual))
    pending = xla.shareable(carried + factor * cast(u, np.float32))
    # Each of the parameter and its residual needs the other's old value, so one must be kept apart.
    new = cast(xla.stored(cast(xla.round_to(old + pending, p.dtype), p.dtype)), np.float32)
    move = xla.shareable(new - old)
    residual = xla.stored(residuals.encode(pending - move, new, p.dtype, seed))
    return how.update(move, residuals.decode(cast(new, p.dtype), residual)), residual


def with_master_weights(
    tx: optax.GradientTransformation, *, compact: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Runs `tx` on a float32 copy of 16-bit parameters, so that small steps add up.

    Each update does `master += u` and returns `round(master) - p`, which takes the parameters to
    the rounded master weights (Micikevicius et al., 2018, arXiv:1710.03740). A parameter that is
    loaded, pruned or clamped between updates replaces its master weight. Later stages of a chain
    may scale the updates: their factor is measured for each leaf, and applied to `u`.

    Args:
        tx: The whole optimizer. It sees float32 gradients and parameters.
        compact: Store only what each 16-bit parameter lacks of its master weight, in 2 bytes
            instead of 4.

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
            return CompactMasterWeightsState(
                inner_state, residual, rounding.init_count(), table.init(residual)
            )
        master = zeros(params, working_dtype)
        return MasterWeightsState(inner_state, master, jnp.zeros((), bool), table.init(master))

    def update_plain(
        updates: optax.Updates, state: MasterWeightsState, params: optax.Params, **extra: object
    ) -> tuple[optax.Updates, MasterWeightsState]:
        leaves, has_master = Leaves(updates, params, rows=True), jnp.asarray(state.has_master)
        probed = probes.Probes(state.probes, leaves, state.master_weights, handling.MEMORY)
        how = handling.by_leaf(probed)
        master, new, errors = leaves.flatten(state.master_weights), {}, []
        for i in leaves.others():
            master[i] = map_numeric(
                lambda p, x: _current(p, x, jnp.zeros(()), ~has_master), leaves.params[i], master[i]
            )
        for i in leaves.trained:
            void = how[i].starts_over | ~has_master
            master[i] = _current(leaves.params[i], master[i], how[i].tolerance, void)
        steps, inner_state = leaves.through(
            inner, probed.tell(state.inner_state), leaves.unflatten(master), extra
        )
        for i in leaves.trained:
            u, master[i], longest = _step(steps[i], leaves.params[i], master[i], how[i])
            errors.append(_eps(leaves.update_dtype(i)) * probed.largest(longest))
            new[i] = probed.passing(i, u, errors[-1])
        return leaves.updates(new), MasterWeightsState(
            inner_state, leaves.unflatten(master), jnp.ones_like(has_master), probed.stored(errors)
        )

    def update_compact(
        updates: optax.Updates,
        state: CompactMasterWeightsState,
        params: optax.Params,
        **extra: object,
    ) -> tuple[optax.Updates, CompactMasterWeightsState]:
        leaves = Leaves(updates, params, rows=True)
        probed = probes.Probes(state.probes, leaves, state.residual, handling.MEMORY)
        how = handling.by_leaf(probed)
        count, residual, new = state.rounding_count + 1, leaves.flatten(state.residual), {}
        seen = [
            map_numeric(
                functools.partial(_with_residual, void=i in how and how[i].starts_over), p, x
            )
            for i, (p, x) in enumerate(zip(leaves.params, residual, strict=True))
        ]
        steps, inner_state = leaves.through(
            inner, probed.tell(state.inner_state), leaves.unflatten(seen), extra
        )
        seeds = rounding.seeds("master", count, leaves)
        for i in leaves.trained:
            u, residual[i] = _compact_step(
                steps[i], leaves.params[i], residual[i], seeds[i], how[i]
            )
            new[i] = probed.passing(i, u)
        return leaves.updates(new), CompactMasterWeightsState(
            inner_state, leaves.unflatten(residual), count, probed.stored()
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
