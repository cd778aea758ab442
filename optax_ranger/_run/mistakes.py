"""Mistakes in a training loop that would spoil its checkpoints without any error."""

import dataclasses
import inspect
import operator
import weakref
from collections.abc import Iterator, Mapping
from types import FrameType

import jax
import jax.numpy as jnp
import numpy as np

from optax_ranger._checkpoint import checksum
from optax_ranger._checkpoint.notes import Notes
from optax_ranger._core import schema, trees
from optax_ranger._core.trees import Path
from optax_ranger._rate import locate, status
from optax_ranger._rate.triggers import OnEpochEnd

_MOST_IDLE_STEPS_WATCHED = 64
# What NNX's `train()` and `eval()` set. A loop switches them to and fro around each validation.
_MODES = ("deterministic", "use_running_average")
_PLAIN = bool | int | float | str | None
UNSAVED_GENERATOR = (
    "The loader's `generator` is not part of its state_dict, so after a resume the later epochs "
    "would be shuffled differently. Pass a function of the epoch that makes the loader, with "
    "generator=torch.Generator().manual_seed(epoch)."
)


def _leaves(state: object) -> list[object]:
    """The leaves that only the user's step changes: `Run` itself replaces the rate's."""
    nodes = jax.tree.leaves(trees.as_pytree(state), lambda node: schema.has_role(node, "rate"))
    return [node for node in nodes if not schema.has_role(node, "rate")]


def _has_weights(state: object) -> bool:
    nodes = jax.tree.leaves(trees.as_pytree(state), lambda node: schema.of(node) is not None)
    arrays = (node for node in nodes if isinstance(node, jax.Array | np.ndarray))
    return any(jnp.issubdtype(array.dtype, np.inexact) for array in arrays)


class _Snapshot:
    """Enough of a state to tell later whether it has changed, without keeping its arrays alive."""

    def __init__(self, state: object) -> None:
        self._tokens = list(map(self._token, _leaves(state)))

    @staticmethod
    def _token(leaf: object) -> object:
        if isinstance(leaf, jax.Array):
            return id(leaf), weakref.ref(leaf)
        return checksum.of(leaf) if isinstance(leaf, np.ndarray) else repr(leaf)

    def matches(self, state: object) -> bool:
        leaves = _leaves(state)
        return len(leaves) == len(self._tokens) and all(
            token[1]() is leaf if isinstance(token, tuple) else token == self._token(leaf)
            for token, leaf in zip(self._tokens, leaves, strict=True)
        )


def _plain(value: object) -> object:
    """A number, a string, a NumPy array or a collection of those, in a form to compare."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        array = np.asarray(value)
        return array.item() if array.size == 1 else f"an array with checksum {checksum.of(array)}"
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, _PLAIN) else ...


def _unstored(node: object, path: Path = ()) -> Iterator[tuple[Path, str]]:
    """The attributes of the state's objects that are not among its leaves."""
    is_object = trees.is_nnx_object(node) or dataclasses.is_dataclass(node)
    children = trees.children(node) if not trees.is_variable(node) else None
    if children is None and trees.is_nnx_object(node):  # It is no pytree: only its variables are.
        children = [(k, v) for k, v in vars(node).items() if _plain(v) is ...]
    if is_object and hasattr(node, "__dict__"):
        stored = {id(child) for _, child in children or ()}
        for name, value in vars(node).items():
            if id(value) not in stored and not name.startswith("_pytree_"):
                yield (*path, name), repr(_plain(value))
    for name, child in children or ():
        if not isinstance(child, jax.Array) and not schema.of(child):
            yield from _unstored(child, (*path, name))


def _token_counts(state: object) -> list[tuple[int, int]]:
    """The updates and tokens of each learning-rate state that moves by tokens."""
    found = (status.read(x) for x in locate.rate_states(state) if x.rate_settings.counts_tokens)
    return [(int(np.max(now.updates)), int(np.max(now.tokens))) for now in found]


def is_replaced(old: object, new: object) -> bool:
    """Whether code that holds `old` would miss a change. NNX objects are changed in place."""
    before, after = (jax.tree.leaves(state, trees.is_mutable) for state in (old, new))
    return len(before) != len(after) or any(map(operator.is_not, before, after))


def overwritten(change: str) -> str:
    """The warning for an assignment to `run.state` that did not start from `Run`'s `change`."""
    return (
        f"run.state was assigned without being read since {change}, which is thereby undone. "
        "Take each step from run.state, as in run.state = step(run.state, batch), and not from a "
        "variable of your own."
    )


def is_wrapped(caller: FrameType | None, opener: int) -> bool:
    """Whether batches are drawn by a generator, or by other code than made the iterator."""
    return caller is not None and (
        id(caller) != opener or bool(caller.f_code.co_flags & inspect.CO_GENERATOR)
    )


class LoopChecks:
    """Watches the first steps and the saves of one loop.

    Attributes:
        is_watching: Whether `after_step` still has anything to find out.
    """

    def __init__(self, state: object, notes: Notes, wrapped: bool) -> None:
        self._notes, self._wrapped = notes, wrapped
        self._start: _Snapshot | None = _Snapshot(state)  # None once the state has changed
        self._end: _Snapshot | None = None
        self._attributes = dict(_unstored(state))
        self._tokens = _token_counts(state)  # empty once they are known to be counted
        self._holder: object = state if self._tokens else None
        self._idle_steps, self._knows_modes = 0, False
        self.is_watching = True

    def after_step(self, state: object, validated: bool) -> None:
        """Checks a step that has just been taken."""
        if self._start and self._idle_steps < _MOST_IDLE_STEPS_WATCHED:
            if self._start.matches(state):
                self._idle_steps += 1
            else:
                self._start = None
                if self._idle_steps and self._wrapped:
                    self._warn_of_prefetch()
        if self._tokens:
            self._check_tokens(state, validated)
        if not (self._knows_modes or validated):
            self._knows_modes = True
            self._attributes |= {k: v for k, v in _unstored(state) if k[-1] in _MODES}
        is_idle = self._start is not None and self._idle_steps < _MOST_IDLE_STEPS_WATCHED
        self.is_watching = is_idle or bool(self._tokens) or not self._knows_modes

    def _check_tokens(self, state: object, validated: bool) -> None:
        before, now = self._tokens, _token_counts(state)
        counted = [tokens for _, tokens in before] != [tokens for _, tokens in now]
        has_any = any(tokens for _, tokens in now)
        is_new = state is not self._holder and not (validated or has_any)
        self.follow(state)
        if now == before and not is_new:
            return  # The step made no update.
        self._tokens, self._holder = [], None
        message = (
            "The learning rate moves by tokens, and the first update counted none. "
            "Call state = count_tokens(state, n) after each update."
        )
        if not counted and not has_any:
            raise ValueError(message)
        if not counted:
            self._notes.add(message)

    def follow(self, state: object) -> None:
        """Takes note of a state that `Run` itself has made."""
        self._holder = state if self._tokens else None

    def _warn_of_prefetch(self) -> None:
        self._notes.add(
            f"The loop drew {self._idle_steps + 1} batches from the Run before run.state changed. "
            "If it prefetches or groups batches, each checkpoint counts batches that were not "
            "trained on, a resume skips them, and the last steps are in no checkpoint. Prefetch "
            "inside `data` instead, and use `for batch in run` directly.",
            topic="prefetch",
        )

    def before_save(self, state: object, step: int, validated: bool, is_last: bool) -> None:
        """Checks a state that is about to be saved."""
        if self._start and self._start.matches(state) and _has_weights(state):
            self._notes.add(
                f"run.state never changed up to step {step}, so the checkpoint holds the weights "
                "that the loop began with. Assign each step's result to run.state.",
                topic="unchanged",
            )
        changed = [
            f"{trees.show(path)} ({old[:40]} -> {new[:40]})"
            for path, new in _unstored(state)
            if (old := self._attributes.get(path, new)) != new
            and not (validated and path[-1] in _MODES)
        ]
        if changed:
            self._notes.add(
                f"The loop has changed {', '.join(changed[:5])}, which is not stored in a "
                "checkpoint, and would be reset by a resume. Make it a leaf of the state: an "
                "nnx.Variable, or a field without pytree_node=False.",
                topic="unstored",
            )
        if is_last and self._idle_steps:
            self._end = _Snapshot(state)

    def after_one_epoch(self, state: object, step: int) -> None:
        """Checks a run that has finished within the first pass over a source of unknown length."""
        whens = (rate.rate_settings.when for rate in locate.rate_states(state))
        if any(isinstance(trigger, OnEpochEnd) for when in whens for trigger in when):
            self._notes.add(
                f"The learning rate decays OnEpochEnd, but no epoch has ended in {step} steps. If "
                "the data is endless, pass steps_per_epoch to Run."
            )

    def after_loop(self, state: object) -> None:
        """Checks whether training went on after the last batch was drawn."""
        if self._end and self._start is None and not self._end.matches(state):
            self._warn_of_prefetch()
        self._end = None
