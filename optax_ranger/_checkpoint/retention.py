"""Which checkpoints of a run stay."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from optax_ranger._checkpoint import ranking
from optax_ranger._checkpoint.ranking import Candidate, Stretches


class Verdicts(NamedTuple):
    """What rollbacks have found out about a run's steps."""

    good: Collection[int] = ()  # checkpoints that a rollback may go back to
    discarded: Stretches = ()  # (after, last) of each stretch that was rolled back


@dataclasses.dataclass(frozen=True)
class Retention:
    """Keeps the latest, the best, the permanent, the last finite, and those a rollback needs."""

    keep_last: int | None
    keep_best: int
    ranked_by: list[str]

    def best(self, candidates: Sequence[Candidate], verdicts: Verdicts) -> list[int]:
        """The steps of the best `keep_best`."""
        return ranking.in_order(candidates, self.ranked_by, verdicts.discarded)[: self.keep_best]

    def surplus(self, candidates: Sequence[Candidate], verdicts: Verdicts) -> list[int]:
        """The steps that can go, out of `candidates` in rising order."""
        if self.keep_last is None:
            return []
        # A newer best may yet be rolled back, so it does not push out one that has been checked.
        checked = [c for c in candidates if c.step <= max(verdicts.good, default=-1)]
        wanted = {
            *(c.step for c in candidates[-self.keep_last :]),
            *(c.step for c in candidates if c.permanent),
            *[c.step for c in candidates if c.finite][-1:],
            *self.best(candidates, verdicts),
            *self.best(checked, verdicts),
            *verdicts.good,
        }
        return [c.step for c in candidates if c.step not in wanted]
