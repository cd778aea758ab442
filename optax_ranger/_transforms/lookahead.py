"""Lookahead on plain parameters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ranger._core import checks, schema
from optax_ranger._core.leaves import (
    Leaves,
    cast,
    dtype_of,
    per_leaf,
    widen,
    working_dtype,
    zeros,
)
from optax_ranger._state.reset import reset_if
from optax_ranger._transforms.master import check_outermost


@schema.state(
    "lookahead",
    fast_state=schema.INNER,
    slow_snapshot=schema.weights("slow", valid_if="since_sync"),
    since_sync=schema.PROGRESS,
)
class LookaheadState(NamedTuple):
    """The state of `lookahead`. While `since_sync` is 0, the slow weights are the parameters."""

    fast_state: Any
    slow_snapshot: Any
    since_sync: jax.Array


@per_leaf()
def _leaf(u: Any, p: Any, snapshot: Any, first: Any, sync: Any, step_size: Any) -> tuple[Any, Any]:
    # Snapshot now, not at the sync: XLA then needs no copy.
    snapshot = jnp.where(first, cast(p, snapshot.dtype), snapshot)
    dtype = working_dtype(p)
    u, step_size = cast(u, dtype), cast(step_size, dtype)
    back = cast(snapshot, dtype) - cast(p, dtype)
    return jnp.where(sync, step_size * u + (1 - step_size) * back, u), snapshot


def lookahead(
    fast_optimizer: optax.GradientTransformation,
    sync_period: jax.typing.ArrayLike = 6,
    slow_step_size: jax.typing.ArrayLike = 0.5,
    reset_state: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Lookahead around any optimizer, with the slow weights in the optimizer's state.

    Every `sync_period` updates, `slow += slow_step_size·(p - slow)` and then `p = slow`
    (Zhang et al., 2019, arXiv:1907.08610). Unlike Optax's, it takes plain parameters, so it fits
    wherever another optimizer does. Evaluate `slow_params(state, params)`. It must be the last
    stage of a chain: scaling its updates would spoil the sync.

    Args:
        fast_optimizer: The optimizer of the fast weights, with its learning rate.
        sync_period: Updates from one sync to the next.
        slow_step_size: How far the slow weights move toward the fast ones, from 0 to 1.
        reset_state: Reset the fast optimizer's moments at each sync. Schedules, progress, the
            decay scale and the monitor go on.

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
    fast = optax.with_extra_args_support(fast_optimizer)

    def init(params: Any) -> LookaheadState:
        fast_state = fast.init(widen(params))
        check_outermost("lookahead", fast_state, params)
        return LookaheadState(fast_state, zeros(params, dtype_of), jnp.zeros((), jnp.int32))

    def update(
        updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, LookaheadState]:
        checks.has_params("lookahead", params)
        leaves = Leaves(updates, params, rows=True)
        steps, fast_state = leaves.through(fast, state.fast_state, params, extra_args)
        first = state.since_sync == 0
        sync = state.since_sync >= cast(sync_period, jnp.int32) - 1
        snapshot = leaves.of(state.slow_snapshot)
        new = {}
        for i in leaves.trained:
            new[i], snapshot[i] = _leaf(
                steps[i], leaves.params[i], snapshot[i], first, sync, slow_step_size
            )
        for i in leaves.others():  # A frozen leaf has slow weights too: itself.
            snapshot[i] = jax.tree.map(
                lambda p, s: jnp.where(first, cast(p, s.dtype), s), leaves.params[i], snapshot[i]
            )
        if reset_state:
            synced = [p + new[i] if i in new else p for i, p in enumerate(widen(leaves.params))]
            fast_state = reset_if(sync, fast_state, fast.init(leaves.tree(synced)))
        since_sync = jnp.where(sync, 0, state.since_sync + 1)
        return leaves.updates(new), LookaheadState(fast_state, leaves.tree(snapshot), since_sync)

    return optax.GradientTransformationExtraArgs(init, update)
