"""Reading a few elements of a leaf, and choosing those that show a factor best.

An element's number runs along the leaf's diagonals, so that any `max(rows, columns)` numbers in a
row meet every row and every column. A short search thus finds the few rows of an embedding that
have a gradient. Numbers past the last element start again from the first.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from optax_ranger._core import xla

COUNT = 8
_NUMBERS = 2**24  # float32 holds them exactly
_PLACE_BITS = 11
_FEWEST_SEARCHED, _MOST_SEARCHED = 256, COUNT << _PLACE_BITS


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    return min(rows, _NUMBERS), min(columns, _NUMBERS)


def _gather(x: jax.Array, index: list[jax.Array]) -> jax.Array:
    """`x[*index]`. Indexing would concatenate the indices, which XLA's CPU backend then stores."""
    shape, axes = (*index[0].shape, x.ndim), tuple(range(x.ndim))
    axis = jax.lax.broadcasted_iota(np.int32, shape, len(shape) - 1)
    starts = sum(jnp.where(axis == i, along[..., None], 0) for i, along in enumerate(index))
    layout = jax.lax.GatherDimensionNumbers((), collapsed_slice_dims=axes, start_index_map=axes)
    return jax.lax.gather(x, starts, layout, (1,) * x.ndim, mode="promise_in_bounds")


def read(x: jax.Array, numbers: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """The real parts of these elements. Of a sharded `x`, only they leave their devices."""
    x = jax.lax.stop_gradient(x)
    if not x.ndim or not x.size:
        return jnp.broadcast_to(x.sum().real.astype(dtype), numbers.shape)
    rows, columns = _as_matrix(x.shape)
    numbers = numbers.astype(np.uint32)  # A signed remainder takes seven operations.
    diagonal = jax.lax.div(numbers, np.uint32(min(math.lcm(rows, columns), _NUMBERS)))
    index = [jax.lax.rem(numbers + diagonal, np.uint32(columns))]
    for size in reversed(x.shape[:-1]):
        index.insert(0, jax.lax.rem(numbers, np.uint32(size)))
        numbers = jax.lax.div(numbers, np.uint32(size))
    sharding = jax.typeof(x).sharding
    if sharding.mesh.explicit_axes:
        everywhere = sharding.update(spec=PartitionSpec())
        found = x.at[tuple(index)].get(mode="promise_in_bounds", out_sharding=everywhere)
    else:
        found = _gather(x, index)
    return found.real.astype(dtype)


def search(
    gradient: jax.Array, param: jax.Array, held: jax.Array, keep: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The numbers of elements with a large gradient for their size, and how good the best is.

    Where `keep` holds they are those `held`, and the search reads one element over and over, which
    costs no memory traffic. Otherwise it goes on from them, so that in time it sees all rows.
    """
    size, reach = min(param.size or 1, _NUMBERS), max(_as_matrix(param.shape))
    rounds = math.ceil(min(size, max(reach, _FEWEST_SEARCHED), _MOST_SEARCHED) / COUNT)
    stride = math.ceil(reach / (rounds * COUNT))

    def number(place: jax.Array) -> jax.Array:
        steps = place * COUNT + jax.lax.broadcasted_iota(np.int32, place.shape, place.ndim - 1)
        return (held[0] + 1 + stride * steps) & (_NUMBERS - 1)

    places = jax.lax.broadcasted_iota(np.int32, (rounds, COUNT), 0)
    numbers = jnp.where(keep, 0, number(places))
    g, p = (jnp.abs(read(x, numbers, np.float32)) for x in (gradient, param))
    # An element that is exactly zero may be held there, so it is the last resort.
    score = g / jnp.where(p > 0, p, 1e20)
    # With its place in the last bits of each score, one plain maximum does for an argmax.
    bits = jax.lax.bitcast_convert_type(score, np.int32) >> _PLACE_BITS << _PLACE_BITS
    best = xla.largest_along(bits & 0x7FFFFFFF | places, 0)
    return xla.stored(jnp.where(keep, held, number(best & (2**_PLACE_BITS - 1)))), best.max()
