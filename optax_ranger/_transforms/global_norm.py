"""The Euclidean norm of a whole tree, as `skip_spikes` and `with_diagnostics` take it."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp

from optax_ranger._core import xla
from optax_ranger._core.leaves import cast, working_dtype
from optax_ranger._transforms.moments import squared_magnitude


def _together(arrays: list[jax.Array]) -> list[jax.Array]:
    terms = list(map(squared_magnitude, arrays))
    if len(set(map(jax.typeof, terms))) == 1:
        return xla.sum_in_one_pass(terms, tuple(range(terms[0].ndim)))
    return [total for x in arrays for total in _together([x])]


def _directly(x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        return _directly(x.real) + _directly(x.imag)
    # XLA would share a plain x·x with the second moment's, and store it for the two readers.
    return -jnp.sum(x * -x)


@jax.jit
def squares(*arrays: jax.Array) -> list[jax.Array]:
    """`Σ|x|²` in float32 for each of one leaf's `arrays`, none of which is copied or stored."""
    wide = [cast(jax.lax.stop_gradient(x), working_dtype(x)) for x in arrays]
    found = jax.lax.platform_dependent(
        wide, cpu=_together, default=lambda wide: list(map(_directly, wide))
    )
    return [cast(total, jnp.float32) for total in found]


def split_over(x: jax.Array, state: jax.Array) -> tuple[str, ...]:
    """The axes of a `shard_map` along which `x` differs between devices that share `state`."""
    varying, apart = (jax.typeof(y).manual_axis_type.varying for y in (x, state))
    return tuple(sorted(varying - apart))


def of_all_shards(total: jax.Array, state: jax.Array) -> jax.Array:
    """A leaf's sum of squares, added up over its shards if this is inside a `shard_map`."""
    axes = split_over(total, state)
    return jax.lax.psum(total, axes) if axes else total


def norm(totals: Iterable[jax.Array]) -> jax.Array:
    """The norm of the leaves that have these sums of squares."""
    return jnp.sqrt(sum(totals, jnp.zeros((), jnp.float32)))
