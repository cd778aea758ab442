"""Euclidean norms that neither overflow nor underflow, in one pass over the data.

Squares leave float32's range for values above 2e19 or below 1e-19. So, after Blue (1978), we
sum them twice, scaled up and scaled down by powers of two, and use the first sum unless it
overflowed. That is right from about 1e-30 to 1e38.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_ranger._core.leaves import cast, real_dtype
from optax_ranger._transforms.moments import sqrt, squared_magnitude

_FOLD = 16
_FOLD_FROM_SIZE = 2**16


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


def _scales(dtype: Any) -> tuple[float, float]:
    return (2.0**400, 2.0**-512) if dtype == jnp.float64 else (2.0**40, 2.0**-64)


def most_shards(operands: Sequence[jax.Array]) -> int:
    """A multiple of the number of shards along any axis of the operands."""
    meshes = (jax.typeof(x).sharding.mesh for x in operands)
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None:  # jit's in_shardings may still split them.
        return jax.device_count()
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def _fold_axis(shape: tuple[int, ...], axes: tuple[int, ...], devices: int) -> int | None:
    """An axis whose every possible shard splits into `_FOLD` equal parts."""
    if math.prod(shape) < _FOLD_FROM_SIZE:
        return None
    return next((axis for axis in axes if shape[axis] % (_FOLD * devices) == 0), None)


def _parts(x: jax.Array, axis: int, devices: int) -> list[jax.Array]:
    """`x` in `_FOLD` parts, each of which takes an equal share from every device."""
    split = x.reshape(*x.shape[:axis], devices, _FOLD, -1, *x.shape[axis + 1 :])
    parts = [jax.lax.index_in_dim(split, i, axis + 1, keepdims=False) for i in range(_FOLD)]
    return [part.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :]) for part in parts]


def _hypot(parts: list[jax.Array]) -> jax.Array:
    """The norm across `parts`, element by element."""
    parts = [jnp.abs(part) for part in parts]
    dtype = parts[0].dtype
    up, down = _scales(dtype)
    # Scale down only what would overflow scaled up: anything near 1 would underflow.
    large = functools.reduce(jnp.maximum, parts) > math.sqrt(jnp.finfo(dtype).max) / up / _FOLD
    scale = jnp.where(large, cast(down, dtype), up)
    total = functools.reduce(jnp.add, [jnp.square(part * scale) for part in parts])
    return sqrt(total) * jnp.where(large, cast(1 / down, dtype), 1 / up)


def squares(
    f: Callable[..., jax.Array], operands: Sequence[jax.Array], axes: tuple[int, ...], one: Any
) -> Squares:
    """The sums of `|f(*operands)|²` over `axes`, for an elementwise `f`.

    `one` is 1, but not a constant to XLA, which would pull constant scales out of the squares.
    """

    def terms(x: jax.Array) -> list[jax.Array]:
        dtype = real_dtype(x.dtype)
        scales = [cast(cast(one, dtype) * scale, x.dtype) for scale in _scales(dtype)]
        return [squared_magnitude(x * scale) for scale in scales]

    def total(x: jax.Array) -> Squares:
        return Squares(*(jnp.sum(term, axes) for term in terms(x)))

    def plain(*operands: jax.Array) -> Squares:
        return total(f(*operands))

    # XLA's CPU backend writes out whatever it sums. Folding first, in one vectorized loop with
    # `f` inside it, leaves a sixteenth as much to write.
    def folded(*operands: jax.Array) -> Squares:
        devices = most_shards(operands)
        axis = _fold_axis(operands[0].shape, axes, devices)
        if axis is None:
            return plain(*operands)
        parts = zip(*(_parts(x, axis, devices) for x in operands), strict=True)
        return total(_hypot([f(*part) for part in parts]))

    # A GPU kernel updates the moments in place only if they feed a single sum. One complex sum
    # holds both of ours, and unlike a reduce of two operands it needs no all-gather.
    def paired(*operands: jax.Array) -> Squares:
        both = jnp.sum(jax.lax.complex(*terms(f(*operands))), axes)
        return Squares(both.real, both.imag)

    return jax.lax.platform_dependent(*operands, cpu=folded, cuda=paired, default=plain)
