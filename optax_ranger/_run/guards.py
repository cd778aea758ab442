"""Mistakes in a run's set-up that are caught before they cost a night of training."""

import datetime
from typing import Any

import numpy as np

from optax_ranger._core import checks
from optax_ranger._rate import locate
from optax_ranger._rate.status import read as read_status


def check_counts(save_every: Any, keep_best: Any, seed: Any, **optional: Any) -> None:
    """Checks the whole numbers among `Run`'s arguments. Those in `optional` may be None."""
    if not isinstance(save_every, datetime.timedelta):
        optional["save_every"] = save_every
    elif save_every < datetime.timedelta(0):
        raise ValueError(f"save_every must not be negative, got {save_every}.")
    for name, value in optional.items():
        if value is not None:
            checks.integer(name, value)
    checks.integer("keep_best", keep_best, least=0)
    checks.integer("seed", seed, least=0, most=2**32 - 1)


def tokens_counted(state: Any) -> list[int] | None:
    """The count of each rate state that has a unit of tokens, or None if none has."""
    found = [rate for rate in locate.rate_states(state) if rate.rate_settings.counts_tokens]
    return [read_status(rate).tokens for rate in found] or None


def check_tokens(before: list[int], after: list[int] | None) -> None:
    """Raises if a step has left the counts of tokens as they were."""
    if np.array_equal(before, after or []):
        raise ValueError(
            "The learning rate moves by tokens, and the first step counted none. "
            "Call state = count_tokens(state, n) after each update."
        )
