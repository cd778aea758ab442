"""Which leaf of an old state belongs where in a new one.

An optimizer's state is a tree of stages, such as Adam's moments or a lookahead. A stage is known
by its fields, not its class, so that Optax's Adam matches our RAdam and the old state may be the
nested dicts of `load`.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

from optax_ranger._core import trees
from optax_ranger._core.trees import Path

_ROLES = {
    "moments": {"count", "mu", "nu"},
    "lookahead": {"slow_snapshot", "since_sync"},
    "rate": {"progress", "decay_scale"},
    "accumulation": {"mini_step", "gradient_step"},
    "finite": {"notfinite_count", "last_finite"},
    "hyperparams": {"count", "hyperparams"},
    "master": {"master_weights", "has_master"},
}
_SCHEDULE = frozenset({"count"})
_UPDATES = ("progress", "updates_done")


class Match(NamedTuple):
    """Where each new leaf comes from, and which new leaves belong to no optimizer."""

    sources: dict[Path, Path]
    outside: list[Path]


def _roles(paths: Collection[Path]) -> dict[Path, Any]:
    """The role of every node above `paths`: a name, or else its set of fields."""
    fields: dict[Path, set[str]] = defaultdict(set)
    for path in paths:
        for depth, name in enumerate(path):
            fields[path[:depth]].add(name)
    return {
        node: next((role for role, needed in _ROLES.items() if needed <= names), frozenset(names))
        for node, names in fields.items()
    }


def _is_stage(node: Any, role: Any) -> bool:
    is_state = isinstance(node, tuple) and type(node).__name__.endswith("State")
    return isinstance(role, str) or (is_state and "params" not in node._fields)


def _stages(state: Any, roles: dict[Path, Any], paths: Collection[Path]) -> dict[Any, list[Path]]:
    """Each stage's leaves, relative to it. Those of no stage are under None."""
    stages: list[Path] = []
    for path, node in trees.walk(state):
        within_rate = bool(stages) and roles[stages[-1]] == "rate"
        if within_rate and path[: len(stages[-1])] == stages[-1]:
            continue
        if path in roles and _is_stage(node, roles[path]):
            stages.append(path)
    known, owned = set(stages), defaultdict(list)
    for path in paths:
        stage = next((path[:n] for n in reversed(range(len(path))) if path[:n] in known), None)
        owned[stage].append(path[len(stage or ()) :])
    return owned


def _names(path: Path) -> Path:
    """A path without its positions in chains, which shift when a stage is added."""
    return tuple(name for name in path if not name.isdigit())


def _partner(
    stage: Path, own: list[Path], candidates: list[Path], used: set[Path], old: Collection[Path]
) -> Path | None:
    """The old stage for `stage`: the first free one, preferring those with its parameters."""
    per_parameter = [rest for rest in own if len(rest) > 1 and rest[0] in ("mu", "slow_snapshot")]
    sharing = [c for c in candidates if any(c + rest in old for rest in per_parameter)]
    free = [c for c in sharing or candidates if c not in used]
    if per_parameter and not sharing:
        return None
    # With none free, one optimizer was split by `partition`, and each part needs its count.
    namesakes = [c for c in free if _names(c) == _names(stage)]
    return next(iter(namesakes or free or sharing), None)


def _updates_done(roles: dict[Path, Any]) -> Path | None:
    """The old leaf that best tells how many updates were done."""
    for role, rest in (("rate", _UPDATES), (_SCHEDULE, ("count",)), ("moments", ("count",))):
        if node := [path for path, found in roles.items() if found == role]:
            return node[0] + rest
    return None


def match(old: Collection[Path], new: Collection[Path], new_state: Any) -> Match:
    """Pairs leaves by role, parameter path and order. Shapes are the caller's to compare."""
    old_roles, new_roles = _roles(old), _roles(new)
    stages = _stages(new_state, new_roles, new)
    outside = stages.pop(None, [])
    sources = {path: path for path in outside if path in old}
    used: set[Path] = set()
    updates_done = _updates_done(old_roles)
    for stage, own in stages.items():
        role = new_roles[stage]
        candidates = [path for path, found in old_roles.items() if found == role]
        partner = _partner(stage, own, candidates, used, old)
        if partner is not None:
            used.add(partner)
            sources |= {stage + rest: partner + rest for rest in own if partner + rest in old}
        # Schedules go on where they were, though Optax keeps their count in other places.
        clocks = {"rate": _UPDATES, "moments": ("weight_decay_count",), _SCHEDULE: ("count",)}
        if updates_done is not None and clocks.get(role) in own:
            sources.setdefault(stage + clocks[role], updates_done)
    return Match(sources, outside)
