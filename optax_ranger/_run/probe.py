"""Copying a step's numbers off the state, without waiting for the device."""

import math
import numbers
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ranger._core.leaves import widest_float
from optax_ranger._core.trees import is_variable, unwrap
from optax_ranger._rate import locate, monitor
from optax_ranger._rate.state import RateSettings, RateState

Groups = dict[str, RateState]
Number = Any  # a Python number, or a list with one for each member


class RateValues(NamedTuple):
    """One learning-rate state, on the host."""

    last: Number | None
    scale: Number = 1.0
    decays: Number = 0
    stalls: Number | None = None


@jax.jit
def _copy(floats: list[jax.Array], others: list[jax.Array]) -> tuple[jax.Array, ...]:
    """The floats as one vector, since each output costs microseconds; then the rest, exactly."""
    parts = [jnp.ravel(x).astype(widest_float()) for x in floats]
    return jnp.concatenate(parts) if parts else jnp.zeros(0), *map(jnp.copy, others)


def _rate_scalars(state: RateState) -> list[jax.Array]:
    scalars = [] if state.last_rate is None else [state.last_rate]
    decay = state.rate_settings.decay
    if decay is not None:
        scalars += (state.decay_scale, state.decay_count)
        if decay.monitor is not None and state.monitor_state is not None:
            counts = state.monitor_state.stall_counts
            scalars += [counts[name] for name, _ in decay.monitor.metrics]
    return list(map(unwrap, scalars)) if is_variable(state.decay_scale) else scalars


def _rate_values(settings: RateSettings, knows_rate: bool, values: Iterator[Number]) -> RateValues:
    """The inverse of `_rate_scalars`."""
    last = next(values) if knows_rate else None
    if settings.decay is None:
        return RateValues(last)
    scale, decays, watcher = next(values), next(values), settings.decay.monitor
    if watcher is None:
        return RateValues(last, scale, decays)
    return RateValues(
        last, scale, decays, monitor.combined(watcher, [next(values) for _ in watcher.metrics])
    )


class Reading:
    """Copies of numbers on a device, which stay valid when the originals are donated."""

    __slots__ = ("_arrays", "_floats", "_others", "_rates", "_shapes", "cause")

    def __init__(
        self, cause: str, rates: Groups, logged: Mapping[str, jax.Array], members: tuple[int, ...]
    ) -> None:
        self.cause = cause
        self._rates, floats = [], []
        for name, rate in rates.items():
            self._rates.append((name, rate.rate_settings, rate.last_rate is not None))
            floats += _rate_scalars(rate)
        self._floats: list[str] = []
        self._others: list[str] = []
        for name, value in logged.items():
            (self._others if value.dtype.kind in "biu" else self._floats).append(name)
        floats += map(logged.__getitem__, self._floats)
        self._arrays = _copy(floats, [logged[name] for name in self._others])
        self._shapes = [np.shape(x) for x in floats] if members else None

    def is_ready(self) -> bool:
        """Whether `read` would return at once."""
        return bool(self._arrays[0].is_ready())

    def read(self) -> tuple[dict[str, RateValues], dict[str, Number]]:
        """The learning-rate states by group, and what was logged."""
        vector = np.asarray(self._arrays[0])
        values = _split(vector, self._shapes) if self._shapes else iter(vector.tolist())
        rates = {name: _rate_values(*kind, values) for name, *kind in self._rates}  # type: ignore[arg-type]
        logged = dict(zip(self._floats, values, strict=True))
        for name, array in zip(self._others, self._arrays[1:], strict=True):
            logged[name] = np.asarray(array).tolist()
        return rates, logged


def _split(vector: np.ndarray, shapes: list[tuple[int, ...]]) -> Iterator[Number]:
    ends = np.cumsum(list(map(math.prod, shapes)))
    parts = zip(np.split(vector, ends[:-1]), shapes, strict=True)
    return (part.reshape(shape).tolist() for part, shape in parts)


def _flat(values: Mapping[Any, object], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if not isinstance(value, jax.Array) and isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def split_logged(
    values: Mapping[str, object], members: tuple[int, ...], reserved: Collection[str]
) -> tuple[dict[str, Number], dict[str, jax.Array]]:
    """What is on the host already, and what is on a device, with nested names joined by "/"."""
    host, device = {}, {}
    for name, value in _flat(values):
        if name in reserved:
            raise ValueError(f"log cannot take {name!r}, which the history has already.")
        if (shape := getattr(value, "shape", ())) not in ((), members):
            each = f" or one for each member, of shape {members}," if members else ""
            raise ValueError(
                f"log takes scalars,{each} and {name} has shape {shape}: take its mean."
            )
        if isinstance(value, jax.Array) and value.dtype.kind != "c":
            device[name] = value
        elif isinstance(value, np.generic | np.ndarray) and np.can_cast(value.dtype, np.float64):
            host[name] = value.tolist()
        elif isinstance(value, numbers.Real):
            host[name] = value if isinstance(value, int) else float(value)
        else:
            raise TypeError(f"log takes real numbers, and {name} is {value!r}.")
    return host, device


class RateFinder:
    """Finds the learning-rate states by their remembered paths, since a search is too slow."""

    def __init__(self, state: object) -> None:
        self._search(state)

    def _search(self, state: object) -> Groups:
        groups = locate.groups(state)
        pairs = jax.tree.leaves_with_path(state, lambda node: isinstance(node, RateState))
        paths = {id(node): keys for keys, node in pairs}
        self._getters = {name: list(map(_getter, paths[id(rate)])) for name, rate in groups.items()}
        first = locate.principal(list(groups.values())) if groups else None
        self.principal = next((name for name, rate in groups.items() if rate is first), "")
        return groups

    def __call__(self, state: object) -> Groups:
        groups = {}
        for name, getters in self._getters.items():
            node = state
            try:
                for get in getters:
                    node = get(node)
            except (AttributeError, LookupError, TypeError):
                node = None
            if not isinstance(node, RateState):
                return self._search(state)
            groups[name] = node
        return groups


def _getter(key: Any) -> Callable[[Any], object]:
    if isinstance(key, jax.tree_util.GetAttrKey):
        return operator.attrgetter(key.name)
    if isinstance(key, jax.tree_util.FlattenedIndexKey):
        return lambda node: list(jax.tree_util.flatten_one_level(node)[0])[key.key]
    return operator.itemgetter(key.idx if isinstance(key, jax.tree_util.SequenceKey) else key.key)
