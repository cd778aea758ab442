"""What a run makes of its validations: stall counts, and when to stop early."""

import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optax_ranger._checkpoint import plain, processes, ranking
from optax_ranger._checkpoint.api import Scores, as_scores
from optax_ranger._checkpoint.manifest import RunRecord, Settings
from optax_ranger._checkpoint.members import members_of
from optax_ranger._checkpoint.notes import Notes
from optax_ranger._rate import locate, records, status
from optax_ranger._rate import monitor as monitoring
from optax_ranger._rate.events import report_validation
from optax_ranger._rate.monitor import StallMonitor

State = TypeVar("State")

_observe = jax.jit(monitoring.observe, static_argnums=0)


class Validation:
    """Reports to the optimizers' monitors, and keeps the counts of the run's own."""

    def __init__(
        self, state: object, monitor: StallMonitor | None, needs_ranking: bool, notes: Notes
    ) -> None:
        found = (rate.rate_settings.monitor for rate in locate.groups(state).values())
        self._in_optimizers = list(filter(None, found))
        self._own = None if monitor in self._in_optimizers else monitor
        self._members = members_of(state)
        self._counts = self._fresh_counts()
        self._ranker = monitor or records.monitor_in(state)
        self._needs_ranking, self._notes = needs_ranking, notes
        self.ranked_by = ranking.ranked_by(self._ranker)
        others = {other.metrics[0] for other in self._in_optimizers} - {tuple(self.ranked_by)}
        if others and monitor is None and needs_ranking:
            notes.add(
                f"The optimizers' monitors disagree on the metric that ranks checkpoints. "
                f"{self.ranked_by[0]!r} ({self.ranked_by[1]}) is in use, and not {sorted(others)}. "
                "Choose with Run(monitor=StallMonitor({name: 'min' or 'max'}))."
            )

    def _fresh_counts(self) -> monitoring.MonitorState | None:
        return monitoring.init(self._own, self._members) if self._own else None

    def scores(self, metrics: object) -> Scores:
        """The numbers in `metrics`, checked."""
        values = as_scores(metrics, self._ranker, self._members)
        everywhere = processes.gather(plain.settings(values, "metrics"))
        if any(other != everywhere[0] for other in everywhere):
            raise ValueError(f"metrics must be the same in every process, got {everywhere}.")
        return values

    def report(self, state: State, scores: Scores, step: int) -> State:
        """The state after a validation in `step`."""
        watched = self._own and monitoring.select(self._own, scores, self._members)
        if self._in_optimizers:
            state = report_validation(state, scores)
        if self._own and self._counts:
            self._counts = _observe(self._own, self._counts, watched, min(step, 2**31 - 1))
        return state

    def check_can_rank(self, scores: Scores) -> None:
        """Warns if all that a step has validated lacks the metric that ranks by default."""
        if self._ranker is None and self._needs_ranking and "loss" not in scores:
            self._notes.add(
                f"metrics has {list(scores)} and no 'loss', so no checkpoint is kept as the best. "
                "Pass monitor=StallMonitor({name: 'min' or 'max'}) to Run, or keep_best=0.",
                topic="no loss",
            )

    def stalled(self, state: object) -> dict[str, object]:
        """The stall count by metric."""
        counts: dict[str, object] = {}
        for rate in locate.groups(state).values():
            counts |= status.read(rate).stalled
        return counts | (plain.settings(self._counts.stall_counts, "") if self._counts else {})

    def should_stop(self, state: object) -> bool:
        """Whether, for every member, some monitor asks for an early stop."""
        asking = []
        if any(monitor.stop_after for monitor in self._in_optimizers):
            asking.append(status.status(state).should_stop)
        if self._own and self._counts and self._own.stop_after:
            counts = jax.device_get(self._counts)
            asking.append(monitoring.stalls(self._own, counts) >= self._own.stop_after)
        return bool(np.all(functools.reduce(np.logical_or, asking, False)))

    def monitor_settings(self) -> Settings | None:
        """The run's own monitor as JSON."""
        settings: Settings | None = records.monitor_settings(self._own)
        return settings

    def monitor_state(self) -> Settings | None:
        """Its counts as JSON."""
        state: Settings | None = plain.settings(self._counts, "monitor")
        return state

    def restore(self, saved: RunRecord | None) -> None:
        """Goes on from `saved`. Metrics that were not watched in the same way start fresh."""
        self._counts = self._fresh_counts()
        if not (self._own and self._counts and saved and saved["monitor"]):
            return
        old = saved["monitor_state"] or {}

        def restored(like: jax.Array, value: object) -> jax.Array:
            number = np.array(value, np.float64)
            fits = number.shape in ((), like.shape)
            return jnp.asarray(np.broadcast_to(number, like.shape), like.dtype) if fits else like

        same = set(self._own.metrics) & set(map(tuple, saved["monitor"]["metrics"]))
        for field in ("best_metrics", "stall_counts"):
            values = getattr(self._counts, field)
            values |= {name: restored(values[name], old[field][name]) for name, _ in same}
        most = restored(self._counts.most_stalls, old["most_stalls"])
        self._counts = self._counts._replace(most_stalls=most)
