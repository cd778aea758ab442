"""Taking a run up again: comparing it with its checkpoint, and restoring it."""

import dataclasses
import json
import logging
import os
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from optax_ranger._checkpoint import arrays, compare, manifest, processes, reading
from optax_ranger._checkpoint.compare import Difference
from optax_ranger._checkpoint.errors import CheckpointMismatch
from optax_ranger._checkpoint.folder import Folder
from optax_ranger._checkpoint.manifest import Manifest
from optax_ranger._run.display import Display
from optax_ranger._run.feed import Feed
from optax_ranger._run.judge import Judge
from optax_ranger._state import layout
from optax_ranger._state.carry import Plan

_CHANGES = ("config", "seed", "decay", "data", "state")


def allowed_changes(allow_changes: str | Iterable[str]) -> tuple[str, ...]:
    """`allow_changes`, checked."""
    is_many = isinstance(allow_changes, Iterable) and not isinstance(allow_changes, str)
    names: tuple[Any, ...] = tuple(allow_changes) if is_many else (allow_changes,)
    for name in names:
        if not (isinstance(name, str) and (name in _CHANGES or name.startswith("config."))):
            raise ValueError(
                f"allow_changes may hold {', '.join(map(repr, _CHANGES))} and 'config.KEY', "
                f"got {name!r}."
            )
    return names


@dataclasses.dataclass
class Resume:
    """What the code brings to a resume."""

    folder: Folder
    state: Any
    feed: Feed
    judge: Judge
    display: Display
    seed: int
    config: Any
    allowed: tuple[str, ...]

    def from_newest(self, steps: list[int]) -> tuple[Any, Manifest]:
        """The state and manifest of the newest whole checkpoint. Newer ones are set aside."""
        (state, saved, notes), damaged = reading.newest_whole(self.folder, steps, self._attempt)
        processes.on_primary(lambda: [self.folder.set_aside(step) for step in damaged])
        for step, error in damaged.items():
            notes.append(
                f"{error} It is set aside as {step}.damaged, and the run resumes from step "
                f"{saved['step']}."
            )
        for note in notes:
            warnings.warn(note, stacklevel=4)
        return state, saved

    def _attempt(self, step: int) -> tuple[Any, Manifest, list[str]]:
        saved = processes.together(lambda: self.folder.manifest(step))
        template = layout.leaves(self.state)
        constants = _injected_constants(self.state, template)
        differences = self._compare_settings(saved, template)
        plan, like = None, template
        if any(name in ("state", "decay") for name, _ in differences):
            plan = Plan(saved["leaves"], saved["decays"], self.state)
            like = {source: template[key] for key, source in plan.sources.items()}
        # Damage must show before the data is moved, since some iterators cannot go back.
        restored = {} if self._refused(differences) else reading.leaves(self.folder, saved, like)
        differences += processes.together(lambda: self._compare_data(saved))
        processes.together(lambda: self._raise_unless_allowed(step, differences))

        state, afresh = plan.carry(restored) if plan else (layout.rebuild(self.state, restored), [])
        if saved["run"]:
            self.judge.restore(saved["run"], saved["ranked_by"])
        if differences:
            told = f"resuming step {step} with allowed changes:{compare.listing(differences)}"
            fresh = [Difference("state", f"starts afresh: {path}") for path in afresh]
            self.display.say(told + compare.listing(fresh), logging.WARNING)
        return state, saved, _why_bits_may_differ(saved, template) + _overridden(constants, state)

    def _compare_settings(self, saved: Manifest, template: dict[str, Any]) -> list[Difference]:
        differences = compare.configs(saved["config"], self.config)
        if run := saved["run"]:
            monitor = self.judge.saved()["monitor"]
            differences += compare.settings("seed", run["seed"], self.seed)
            differences += compare.settings("decay.monitor", run["monitor"], monitor)
        of_decay = compare.decays(saved["decays"], manifest.decays(self.state))
        entries = {key: layout.describe(key, leaf) for key, leaf in template.items()}
        nodes = layout.node_types(self.state)
        return differences + of_decay + compare.structure(saved, entries, nodes, bool(of_decay))

    def _compare_data(self, saved: Manifest) -> list[Difference]:
        """Moves the feed to this process's saved position."""
        if saved["run"] is None:
            line = "data: save() wrote this checkpoint, with no position; it would start at epoch 1"
            return [Difference("data", line)]
        positions = saved["run"]["data"]
        own = positions[jax.process_index() % len(positions)]
        processes_differ = compare.settings("data.processes", len(positions), jax.process_count())
        return processes_differ + self.feed.seek(own, saved["step"])

    def _refused(self, differences: list[Difference]) -> list[Difference]:
        return [
            difference
            for difference in differences
            if not any(f"{difference.name}.".startswith(f"{name}.") for name in self.allowed)
        ]

    def _raise_unless_allowed(self, step: int, differences: list[Difference]) -> None:
        if refused := self._refused(differences):
            names = list(dict.fromkeys([*self.allowed, *(name for name, _ in refused)]))
            raise CheckpointMismatch(
                f"{self.folder / step} does not fit this run.{compare.listing(refused)}\n"
                f"If these changes are meant, pass allow_changes={json.dumps(names)}."
            )


def _why_bits_may_differ(saved: Manifest, template: dict[str, Any]) -> list[str]:
    now = manifest.environment()
    reasons = [
        f"{name}: {old} -> {now[name]}"
        for name, old in saved["environment"].items()
        if now.get(name, old) != old
    ]
    for key, leaf in template.items():
        entry, sharding = saved["leaves"].get(key), arrays.placement(leaf)
        if entry is None or entry["shape"] != list(np.shape(leaf)):
            continue
        old = entry.get("shard_shape", entry["shape"])
        new = entry["shape"] if sharding is None else list(sharding.shard_shape(leaf.shape))
        if old != new:
            reasons.append(f"the shards of {layout.show(key)}, one to a device: {old} -> {new}")
            break
    flags = os.environ.get("XLA_FLAGS", "").lower().split()
    deterministic = {f"--xla_gpu_deterministic_ops{end}" for end in ("", "=true", "=1")}
    if jax.default_backend() == "gpu" and deterministic.isdisjoint(flags):
        reasons.append("a GPU needs XLA_FLAGS=--xla_gpu_deterministic_ops=true")
    if not reasons:
        return []
    return [
        f"The state of step {saved['step']} is restored exactly, but later steps may differ from "
        f"the unbroken run's in their last bits ({'; '.join(reasons)})."
    ]


def _injected_constants(state: Any, leaves: dict[str, Any]) -> dict[str, np.ndarray]:
    """The values that `optax.inject_hyperparams` keeps in the state, other than schedules'."""
    constants = {}
    for node, kind in layout.node_types(state).items():
        if kind.startswith("Inject") and kind.endswith("HyperparamsState"):
            prefix = f"{node}/hyperparams".lstrip("/")
            for key in (key for key in leaves if key.startswith(f"{prefix}/")):
                schedule = f"{prefix}_states{key.removeprefix(prefix)}/"
                if not any(other.startswith(schedule) for other in leaves):
                    constants[key] = np.array(leaves[key])
    return constants


def _overridden(constants: dict[str, np.ndarray], restored: Any) -> list[str]:
    leaves = layout.leaves(restored) if constants else {}
    lines = [
        f"{layout.path_of(key)[-1]} is {np.asarray(leaves[key])!s}, not the code's {value!s}"
        for key, value in constants.items()
        if not np.array_equal(leaves[key], value)
    ]
    if not lines:
        return []
    return [
        f"inject_hyperparams keeps its values in the state, so the saved ones win: "
        f"{'; '.join(lines)}. Set them in run.state, or name them in static_args."
    ]
