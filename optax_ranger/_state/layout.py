"""A state as a flat table of leaves, and back.

A leaf's key is its path, escaped and joined by "/". Its entry says what it was: a JAX array, a
PRNG key, a NumPy array, a Python number, or a value that is written in the manifest itself.
"""

import re
import urllib.parse
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ranger._core import trees
from optax_ranger._core.trees import Path

Entry = dict[str, Any]

_EMPTY_NAME = "%"
_PLAIN_CONTAINERS = {"dict", "FrozenDict", "OrderedDict", "defaultdict", "State", "list", "tuple"}
_PYTHON_DTYPES = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}


def key_of(path: Path) -> str:
    """A path as text. Orbax joins names by dots, so `a.b` would collide with `a/b` unescaped."""
    return "/".join(
        re.sub(r"[%./\\\x00-\x1f]", lambda found: f"%{ord(found[0]):02X}", name) or _EMPTY_NAME
        for name in path
    )


def path_of(key: str) -> Path:
    """The inverse of `key_of`."""
    names = key.split("/") if key else []
    return tuple("" if name == _EMPTY_NAME else urllib.parse.unquote(name) for name in names)


def show(key: str) -> str:
    """A key as it appears in messages."""
    return trees.show(path_of(key))


def nest(items: Iterable[tuple[Path, Any]]) -> Any:
    """Nested dicts with each value at its path."""
    root: dict[str, Any] = {}
    for path, value in items:
        if not path:
            return value
        node = root
        for name in path[:-1]:
            node = node.setdefault(name, {})
        node[path[-1]] = value
    return root


def _as_pytree(state: Any) -> Any:
    """`state`, with NNX objects that are not pytrees replaced by their variables."""
    if not any(map(trees.is_nnx_object, jax.tree.leaves(state))):
        return state
    return jax.tree.map(lambda x: trees.nnx().state(x) if trees.is_nnx_object(x) else x, state)


def leaves(state: Any) -> dict[str, Any]:
    """The leaves by key, in JAX's order."""
    table = {}
    for path, leaf in trees.leaves_with_paths(_as_pytree(state)):
        key = key_of(path)
        if key in table:
            raise ValueError(f"state has two leaves at {trees.show(path)}; rename one.")
        table[key] = leaf
    return table


def node_types(state: Any) -> dict[str, str]:
    """The class of each node with leaves that is more than a plain container."""
    return {
        key_of(path): type(node).__name__
        for path, node in trees.walk(_as_pytree(state))
        if type(node).__name__ not in _PLAIN_CONTAINERS
        and not isinstance(node, jax.Array | np.ndarray)
        and trees.children(node)
    }


def rebuild(like: Any, values: dict[str, Any]) -> Any:
    """`like` with the leaves `values`, in its order. NNX objects are updated in place."""
    new = jax.tree.unflatten(jax.tree.structure(_as_pytree(like)), values.values())

    def keep_identity(old: Any, restored: Any) -> Any:
        if not trees.is_nnx_object(old):
            return restored
        trees.nnx().update(old, trees.nnx().state(restored))
        return old

    return jax.tree.map(keep_identity, like, new, is_leaf=trees.is_nnx_object)


def describe(key: str, leaf: Any) -> Entry:
    """A leaf's entry in the manifest, without its checksum."""
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError(f"state is traced at {show(key)}: save and load outside jit.")
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        shape = list(leaf.shape)
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return {"kind": "key", "dtype": str(leaf.dtype), "shape": shape}
        return {"kind": "array", "dtype": leaf.dtype.name, "shape": shape, "weak": leaf.weak_type}
    if isinstance(leaf, np.ndarray | np.generic) and (
        jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool
    ):
        kind = "numpy" if isinstance(leaf, np.ndarray) else "numpy scalar"
        return {"kind": kind, "dtype": leaf.dtype.name, "shape": list(leaf.shape)}
    if type(leaf) is str or (type(leaf) is int and not -(2**63) <= leaf < 2**63):
        dtype = _PYTHON_DTYPES.get(type(leaf), "str")
        return {"kind": "python", "dtype": dtype, "shape": [], "value": leaf}
    if type(leaf) in _PYTHON_DTYPES:
        return {"kind": "python", "dtype": _PYTHON_DTYPES[type(leaf)], "shape": []}
    raise TypeError(
        f"state holds a {type(leaf).__name__} at {show(key)}. Only arrays of numbers, numbers and "
        "strings can be saved: make it a static field, or keep it out of the state."
    )


def summary(entry: Entry) -> str:
    """As in `float32[4, 3]`."""
    if entry["kind"] == "python":
        return f"Python {entry['dtype'].rstrip('0123456789')}"
    return f"{entry['dtype']}{entry['shape']}"


def _number_kind(dtype: str) -> str:
    return next((kind for kind in ("bool", "int", "complex", "float") if kind in dtype), dtype)


def fits(saved: Entry, wanted: Entry) -> bool:
    """Whether a saved leaf can stand where the template has `wanted`."""
    if saved["shape"] != wanted["shape"]:
        return False
    if saved["kind"] == "array" and wanted["kind"] not in ("array", "key"):
        # The template is as it was before the first step, where jit made it a JAX array.
        if jax.dtypes.canonicalize_dtype(saved["dtype"]).name != saved["dtype"]:
            return False
        if wanted["kind"] != "python":
            return jax.dtypes.canonicalize_dtype(wanted["dtype"]).name == saved["dtype"]
    if "python" in (saved["kind"], wanted["kind"]):
        return _number_kind(saved["dtype"]) == _number_kind(wanted["dtype"])
    return saved["dtype"] == wanted["dtype"]
