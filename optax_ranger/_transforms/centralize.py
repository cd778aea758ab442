"""Gradient centralization."""

import jax
import jax.numpy as jnp
import optax

from optax_ranger._core import checks, masks
from optax_ranger._core.leaves import Leaves, cast, per_leaf, working_dtype


@per_leaf()
def _centralized(g: jax.Array, min_ndim: jax.typing.ArrayLike) -> jax.Array:
    g = cast(g, working_dtype(g))
    if g.ndim < 2 or g.size == 0:
        return g
    mean = jnp.mean(g, tuple(range(g.ndim - 1)), keepdims=True)
    return g - jnp.where(jnp.less_equal(min_ndim, g.ndim), mean, 0)


def centralize_gradients(
    min_ndim: jax.typing.ArrayLike = 2, *, mask: masks.PerLeaf = None
) -> optax.GradientTransformationExtraArgs:
    """Subtracts from each output unit's gradient its mean over the inputs.

    `g -= mean(g)` over all axes but the last, which is the output axis of Flax's kernels (Yong et
    al., 2020, arXiv:2004.01461). It goes before the optimizer in a chain.

    Args:
        min_ndim: Leaves with fewer axes are left alone. 2 takes dense and convolution kernels,
            4 only those of 2-D and 3-D convolutions.
        mask: A tree of bools, or a function that gives one. False leaves are left alone.

    Examples:
        >>> tx = orx.centralize_gradients()
        >>> kernel = jnp.array([[1.0, 10.0], [3.0, 30.0]])
        >>> tx.update(kernel, tx.init(kernel))[0].tolist()
        [[-1.0, -10.0], [1.0, 10.0]]
    """
    checks.whole_number("min_ndim", min_ndim, least=2)
    masks.check_mask("mask", mask, min_ndim)

    def init(params: optax.Params) -> optax.EmptyState:
        masks.flags("mask", mask, params)
        return optax.EmptyState()

    def update(
        updates: optax.Updates,
        state: optax.EmptyState,
        params: optax.Params = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, optax.EmptyState]:
        leaves = Leaves(updates, params)
        selected = masks.flags("mask", mask, updates)
        new = {
            i: _centralized(leaves.gradients[i], min_ndim) if selected[i] else leaves.gradients[i]
            for i in leaves.trained
        }
        return leaves.updates(new), state

    return optax.GradientTransformationExtraArgs(init, update)
