"""Leaves as the plain arrays that Orbax stores, and those arrays as leaves again."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ranger._checkpoint import checksum
from optax_ranger._state import layout
from optax_ranger._state.layout import Entry


def is_stored(entry: Entry) -> bool:
    """Whether Orbax holds the leaf. It refuses empty arrays, and text stays in the manifest."""
    return "value" not in entry and math.prod(entry["shape"]) > 0


def encode(key: str, leaf: Any) -> tuple[Entry, Any]:
    """A leaf's full entry, and the array to store for it, or None."""
    entry = layout.describe(key, leaf)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError(f"state holds only a shape at {layout.show(key)}, and no values.")
    if isinstance(leaf, jax.Array) and not leaf.is_fully_replicated:
        entry["shard_shape"] = list(leaf.sharding.shard_shape(leaf.shape))
    if entry["kind"] == "key":
        entry["impl"] = str(jax.random.key_impl(leaf))
        leaf = jax.random.key_data(leaf)
    if not is_stored(entry):
        return entry, None
    if not isinstance(leaf, jax.Array):
        leaf = np.asarray(leaf, jnp.dtype(entry["dtype"]))
    entry["checksum"] = checksum.of(leaf)
    # Among several processes, Orbax takes what each holds for itself only as NumPy.
    is_local = isinstance(leaf, jax.Array) and jax.process_count() > 1 and leaf.is_fully_addressable
    return entry, np.asarray(leaf) if is_local else leaf


def is_whole(entry: Entry, array: Any) -> bool:
    """Whether `array`, as read from the store, is what `entry` describes."""
    shape, dtype = list(array.shape), array.dtype.name
    if entry["kind"] == "key":
        right_type = shape[:-1] == entry["shape"] and dtype == "uint32"
    else:
        right_type = shape == entry["shape"] and dtype == entry["dtype"]
    return right_type and checksum.of(array) == entry["checksum"]


def placement(like: Any) -> Any:
    """The sharding that the template's leaf is tied to, or None if JAX may still move it."""
    if isinstance(like, jax.Array):
        return like.sharding if like.committed else None
    return like.sharding if isinstance(like, jax.ShapeDtypeStruct) else None


def sharding_to_read(entry: Entry, like: Any) -> Any:
    """The sharding for Orbax to read straight into, or None to read into NumPy."""
    sharding = placement(like)
    if sharding is None or entry["kind"] not in ("array", "key"):
        return None
    return None if jax.process_count() > 1 and sharding.is_fully_addressable else sharding


def on_its_device(entry: Entry, array: Any, like: Any) -> Any:
    """A JAX leaf that was read into NumPy, moved to its device, where it is quickest to verify."""
    is_due = entry["kind"] == "array" and like is not None and isinstance(array, np.ndarray)
    return jax.device_put(array, placement(like)) if is_due else array


@jax.jit
def _weakly_typed(x: jax.Array) -> jax.Array:
    # JAX has no cast to a weak type, but `full_like` keeps that of a Python number.
    number = np.zeros((), x.dtype).item()
    return jnp.vectorize(lambda value: jax.lax.full_like(number, value))(x)


def _empty(entry: Entry) -> np.ndarray:
    if entry["kind"] != "key":
        return np.zeros(entry["shape"], jnp.dtype(entry["dtype"]))
    words = jax.random.key_data(jax.random.key(0, impl=entry["impl"])).shape
    return np.zeros([*entry["shape"], *words], np.uint32)


def decode(entry: Entry, array: Any, like: Any = None) -> Any:
    """The leaf of the kind that was saved, placed as `like` is; NumPy if `like` is None."""
    if "value" in entry:
        return entry["value"]
    array = _empty(entry) if array is None else array
    if entry["kind"] == "python":
        return array.item()
    wants_jax = isinstance(like, jax.Array | jax.ShapeDtypeStruct)
    if entry["kind"] == "key":
        leaf = jax.random.wrap_key_data(array, impl=entry["impl"])
    elif like is None or not (wants_jax or entry["kind"] == "array"):
        return array[()] if entry["kind"] == "numpy scalar" else array
    else:
        leaf = _weakly_typed(array) if entry.get("weak") else array
    sharding = placement(like)
    if isinstance(leaf, jax.Array) and (sharding is None or placement(leaf) == sharding):
        return leaf
    return jax.device_put(leaf, sharding)
