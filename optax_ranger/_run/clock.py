"""Deciding, in all processes alike, when a timed save is due and when to stop."""

import datetime
import time
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils

from optax_ranger._run.signals import StopSignals

_SECONDS_BETWEEN_VOTES = 1.0
_MOST_STEPS_BETWEEN_VOTES = 100


class Clock:
    """Watches `save_every`, `time_limit` and the stop signals. The limit counts from its making."""

    def __init__(
        self,
        save_every: int | datetime.timedelta | None,
        time_limit: datetime.timedelta | None,
        signals: StopSignals,
    ) -> None:
        now = self._saved_at = self._voted_at = self._ticked_at = time.monotonic()
        is_timed = isinstance(save_every, datetime.timedelta)
        self._interval = save_every.total_seconds() if is_timed else np.inf  # type: ignore[union-attr]
        self._deadline = None if time_limit is None else now + time_limit.total_seconds()
        self._signals, self._is_alone = signals, jax.process_count() == 1
        self._longest_step = 0.0
        self._vote_after, self._unvoted = 1, 0

    def restart(self) -> None:
        """Starts the wait for the next timed save, and the timing of the next step."""
        self._saved_at = self._ticked_at = time.monotonic()

    def tick(self, must_vote: bool, time_to_save: Callable[[], float]) -> tuple[bool, bool]:
        """After a step: whether a timed save is due, and whether the run must stop."""
        now = time.monotonic()
        is_due, is_late = now - self._saved_at >= self._interval, False
        if self._deadline is not None:
            self._longest_step = max(self._longest_step, now - self._ticked_at)
            self._ticked_at = now
            to_next_vote = 0 if self._is_alone else 2 * _SECONDS_BETWEEN_VOTES
            is_late = now + self._longest_step + to_next_vote + time_to_save() >= self._deadline
        if self._is_alone:
            return is_due, is_late or bool(self._signals.received)
        # Agreeing costs milliseconds, so it is done about once a second, at a step set in advance.
        self._unvoted += 1
        if self._unvoted < self._vote_after and not must_vote:
            return False, False
        return self.vote(is_due, is_late)

    def vote(self, is_due: bool = False, is_late: bool = False) -> tuple[bool, bool]:
        """As `tick`, from what any process has seen. All processes must call it."""
        signals = self._signals
        if self._is_alone:
            return is_due, is_late or bool(signals.received)
        pace = self._unvoted * _SECONDS_BETWEEN_VOTES / max(time.monotonic() - self._voted_at, 1e-6)
        proposed = min(max(int(pace), 1), _MOST_STEPS_BETWEEN_VOTES)
        votes = multihost_utils.process_allgather(
            np.array([signals.received, is_due, is_late, proposed], np.int32)
        )
        self._vote_after, self._unvoted = int(votes[:, 3].min()), 0
        self._voted_at = time.monotonic()
        if number := int(votes[:, 0].max()):
            signals.received, signals.is_agreed = number, True
        return bool(votes[:, 1].any()), bool(number or votes[:, 2].any())
