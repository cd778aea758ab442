"""`Run`: the order in which a step is committed."""

import datetime
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import jax

from optax_ranger._checkpoint import plain, processes, writing
from optax_ranger._checkpoint.folder import Folder
from optax_ranger._rate import locate
from optax_ranger._rate.decay import check_monitor
from optax_ranger._rate.events import end_epoch
from optax_ranger._rate.monitor import StallMonitor
from optax_ranger._run.display import Display
from optax_ranger._run.feed import Feed, check_data
from optax_ranger._run.guards import check_counts, check_tokens, tokens_counted
from optax_ranger._run.history import History
from optax_ranger._run.judge import Judge
from optax_ranger._run.keeper import Keeper
from optax_ranger._run.keys import Keys
from optax_ranger._run.lock import Lock
from optax_ranger._run.recorder import Recorder
from optax_ranger._run.resume import Resume, allowed_changes
from optax_ranger._run.signals import Clock, Interrupts
from optax_ranger._state import layout


class Run:
    """Gives a training loop its batches, and saves and resumes all that the loop depends on.

    A step is committed when the loop asks for the next batch: first its validation, then the end
    of its epoch, then the save. An exception or `break` saves nothing more. SIGTERM and SIGINT
    finish the step, save, and raise `SystemExit(143)` or `KeyboardInterrupt`.

    Args:
        directory: Where checkpoints and history go. If it holds a checkpoint, the run resumes.
        state: A fresh state: any pytree, or NNX objects, which are restored in place.
        data: `Batches`, a sequence or iterable of batches, or a function from the epoch, from 1,
            to one of these.
        epochs: Epochs in all, over every start.
        steps: Steps in all. The first limit reached ends the run.
        steps_per_epoch: Cuts one endless source into epochs.
        seed: The seed of `key`.
        config: Settings that a resume must match: dicts, dataclasses, numbers and strings.
        save_every: A `timedelta`, a number of steps, or None for no regular saves.
        keep_last: How many of the latest checkpoints stay; None for all.
        keep_best: How many of the best stay, by the monitor's first metric or the lowest "loss".
        monitor: For ranking and early stopping, where the optimizer has no monitor.
        allow_changes: Differences from the checkpoint that are meant: "config", "config.KEY",
            "seed", "decay", "data", "state". Any other raises `CheckpointMismatch`.
        progress: Show a progress bar. By default, at a terminal or in a notebook.

    Attributes:
        state: The state. Assign each step's result to it.
        resumed_from: The step of the checkpoint that was resumed, or None.
        outcome: "finished", "stopped_early" or "stopped"; None until the loop has ended.

    Examples:
        >>> for limit in (2, 3):
        ...     with orx.Run("runs/sum", jnp.zeros(()), [1, 2, 3], steps=limit) as run:
        ...         for batch in run:
        ...             run.state += batch
        >>> run.resumed_from, run.step, float(run.state)
        (2, 3, 6.0)
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Any,
        data: Any,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        steps_per_epoch: int | None = None,
        seed: int = 0,
        config: Any = None,
        save_every: datetime.timedelta | int | None = datetime.timedelta(minutes=5),
        keep_last: int | None = 3,
        keep_best: int = 1,
        monitor: StallMonitor | None = None,
        allow_changes: Iterable[str] = (),
        progress: bool | None = None,
    ) -> None:
        counts = {"epochs": epochs, "steps": steps, "steps_per_epoch": steps_per_epoch}
        check_counts(save_every, keep_best, seed, keep_last=keep_last, **counts)
        check_data(data, epochs, steps_per_epoch)
        check_monitor(monitor)
        allowed = allowed_changes(allow_changes)
        for key, leaf in layout.leaves(state).items():
            layout.describe(key, leaf)  # What cannot be saved is refused now, not at the save.

        self.state = state
        self.resumed_from: int | None = None
        self.outcome: str | None = None
        self._epochs, self._steps, self._save_every = epochs, steps, save_every
        self._seed, self._config = int(seed), plain.settings(config, "config")
        self._keys = Keys(self._seed)
        self._folder = Folder(directory)
        self._feed = Feed(data, steps_per_epoch and int(steps_per_epoch))
        self._judge = Judge(state, monitor, needs_ranking=keep_best > 0)
        self._display = Display(progress)
        self._history = History(self._folder)
        self._interrupts, self._lock = Interrupts(), Lock()
        self._step = 0
        self._metrics: dict[str, float] = {}
        self._in_step = self._used = self._entered = self._stop_asked = self._stalled_out = False
        try:
            self._open(allowed)
            self._keeper = Keeper(self._folder, keep_last, keep_best, self._judge.ranked_by)
            self._recorder = Recorder(self._history, self._display, self.state)
        except BaseException:
            self._feed.close()
            self._lock.release()
            raise

    @property
    def step(self) -> int:
        """The step in progress, from 1. Outside the loop, the steps done."""
        return self._step

    @property
    def epoch(self) -> int:
        """The epoch of `step`, from 1."""
        return max(self._feed.epoch - (self._feed.in_epoch == 0), 1)

    @property
    def last_in_epoch(self) -> bool:
        """Whether this step ends its epoch. If the data has no length, it fetches early."""
        self._require_step("last_in_epoch")
        return self._feed.last_in_epoch()

    @property
    def key(self) -> jax.Array:
        """This step's PRNG key: `fold_in(key(seed), step)`."""
        return self._keys.at(self._step)

    @property
    def history(self) -> list[dict[str, Any]]:
        """A dict for each logged step, over every start. Reading it waits for the device.

        It has "step", "epoch", "learning_rate", what was logged, what was validated with "val_"
        before its name, and "decay" with the cause if the step ended in one.
        """
        return self._recorder.rows()

    def log(self, **scalars: Any) -> None:
        """Adds scalars to this step's history. It never waits, and is safe with donation."""
        self._require_step("log")
        self._recorder.log(self.state, scalars)

    def validate(self, metrics: Mapping[str, Any] | jax.typing.ArrayLike) -> None:
        """Reports a validation, which may decay the rate, make a new best or stop the run."""
        self._require_step("validate")
        self._recorder.look(self.state, "update")
        self.state, values = self._judge.validate(self.state, metrics)
        self._metrics |= values
        self._recorder.log(self.state, {f"val_{name}": value for name, value in values.items()})
        self._recorder.look(self.state, "stall")

    def stop(self) -> None:
        """Ends the loop after this step, with a save. Call it in every process."""
        self._stop_asked = True

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._close(error)
        if error is None:
            self._interrupts.deliver()

    def __iter__(self) -> Iterator[Any]:
        if self._used:
            raise RuntimeError("This Run's loop has ended. Make a new Run to go on from its save.")
        self._used = True
        return self._loop()

    def _require_step(self, name: str) -> None:
        if not self._in_step:
            raise RuntimeError(f"run.{name} belongs to a step: use it inside `for batch in run`.")

    def _open(self, allowed: tuple[str, ...]) -> None:
        folder = self._folder

        def claim() -> None:
            folder.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(folder)
            if not any(found["run"] for found in folder.manifests().values()):
                self._history.check_free()

        processes.on_primary(claim)
        if steps := processes.gather(folder.steps())[0]:
            parts = self._feed, self._judge, self._display, self._seed, self._config, allowed
            self.state, saved = Resume(folder, self.state, *parts).from_newest(steps)
            self.resumed_from = self._step = saved["step"]
            self._stalled_out = bool(saved["run"] and saved["run"]["stopped_early"])
            self._display.say(f"resumed {folder} from step {self._step}")
        elif foreign := folder.foreign_steps():
            warnings.warn(
                f"{folder} holds Orbax checkpoints {foreign} that optax-ranger did not write. "
                "They are not resumed, and the run starts at step 1.",
                stacklevel=3,
            )
        processes.on_primary(folder.clear_leftovers)
        processes.on_primary(lambda: self._history.cut_back(self._step))

    def _loop(self) -> Iterator[Any]:
        self._interrupts.install()
        try:
            self._begin()
            tokens = tokens_counted(self.state)
            while self.outcome is None:
                batch = self._feed.take()
                self._step, self._in_step, self._metrics = self._step + 1, True, {}
                self._recorder.begin(self._step, self._feed.epoch)
                yield batch
                self._in_step = False
                if tokens is not None:
                    check_tokens(tokens, tokens_counted(self.state))
                    tokens = None
                self._commit()
            self._keeper.wait()
            self._display.close()
        finally:
            self._interrupts.uninstall()
            if not self._entered:
                self._close(None)
        self._interrupts.deliver()

    def _begin(self) -> None:
        feed = self._feed
        # The user's code may have cleared the stalls, or `stop_after` may have been raised.
        self._stalled_out = self._stalled_out and self._judge.should_stop(self.state)
        if (
            not self._decide_outcome(interrupted=False)
            and feed.in_epoch
            and feed.epoch_is_over(True)
        ):
            self._end_epoch()  # The data was allowed to change, and is shorter now.
        if self._decide_outcome(interrupted=False):
            return
        if not feed.fetch(remember=True):
            return self._out_of_data()
        processes.on_primary(lambda: self._history.note_start(self._step))
        self._recorder.start(self.state)
        self._clock = Clock(self._save_every, self._interrupts)
        length = feed.epoch_length
        by_epochs = None
        if length and self._epochs:
            by_epochs = self._step + (self._epochs - feed.epoch + 1) * length - feed.in_epoch
        self._display.open(self._step, min(filter(None, (self._steps, by_epochs)), default=None))

    def _decide_outcome(self, interrupted: bool) -> bool:
        out_of_steps = self._steps is not None and self._step >= self._steps
        if self._stalled_out:
            self.outcome = "stopped_early"
        elif out_of_steps or (self._epochs is not None and self._feed.epoch > self._epochs):
            self.outcome = "finished"
        elif interrupted or self._stop_asked:
            self.outcome = "stopped"
        return self.outcome is not None

    def _end_epoch(self) -> None:
        if locate.rate_states(self.state):
            self.state = end_epoch(self.state)
            self._recorder.look(self.state, "epoch end")
        self._feed.next_epoch()

    def _commit(self) -> None:
        feed, recorder = self._feed, self._recorder
        self._keeper.check()
        recorder.look(self.state, "update")
        save, interrupted = self._clock.tick(self._step)
        if self._metrics:
            self._stalled_out = self._judge.should_stop(self.state)
            save |= self._keeper.is_among_best(self._step, self._metrics)
        save |= self._decide_outcome(interrupted)
        if feed.epoch_is_over(remember=save):
            self._end_epoch()
            save |= self._decide_outcome(interrupted)
        # A function of the epoch is not asked for one that will never be trained.
        is_last = self.outcome in ("finished", "stopped_early") and feed.by_epoch
        has_more = is_last or feed.fetch(remember=save or feed.in_epoch == 0)
        recorder.commit()
        if self._metrics:
            self._tell_validation()
        if save or not has_more:
            self._save()
        if not has_more and self.outcome is None:
            self._out_of_data()

    def _tell_validation(self) -> None:
        self._recorder.drain(wait=True)
        name = self._judge.ranked_by[0]
        if self._judge.is_new_best(self._step, self._metrics):
            self._display.say(f"step {self._step}: new best {name} {self._metrics[name]:.6g}")
        if self._stalled_out:
            stalls = ", ".join(f"{k} {n}" for k, n in self._judge.stalled(self.state).items())
            self._display.say(f"step {self._step}: stopping early after stalls: {stalls}")

    def _out_of_data(self) -> None:
        if self._step and self._epochs is None and self._steps is None:
            self.outcome = "finished"
            return
        self._keeper.wait()
        raise ValueError(
            f"data has no batch for step {self._step + 1}, in epoch {self._feed.epoch}. "
            "An iterator is spent after one pass: give a sequence, or a function from the epoch "
            "to an iterator."
        )

    def _save(self) -> None:
        self._recorder.flush(durable=True)
        run = {
            "seed": self._seed,
            "outcome": self.outcome,
            "stopped_early": self._stalled_out,
            "data": processes.gather(self._feed.position()),
            **self._judge.saved(),
        }
        described = writing.fields(
            self._step,
            self.state,
            metrics=plain.settings(self._metrics, "metrics") or None,
            ranked_by=self._judge.ranked_by,
            config=self._config,
            run=run,
        )
        self._keeper.save(described, self.state)
        self._clock.saved()

    def _close(self, error: BaseException | None) -> None:
        self._used, self._in_step = True, False
        self.outcome = self.outcome or "stopped"
        self._interrupts.uninstall()
        self._recorder.abandon()
        try:
            self._keeper.wait()
            try:
                self._recorder.flush()
            except Exception:
                if error is None:  # Else the first error is the cause, and these rows are unsaved.
                    raise
        finally:
            self._display.close()
            self._feed.close()
            self._lock.release()
