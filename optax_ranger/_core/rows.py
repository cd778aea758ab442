"""The gradient of an embedding table, given as the rows that were looked up."""

from collections.abc import Sequence
from typing import NamedTuple

import jax


class RowGradient(NamedTuple):
    """The gradient of some rows of a table, in place of that table's leaf in the gradients.

    `scatter_rows` makes it dense: `g[i] = Σ values[indices == i]`. It plays the part of
    TensorFlow's `IndexedSlices` (Abadi et al., 2016, arXiv:1605.08695).

    Attributes:
        indices: Integers of any shape. They may repeat. As in `table[indices]`, negative ones
            count from the end. Those outside the table are dropped, so they can pad a batch.
        values: One row for each index, of shape `indices.shape + table.shape[1:]`.

    Examples:
        >>> orx.RowGradient(jnp.array([0, 2]), jnp.ones((2, 8))).values.shape
        (2, 8)
    """

    indices: jax.Array
    values: jax.Array


def refuse_rows(leaves: Sequence[object]) -> None:
    """Raises if a `RowGradient` has reached a stage that needs dense gradients."""
    if any(isinstance(leaf, RowGradient) for leaf in leaves):
        raise TypeError(
            "A RowGradient reached a stage that needs dense gradients. Put scatter_rows() "
            "first, as in optax.chain(scatter_rows(), optimizer)."
        )
