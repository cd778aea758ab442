"""How a checkpoint differs from the code that loads it."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from optax_ranger._state import layout
from optax_ranger._state.layout import Entry

_ABSENT = object()
_MOST_LINES = 12
# The parts of a rate state whose leaves follow from the decay's settings.
_DECAY_PARTS = {"monitor_state", "trigger_counters"}


class Difference(NamedTuple):
    """One difference: the name by which `allow_changes` permits it, and a line that tells it."""

    name: str
    line: str


def _text(value: Any) -> str:
    return "(absent)" if value is _ABSENT else json.dumps(value, ensure_ascii=False)


def changes(name: str, old: Any, new: Any) -> Iterator[Difference]:
    """The differences between two JSON values, by dotted name."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from changes(f"{name}.{key}", old.get(key, _ABSENT), new.get(key, _ABSENT))
    elif old != new:
        yield Difference(name, f"{name}: {_text(old)} -> {_text(new)}")


def settings(name: str, old: Any, new: Any) -> list[Difference]:
    """As `changes`, where one name permits them all."""
    return [Difference(name.split(".")[0], line) for _, line in changes(name, old, new)]


def configs(old: Any, new: Any) -> list[Difference]:
    """The differences between two configs. None counts as empty."""
    return list(changes("config", {} if old is None else old, {} if new is None else new))


def decays(old: list[Any], new: list[Any]) -> list[Difference]:
    """The differences between two lists of `LRDecay` settings."""
    if max(len(old), len(new)) > 1:
        return settings("decay", dict(enumerate(old)), dict(enumerate(new)))
    return settings("decay", old[0] if old else None, new[0] if new else None)


def is_part_of_decay(key: str) -> bool:
    """Whether the decay's settings decide that this leaf exists."""
    return not _DECAY_PARTS.isdisjoint(key.split("/"))


def structure(
    saved: dict[str, Any],
    entries: dict[str, Entry],
    nodes: dict[str, str],
    skip_decay: bool = False,
) -> list[Difference]:
    """The differences in leaves and node types between a manifest and a template."""
    lines = []
    for key, name in saved["nodes"].items():
        if nodes.get(key, name) != name:
            lines.append((key, f"{name} -> {nodes[key]}"))
    for key in {**saved["leaves"], **entries}:
        old, new = saved["leaves"].get(key), entries.get(key)
        if old is None or new is None or not layout.fits(old, new):
            told = (layout.summary(entry) if entry else "(absent)" for entry in (old, new))
            lines.append((key, " -> ".join(told)))
    return [
        Difference("state", f"state {layout.show(key)}: {change}")
        for key, change in lines
        if not (skip_decay and is_part_of_decay(key))
    ]


def listing(differences: list[Difference]) -> str:
    """One indented line each. A long run about the state is cut, so that the rest is seen."""
    about_state = [line for name, line in differences if name == "state"]
    lines = [line for name, line in differences if name != "state"]
    if len(about_state) > _MOST_LINES:
        half, more = _MOST_LINES // 2, len(about_state) - _MOST_LINES
        about_state = [*about_state[:half], f"... and {more} more ...", *about_state[-half:]]
    return "".join(f"\n  {line}" for line in lines + about_state)
