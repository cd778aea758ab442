"""LAMB's trust ratio: its options, and the ratio of two norms."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp

from optax_ranger._core import checks, masks, trees
from optax_ranger._core.leaves import cast, is_none, is_trained
from optax_ranger._transforms.norms import Squares


def check_bounds(name: str, bounds: Any) -> None:
    """Requires None or `(low, high)`, where either end may be None."""
    if bounds is None:
        return
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(f"{name} must be (low, high) or None, got {bounds!r}.")
    low, high = bounds
    if low is not None:
        checks.number(f"{name}[0]", low, least=0)
    if high is not None and not (isinstance(high, float) and high == float("inf")):
        known = low is not None and not isinstance(low, jax.core.Tracer)
        checks.number(f"{name}[1]", high, least=float(low) if known else 0)


def check_stack_axes(stack_axes: Any) -> None:
    """Refuses a lone value that is not a Python or NumPy integer."""
    if isinstance(stack_axes, jax.Array | bool):
        raise checks.static_args_error("stack_axes", stack_axes)
    if isinstance(stack_axes, str | float):
        raise TypeError(
            "stack_axes must be an int, a tree of ints and None, or a function that gives one; "
            f"got {stack_axes!r}."
        )


def norm_axes(stack_axes: Any, tree: Any) -> list[tuple[int, ...]]:
    """For each leaf, the axes that its norms are taken over: all but that of its layers."""
    leaves = trees.leaves_with_paths(tree, is_none)
    stacked = masks.by_leaf("stack_axes", stack_axes, tree)
    found = []
    for (path, leaf), axis in zip(leaves, stacked, strict=True):
        ndim = jnp.ndim(leaf) if is_trained(leaf) else 0
        if axis is None or not is_trained(leaf):
            found.append(tuple(range(ndim)))
            continue
        is_int = isinstance(axis, numbers.Integral) and not isinstance(axis, bool)
        if not (is_int and -ndim <= axis < ndim):
            raise ValueError(
                f"stack_axes gives {axis!r} for {trees.show(path)}, of shape {jnp.shape(leaf)}. "
                "Give a tree or a function with an axis for each stacked leaf, None for the rest."
            )
        found.append(tuple(k for k in range(ndim) if k != axis % ndim))
    return found


def _varying(x: Any) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


def shard_axes(axis_name: Any, leaves: list[Any]) -> list[tuple[Any, ...]]:
    """For each leaf, the named axes that its shards lie along."""
    if axis_name is None:
        return [()] * len(leaves)
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    # shard_map says which leaves are replicated, and those must not be counted once a device.
    # Under pmap, vmap and check_vma=False nothing is said, so every leaf is taken as split.
    tracked = {name for name in names if name in _varying(jax.lax.axis_index(name))}
    return [
        tuple(n for n in names if n not in tracked or n in _varying(x)) if is_trained(x) else ()
        for x in leaves
    ]


def _clip(x: jax.Array, bounds: Any) -> jax.Array:
    if bounds is None:
        return x
    return jnp.clip(x, *(None if end is None else cast(end, x.dtype) for end in bounds))


def trust_ratio(weights: Squares, update: Squares, norm_bounds: Any, bounds: Any) -> jax.Array:
    """`φ(‖p‖) / ‖u‖` within `bounds`, where a ratio with a norm of 0 counts as 1."""
    weight_norm = _clip(weights.norm(), norm_bounds)
    zero = update.is_zero() | (weights.is_zero() if norm_bounds is None else weight_norm == 0)
    return _clip(jnp.where(zero, 1, weight_norm) / jnp.where(zero, 1, update.norm()), bounds)
