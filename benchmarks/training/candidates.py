"""Descendants of lookahead and LAMB that the library does not offer, written for the comparison."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax


class AveragedState(NamedTuple):
    """`slow` holds the weights to evaluate."""

    inner: optax.OptState
    count: jax.Array
    slow: optax.Params
    other: optax.Params


def slow_nesterov(tx, sync_period, slow_step_size, slow_momentum):
    """Lookahead whose slow step has Nesterov momentum (DiLoCo; SNOO, arXiv:2510.15830)."""

    def init(params):
        copy, zeros = jax.tree.map(jnp.copy, params), optax.tree.zeros_like(params)
        return AveragedState(tx.init(params), jnp.int32(0), copy, zeros)

    def update(grads, state, params):
        updates, inner = tx.update(grads, state.inner, params)

        def sync():
            moved = optax.tree.sub(optax.apply_updates(params, updates), state.slow)
            momentum = optax.tree.add_scale(moved, slow_momentum, state.other)
            step = optax.tree.add_scale(moved, slow_momentum, momentum)
            slow = optax.tree.add_scale(state.slow, slow_step_size, step)
            return optax.tree.sub(slow, params), slow, momentum

        count = state.count + 1
        updates, *kept = jax.lax.cond(
            count % sync_period == 0, sync, lambda: (updates, state.slow, state.other)
        )
        return updates, AveragedState(inner, count, *kept)

    return optax.GradientTransformation(init, update)


def primal_averaging(tx, mu_x, mu_y):
    """Generalized primal averaging: `tx` moves z, x follows z, and the parameters lie between."""

    def init(params):
        x, z = (jax.tree.map(jnp.copy, params) for _ in range(2))
        return AveragedState(tx.init(params), jnp.int32(0), x, z)

    def update(grads, state, params):
        updates, inner = tx.update(grads, state.inner, params)
        z = optax.apply_updates(state.other, updates)
        x = optax.incremental_update(z, state.slow, 1 - mu_x)
        y = optax.incremental_update(z, x, 1 - mu_y)
        return optax.tree.sub(y, params), AveragedState(inner, state.count + 1, x, z)

    return optax.GradientTransformation(init, update)
