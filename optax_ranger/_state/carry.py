"""Carrying training over into a state of another structure."""

from collections.abc import Collection
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optax_ranger._checkpoint import arrays, manifest
from optax_ranger._core import trees
from optax_ranger._state import layout, roles
from optax_ranger._state.layout import Entry

State = TypeVar("State")

# Copies of the parameters in a stage, with the field whose initial value says "not yet copied".
_COPIES = {"slow_snapshot": "since_sync", "master_weights": "has_master"}


def metric_modes(decays: list[Any]) -> dict[str, str]:
    """The mode of each watched metric, from `manifest.decays`."""
    return dict(
        pair for decay in decays if decay["monitor"] for pair in decay["monitor"]["metrics"]
    )


def _is_stale(key: str, old_modes: dict[str, str], new_modes: dict[str, str]) -> bool:
    """Whether a monitor's leaf was kept for other metrics than are watched now."""
    path = layout.path_of(key)
    if not old_modes or "monitor_state" not in path:
        return False
    if path[-1] == "most_stalls":
        return old_modes != new_modes
    return old_modes.get(path[-1]) != new_modes.get(path[-1])


def _is_float(entry: Entry) -> bool:
    return "float" in entry["dtype"]


class Plan:
    """For each leaf of `new_state`, the key of the old leaf that it takes, if any."""

    def __init__(self, old: dict[str, Entry], old_decays: list[Any], new_state: Any) -> None:
        self._state, self._old = new_state, old
        self.template = layout.leaves(new_state)
        self._entries = {key: layout.describe(key, leaf) for key, leaf in self.template.items()}
        paths = (dict.fromkeys(map(layout.path_of, keys)) for keys in (old, self.template))
        found = roles.match(*paths, new_state)  # type: ignore[call-arg]
        modes = metric_modes(old_decays), metric_modes(manifest.decays(new_state))
        pairs = ((layout.key_of(to), layout.key_of(of)) for to, of in found.sources.items())
        self.sources = {
            key: source
            for key, source in pairs
            if self._can_take(key, source) and not _is_stale(key, *modes)
        }
        self._outside = list(map(layout.key_of, found.outside))

    def _can_take(self, key: str, source: str) -> bool:
        old, new = self._old[source], self._entries[key]
        castable = old["shape"] == new["shape"] and _is_float(old) and _is_float(new)
        return castable or layout.fits(old, new)

    def _converted(self, key: str, value: Any) -> Any:
        like = self.template[key]
        if not layout.fits(layout.describe(key, value), self._entries[key]):
            value = np.asarray(value) if isinstance(value, float) else value
            value = value.astype(like.dtype if hasattr(like, "dtype") else jnp.result_type(like))
        if isinstance(value, np.ndarray | np.generic | jax.Array) and isinstance(like, jax.Array):
            return jax.device_put(value, arrays.placement(like))
        return value

    def _parameter(self, rest: list[str], like: Any, values: dict[str, Any]) -> Any:
        """The parameter that a stage's leaf at `rest` mirrors, if the state holds just one."""
        found = [
            values[key]
            for key in self._outside
            if key.split("/")[len(key.split("/")) - len(rest) :] == rest
            and np.shape(values[key]) == like.shape
        ]
        return found[0] if len(found) == 1 else None

    def _mend_copies(self, values: dict[str, Any], taken: set[str]) -> None:
        """A new parameter's slow or master weights are zeros, which must never be read."""
        for key in [key for key in values if key not in taken]:
            names = key.split("/")
            depth = next((i for i, name in enumerate(names) if name in _COPIES), None)
            flag = None if depth is None else "/".join([*names[:depth], _COPIES[names[depth]]])
            if depth is None or flag not in taken:
                continue
            parameter = self._parameter(names[depth + 1 :], self.template[key], values)
            if parameter is not None:
                values[key] = self._converted(key, jnp.array(parameter, copy=True))
            else:
                values[flag] = self.template[flag]
                taken -= {k for k in taken if k.split("/")[: depth + 1] == names[: depth + 1]}
                taken.discard(flag)

    def carry(self, old_leaves: dict[str, Any]) -> tuple[Any, list[str]]:
        """The new state, and the paths that start afresh."""
        values, given = dict(self.template), set()
        for key, source in self.sources.items():
            value = old_leaves[source]
            # A buffer that stands twice in a state cannot be donated.
            twice = source in given and isinstance(value, jax.Array)
            values[key] = self._converted(key, jnp.copy(value) if twice else value)
            given.add(source)
        taken = set(self.sources)
        self._mend_copies(values, taken)
        return layout.rebuild(self._state, values), _afresh(values, taken)


def _afresh(keys: Collection[str], taken: set[str]) -> list[str]:
    return [trees.show(layout.path_of(key)) for key in keys if key not in taken]


def carry_over(old_state: Any, new_state: State) -> tuple[State, list[str]]:
    """Moves what training has built up into the state of a changed optimizer or model.

    Moments, counts, slow weights and the rate's progress are matched by role, parameter path and
    order, so stages may be added, removed or wrapped. Optax's `adam`, `radam` and `lamb` give
    their moments and counts too. Other leaves, such as the parameters, are matched by path.
    Floats are cast to the new dtype; a leaf of another shape starts afresh.

    Args:
        old_state: The state to take from, or the nested dicts that `load` gives.
        new_state: A fresh state. NNX objects in it are updated in place.

    Returns:
        The state, and the paths of the leaves that start afresh.

    Examples:
        >>> w = jnp.ones(3)
        >>> adam = optax.adam(1e-3)
        >>> _, old = adam.update(w, adam.init(w))
        >>> new = optax.chain(optax.clip(1.0), orx.ranger(1e-3)).init(w)
        >>> state, afresh = orx.carry_over(old, new)
        >>> orx.status(state).updates, any(path.endswith("/mu") for path in afresh)
        (1, False)
    """
    old_leaves = layout.leaves(old_state)
    entries = {key: layout.describe(key, leaf) for key, leaf in old_leaves.items()}
    return Plan(entries, manifest.decays(old_state), new_state).carry(old_leaves)
