"""Euclidean norms that neither overflow nor underflow, in one pass over the data.

Squares leave float32's range for values above 2e19 or below 1e-19. So, after Blue (1978), we
sum them twice, scaled up and scaled down by powers of two, and use the first sum unless it
overflowed. That is right from about 1e-30 to 1e38.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from optax_ranger._core import xla
from optax_ranger._core.leaves import DType, cast, real_dtype
from optax_ranger._transforms.moments import sqrt, squared_magnitude

_Tree = TypeVar("_Tree")
_Scalars = TypeVar("_Scalars")


class Squares(NamedTuple):
    """A sum of squares at both scales."""

    scaled_up: jax.Array
    scaled_down: jax.Array

    def is_zero(self) -> jax.Array:
        """Whether the norm is 0."""
        return self.scaled_up == 0

    def norm(self) -> jax.Array:
        """The norm, from whichever sum is in range."""
        up, down = _scales(self.scaled_up.dtype)
        fits = self.scaled_up < jnp.inf
        root = sqrt(jnp.where(fits, self.scaled_up, self.scaled_down))
        return root * jnp.where(fits, cast(1 / up, root.dtype), 1 / down)


def _scales(dtype: DType) -> tuple[float, float]:
    return (2.0**400, 2.0**-512) if dtype == jnp.float64 else (2.0**40, 2.0**-64)


def _square(x: jax.Array, scale: jax.Array) -> jax.Array:
    return squared_magnitude(x * cast(scale, x.dtype))


def squares(
    f: Callable[[_Tree, _Scalars], Sequence[jax.Array]],
    arrays: _Tree,
    scalars: _Scalars,
    axes: tuple[int, ...],
    true: jax.Array,
) -> list[Squares]:
    """The sum of `|x|²` over `axes` for each `x` of `f(arrays, scalars)`, which is elementwise.

    `true` is from `xla.runtime_true`.
    """
    dtype = real_dtype(jax.eval_shape(f, arrays, scalars)[0].dtype)
    up, down = (cast(true, dtype) * scale for scale in _scales(dtype))
    sums = xla.sum_squares(_square, f, arrays, scalars, (up, down), axes, true)
    return [Squares(*pair) for pair in sums]
