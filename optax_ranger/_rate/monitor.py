"""Counting the validations that brought no improvement."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ranger._core import checks
from optax_ranger._core.leaves import cast, widest_float
from optax_ranger._rate.progress import INT32_MAX


@dataclasses.dataclass(frozen=True, init=False)
class StallMonitor:
    """Which metrics to watch, and what counts as a stall.

    Each metric has a best value and a count of the validations since it improved. Ties, NaN and
    infinities stall and never become the best.

    Args:
        metrics: Names mapped to "min" or "max". The first also ranks checkpoints. The default
            is `{"loss": "min"}`.
        combine: Which count the triggers see: that of the "first" metric, the highest ("any"
            metric has stalled) or the lowest ("all" have).
        min_delta: A gain must exceed this. One value, or a mapping with one by metric.
        relative: Take `min_delta` as a share of `|best|`.
        creep: Marian's rule: a gain under `min_delta` stalls yet moves the best value, and a
            positive gain equal to it improves.
        stop_after: Ask to stop while the combined count is at least this.

    Examples:
        >>> orx.StallMonitor({"loss": "min", "bleu": "max"}, combine="all").metrics
        (('loss', 'min'), ('bleu', 'max'))
    """

    metrics: tuple[tuple[str, str], ...]
    combine: str
    min_delta: tuple[float, ...]
    relative: bool
    creep: bool
    stop_after: int | None

    def __init__(
        self,
        metrics: Mapping[str, str] | Iterable[tuple[str, str]] | None = None,
        *,
        combine: str = "first",
        min_delta: float | Mapping[str, float] | Iterable[float] = 0.0,
        relative: bool = False,
        creep: bool = False,
        stop_after: int | None = None,
    ) -> None:
        pairs = _metric_pairs({"loss": "min"} if metrics is None else metrics)
        checks.choice("combine", combine, ("first", "any", "all"))
        if stop_after is not None:
            checks.integer("stop_after", stop_after, most=INT32_MAX)
        vars(self).update(
            metrics=pairs,
            combine=combine,
            min_delta=_deltas(min_delta, [name for name, _ in pairs]),
            relative=bool(relative),
            creep=bool(creep),
            stop_after=None if stop_after is None else int(stop_after),
        )


def _metric_pairs(metrics: Any) -> tuple[tuple[str, str], ...]:
    try:
        modes = dict(metrics)
    except (TypeError, ValueError):
        modes = {}
    if not modes or not all(isinstance(name, str) for name in modes):
        raise ValueError(
            f"metrics must map names to 'min' or 'max', as in {{'loss': 'min'}}; got {metrics!r}."
        )
    for name, mode in modes.items():
        checks.choice(f"The mode of metrics[{name!r}]", mode, ("min", "max"))
    return tuple(modes.items())


def _deltas(min_delta: Any, names: list[str]) -> tuple[float, ...]:
    if isinstance(min_delta, Mapping):
        if unknown := set(min_delta) - set(names):
            raise ValueError(f"min_delta names {sorted(unknown)}; the metrics are {names}.")
        deltas = [min_delta.get(name, 0.0) for name in names]
    elif isinstance(min_delta, tuple | list):
        if len(min_delta) != len(names):
            raise ValueError(f"min_delta needs one value for each of {names}, got {min_delta}.")
        deltas = list(min_delta)
    else:
        deltas = [min_delta] * len(names)
    for delta in deltas:
        checks.number("min_delta", delta, least=0)
    return tuple(map(float, deltas))


class MonitorState(NamedTuple):
    """The best value and the stall count by metric, and the highest combined count so far."""

    best_metrics: dict[str, jax.Array]
    stall_counts: dict[str, jax.Array]
    most_stalls: jax.Array


def init(monitor: StallMonitor) -> MonitorState:
    """The state before any validation."""
    worst = {"min": np.inf, "max": -np.inf}
    return MonitorState(
        {name: jnp.full((), worst[mode], widest_float()) for name, mode in monitor.metrics},
        {name: jnp.zeros((), jnp.int32) for name, _ in monitor.metrics},
        jnp.zeros((), jnp.int32),
    )


def select(monitor: StallMonitor, metrics: Any) -> dict[str, Any]:
    """The watched values out of a mapping of metrics, or out of one number."""
    names = [name for name, _ in monitor.metrics]
    if not isinstance(metrics, Mapping):
        if len(names) > 1:
            raise ValueError(f"metrics must be a mapping with {names}, not one number.")
        metrics = {names[0]: metrics}
    if missing := [name for name in names if name not in metrics]:
        raise ValueError(
            f"metrics lacks {missing}, which the monitor watches; got {list(metrics)}."
        )
    return {name: scalar(f"metrics[{name!r}]", metrics[name]) for name in names}


def scalar(name: str, value: Any) -> Any:
    """`value` as a traced scalar or a Python float."""
    if np.shape(value) != ():
        raise ValueError(f"{name} must be one number, got shape {np.shape(value)}: take its mean.")
    if isinstance(value, jax.core.Tracer):
        return value
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    return float(value)


def stalls(monitor: StallMonitor, state: MonitorState) -> jax.Array:
    """The combined count."""
    counts = [state.stall_counts[name] for name, _ in monitor.metrics]
    if monitor.combine == "first":
        return counts[0]
    # Counts on the host stay there, also while a function that closes over them is traced.
    xp: Any = jnp if any(isinstance(count, jax.Array) for count in counts) else np
    return functools.reduce(xp.maximum if monitor.combine == "any" else xp.minimum, counts)


def observe(monitor: StallMonitor, state: MonitorState, values: dict[str, Any]) -> MonitorState:
    """The state after a validation."""
    bests, counts = {}, {}
    for (name, mode), delta in zip(monitor.metrics, monitor.min_delta, strict=True):
        best = state.best_metrics[name]
        value = cast(values[name], best.dtype)
        valid, first = jnp.isfinite(value), ~jnp.isfinite(best)
        # Infinities are kept out of the arithmetic, where they would make NaN.
        old, new = jnp.where(first, 0, best), jnp.where(valid, value, 0)
        gain = old - new if mode == "min" else new - old
        needed = delta * jnp.abs(old) if monitor.relative else delta
        better = valid & (first | (gain > 0))
        improved = better & (first | (gain >= needed if monitor.creep else gain > needed))
        bests[name] = jnp.where(better if monitor.creep else improved, new, best)
        counts[name] = jnp.where(improved, 0, optax.safe_increment(state.stall_counts[name]))
    state = MonitorState(bests, counts, state.most_stalls)
    return state._replace(most_stalls=jnp.maximum(state.most_stalls, stalls(monitor, state)))
