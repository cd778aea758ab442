"""Lookahead's arithmetic for one leaf, in a window from one sync to the next."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_ranger._core import xla
from optax_ranger._core.leaves import DType, cast, per_leaf, working_dtype
from optax_ranger._transforms import rounding


class Kept(NamedTuple):
    """What the state holds for one leaf."""

    slow: jax.Array  # the slow weights, or the distance from them
    velocity: jax.Array | None  # None without slow momentum


class Window(NamedTuple):
    """Where an update stands between two syncs."""

    is_first: jax.Array
    is_last: jax.Array
    period: ArrayLike
    slow_step_size: ArrayLike
    slow_momentum: ArrayLike | None

    def update(
        self,
        u: jax.Array,
        to_slow: jax.Array,
        velocity: jax.Array | None,
        gain: jax.Array,
        factor: jax.Array,
    ) -> tuple[jax.Array, jax.Array | None]:
        """The fast step `u`, or at a sync the step to the next slow weights; and the velocity.

        Later stages will multiply the step by `factor`, and `gain` makes up for that.
        """
        size = cast(self.slow_step_size, u.dtype)
        jump = size * u + ((1 - size) * gain) * to_slow
        if velocity is not None:
            momentum = cast(self.slow_momentum, u.dtype)
            new = momentum * cast(velocity, u.dtype) + (factor * u - to_slow)
            velocity = jnp.where(self.is_last, cast(new, velocity.dtype), velocity)
            jump += (size * momentum * gain) * cast(velocity, u.dtype)
        return jnp.where(self.is_last, jump, u), velocity

    def snapshot(self, p: jax.Array, old: jax.Array) -> jax.Array:
        """The slow weights. They are copied after a sync, not at it: XLA then works in place."""
        return jnp.where(self.is_first, cast(p, old.dtype), old)


@per_leaf()
def step(
    u: jax.Array, p: jax.Array, kept: Kept, window: Window, scalars: jax.Array
) -> tuple[jax.Array, Kept]:
    """The update, where the slow weights are kept. `scalars` are the gain and the factor."""
    dtype, slow = working_dtype(p), window.snapshot(p, kept.slow)
    to_slow = cast(slow, dtype) - cast(p, dtype)
    update, velocity = window.update(cast(u, dtype), to_slow, kept.velocity, *cast(scalars, dtype))
    return update, Kept(slow, velocity)


@per_leaf("update_dtype")
def compact_step(
    u: jax.Array,
    p: jax.Array,
    kept: Kept,
    window: Window,
    scalars: jax.Array,
    seed: jax.Array,
    update_dtype: DType,
) -> tuple[jax.Array, Kept]:
    """The update, where the distance is kept. A third scalar corrects the old distance."""
    dtype = working_dtype(p)
    u, start, (gain, factor, correction) = cast(u, dtype), cast(p, dtype), cast(scalars, dtype)
    # The parameter moves by what is left of `u` after rounding, which may be nothing.
    emitted = u if update_dtype.itemsize > 2 else xla.round_to(u, update_dtype)
    if p.dtype == dtype:
        moved = factor * (start + emitted - start)
    else:
        moved = xla.shareable(xla.round_to(start + factor * emitted, p.dtype) - start)
    new = jnp.where(window.is_first, 0, correction * cast(kept.slow, dtype)) + moved
    if kept.slow.dtype == jnp.bfloat16:
        new = rounding.stochastic_bfloat16(new, seed)
    # In float32, this is within half a last place of `moved`, and a CPU would store the latter.
    last = factor * u if p.dtype == dtype else moved
    update, velocity = window.update(u, last - cast(new, dtype), kept.velocity, gain, factor)
    return update, Kept(new, velocity)
