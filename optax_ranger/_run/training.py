"""All that a run's checkpoint holds, and how that is saved, restored and rolled back."""

import logging
import time

import jax

from optax_ranger._checkpoint import compare, plain, processes, reading, writing
from optax_ranger._checkpoint.folder import Folder
from optax_ranger._checkpoint.manifest import Metrics, Outcome, RunRecord
from optax_ranger._checkpoint.notes import Notes
from optax_ranger._checkpoint.ranking import Candidate
from optax_ranger._checkpoint.retention import Retention
from optax_ranger._core.trees import PyTree
from optax_ranger._rate import events, locate
from optax_ranger._run import changes, finite, mistakes, restore
from optax_ranger._run.data.position import DataPosition
from optax_ranger._run.display import Display
from optax_ranger._run.history import History
from optax_ranger._run.loggers import Loggers
from optax_ranger._run.options import Options
from optax_ranger._run.recorder import Recorder
from optax_ranger._run.restore import Restored, Restorer
from optax_ranger._run.rollback import Stretches
from optax_ranger._run.saving import Saver
from optax_ranger._run.validation import Validation


class Training:
    """A run's state, step, data position, stall counts and history, with the means to keep them."""

    def __init__(
        self, state: PyTree, data: DataPosition, options: Options, display: Display
    ) -> None:
        self.state, self.data, self.options, self.display = state, data, options, display
        self.unread: str | None = None  # what has changed the state since the user last read it
        self.step = 0
        self.resumed_from: int | None = None
        self.outcome: Outcome | None = None
        self.is_stalled_out = False
        self.metrics: Metrics = {}  # validated in this step
        self.notes = Notes()
        self.validation = Validation(state, options.monitor, options.keep_best > 0, self.notes)
        self.stretches = Stretches(options.rollback)
        retention = Retention(options.keep_last, options.keep_best, self.validation.ranked_by)
        self.saver = Saver(options.folder, retention, self.notes)
        self.history = History(options.folder)
        self.loggers = Loggers(options.loggers, self.notes)
        reserved = {"step", "epoch", "decay", *(["rollback"] if options.rollback else [])}
        self.recorder = Recorder(self.history, display, reserved, options.folder.is_local)
        self.recorder.listeners += [self.loggers] if self.loggers else []
        self.recorder.listeners += [self.stretches] if options.rollback else []
        # Read from the fresh state: jit may hand back the record of another, equal, optimizer.
        self._arguments = changes.arguments_of(state, options)
        self.flaws_at_start: dict[str, int] = {}

    @property
    def epoch(self) -> int:
        """The epoch of `step`, from 1."""
        return max(self.data.epoch - (self.data.in_epoch == 0), 1)

    def change_state(self, state: PyTree, cause: str) -> None:
        """Puts a state of the run's own making in place of the user's."""
        if self.unread is None and mistakes.is_replaced(self.state, state):
            self.unread = cause
        self.state = state

    def end_epoch(self, count: int = 1) -> None:
        """Tells the learning rates, if there are any, that epochs have ended."""
        for _ in range(count if locate.rate_states(self.state) else 0):
            self.change_state(events.end_epoch(self.state), "the end of an epoch")

    def wait_for_device(self) -> None:
        """Returns once the steps that were dispatched are done."""
        jax.block_until_ready(self.state)

    def restore(self, folder: Folder, steps: list[int]) -> Restored:
        """Goes on from the newest valid one of `steps` in `folder`. Nothing on disk changes."""
        began = time.monotonic()
        self.flaws_at_start = finite.flaws_of(self.state)
        monitor = self.validation.monitor_settings()
        restorer = Restorer(self.options, self.data, monitor, self._arguments)
        found = restorer.from_newest(folder, steps, self.state)
        self.change_state(found.state, f"the restore of step {found.saved['step']}")
        run = found.saved["run"]
        self.resumed_from = self.step = self.saver.last_step = found.saved["step"]
        # This is the best guess, until a save is seen.
        self.saver.longest = time.monotonic() - began - found.seconds_to_seek
        self.is_stalled_out = bool(run and run["stopped_early"])
        self.flaws_at_start |= run.get("flaws_at_start", {}) if run else {}
        self.validation.restore(run)
        self.stretches.restore(run, self.step)
        if found.allowed:
            fresh = compare.of_state(f"starts fresh: {path}" for path in found.fresh)
            told = compare.listing(found.allowed) + compare.listing(fresh)
            self.display.say(
                f"resuming step {self.step} with allowed changes:{told}", logging.WARNING
            )
        limits = changes.of_limits(self.step, self.epoch, self.options)
        for message in (
            found.warnings + limits + changes.of_seeking(found.seconds_to_seek, self.options)
        ):
            self.notes.add(message)
        return found

    def tell_validation(self) -> None:
        """Logs a new best or an early stop, after the decays that came before it."""
        step = self.step
        self.recorder.drain(wait=True)
        best = self.saver.best(self.stretches.verdicts(), Candidate(step, self.metrics))
        if best is None:
            self.validation.check_can_rank(self.metrics)
        elif best["step"] == step:
            name = self.validation.ranked_by[0]
            self.display.say(f"step {step}: new best {name} {best['value']:.6g}")
        if self.is_stalled_out:
            counts = self.validation.stalled(self.state)
            stalls = ", ".join(f"{name} {count}" for name, count in counts.items())
            self.display.say(f"step {step}: stopping early after stalls: {stalls}")

    def spoiled(self) -> list[str]:
        """The leaves that were finite at the start of the run, and no longer are."""
        return finite.spoiled(self.state, finite.flaws_of(self.state), self.flaws_at_start)

    def save(self, permanent: bool = False) -> None:
        """Starts the checkpoint of this step, after its history is on the disk."""
        self.recorder.flush(durable=True)
        self.loggers.flush()
        self.saver.wait()
        began, options, verdicts = time.monotonic(), self.options, self.stretches.verdicts()
        checkpoint = writing.draft(
            options.folder,
            self.step,
            self.state,
            metrics=self.metrics or None,
            ranked_by=self.validation.ranked_by,
            config=options.config,
            find_flaws=True,
        )
        spoiled = finite.spoiled(self.state, checkpoint.flaws, self.flaws_at_start)
        run: RunRecord = {
            "seed": options.seed,
            "outcome": self.outcome,
            "stopped_early": self.is_stalled_out,
            "data": processes.gather(self.data.position(is_final=self.outcome is not None)),
            "best": self.saver.best(verdicts, Candidate(self.step, self.metrics, not spoiled)),
            "monitor": self.validation.monitor_settings(),
            "monitor_state": self.validation.monitor_state(),
            "arguments": self._arguments,
            "keep": self.saver.settings(),
            "last_row": self.recorder.last_row,
            "finite": not spoiled,
            "flaws_at_start": self.flaws_at_start,
            "discarded": [*self.stretches.discarded],
            "rollback": plain.settings(self.stretches.saved(), "rollback"),
        }
        checkpoint.manifest.update({"run": run, "permanent": permanent})
        self.saver.start(checkpoint, verdicts, began)
        if spoiled:
            self.warn_of_spoiled(spoiled)

    def warn_of_spoiled(self, paths: list[str]) -> None:
        """Says that the state is no longer finite, unless a rollback is going to see to that."""
        if self.options.rollback and self.stretches.good:
            return
        last = self.saver.last_finite()
        remedy = (
            "No checkpoint is finite."
            if last is None
            else f"The last finite checkpoint is kept: go back to it in a new folder with "
            f"start_from={str(self.options.folder / last)!r}."
        )
        self.notes.add(
            f"The state of step {self.step} is not finite: {', '.join(paths[:3])}"
            f"{' and more' if paths[3:] else ''} now holds NaN or an infinity. {remedy}",
            topic="not finite",
        )

    def roll_back(self) -> int:
        """Takes the state back to the last good checkpoint, and gives its step."""
        assert self.options.rollback is not None
        self.saver.wait()
        goods, like = {good.step: good for good in self.stretches.good}, self.state
        (state, saved), damaged = reading.newest_valid(
            self.options.folder,
            list(goods),
            lambda n: restore.state_at(self.options.folder, n, like),
        )
        self.change_state(state, f"the rollback to step {saved['step']}")
        for error in damaged.values():
            self.notes.add(f"{error} The rollback goes back to step {saved['step']} instead.")
        self.stretches.good = [good for step, good in goods.items() if step not in damaged]
        self.validation.restore(run := saved["run"])
        good, failures = goods[saved["step"]], self.stretches.failures
        # It may have been saved before its step was known to end an epoch.
        self.end_epoch(good.epoch - (run["data"][0]["epoch"] if run else good.epoch))
        if self.options.rollback.factor != 1:
            self.state = events.scale_decay(self.state, self.options.rollback.factor**failures)
        self.end_epoch(self.data.epoch - good.epoch)
        self.metrics, self.is_stalled_out = {}, False
        return good.step
