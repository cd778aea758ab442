"""Which leaves of a checkpoint make up its weights, so that no others need be read."""

from collections.abc import Mapping
from typing import Literal

import jax.numpy as jnp
import numpy as np

from optax_ranger._core import trees
from optax_ranger._core.trees import Leaf, Path, PyTree
from optax_ranger._state import classless, find, layout, outline, ties
from optax_ranger._state.outline import Manifest
from optax_ranger._state.weights import Copy, Reader, copies, master_of


class Source:
    """Which leaves of a checkpoint make up its weights, and how.

    Attributes:
        root: The path of the parameters in the state.
        entries: The manifest's entry for each parameter, by its path below `root`.
        flags: The keys of the few numbers that decide which other leaves are needed.
    """

    def __init__(
        self,
        manifest: Manifest,
        which: Literal["slow", "fast", "smoothed"] = "slow",
        at: str | None = None,
    ) -> None:
        state = classless.with_copies(outline.of_manifest(manifest))
        if at is None and not state.stages and "params" not in state.children.get((), ()):
            at = ""  # No optimizer was saved, so there is nothing to tell the parameters from.
        self.root = root = find.parameters(state, at)
        inside = state.below(root)
        self.entries: dict[Path, layout.Entry] = {
            path: manifest["leaves"][layout.key_of(root + path)] for path in inside
        }
        shapes, starts = {p: x.shape for p, x in inside.items()}, find.starts(state, root)
        self._masters = copies("load_params", state, "master", shapes, starts)
        own = {} if which == "fast" else copies("load_params", state, which, shapes, starts)
        if which == "smoothed" and not own:
            raise ValueError("This checkpoint holds no average: it needs smooth_params().")
        self._copies = {
            path: copy
            for path, copy in (self._masters | own).items()
            if inside[path].is_inexact and self.entries[path]["kind"] != "python"
        }
        tied = ties.below(ties.of_manifest(manifest), root)
        self._copies, self._masters = (ties.spread(x, tied) for x in (self._copies, self._masters))
        stages = dict.fromkeys(x[0] for x in (*self._masters.values(), *own.values()))
        self.flags = [
            layout.key_of(stage.at(name))
            for stage in stages
            for name, field in stage.schema.fields.items()
            if not field.per_parameter and stage.at(name) in state.specs
        ]
        integer_keys = layout.integer_keys(manifest)
        self._integer_keys = {p[len(root) :] for p in integer_keys if trees.is_within(p, root)}

    def _needs(self, path: Path, copy: Copy | None, flags: Mapping[str, Leaf]) -> list[str]:
        if copy is None:
            return [layout.key_of(self.root + path)]
        stage, name, rest = copy
        field = stage.schema.fields[name]
        flag = flags[layout.key_of(stage.at(field.valid_if))] if field.valid_if else True
        names = (name, *field.codec.reads) if field.codec else (name,)
        keys = [layout.key_of(stage.at(x, rest)) for x in names] if np.any(flag) else []
        if not np.all(flag) or (field.codec and field.codec.needs_param):
            keys += self._needs(path, master_of(stage, rest), flags)
        return keys

    def wanted(self, flags: Mapping[str, Leaf]) -> dict[Path, list[str]]:
        """The keys to read for each parameter, given the values of `flags`."""
        return {path: self._needs(path, self._copies.get(path), flags) for path in self.entries}

    def value(self, path: Path, leaves: Mapping[str, Leaf]) -> Leaf:
        """One parameter's weights, from the flags and the leaves that it wants."""

        def leaf(at: Path) -> Leaf:
            key = layout.key_of(at)
            return np.asarray(leaves[key]) if key in self.flags else leaves[key]

        if path not in self._copies:
            return leaf(self.root + path)
        value = Reader(leaf, lambda *_: leaf(self.root + path)).value(self._copies[path])
        dtype = jnp.dtype(self.entries[path]["dtype"])
        is_wide = path in self._masters or self._copies[path][0].schema.keeps("smoothed")
        return value.astype(np.float32 if is_wide and dtype.itemsize < 4 else dtype)

    def nest(self, values: Mapping[Path, Leaf]) -> PyTree:
        """The parameters as nested dicts, with the keys that `load` gives them."""
        return layout.nest(values.items(), self._integer_keys)
