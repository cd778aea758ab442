"""The stage that makes row gradients dense."""

import jax
import jax.numpy as jnp
import optax

from optax_ranger._core import checks, trees
from optax_ranger._core.leaves import Leaves, cast, is_gradient, update_dtype, working_dtype
from optax_ranger._core.rows import RowGradient


def _dense(keys: tuple[object, ...], rows: jax.Array | RowGradient, table: jax.Array) -> jax.Array:
    if not isinstance(rows, RowGradient):
        return rows
    table = jnp.asarray(table)
    indices, values = jnp.asarray(rows.indices), jnp.asarray(rows.values)
    is_integer = jnp.issubdtype(indices.dtype, jnp.integer)
    if not (is_integer and table.ndim and values.shape == indices.shape + table.shape[1:]):
        raise ValueError(
            f"The RowGradient of {trees.show(tuple(map(trees.key_name, keys)))} needs integer "
            f"indices and values of shape indices.shape + {table.shape[1:]}; got indices "
            f"{indices.dtype}{list(indices.shape)} and values of shape {values.shape}."
        )
    if indices.dtype.itemsize < 4:  # Older JAX adds the table's length in the indices' dtype.
        indices = cast(indices, jnp.int32)
    dtype = update_dtype(values, table)
    values = cast(values, working_dtype(dtype.type(0)))
    sharding = jax.typeof(table).sharding

    def add_up(out_sharding: jax.NamedSharding | None = None) -> jax.Array:
        dense = jnp.zeros_like(table, values.dtype)
        return dense.at[indices].add(values, mode="drop", out_sharding=out_sharding)

    if not sharding.mesh.explicit_axes:
        return cast(add_up(), dtype)
    # The caller may have placed the table without entering jax.set_mesh.
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return cast(add_up(out_sharding=sharding), dtype)


def scatter_rows() -> optax.GradientTransformationExtraArgs:
    """Turns each `RowGradient` into a dense gradient: `g[i] = Σ values[indices == i]`.

    It goes first in a chain. The moments of every row still decay at each update, so the result
    is that of the dense gradient, as with TensorFlow's `IndexedSlices` (Abadi et al., 2016,
    arXiv:1605.08695), and not that of a lazy Adam.

    Examples:
        >>> table = jnp.zeros((3, 1))
        >>> rows = orx.RowGradient(jnp.array([2, 0, 2]), jnp.array([[1.0], [5.0], [3.0]]))
        >>> tx = orx.scatter_rows()
        >>> tx.update(rows, tx.init(table), table)[0].tolist()
        [[5.0], [0.0], [4.0]]
    """

    def update(
        updates: optax.Updates,
        state: optax.EmptyState,
        params: optax.Params = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, optax.EmptyState]:
        checks.has_params("scatter_rows", params)
        leaves = Leaves(
            jax.tree.map_with_path(_dense, updates, params, is_leaf=is_gradient), params
        )
        return leaves.updates({i: leaves.gradients[i] for i in leaves.trained}), state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)
