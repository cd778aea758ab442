"""A run's saves in the background, and the pruning that follows each."""

import concurrent.futures
import time

from optax_ranger._checkpoint import processes, ranking, writing
from optax_ranger._checkpoint.folder import Folder
from optax_ranger._checkpoint.manifest import Metrics, Settings
from optax_ranger._checkpoint.notes import Notes
from optax_ranger._checkpoint.ranking import Candidate
from optax_ranger._checkpoint.retention import Retention, Verdicts


class Saver:
    """Starts saves, and knows which of the run's checkpoints exist and which is the best."""

    def __init__(self, folder: Folder, retention: Retention, notes: Notes) -> None:
        self._folder, self._retention, self._notes = folder, retention, notes
        self._kept: list[Candidate] = []
        self._by_earlier: Retention | None = None  # the settings under which they were kept
        self._unsaved_best: list[Candidate] = []  # With keep_best=0, it is only a record.
        self._saving: concurrent.futures.Future[None] | None = None
        self.longest = 0.0  # seconds
        self.last_step: int | None = None

    def take_stock(self) -> None:
        """Learns what the folder holds. What `save` wrote is the user's to delete."""
        manifests = [saved for saved in self._folder.manifests().values() if saved["run"]]
        self._kept = list(map(Candidate.of, manifests))
        if not manifests or not (run := manifests[-1]["run"]):
            return
        by = manifests[-1]["ranked_by"]
        self._by_earlier = Retention(**run["keep"], ranked_by=by) if "keep" in run else None
        if (best := run["best"]) and by == self._retention.ranked_by:
            self._unsaved_best = [Candidate(best["step"], {by[0]: best["value"]})]

    def warn_of_pruning(self, verdicts: Verdicts) -> None:
        """Warns if changed settings will delete checkpoints that were kept so far."""
        now, before = self._retention, self._by_earlier
        doomed = set(now.surplus(self._kept, verdicts))
        doomed -= set(before.surplus(self._kept, verdicts) if before else ())
        if before and before.keep_last is None and now.keep_last is not None:
            doomed |= {kept.step for kept in self._kept[:-1] if not kept.permanent}
            doomed -= set(now.best(self._kept, verdicts))
        if doomed:
            self._notes.add(
                f"With keep_last={now.keep_last} and keep_best={now.keep_best} by "
                f"{now.ranked_by[0]!r}, the coming saves will delete the checkpoints "
                f"{sorted(doomed)} in {self._folder}, which earlier settings kept. To keep them, "
                "stop now and pass keep_last=None, or move them."
            )

    def settings(self) -> Settings:
        """The retention's part of a checkpoint."""
        return {"keep_last": self._retention.keep_last, "keep_best": self._retention.keep_best}

    def is_among_best(self, step: int, metrics: Metrics, verdicts: Verdicts) -> bool:
        """Whether a checkpoint with these metrics would enter the top `keep_best`."""
        return step in self._retention.best([*self._kept, Candidate(step, metrics)], verdicts)

    def best(self, verdicts: Verdicts, new: Candidate) -> Settings | None:
        """Takes note of a step's metrics, and gives the step and value of the best so far."""
        by = self._retention.ranked_by
        known = {c.step: c for c in (*self._unsaved_best, *self._kept, new)}
        steps = ranking.in_order(known.values(), by, verdicts.discarded)
        if not steps:
            return None
        if self._retention.keep_best == 0:
            self._unsaved_best = [known[steps[0]]]
        return {"step": steps[0], "value": ranking.value(known[steps[0]].metrics, by)}

    def time_to_save(self) -> float:
        """How long a save may take, with the wait for the one under way."""
        return self.longest * (1 if self._saving is None else 2)

    def last_finite(self) -> int | None:
        """The newest checkpoint whose state is finite."""
        return next((kept.step for kept in reversed(self._kept) if kept.finite), None)

    def _make_way(self, step: int) -> None:
        if self._folder.is_taken(step) and step in self._folder.steps():
            saved = self._folder.manifest(step)
            if saved.get("during_run"):
                self._folder.set_aside(step, "by-hand")

    def start(self, checkpoint: writing.Draft, verdicts: Verdicts, began: float) -> None:
        """Starts a save. What it replaces is deleted only once it is known to open."""
        self.wait()
        step, known = checkpoint.manifest["step"], [*self._kept, Candidate.of(checkpoint.manifest)]
        surplus = self._retention.surplus(known, verdicts)

        def prune() -> None:
            for old in surplus:
                self._folder.delete(old)
            self.longest = max(self.longest, time.monotonic() - began)

        processes.on_primary(lambda: self._make_way(step))
        self._saving = writing.start(self._folder, checkpoint, prune)
        self._kept, self.last_step = [c for c in known if c.step not in surplus], step

    def check(self) -> None:
        """Raises if the save in the background has failed."""
        if self._saving is not None and self._saving.done():
            self.wait()

    def wait(self) -> None:
        """Waits for the save in the background, and raises if it has failed."""
        if self._saving is not None:
            concurrent.futures.wait([self._saving])
            saving, self._saving = self._saving, None
            saving.result()
