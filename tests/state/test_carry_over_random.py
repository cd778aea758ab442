"""`carry_over` after random edits: each leaf has the same meaning as before, or starts fresh.

An optimizer is drawn as a tree of `Part`s, each with a number that follows it through an edit.
Every leaf of a state is then filled with a code for its meaning, which is made of that number,
the field and the parameter.
"""

import dataclasses
import itertools
import random
from typing import NamedTuple

import jax
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import optax_ranger as orx
from optax_ranger._transforms import chain_order
from tests.state.helpers import FORMS

NAMES = ("a", "b", "c")
PARAMS = {name: np.zeros(2, np.float32) for name in NAMES}
STAGES = {
    "clip": lambda: optax.clip(1.0),
    "rms": optax.scale_by_rms,
    "radam": orx.scale_by_radam,
    "lamb": orx.scale_by_lamb,
    "belief": optax.scale_by_belief,
    "schedule": lambda: optax.scale_by_schedule(lambda count: 1.0),
    "decay": lambda: orx.scale_by_lr_decay(orx.LRDecay()),
    "smooth": orx.smooth_params,
}
# Each with the field that holds the inner state.
WRAPPERS = {
    "lookahead": (orx.lookahead, "fast_state"),
    "master": (orx.with_master_weights, "inner_state"),
    "finite": (lambda tx: optax.apply_if_finite(tx, 3), "inner_state"),
    "rate": (lambda tx: orx.with_learning_rate(tx, 0.1, lr_decay=orx.LRDecay()), "direction_state"),
}
SAME_ROLE = {"radam": "adam", "lamb": "adam", "decay": "rate"}


@dataclasses.dataclass
class Part:
    kind: str
    parts: list = dataclasses.field(default_factory=list)
    number: int = dataclasses.field(default_factory=itertools.count().__next__)

    @property
    def role(self):
        return SAME_ROLE.get(self.kind, self.kind)

    def walk(self):
        return [self, *(found for part in self.parts for found in part.walk())]

    def copy(self):
        return Part(self.kind, [part.copy() for part in self.parts], self.number)


def wrapped(rng, part):
    has_lookahead = any(inner.kind == "lookahead" for inner in part.walk())
    return Part(rng.choice([x for x in WRAPPERS if not (x == "rate" and has_lookahead)]), [part])


def draw_chain(rng, depth=0):
    def member():
        if depth < 2 and rng.random() < 0.25:
            inner = draw_chain(rng, depth + 1)
            return wrapped(rng, inner) if rng.random() < 0.7 else inner
        return Part(rng.choice(list(STAGES)))

    return Part("chain", [member() for _ in range(rng.randint(1, 3))])


def draw(rng):
    if rng.random() < 0.6:
        return draw_chain(rng)
    groups = [draw_chain(rng, 1) if rng.random() < 0.7 else Part("frozen") for _ in NAMES]
    return Part("partition", groups)


def edited(rng, optimizer):
    optimizer = optimizer.copy()
    holder = rng.choice([x for x in optimizer.walk() if x.kind in ("chain", "partition")])
    parts, i = holder.parts, rng.randrange(len(holder.parts))
    edit = rng.choice(["add", "remove", "wrap", "replace", "swap"])
    if holder.kind == "partition":
        parts[i] = draw_chain(rng, 1) if parts[i].kind == "frozen" else Part("frozen")
    elif edit == "add":
        parts.insert(rng.randint(0, len(parts)), Part(rng.choice(list(STAGES))))
    elif edit == "remove":
        del parts[i]
    elif edit == "wrap":
        in_rate = any(x.kind == "rate" and holder in x.walk() for x in optimizer.walk())
        parts[i] = Part("finite", [parts[i]]) if in_rate else wrapped(rng, parts[i])
    elif edit == "replace" and not parts[i].parts:
        new = Part(rng.choice(list(STAGES)))
        parts[i] = Part(new.kind, [], parts[i].number) if new.role == parts[i].role else new
    elif edit == "swap" and i > 0 and not {*roles(parts[i])} & {*roles(parts[i - 1])}:
        # Two stages of one role leave no trace of having changed places.
        parts[i - 1], parts[i] = parts[i], parts[i - 1]
    return optimizer


def roles(part):
    return [x.role for x in part.walk() if x.kind != "chain"]


def build(part, fill):
    """The transformation, whose `init` fills each leaf with `fill(part, path in its state)`."""
    inner = [build(member, fill) for member in part.parts]
    if part.kind == "chain":
        return optax.chain(*inner) if inner else optax.identity()
    if part.kind == "partition":
        return optax.partition(dict(zip(NAMES, inner, strict=True)), {x: x for x in NAMES})
    if part.kind == "frozen":
        return optax.set_to_zero()
    make, inner_field = WRAPPERS.get(part.kind) or (STAGES[part.kind], None)
    tx = make(*inner)

    def filled(keys, leaf):
        path = jax.tree_util.keystr(keys, simple=True, separator="/")
        is_inner = path.split("/")[0] == inner_field
        return leaf if is_inner else np.full(leaf.shape, fill(part, path), np.float32)

    return optax.GradientTransformation(
        lambda params: jax.tree.map_with_path(filled, tx.init(params)), tx.update
    )


class Mine(NamedTuple):
    model: dict
    opt_state: object


HOLDERS = {
    "bare": (1, lambda params, states: states[0]),
    "tuple": (1, lambda params, states: (np.uint32([1, 2]), params, states[0])),
    "TrainState": (1, lambda params, states: TrainState(0, None, params, None, states[0])),
    "NamedTuple": (1, lambda params, states: Mine(params, states[0])),
    "dict": (2, lambda params, states: {"w": params, "gen": states[0], "disc": states[1]}),
    "pairs": (2, lambda params, states: (params, states[0], params, states[1])),
    "list": (11, lambda params, states: list(states)),
}


def clock(part, path):
    """Which progress a leaf counts, if any. All stages of one optimizer agree on that."""
    is_count = path == "count" and part.role in ("schedule", "adam")
    if is_count or path == "weight_decay_count":
        return "progress/updates_done"
    return path if path.startswith("progress/") else None


def state_of(optimizers, holder, weights, fill):
    states = [
        build(optimizer, lambda part, path, i=i: fill(i, part, path)).init(PARAMS)
        for i, optimizer in enumerate(optimizers)
    ]
    return HOLDERS[holder][1]({x: np.full(2, weights, np.float32) for x in NAMES}, states)


def by_path(state):
    pairs = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(k, simple=True, separator="/"): np.ravel(x)[0] for k, x in pairs}


@pytest.mark.parametrize(
    "holder", [pytest.param(x, marks=() if x == "dict" else pytest.mark.slow) for x in HOLDERS]
)
def test_a_leaf_keeps_its_meaning_or_is_listed_as_fresh(holder, monkeypatch):
    # Release 0.3 allowed stages after master weights, and its states must be carried over.
    monkeypatch.setattr(chain_order, "check_is_last", lambda: None)
    count = HOLDERS[holder][0]
    for seed in range(24 // count):
        rng = random.Random(f"{holder} {seed}")
        before = [draw(rng) for _ in range(count)]
        after = [edited(rng, optimizer) for optimizer in before]
        check(before, after, holder, f"seed {seed}")


def check(before, after, holder, note):
    codes = {}

    def meaning(i, part, path):
        path = path.removeprefix("rate_state/")
        key = i, clock(part, path) or (part.number, path)
        return codes.setdefault(key, len(codes) + 10)

    def must_be_kept(i, part, path):
        """Whether the part was there before, and its group has no other of that role."""

        def is_alone(optimizer):
            groups = optimizer.parts if optimizer.kind == "partition" else [optimizer]
            homes = [x for x in groups if part.number in [inner.number for inner in x.walk()]]
            return bool(homes) and roles(homes[0]).count(part.role) == 1

        return is_alone(before[i]) and is_alone(after[i])

    old = state_of(before, holder, 7, meaning)
    expected = by_path(state_of(after, holder, 7, meaning))
    needed = by_path(state_of(after, holder, 1, must_be_kept))
    new = state_of(after, holder, -1, lambda *_: -1)
    for name, form in FORMS.items():
        state, fresh = orx.carry_over(form(old), new)
        for path, value in by_path(state).items():
            where = f"{note}, {name}, {path}\n{before}\n{after}"
            if path in fresh:
                assert value in (-1, 7), where  # a fresh copy of a parameter is that parameter
                assert not needed[path], where
            else:
                assert value == expected[path], where
