"""The Euclidean norm of a whole tree, as `skip_spikes` and `with_diagnostics` take it."""

import functools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp

from optax_ranger._core import xla
from optax_ranger._core.leaves import cast, working_dtype


def _sum_directly(x: jax.Array) -> jax.Array:
    # XLA would share a plain x·x with the second moment's, and store it for the two readers.
    return -jnp.sum(x * -x)


def _sum_stored(x: jax.Array) -> jax.Array:
    return jnp.sum(jnp.square(xla.stored(x)))


def _sum_computed(x: jax.Array) -> jax.Array:
    return xla.sum_in_one_pass([jnp.square(x)], tuple(range(x.ndim)))[0]


def _over_parts(total: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    x = cast(x, working_dtype(x))
    found = total(x.real) + total(x.imag) if jnp.iscomplexobj(x) else total(x)
    return cast(found, jnp.float32)


@functools.partial(jax.jit, static_argnames="is_stored")
def squares(x: jax.Array, is_stored: bool = True) -> jax.Array:
    """`Σ|x|²` in float32, with no copy of `x`. One that is not stored is computed elementwise."""
    on_cpu = _sum_stored if is_stored and x.dtype == working_dtype(x) else _sum_computed
    found: jax.Array = jax.lax.platform_dependent(
        jax.lax.stop_gradient(x),
        cpu=functools.partial(_over_parts, on_cpu),
        default=functools.partial(_over_parts, _sum_directly),
    )
    return found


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
