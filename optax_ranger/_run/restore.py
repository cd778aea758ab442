"""Restoring a run from a checkpoint: to resume it, to fork another, or to roll it back."""

import dataclasses
import json
import time
from collections.abc import Mapping
from typing import NamedTuple

import jax

from optax_ranger._checkpoint import api, compare, processes, reading
from optax_ranger._checkpoint.compare import Difference
from optax_ranger._checkpoint.errors import CheckpointError, CheckpointMismatch
from optax_ranger._checkpoint.folder import Folder
from optax_ranger._checkpoint.manifest import Manifest, Settings
from optax_ranger._checkpoint.members import members_in
from optax_ranger._core.trees import Leaf, PyTree
from optax_ranger._rate import records
from optax_ranger._run import changes
from optax_ranger._run.data.position import DataPosition
from optax_ranger._run.options import Options
from optax_ranger._state import differences, layout
from optax_ranger._state.carry import Plan


class Restored(NamedTuple):
    """A state from a checkpoint, and what the user is to be told of it."""

    state: PyTree
    saved: Manifest
    allowed: list[Difference]  # what differs, and may
    fresh: list[str]  # the leaves that were not carried over
    warnings: list[str]
    damaged: dict[int, str]  # the newer checkpoints that were passed over, and why
    seconds_to_seek: float  # in the data

    def is_carried_over(self) -> bool:
        """Whether the state has another structure than the checkpoint."""
        return _needs_carrying(self.allowed)


def _needs_carrying(found: list[Difference]) -> bool:
    return any(name in ("state", "decay") for name, _ in found)


def _check_members(checkpoint: object, saved: Manifest, template: Mapping[str, Leaf]) -> None:
    """Refuses a change of the leading axis, after which every array would start fresh."""
    fresh = {key: layout.describe(key, leaf) for key, leaf in template.items()}
    old, new = members_in(saved["leaves"]), members_in(fresh)
    shapes = [
        (x["shape"], saved["leaves"][k]["shape"]) for k, x in fresh.items() if k in saved["leaves"]
    ]
    if old != new and not any(now == before for now, before in shapes if now):
        raise CheckpointMismatch(
            f"{checkpoint} does not fit this run. The state's leading axis, for the replicas of "
            f"pmap or the members of a sweep, has changed from {old or 'none'} to {new or 'none'}, "
            "so no array can be carried over, whatever allow_changes says. Resume with the same "
            "axis, or start a new folder from the weights of load_params."
        )


def state_at(folder: Folder, step: int, like: PyTree) -> tuple[PyTree, Manifest]:
    """The state in one of the run's own checkpoints, placed as `like` is. Any step may call it."""
    saved, template = processes.together(lambda: folder.manifest(step)), layout.leaves(like)
    if set(template) != set(saved["leaves"]):
        lines = compare.listing(compare.of_state(differences.between(saved, like)))
        raise CheckpointMismatch(f"The state has other leaves than it had in step {step}.{lines}")
    return reading.rebuilt(like, saved, reading.leaves(folder, saved, template)), saved


def candidates(folder: Folder) -> tuple[list[int], list[int]]:
    """The steps to resume from, and the later ones that `save` wrote from inside the loop."""
    steps, by_hand = api.current_steps(folder), []
    manifests = folder.manifests() if steps else {}
    while steps and steps[-1] in manifests and manifests[steps[-1]].get("during_run"):
        by_hand.append(steps.pop())
    return steps, by_hand


def fork_point(source: Folder) -> tuple[Folder, list[int]]:
    """The folder and the steps that `start_from` means."""
    try:
        folder, steps = api.locate(source)
    except CheckpointError as error:
        raise CheckpointError(f"start_from: {error}") from None
    return folder, (candidates(folder)[0] or steps) if folder is source else steps


@dataclasses.dataclass
class Restorer:
    """What the code brings to a resume or a fork. It changes nothing on the disk."""

    options: Options
    data: DataPosition
    monitor: Settings | None
    arguments: Settings

    def from_newest(self, folder: Folder, steps: list[int], like: PyTree) -> Restored:
        """Restores the newest valid one of `steps` into `like`, and moves the data there."""
        found, damaged = reading.newest_valid(
            folder, steps, lambda n: self._attempt(folder, n, like)
        )
        return found._replace(damaged={step: str(error) for step, error in damaged.items()})

    def _attempt(self, folder: Folder, step: int, like: PyTree) -> Restored:
        saved = processes.together(lambda: folder.manifest(step))
        template, constants = layout.leaves(like), changes.settings_in(like)
        found = self._compare_settings(saved, like)
        if _needs_carrying(found):
            _check_members(folder / step, saved, template)
        plan = Plan(saved, like) if _needs_carrying(found) else None
        # Damage must show before the data is moved, since some iterators cannot go back.
        wanted = plan.wanted if plan else template
        leaves = {} if self._refused(found) else reading.leaves(folder, saved, wanted)
        warnings: list[str] = []
        began = time.monotonic()
        found += processes.together(lambda: self._compare_data(saved, warnings))
        seconds = time.monotonic() - began
        processes.together(lambda: self._raise_unless_allowed(folder / step, found))
        state, fresh = plan.carry(leaves) if plan else (reading.rebuilt(like, saved, leaves), [])
        warnings += changes.of_arguments(saved, self.arguments)
        warnings += changes.of_environment(saved, template) + changes.of_settings(constants, state)
        # A change that only one process has seen concerns them all.
        everywhere = {Difference(*d): None for own in processes.gather(found) for d in own}
        return Restored(state, saved, list(everywhere), fresh, warnings, {}, seconds)

    def _compare_settings(self, saved: Manifest, like: PyTree) -> list[Difference]:
        found = compare.configs(saved["config"], self.options.config)
        if run := saved["run"]:
            found += compare.settings("seed", run["seed"], self.options.seed)
            found += compare.settings("decay.monitor", run["monitor"], self.monitor)
        of_decay = compare.decays(saved["decays"], records.decays(like))
        return found + of_decay + compare.of_state(differences.between(saved, like, bool(of_decay)))

    def _compare_data(self, saved: Manifest, warnings: list[str]) -> list[Difference]:
        """Moves the data to this process's saved position."""
        if saved["run"] is None:
            line = "data: save() wrote this checkpoint, with no position; it would start at epoch 1"
            return [Difference("data", line)]
        step, positions = saved["step"], saved["run"]["data"]
        own = positions[jax.process_index() % len(positions)]
        will_train = not self.options.is_reached(step, own["epoch"])
        found = compare.settings("data.processes", len(positions), jax.process_count())
        found += self.data.seek(own, step, will_train)
        if will_train and self.data.has_refilled(own):
            if self.options.has_limit():
                warnings.append(
                    f"data is an iterator that the run had spent by step {step}. This one starts "
                    f"again from its first batch, as epoch {own['epoch']}."
                )
            else:
                self.data.spend()
        return found

    def _refused(self, found: list[Difference]) -> list[Difference]:
        allowed = self.options.allow_changes
        return [d for d in found if not any(f"{d.name}.".startswith(f"{x}.") for x in allowed)]

    def _raise_unless_allowed(self, checkpoint: object, found: list[Difference]) -> None:
        if refused := self._refused(found):
            names = dict.fromkeys([*self.options.allow_changes, *(name for name, _ in refused)])
            raise CheckpointMismatch(
                f"{checkpoint} does not fit this run.{compare.listing(refused)}\n"
                f"If these changes are meant, pass allow_changes={json.dumps(list(names))}."
            )
