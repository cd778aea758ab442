"""Fitting the weights of a checkpoint or a file into the model that the user gave as `like`."""

from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from optax_ranger._checkpoint import model_parts
from optax_ranger._checkpoint.errors import CheckpointMismatch
from optax_ranger._core import trees
from optax_ranger._core.trees import Leaf, Path, PyTree
from optax_ranger._state import layout

_MOST_LISTED = 10


def _listed(lines: list[str]) -> str:
    more = [f"and {len(lines) - _MOST_LISTED} more"] if len(lines) > _MOST_LISTED else []
    return "".join(f"\n  {line}" for line in lines[:_MOST_LISTED] + more)


def _kind(entry: layout.Entry) -> str:
    """What a cast must not change. The precision may change."""
    if entry["kind"] in ("key", "function") or entry["dtype"] == "str":
        return str(entry["dtype"])
    kinds = (jnp.floating, jnp.complexfloating, jnp.integer, jnp.bool_)
    return next(str(kind) for kind in kinds if jnp.issubdtype(jnp.dtype(entry["dtype"]), kind))


def _fresh_paths(fresh: str | Iterable[str], paths: Iterable[Path]) -> set[Path]:
    """The paths that hold one of the names in full: "head" must not reset "multihead"."""
    names = [fresh] if isinstance(fresh, str) or not isinstance(fresh, Iterable) else list(fresh)
    texts, found = {path: f"/{'/'.join(path)}/" for path in paths}, set()
    for name in names:
        if not isinstance(name, str) or not name:
            raise TypeError(f"fresh takes names in paths, as in fresh=['head']; got {name!r}.")
        matches = {path for path, text in texts.items() if f"/{name.strip('/')}/" in text}
        if not matches:
            raise ValueError(
                f"fresh has {name!r}, which is not a whole name in any path of `like`. These are:"
                + _listed(list(map(trees.show, texts)))
            )
        found |= matches
    return found


def cast(value: Leaf, dtype: np.dtype[np.generic], path: Path) -> Leaf:
    """`value` in `dtype`. It raises if that is too narrow for a finite value."""
    if value.dtype == dtype:
        return value
    with np.errstate(over="ignore"):
        result = value.astype(dtype)
    xp = jnp if isinstance(value, jax.Array) else np
    is_float = jnp.issubdtype(dtype, jnp.inexact)
    if (xp.isfinite(value) & ~xp.isfinite(result) if is_float else result != value).any():
        raise ValueError(f"{trees.show(path)} has values that are too large for {dtype.name}.")
    return result


class Template:
    """The leaves of `like`, and which of them are to come from a checkpoint."""

    def __init__(self, like: PyTree, fresh: str | Iterable[str]) -> None:
        self._like = like
        self.leaves = {layout.path_of(key): leaf for key, leaf in layout.leaves(like).items()}
        self.fresh = _fresh_paths(fresh, self.leaves)
        for path in self.fresh:
            if isinstance(self.leaves[path], jax.ShapeDtypeStruct):
                raise TypeError(
                    f"{trees.show(path)} is to keep its value from `like`, which has only its "
                    "shape. Pass initialized parameters."
                )

    def keep_random_streams(self) -> None:
        """Makes the PRNG keys and their counters keep their values, as fresh leaves do."""
        arrays = {path: leaf for path, leaf in self.leaves.items() if hasattr(leaf, "shape")}
        entries = {path: layout.describe(layout.key_of(path), x) for path, x in arrays.items()}
        self.fresh |= model_parts.random_streams(entries)

    def paths_to_read(
        self, source: object, saved: Mapping[Path, layout.Entry], unused: list[str], advice: str
    ) -> list[Path]:
        """The paths that are not fresh. It raises unless `saved` has a leaf for each.

        The error lists `unused`, the names that only `source` has, and ends with `advice`.
        """
        paths, problems = [], []
        for path, leaf in self.leaves.items():
            is_array = hasattr(leaf, "shape")
            # An Equinox model has functions and settings, which its parameters were saved without.
            if path in self.fresh or not (is_array or path in saved):
                continue
            wanted, found = layout.describe(layout.key_of(path), leaf), saved.get(path)
            if found is None or (found["shape"], _kind(found)) != (wanted["shape"], _kind(wanted)):
                old = layout.summary(found) if found else "missing"
                problems.append(f"{trees.show(path)}: {old} -> {layout.summary(wanted)}")
            paths.append(path)
        if problems:
            others = f"\nIt has these, which `like` lacks:{_listed(unused)}" if unused else ""
            raise CheckpointMismatch(
                f"{source} does not fit `like`.{_listed(problems)}{others}\n"
                f"To keep the values that `like` has, name them as in fresh=['head'].{advice}"
            )
        return paths

    def converted(self, path: Path, value: Leaf) -> Leaf:
        """`value` with the type, dtype and placement of `like`'s leaf."""
        like = self.leaves[path]
        if not hasattr(like, "shape"):
            return value.item() if hasattr(value, "item") else value
        if not hasattr(value, "dtype"):
            value = np.asarray(value)
        value = cast(value, like.dtype, path)
        if isinstance(like, np.ndarray | np.generic):
            return np.asarray(value) if isinstance(like, np.ndarray) else np.asarray(value)[()]
        return jax.device_put(value, layout.placement(like))

    def filled(self, values: Mapping[Path, Leaf]) -> PyTree:
        """`like` with `values` in place of its own. NNX objects are updated in place."""
        leaves = {layout.key_of(path): values.get(path, x) for path, x in self.leaves.items()}
        return layout.rebuild(self._like, leaves)
