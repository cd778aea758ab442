"""Shuffled batches of arrays in memory."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from optax_ranger._core import checks, trees


class Batches:
    """Batches of a pytree of arrays, in a new order each epoch.

    The order depends only on the seed and the epoch. `Run` counts the position in examples, so an
    epoch can go on with another batch size. Outside `Run`, `epoch(n)` gives an epoch's batches,
    and plain iteration always gives those of the first.

    Args:
        arrays: NumPy or JAX arrays with the same first dimension, in any pytree.
        batch_size: Examples in a batch.
        seed: The seed of the order.
        shuffle: False keeps the order of the arrays.
        drop_remainder: Leave out a last, smaller batch, which would compile the step again.

    Examples:
        >>> batches = orx.Batches({"x": jnp.arange(5)}, 2, shuffle=False)
        >>> [batch["x"].tolist() for batch in batches.epoch(1)]
        [[0, 1], [2, 3]]
    """

    def __init__(
        self,
        arrays: Any,
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        drop_remainder: bool = True,
    ) -> None:
        checks.integer("batch_size", batch_size)
        checks.integer("seed", seed, least=0)
        examples = _common_length(arrays)
        if batch_size > examples:
            raise ValueError(f"batch_size is {batch_size}, and there are {examples} examples.")
        self._treedef: Any
        self._leaves, self._treedef = jax.tree.flatten(arrays)
        self._examples, self._batch_size, self._seed = examples, int(batch_size), int(seed)
        self._shuffle, self._drop_remainder = bool(shuffle), bool(drop_remainder)

    def __len__(self) -> int:
        return len(self._starts(0))

    def __iter__(self) -> Iterator[Any]:
        return self.epoch(1)

    def epoch(self, number: int) -> Iterator[Any]:
        """The batches of epoch `number`, from 1."""
        checks.integer("number", number)
        return self._from(number, 0)

    def _settings(self) -> dict[str, Any]:
        names = ("examples", "batch_size", "seed", "shuffle", "drop_remainder")
        return {name: getattr(self, f"_{name}") for name in names}

    def _starts(self, first: int) -> range:
        """Where each batch begins, from example `first` on."""
        end = self._examples - (self._batch_size - 1 if self._drop_remainder else 0)
        return range(first, end, self._batch_size)

    def _from(self, epoch: int, first: int) -> Iterator[Any]:
        order = np.arange(self._examples)
        if self._shuffle:
            # RandomState, unlike default_rng, promises the same stream in every NumPy release.
            seeds = np.random.SeedSequence([self._seed, epoch]).generate_state(4)
            np.random.RandomState(seeds).shuffle(order)
        for start in self._starts(first):
            chosen = order[start : start + self._batch_size]
            yield self._treedef.unflatten([leaf[chosen] for leaf in self._leaves])


def _common_length(arrays: Any) -> int:
    lengths = {}
    for path, leaf in trees.leaves_with_paths(arrays):
        if not isinstance(leaf, np.ndarray | jax.Array) or leaf.ndim == 0:
            raise TypeError(
                f"arrays must hold NumPy or JAX arrays with an axis of examples, and holds a "
                f"{type(leaf).__name__} at {trees.show(path)}. Convert it with np.asarray."
            )
        lengths[trees.show(path)] = len(leaf)
    if len(set(lengths.values())) != 1:
        raise ValueError(f"arrays must be one or more arrays of equal length, got {lengths}.")
    return next(iter(lengths.values()))
