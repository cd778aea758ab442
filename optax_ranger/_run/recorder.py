"""Turning each step's readings into a row of history, once the device has them."""

import collections
import operator
import time
from typing import Any

from optax_ranger._checkpoint import processes
from optax_ranger._core.trees import is_variable, unwrap
from optax_ranger._rate.state import RateState
from optax_ranger._run.display import Display
from optax_ranger._run.history import History, Row
from optax_ranger._run.probe import Rate, RateFinder, Reading, split_logged

_SECONDS_BETWEEN_DRAINS = 0.1
_MOST_UNDRAINED = 64
_SECONDS_BETWEEN_WRITES = 2.0


class _Step:
    """What is known of one step, in order: readings of the device, and values on the host."""

    __slots__ = ("entries", "epoch", "logged", "number")

    def __init__(self, number: int, epoch: int) -> None:
        self.number, self.epoch, self.logged = number, epoch, False
        self.entries: list[Reading | dict[str, Any]] = []

    def is_ready(self) -> bool:
        return all(isinstance(entry, dict) or entry.is_ready() for entry in self.entries)


class Recorder:
    """Keeps the history and tells of decays. It waits for the device only when flushed."""

    def __init__(self, history: History, display: Display, state: Any) -> None:
        self._history, self._display = history, display
        self._writes = processes.is_primary()
        self._find_rate = RateFinder(state)
        self._step: _Step | None = None
        self._pending: collections.deque[_Step] = collections.deque()
        self._unwritten: list[Row] = []
        self._drained_at = self._written_at = time.monotonic()
        self._read_last: Any = None
        self._rate: Rate | None = None
        self._has_decay = False

    def start(self, state: Any) -> None:
        """Notes where the rate stands before the first step."""
        rate = self._find_rate(state)
        self._has_decay = rate is not None and rate.rate_settings.decay is not None
        self._rate = rate and Reading("", rate, {}).read()[0]

    def begin(self, number: int, epoch: int) -> None:
        """Opens a step."""
        self._step = _Step(number, epoch)

    def _unread(self, state: Any) -> RateState | None:
        """The rate state, unless it is the very one that was last read."""
        rate = self._find_rate(state)
        if rate is None:
            return None
        version: Any = rate
        if is_variable(rate.decay_count):  # NNX changes the same state in place.
            version = unwrap(rate.progress.updates_done), unwrap(rate.decay_count)
            if self._read_last and all(map(operator.is_, version, self._read_last)):
                return None
        elif version is self._read_last:
            return None
        self._read_last = version
        return rate

    def log(self, state: Any, scalars: dict[str, Any]) -> None:
        """Adds scalars to the open step's row."""
        step = self._step
        assert step is not None
        host, device = split_logged(scalars)
        step.logged = True
        if device:
            rate = self._unread(state)
            try:
                step.entries.append(Reading("update", rate, device))
            except ValueError:  # They lie on different devices, and cannot enter one computation.
                step.entries.append(Reading("update", rate, {}))
                step.entries += [Reading("update", None, {k: v}) for k, v in device.items()]
        if host:
            step.entries.append(host)

    def look(self, state: Any, cause: str) -> None:
        """Reads the rate if it matters and may have moved. A decay is put down to `cause`."""
        step = self._step
        if step is not None and (step.logged or self._has_decay) and (rate := self._unread(state)):
            step.entries.append(Reading(cause, rate, {}))

    def commit(self) -> None:
        """Closes the open step."""
        if self._step is not None and self._step.entries:
            self._pending.append(self._step)
        self._step = None
        self._display.advance()
        now = time.monotonic()
        if (
            len(self._pending) >= _MOST_UNDRAINED
            or now - self._drained_at > _SECONDS_BETWEEN_DRAINS
        ):
            self._drained_at = now
            self.drain(wait=False)
            if now - self._written_at > _SECONDS_BETWEEN_WRITES:
                self._write(durable=False)

    def abandon(self) -> None:
        """Forgets a step that was left half done."""
        self._step = None

    def drain(self, wait: bool) -> None:
        """Makes rows of the closed steps: of all if `wait`, else of those that are ready."""
        shown: Row = {}
        while self._pending and (wait or self._pending[0].is_ready()):
            step = self._pending.popleft()
            row = self._row(step, closed=True)
            shown |= row
            if step.logged or "decay" in row:
                self._unwritten.append(row)
        if shown:
            self._display.show(shown, self._rate and self._rate.stalls)

    def _row(self, step: _Step, closed: bool) -> Row:
        row: Row = {"step": step.number, "epoch": step.epoch}
        values: Row = {}
        current = None  # the rate after this step's decays so far
        for entry in step.entries:
            rate, logged = (None, entry) if isinstance(entry, dict) else entry.read()
            values |= logged
            if rate is None:
                continue
            if rate.last is not None:
                row["learning_rate"] = rate.last
            if closed and isinstance(entry, Reading):
                if self._rate is not None and rate.decays > self._rate.decays:
                    row["decay"] = "+".join(filter(None, (row.get("decay"), entry.cause)))
                    current = self._tell_decay(step, entry.cause, self._rate, rate, current)
                self._rate = rate
        return row | values

    def _tell_decay(
        self, step: _Step, cause: str, before: Rate, after: Rate, current: float | None
    ) -> float:
        what, old = ("scale", before.scale) if after.last is None else ("rate", after.last)
        old = old if current is None else current
        new = old * after.scale / before.scale
        stalls = "" if after.stalls is None else f", stalls {after.stalls}"
        self._display.say(
            f"step {step.number}: decay on {cause}: {what} {old:.4g} -> {new:.4g}{stalls}"
        )
        return new

    def _write(self, durable: bool) -> None:
        rows, self._unwritten, self._written_at = self._unwritten, [], time.monotonic()
        if self._writes:
            self._history.append(rows, durable)

    def flush(self, durable: bool = False) -> None:
        """Waits for the closed steps and writes them."""
        self.drain(wait=True)
        self._write(durable)

    def rows(self) -> list[Row]:
        """The whole history, with what the open step has logged so far."""
        self.flush()
        step = self._step
        return self._history.rows() + ([self._row(step, False)] if step and step.logged else [])
