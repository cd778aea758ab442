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
    Leaves,
    cast,
    dtype_of,
    is_trained,
    map_numeric,
    widen,
    working_dtype,
    zeros,
)
from optax_ranger._state.reset import reset_if
from optax_ranger._transforms import rounding, window
from optax_ranger._transforms.master import check_outermost
from optax_ranger._transforms.scaling import preview, probes, table
from optax_ranger._transforms.scaling.states import ProbedState
from optax_ranger._transforms.window import Kept, Window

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


@schema.state("slow momentum", inner_state=schema.INNER, slow_velocity=schema.MOMENT)
class SlowMomentumState(NamedTuple):
    """What a lookahead with `slow_momentum` holds as its `fast_state`."""

    inner_state: optax.OptState
    slow_velocity: optax.Params


_State = LookaheadState | CompactLookaheadState
_Result = tuple[dict[int, jax.Array], dict[int, Kept], _State]


def _snapshots(
    fast: optax.GradientTransformationExtraArgs,
    leaves: Leaves,
    state: LookaheadState,
    velocities: list[jax.Array | None],
    now: Window,
    extra: Mapping[str, object],
) -> _Result:
    probed = probes.Probes(state.probes, leaves, state.slow_snapshot, now.period)
    factor, slow = probed.reading.now, leaves.flatten(state.slow_snapshot)
    scalars = probed.by_leaf(jnp.stack([factor.gain, factor.applied], 1))

    def step(i: int, u: jax.Array, is_first: jax.Array) -> tuple[jax.Array, Kept]:
        own = Kept(slow[i], velocities[i])
        return window.step(u, leaves.params[i], own, now._replace(is_first=is_first), scalars[i])

    new, kept, fast_state = preview.through(
        fast, state.fast_state, leaves, extra, probed, step, now.is_first
    )
    for i in leaves.others():  # A frozen leaf has slow weights too: itself.
        kept[i] = Kept(map_numeric(now.snapshot, leaves.params[i], slow[i]), velocities[i])
    return new, kept, state._replace(fast_state=fast_state, probes=probed.stored())


def _displacements(
    fast: optax.GradientTransformationExtraArgs,
    leaves: Leaves,
    state: CompactLookaheadState,
    velocities: list[jax.Array | None],
    now: Window,
    extra: Mapping[str, object],
) -> _Result:
    probed = probes.Probes(state.probes, leaves, state.displacement, now.period)
    factor, (correction, total) = probed.reading.now, _counted(probed.reading)
    scalars = probed.by_leaf(jnp.stack([factor.gain, factor.applied, correction], 1))
    steps, fast_state = leaves.through(
        fast, state.fast_state, leaves.unflatten(leaves.params), extra
    )
    count, moves = state.rounding_count + 1, leaves.flatten(state.displacement)
    seeds, new, kept = rounding.seeds("lookahead", count, leaves), {}, {}
    for i in leaves.trained:
        own = Kept(moves[i], velocities[i])
        emitted, kept[i] = window.compact_step(
            steps[i], leaves.params[i], own, now, scalars[i], seeds[i], leaves.update_dtype(i)
        )
        new[i] = probed.passing(i, emitted)
    for i in leaves.others():
        still = jax.tree.map(lambda x: now.snapshot(jnp.zeros_like(x), x), moves[i])
        kept[i] = Kept(still, velocities[i])
    stored = probed.stored(jnp.where(now.is_first, 0, total) + factor.applied)
    return new, kept, state._replace(fast_state=fast_state, rounding_count=count, probes=stored)


def _displacement_dtype(p: jax.Array) -> DTypeLike:
    return jnp.bfloat16 if working_dtype(p) == np.float32 else dtype_of(p)


def lookahead(
    fast_optimizer: optax.GradientTransformation,
    sync_period: ArrayLike = 6,
    slow_step_size: ArrayLike = 0.5,
    reset_state: bool = False,
    *,
    slow_momentum: ArrayLike | None = None,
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
        slow_momentum: Nesterov's momentum `μ` on the slow step (DiLoCo; SNOO, arXiv:2510.15830).
            With `d = p - slow`, a sync does `b = μ·b + d` and `slow += slow_step_size·(μ·b + d)`.
            It takes as many bytes again as the slow weights, and none if it is None or 0.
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
    if slow_momentum is not None:
        checks.hyperparameter("slow_momentum", slow_momentum, least=0, below=1)
    checks.switch("compact", compact)
    # An array counts even if it is 0, since under jit that cannot be known.
    has_momentum = isinstance(slow_momentum, jax.Array) or bool(slow_momentum)
    fast = optax.with_extra_args_support(fast_optimizer)

    def init(params: optax.Params) -> _State:
        fast_state, since_sync = fast.init(widen(params)), jnp.zeros((), jnp.int32)
        check_outermost("lookahead", fast_state, params)
        if has_momentum:
            velocity = zeros(params, _displacement_dtype if compact else working_dtype)
            fast_state = SlowMomentumState(fast_state, velocity)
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
        fast_state, velocity = state.fast_state, None
        if has_momentum != isinstance(fast_state, SlowMomentumState):
            raise TypeError(
                f"This lookahead's state was made with{'out' * has_momentum} slow_momentum. "
                "Convert it with carry_over(state, tx.init(params))."
            )
        if has_momentum:
            fast_state, velocity = fast_state
        sync = state.since_sync >= cast(sync_period, jnp.int32) - 1
        is_first, is_last = xla.stored((state.since_sync == 0, sync))
        now = Window(is_first, is_last, sync_period, slow_step_size, slow_momentum)
        state, rest = state._replace(fast_state=fast_state), (leaves.flatten(velocity), now)
        if isinstance(state, CompactLookaheadState):
            new, kept, state = _displacements(fast, leaves, state, *rest, extra_args)
        else:
            new, kept, state = _snapshots(fast, leaves, state, *rest, extra_args)
        slow, velocity = (leaves.unflatten([kept[i][k] for i in sorted(kept)]) for k in range(2))
        fast_state = state.fast_state
        if reset_state:
            synced = [p + new[i] if i in new else p for i, p in enumerate(widen(leaves.params))]
            fast_state = reset_if(sync, fast_state, fast.init(leaves.unflatten(synced)))
        return leaves.updates(new), state._replace(
            fast_state=SlowMomentumState(fast_state, velocity) if has_momentum else fast_state,
            since_sync=jnp.where(sync, 0, state.since_sync + 1),
            **{"displacement" if compact else "slow_snapshot": slow},
        )

    return optax.GradientTransformationExtraArgs(init, update)
