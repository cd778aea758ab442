"""One pass over a source of batches, opened at any position."""

import hashlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from optax_ranger._checkpoint import checksum, plain
from optax_ranger._core import trees
from optax_ranger._run.data.batches import Batches

END = object()


def is_iterable(source: Any) -> bool:
    """Whether `source` gives batches, as opposed to a function that gives sources."""
    return hasattr(source, "__iter__") or _is_indexed(source)


def _is_indexed(source: Any) -> bool:
    return hasattr(source, "__getitem__") and length_of(source) is not None


def length_of(source: Any) -> int | None:
    """The number of batches, where it is known and finite."""
    try:
        length = len(source)
    except (TypeError, OverflowError):
        return None
    return length if length < sys.maxsize else None  # Grain's length for "endless"


def _is_seekable(iterator: Any) -> bool:
    return hasattr(iterator, "get_state") and hasattr(iterator, "set_state")


class Cursor:
    """Seeks by `set_state` if the iterator has it, else by index, else by skipping.

    Offsets count examples for `Batches`, and batches for anything else.
    """

    def __init__(self, source: Any, lap: int, offset: int, state: Any) -> None:
        self.stride, self._end = 1, length_of(source)
        self.settings: dict[str, Any] = {"length": self._end}
        self._opened: Any = None
        self._seekable: Any = None
        self._copies = not isinstance(source, Batches | list | tuple | range)
        self._batches: Iterator[Any]
        if isinstance(source, Batches):
            self.settings = source._settings()
            self.stride, self._end = self.settings["batch_size"], source._starts(0).stop
            self._batches = source._from(lap, offset)
            return
        iterator = iter(source)
        self._opened = None if iterator is source else iterator
        self._seekable = next(filter(_is_seekable, (iterator, source)), None)
        if self._seekable is not None and state is not None:
            self._seekable.set_state(plain.decode(state))
            # A loader that keeps the position itself applies it to its next iterator.
            self._batches = iterator if self._seekable is iterator else iter(source)
        elif self._seekable is None and _is_indexed(source):
            self._batches = map(source.__getitem__, range(offset, len(source)))
        else:
            self._batches = itertools.islice(iterator, offset, None)
            if offset and self._seekable is not None:  # Its state must be that of the offset.
                next(itertools.islice(iterator, offset, offset), None)
                self._batches = iterator

    def next(self) -> Any:
        """The next batch, or `END`."""
        batch = next(self._batches, END)
        if self._copies and any(isinstance(x, np.ndarray) for x in jax.tree.leaves(batch)):
            # JAX may still be reading a NumPy buffer when the loader fills it again.
            return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch)
        return batch

    def ends_at(self, offset: int) -> bool | None:
        """Whether no batch starts at `offset`, or None where only fetching can tell."""
        return None if self._end is None else offset >= self._end

    def state(self) -> Any:
        """The iterator's own state as JSON, or None if it has none."""
        return None if self._seekable is None else plain.encode(self._seekable.get_state())

    def close(self) -> None:
        """Stops the workers of an iterator that was opened here."""
        if hasattr(self._opened, "close"):
            self._opened.close()


def _leaf_fingerprint(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        return leaf.shape, leaf.dtype.name, checksum.of(leaf)
    if isinstance(leaf, str | bytes | int | float):
        return str(leaf)
    if hasattr(leaf, "__array__"):
        array = np.asarray(leaf)
        if array.dtype.kind in "OSUT":
            return array.shape, [_leaf_fingerprint(item) for item in array.ravel().tolist()]
        return array.shape, array.dtype.name, checksum.on_host(array)
    fields = getattr(leaf, "__dataclass_fields__", ())
    # The text of any other object may hold its address, which differs in every process.
    return [fingerprint(getattr(leaf, name)) for name in fields] or type(leaf).__name__


def fingerprint(batch: Any) -> str:
    """A checksum of a batch's structure and values."""
    parts = [(path, _leaf_fingerprint(leaf)) for path, leaf in trees.leaves_with_paths(batch)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
