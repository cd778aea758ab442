"""Copying a step's scalars off the state, without waiting for the device."""

import numbers
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ranger._core.leaves import widest_float
from optax_ranger._core.trees import is_variable, unwrap
from optax_ranger._rate import locate
from optax_ranger._rate.state import RateState


class Rate(NamedTuple):
    """The learning rate's state, on the host."""

    last: float | None
    scale: float = 1.0
    decays: int = 0
    stalls: int | None = None


@jax.jit
def _copy(of_rate: tuple[Any, ...], logged: tuple[Any, ...]) -> tuple[Any, ...]:
    """The floats as one vector, since each output costs microseconds; then the rest, exactly."""
    floats = [*of_rate, *(x for x in logged if jnp.issubdtype(x.dtype, jnp.floating))]
    others = [jnp.copy(x) for x in logged if not jnp.issubdtype(x.dtype, jnp.floating)]
    vector = jnp.stack([x.astype(widest_float()) for x in floats]) if floats else jnp.zeros(0)
    return vector, *others


def _rate_scalars(state: RateState) -> tuple[Any, ...]:
    scalars = [] if state.last_rate is None else [state.last_rate]
    decay = state.rate_settings.decay
    if decay is not None:
        scalars += (state.decay_scale, state.decay_count)
        if decay.monitor is not None and state.monitor_state is not None:
            counts = state.monitor_state.stall_counts
            scalars += [counts[name] for name, _ in decay.monitor.metrics]
    return tuple(map(unwrap, scalars) if is_variable(state.decay_scale) else scalars)


class Reading:
    """Copies of device scalars, which stay valid when the originals are donated."""

    __slots__ = ("_arrays", "_is_float", "_knows_rate", "_settings", "cause")

    def __init__(self, cause: str, rate: RateState | None, logged: dict[str, Any]) -> None:
        self.cause = cause
        self._settings = rate and rate.rate_settings
        self._knows_rate = rate is not None and rate.last_rate is not None
        self._is_float = {name: x.dtype.kind not in "biu" for name, x in logged.items()}
        self._arrays = _copy(_rate_scalars(rate) if rate else (), tuple(logged.values()))

    def is_ready(self) -> bool:
        """Whether `read` would return at once."""
        return self._arrays[0].is_ready()

    def read(self) -> tuple[Rate | None, dict[str, Any]]:
        """The rate's state, and what was logged."""
        floats = np.asarray(self._arrays[0]).tolist()
        split = len(floats) - sum(self._is_float.values())
        if len(self._arrays) == 1:
            return self._rate(floats[:split]), dict(
                zip(self._is_float, floats[split:], strict=True)
            )
        others = [np.asarray(array).item() for array in self._arrays[1:]]
        sources = iter(others), iter(floats[split:])
        logged = {name: next(sources[is_float]) for name, is_float in self._is_float.items()}
        return self._rate(floats[:split]), logged

    def _rate(self, values: list[float]) -> Rate | None:
        if not self._settings:
            return None
        last = values.pop(0) if self._knows_rate else None
        if not values:
            return Rate(last)
        scale, decays, *counts = values
        monitor = self._settings.monitor
        if monitor is None:
            return Rate(last, scale, int(decays))
        stalls = {"first": counts[0], "any": max(counts), "all": min(counts)}[monitor.combine]
        return Rate(last, scale, int(decays), int(stalls))


def split_logged(scalars: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The scalars that are on the host already, and those on a device."""
    host, device = {}, {}
    for name, value in scalars.items():
        if name in ("step", "epoch", "decay"):
            raise ValueError(f"log cannot take {name!r}, which the history has already.")
        if getattr(value, "shape", ()) != ():
            raise ValueError(
                f"log takes scalars, and {name} has shape {value.shape}: take its mean."
            )
        if isinstance(value, jax.Array) and value.dtype.kind != "c":
            device[name] = value
            continue
        value = value.item() if isinstance(value, np.generic | np.ndarray) else value
        if not isinstance(value, numbers.Real):
            raise TypeError(f"log takes real numbers, and {name} is {value!r}.")
        host[name] = value if isinstance(value, int) else float(value)
    return host, device


class RateFinder:
    """Finds the rate state that `status` reads, by its remembered path: a search is too slow."""

    def __init__(self, state: Any) -> None:
        self._search(state)

    def _search(self, state: Any) -> RateState | None:
        found = locate.rate_states(state)
        self._getters: list[Any] | None = None
        if not found:
            return None
        target = locate.principal(found)
        pairs = jax.tree.leaves_with_path(state, lambda node: isinstance(node, RateState))
        self._getters = [_getter(key) for key in next(k for k, node in pairs if node is target)]
        return target

    def __call__(self, state: Any) -> RateState | None:
        if self._getters is None:
            return None
        node = state
        try:
            for get in self._getters:
                node = get(node)
        except (AttributeError, LookupError, TypeError):
            node = None
        return node if isinstance(node, RateState) else self._search(state)


def _getter(key: Any) -> Any:
    if isinstance(key, jax.tree_util.GetAttrKey):
        return operator.attrgetter(key.name)
    if isinstance(key, jax.tree_util.FlattenedIndexKey):
        return lambda node: list(jax.tree_util.flatten_one_level(node)[0])[key.key]
    return operator.itemgetter(key.idx if isinstance(key, jax.tree_util.SequenceKey) else key.key)
