"""Which leaves are trained, in which precision they are worked on, and how they are rounded."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_ranger._transforms.rows import RowGradient, refuse_rows


def is_none(node: Any) -> bool:
    """For `is_leaf`: a missing gradient stands where the state may hold an array."""
    return node is None


def dtype_of(leaf: Any) -> Any:
    """The dtype that JAX computes `leaf` in."""
    return leaf.dtype if isinstance(leaf, jax.Array) else jnp.result_type(leaf)


def is_trained(leaf: Any) -> bool:
    """Whether `leaf` is real or complex, as opposed to None, an integer or float0."""
    if leaf is None or getattr(leaf, "dtype", None) == jax.dtypes.float0:
        return False
    return jnp.issubdtype(dtype_of(leaf), jnp.inexact)


def working_dtype(leaf: Any) -> Any:
    """The leaf's dtype, with float32 in place of narrower floats."""
    dtype = dtype_of(leaf)
    return jnp.dtype(jnp.float32) if is_trained(leaf) and dtype.itemsize < 4 else dtype


def real_dtype(dtype: Any) -> Any:
    """The dtype of a magnitude."""
    return jnp.finfo(dtype).dtype


def widest_float() -> Any:
    """float64 where the user has enabled it, else float32."""
    return jax.dtypes.canonicalize_dtype(jnp.float64)


def cast(x: Any, dtype: Any) -> jax.Array:
    """`x` as an array of exactly `dtype`. Adds nothing to a trace if it is one already."""
    if isinstance(x, jax.Array) and x.dtype == dtype and not x.weak_type:
        return x
    return jnp.asarray(x, dtype)


def update_dtype(gradient: Any, param: Any) -> Any:
    """The wider of the gradient's and the parameter's dtypes."""
    if not is_trained(param) or dtype_of(gradient) == dtype_of(param):
        return dtype_of(gradient)
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(dtype_of(gradient), dtype_of(param))


def untouched(gradient: Any, param: Any) -> Any:
    """The update of a leaf that is not trained: the gradient, unless that could not be added."""
    if getattr(gradient, "dtype", None) == jax.dtypes.float0:
        return jnp.zeros(gradient.shape, jnp.int32) if param is None else jnp.zeros_like(param)
    # An earlier stage has made a float of an integer leaf's gradient, as weight decay does.
    return jnp.zeros_like(gradient) if is_trained(gradient) else gradient


def zeros(params: Any, dtype: Callable[[Any], Any]) -> Any:
    """Zeros placed like `params`, of `dtype(leaf)` for the trained leaves."""
    return jax.tree.map(
        lambda p: jnp.zeros_like(p, dtype(p) if is_trained(p) else dtype_of(p)), params
    )


def widen(tree: Any) -> Any:
    """`tree` with its narrow floats as float32."""
    return jax.tree.map(lambda x: cast(x, working_dtype(x)) if is_trained(x) else x, tree)


def is_gradient(node: Any) -> bool:
    """For `is_leaf`: what stands for one parameter, though JAX does not take it for a leaf."""
    return node is None or isinstance(node, RowGradient)


def _values(gradient: Any) -> Any:
    return gradient.values if isinstance(gradient, RowGradient) else gradient


def _widened(gradient: Any, param: Any) -> Any:
    values = cast(_values(gradient), working_dtype(_values(gradient) if param is None else param))
    return gradient._replace(values=values) if isinstance(gradient, RowGradient) else values


class Leaves:
    """The gradients as a list, and other trees as lists in the same order.

    `mirror` is a part of the state that tells integer leaves from others when there are no
    `params`. With `rows`, a `RowGradient` is let in, to be handed to an inner optimizer.
    """

    def __init__(self, updates: Any, params: Any, mirror: Any = None, rows: bool = False) -> None:
        self._treedef: Any
        self.gradients, self._treedef = jax.tree.flatten(updates, is_leaf=is_gradient)
        if not rows:
            refuse_rows(self.gradients)
        self.params = self.of(params)
        pairs = zip(self.gradients, self.of(mirror) if params is None else self.params, strict=True)
        self.trained = [
            i
            for i, (g, p) in enumerate(pairs)
            if is_trained(_values(g)) and (p is None or is_trained(p))
        ]

    def others(self) -> list[int]:
        """The positions that are not in `trained`."""
        return sorted(set(range(len(self.gradients))) - set(self.trained))

    def of(self, tree: Any) -> list[Any]:
        """The leaves of a tree shaped like the gradients; all None for None."""
        if tree is None:
            return [None] * len(self.gradients)
        return self._treedef.flatten_up_to(tree)

    def tree(self, leaves: list[Any]) -> Any:
        """The inverse of `of`."""
        return self._treedef.unflatten(leaves)

    def updates(self, trained: dict[int, Any]) -> Any:
        """The tree of updates: those given, rounded, and the other leaves untouched."""
        pairs = enumerate(zip(self.gradients, self.params, strict=True))
        return self.tree(
            [
                cast(trained[i], update_dtype(_values(g), p)) if i in trained else untouched(g, p)
                for i, (g, p) in pairs
            ]
        )

    def through(
        self, inner: optax.GradientTransformationExtraArgs, state: Any, params: Any, extra: Any
    ) -> tuple[list[Any], Any]:
        """Runs `inner` in working precision, so that a wrapper can round once, at the end.

        `state` must come from `inner.init(widen(params))`.
        """
        trained = set(self.trained)
        gradients = [
            _widened(g, p) if i in trained else untouched(g, p)
            for i, (g, p) in enumerate(zip(self.gradients, self.params, strict=True))
        ]
        updates, state = inner.update(self.tree(gradients), state, widen(params), **extra)
        steps = self.of(updates)
        refuse_rows(steps)
        return steps, state


def per_leaf(*static_argnames: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Jits a function of one leaf, which is then traced once a shape instead of once a leaf."""
    return functools.partial(jax.jit, static_argnames=static_argnames)
