"""Marian's exponential smoothing of the parameters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ranger._core import checks, schema
from optax_ranger._core.leaves import (
    Leaves,
    cast,
    is_trained,
    per_leaf,
    real_dtype,
    widen,
    widest_float,
)


@schema.state(
    "smoothing",
    smoothed=schema.weights("smoothed", valid_if="smoothed_count"),
    smoothed_count=schema.PROGRESS,
)
class SmoothParamsState(NamedTuple):
    """The state of `smooth_params`."""

    smoothed: Any
    smoothed_count: jax.Array


@per_leaf()
def _leaf(u: Any, p: Any, average: Any, first: Any, weight: Any) -> jax.Array:
    p, u = cast(p, average.dtype), cast(u, average.dtype)
    average = jnp.where(first, p, average)
    return average + cast(cast(weight, real_dtype(p.dtype)), p.dtype) * ((p - average) + u)


def smooth_params(rate: jax.typing.ArrayLike = 1e-4) -> optax.GradientTransformationExtraArgs:
    """Keeps a running average of the parameters, which `smoothed_params` reads.

    After update n, `avg += max(rate, 9/(n + 9))·(p - avg)`, starting from the weights before the
    first update. This is Marian's `exponential-smoothing` (Junczys-Dowmunt et al., 2018,
    arXiv:1804.00344). It changes no update, and goes last in a chain, also after lookahead.

    Args:
        rate: The weight of the newest parameters, once the run is under way.

    Examples:
        >>> tx = optax.chain(orx.radam(1.0), orx.smooth_params(1e-4))
        >>> w = jnp.array(2.0)
        >>> update, state = tx.update(jnp.array(1.0), tx.init(w), w)
        >>> print(f"{w + update:.1f} {orx.smoothed_params(state):.1f}")
        1.0 1.1
    """
    checks.hyperparameter("rate", rate, least=0, most=1)

    def init(params: Any) -> SmoothParamsState:
        # A copy, since the same buffer cannot be donated as both parameters and state.
        average = jax.tree.map(lambda p: jnp.array(p, copy=True), widen(params))
        return SmoothParamsState(average, jnp.zeros((), jnp.int32))

    def update(
        updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, SmoothParamsState]:
        checks.has_params("smooth_params", params)
        leaves = Leaves(updates, params)
        count = optax.safe_increment(state.smoothed_count)
        weight = jnp.maximum(cast(rate, widest_float()), 9 / (cast(count, widest_float()) + 9))
        average = leaves.of(state.smoothed)
        first = state.smoothed_count == 0
        for i in leaves.trained:
            average[i] = _leaf(leaves.gradients[i], leaves.params[i], average[i], first, weight)

        def follow(p: Any, old: Any) -> jax.Array:
            return _leaf(0, p, old, first, weight) if is_trained(p) else cast(p, old.dtype)

        for i in leaves.others():  # Frozen leaves too may have been loaded after init.
            average[i] = jax.tree.map(follow, leaves.params[i], average[i])
        unchanged = leaves.updates({i: leaves.gradients[i] for i in leaves.trained})
        return unchanged, SmoothParamsState(leaves.tree(average), count)

    return optax.GradientTransformationExtraArgs(init, update)
