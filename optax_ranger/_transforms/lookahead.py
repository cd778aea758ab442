"""Lookahead on plain parameters."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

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
from optax_ranger._state.reset import reset_if
from optax_ranger._transforms import rounding
from optax_ranger._transforms.master import check_outermost
from optax_ranger._transforms.scaling import preview, probes, table
from optax_ranger._transforms.scaling.factor import Factor
from optax_ranger._transforms.scaling.states import ProbedState

_SLOW = schema.weights("slow", valid_if="since_sync")


@schema.state(
    "lookahead",
    fast_state=schema.INNER,
    slow_snapshot=_SLOW,
    since_sync=schema.PROGRESS,
    probes=schema.PROBES,
)
class LookaheadState(ProbedState):
    """The state of `lookahead`. While `since_sync` is 0, the slow weights are the parameters."""

    fast_state: optax.OptState
    slow_snapshot: optax.Params
    since_sync: jax.Array
    probes: jax.Array


def _counted(reading: probes.Reading) -> tuple[jax.Array, jax.Array]:
    """By how much to correct a displacement, and the sum of the factors of its steps after that.

    Its last step was counted with a factor that may have changed since, and is taken to be like
    the others.
    """
    assumed = reading.note
    real = assumed + (reading.now.applied - reading.before.applied)
    stays = (assumed == 0) | (real == assumed)
    return jnp.where(stays, 1, real / jnp.where(stays, 1, assumed)), jnp.where(stays, assumed, real)


def _slow_weights(displacement: jax.Array, at: schema.Context) -> jax.Array:
    if not is_trained(displacement):
        return cast(at.param, displacement.dtype)
    dtype, (correction, _) = working_dtype(displacement), _counted(probes.reading_at(at))
    return cast(at.param, dtype) - cast(correction, dtype) * cast(displacement, dtype)


def _displacement(slow: jax.Array, at: schema.Context) -> jax.Array:
    if not is_trained(slow):
        return jnp.zeros_like(slow, at.dtype)
    dtype = working_dtype(slow)
    return cast(cast(at.param, dtype) - cast(slow, dtype), at.dtype)


@schema.state(
    "lookahead",
    fast_state=schema.INNER,
    displacement=_SLOW.named("slow_snapshot").encoded(
        schema.Codec(_slow_weights, _displacement, needs_param=True)
    ),
    since_sync=schema.PROGRESS,
    rounding_count=schema.PROGRESS,
    probes=schema.PROBES,
)
class CompactLookaheadState(ProbedState):
    """The state of `lookahead(compact=True)`."""

    fast_state: optax.OptState
    displacement: optax.Params  # the parameters minus the slow weights, unless `since_sync` is 0
    since_sync: jax.Array
    rounding_count: jax.Array
    probes: jax.Array


_State = LookaheadState | CompactLookaheadState


class _Window(NamedTuple):
    """Where an update stands between two syncs."""

    is_first: jax.Array
    is_last: jax.Array
    slow_step_size: ArrayLike
    period: ArrayLike

    def update(self, u: jax.Array, to_slow: jax.Array, gain: jax.Array) -> jax.Array:
        """The fast step `u`, or at a sync the step to `slow + slow_step_size·(p + u - slow)`."""
        size = cast(self.slow_step_size, u.dtype)
        return jnp.where(self.is_last, size * u + ((1 - size) * cast(gain, u.dtype)) * to_slow, u)

    def snapshot(self, p: jax.Array, old: jax.Array) -> jax.Array:
        """The slow weights. They are copied after a sync, not at it: XLA then works in place."""
        return jnp.where(self.is_first, cast(p, old.dtype), old)

    def after(self, earlier: jax.Array) -> "_Window":
        """This window, for a step that must wait for `earlier`."""
        return self._replace(is_first=xla.after(earlier, self.is_first))


def _gains(factor: Factor) -> jax.Array:
    """What makes up for the later stages in the way back to the slow weights."""
    unscaled = jnp.sign(factor.value) * jnp.maximum(factor.peak, 1)
    return 1 / jnp.where(factor.is_doubtful, unscaled, factor.divisor)


@per_leaf()
def _step(
    u: jax.Array, p: jax.Array, slow: jax.Array, window: _Window, gain: jax.Array
) -> xla.Pair:
    dtype, slow = working_dtype(p), window.snapshot(p, slow)
    to_slow = cast(slow, dtype) - cast(p, dtype)
    return window.update(cast(u, dtype), to_slow, gain), slow


@per_leaf("update_dtype")
def _compact_step(
    u: jax.Array,
    p: jax.Array,
    old: jax.Array,
    window: _Window,
    scalars: jax.Array,
    seed: jax.Array,
    update_dtype: DType,
) -> xla.Pair:
    dtype = working_dtype(p)
    u, start, (gain, factor, correction) = cast(u, dtype), cast(p, dtype), cast(scalars, dtype)
    # The parameter moves by what is left of `u` after rounding, which may be nothing.
    emitted = u if update_dtype.itemsize > 2 else xla.round_to(u, update_dtype)
    if p.dtype == dtype:
        moved = factor * (start + emitted - start)
    else:
        moved = xla.shareable(xla.round_to(start + factor * emitted, p.dtype) - start)
    new = jnp.where(window.is_first, 0, correction * cast(old, dtype)) + moved
    if old.dtype == jnp.bfloat16:
        new = rounding.stochastic_bfloat16(new, seed)
    # In float32, this is within half a last place of `moved`, and a CPU would store the latter.
    last = factor * u if p.dtype == dtype else moved
    return window.update(u, last - cast(new, dtype), gain), new


def _snapshots(
    fast: optax.GradientTransformationExtraArgs,
    leaves: Leaves,
    state: LookaheadState,
    window: _Window,
    extra: Mapping[str, object],
) -> tuple[dict[int, jax.Array], LookaheadState]:
    probed = probes.Probes(state.probes, leaves, state.slow_snapshot, window.period)
    gains, slow = probed.by_leaf(_gains(probed.reading.now)), leaves.flatten(state.slow_snapshot)

    def step(i: int, u: jax.Array, window: _Window) -> xla.Pair:
        return _step(u, leaves.params[i], slow[i], window, gains[i])

    trial = preview.steps(fast, state.fast_state, leaves, extra) or {}
    noted = {i: probed.note(i, step(i, u, window)[0]) for i, u in trial.items()}
    fast_state, new = preview.waiting(state.fast_state, leaves, noted), {}
    steps, fast_state = leaves.through(fast, fast_state, leaves.unflatten(leaves.params), extra)
    for i in leaves.trained:
        if i in noted:
            new[i], slow[i] = step(i, steps[i], window.after(noted[i]))
        else:
            emitted, slow[i] = step(i, steps[i], window)
            new[i] = probed.passing(i, emitted)
    for i in leaves.others():  # A frozen leaf has slow weights too: itself.
        slow[i] = map_numeric(window.snapshot, leaves.params[i], slow[i])
    return new, LookaheadState(
        fast_state, leaves.unflatten(slow), state.since_sync, probed.stored()
    )


def _displacements(
    fast: optax.GradientTransformationExtraArgs,
    leaves: Leaves,
    state: CompactLookaheadState,
    window: _Window,
    extra: Mapping[str, object],
) -> tuple[dict[int, jax.Array], CompactLookaheadState]:
    probed = probes.Probes(state.probes, leaves, state.displacement, window.period)
    factor, (correction, total) = probed.reading.now, _counted(probed.reading)
    scalars = probed.by_leaf(jnp.stack([_gains(factor), factor.applied, correction], 1))
    steps, fast_state = leaves.through(
        fast, state.fast_state, leaves.unflatten(leaves.params), extra
    )
    count, moves, new = state.rounding_count + 1, leaves.flatten(state.displacement), {}
    seeds = rounding.seeds("lookahead", count, leaves)
    for i in leaves.trained:
        emitted, moves[i] = _compact_step(
            steps[i],
            leaves.params[i],
            moves[i],
            window,
            scalars[i],
            seeds[i],
            leaves.update_dtype(i),
        )
        new[i] = probed.passing(i, emitted)
    for i in leaves.others():
        moves[i] = jax.tree.map(lambda x: window.snapshot(jnp.zeros_like(x), x), moves[i])
    stored = probed.stored(jnp.where(window.is_first, 0, total) + factor.applied)
    return new, CompactLookaheadState(
        fast_state, leaves.unflatten(moves), state.since_sync, count, stored
    )


def _displacement_dtype(p: jax.Array) -> DTypeLike:
    return jnp.bfloat16 if working_dtype(p) == np.float32 else dtype_of(p)


def lookahead(
    fast_optimizer: optax.GradientTransformation,
    sync_period: ArrayLike = 6,
    slow_step_size: ArrayLike = 0.5,
    reset_state: bool = False,
    *,
    compact: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Lookahead around any optimizer, with the slow weights in the optimizer's state.

    Every `sync_period` updates, `slow += slow_step_size·(p - slow)` and then `p = slow`
    (Zhang et al., 2019, arXiv:1907.08610). Unlike Optax's, it takes plain parameters, so it fits
    wherever another optimizer does. Evaluate `slow_params(state, params)`. Later stages of a
    chain may scale its updates: it measures their factor for each leaf, and allows for it.

    Args:
        fast_optimizer: The optimizer of the fast weights, with its learning rate.
        sync_period: Updates from one sync to the next.
        slow_step_size: How far the slow weights move toward the fast ones, from 0 to 1.
        reset_state: Reset the fast optimizer's moments at each sync. Schedules, progress, the
            decay scale and the monitor go on.
        compact: Store the distance from the slow weights in 2 bytes a parameter, in place of the
            slow weights themselves. The parameters must then change only through the updates:
            put any clipping or projection of them inside `fast_optimizer`, as its last stage.

    Examples:
        >>> tx = orx.lookahead(optax.sgd(0.1), sync_period=5)
        >>> w = jnp.array(2.0)
        >>> state = tx.init(w)
        >>> for _ in range(7):
        ...     update, state = tx.update(jnp.array(1.0), state, w)
        ...     w = optax.apply_updates(w, update)
        >>> print(f"{w:.2f} {orx.slow_params(state, w):.2f}")
        1.55 1.75
    """
    checks.transformation("fast_optimizer", fast_optimizer)
    checks.whole_number("sync_period", sync_period, least=1, below=2**31)
    checks.hyperparameter("slow_step_size", slow_step_size, least=0, most=1)
    checks.switch("compact", compact)
    fast = optax.with_extra_args_support(fast_optimizer)

    def init(params: optax.Params) -> _State:
        fast_state, since_sync = fast.init(widen(params)), jnp.zeros((), jnp.int32)
        check_outermost("lookahead", fast_state, params)
        if compact:
            displacement = zeros(params, _displacement_dtype)
            return CompactLookaheadState(
                fast_state,
                displacement,
                since_sync,
                rounding.init_count(),
                table.init(displacement),
            )
        slow = zeros(params, dtype_of)
        return LookaheadState(fast_state, slow, since_sync, table.init(slow))

    def update(
        updates: optax.Updates, state: _State, params: optax.Params = None, **extra_args: object
    ) -> tuple[optax.Updates, _State]:
        checks.has_params("lookahead", params)
        checks.state_class("lookahead", state, CompactLookaheadState if compact else LookaheadState)
        leaves = Leaves(updates, params, rows=True)
        sync = state.since_sync >= cast(sync_period, jnp.int32) - 1
        window = _Window(*xla.stored((state.since_sync == 0, sync)), slow_step_size, sync_period)
        if isinstance(state, CompactLookaheadState):
            new, state = _displacements(fast, leaves, state, window, extra_args)
        else:
            new, state = _snapshots(fast, leaves, state, window, extra_args)
        fast_state = state.fast_state
        if reset_state:
            synced = [p + new[i] if i in new else p for i, p in enumerate(widen(leaves.params))]
            fast_state = reset_if(sync, fast_state, fast.init(leaves.unflatten(synced)))
        since_sync = jnp.where(sync, 0, state.since_sync + 1)
        return leaves.updates(new), state._replace(fast_state=fast_state, since_sync=since_sync)

    return optax.GradientTransformationExtraArgs(init, update)
