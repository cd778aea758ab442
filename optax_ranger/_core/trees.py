"""Paths in pytrees, with NNX's variable wrappers seen through."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax

Path = tuple[str, ...]


def nnx() -> Any:
    """`flax.nnx` if the program has imported it, else None: we never pay for the import."""
    return sys.modules.get("flax.nnx")


def is_variable(node: Any) -> bool:
    """Whether `node` is an `nnx.Variable`."""
    module = nnx()
    return module is not None and isinstance(node, module.Variable)


def is_nnx_object(node: Any) -> bool:
    """Whether `node` is an NNX module, optimizer or set of RNG streams."""
    module = nnx()
    return module is not None and isinstance(node, module.Pytree)


def unwrap(node: Any) -> Any:
    """The value in an `nnx.Variable`; anything else as it is."""
    return node.get_raw_value() if is_variable(node) else node


def key_name(key: Any) -> str:
    """One entry of a JAX key path as plain text."""
    return jax.tree_util.keystr((key,), simple=True)


def children(node: Any) -> list[tuple[str, Any]] | None:
    """The named children of a pytree node, or None for a leaf."""
    pairs, _ = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda x: x is not node)
    if pairs and not pairs[0][0]:
        return None
    return [(key_name(key), child) for (key,), child in pairs]


def walk(
    node: Any, stop: Callable[[Any], bool] = lambda _: False, path: Path = ()
) -> Iterator[tuple[Path, Any]]:
    """Every node and leaf with its path, parents first, in JAX's order. `stop` ends a descent."""
    node = unwrap(node)
    yield path, node
    if not stop(node):
        for name, child in children(node) or ():
            yield from walk(child, stop, (*path, name))


def leaves_with_paths(
    tree: Any, is_leaf: Callable[[Any], bool] = lambda _: False
) -> list[tuple[Path, Any]]:
    """The leaves in JAX's order. Paths are the same with and without NNX's wrappers."""
    found = []
    for keys, leaf in jax.tree.leaves_with_path(tree, lambda x: is_variable(x) or is_leaf(x)):
        path = tuple(map(key_name, keys))
        if is_variable(leaf):
            inner = leaves_with_paths(unwrap(leaf), is_leaf)
            found += [(path + rest, value) for rest, value in inner]
        else:
            found.append((path, leaf))
    return found


def show(path: Path) -> str:
    """A path as it appears in masks and messages."""
    return "/".join(path) or "(root)"
