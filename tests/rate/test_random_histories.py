"""Random settings and random histories, against the plain Python model."""

import functools
import math
import random

import chex
import jax
import numpy as np
import optax
import pytest
from flax import serialization

import optax_ranger as orx
from tests.rate.helpers import start
from tests.rate.model import Model

# These histories go on after a monitor has asked to stop.
pytestmark = pytest.mark.filterwarnings("ignore:.* can never decay")

UNITS = ("updates", "tokens", "epochs")
NAMES = ("loss", "bleu", "accuracy")
# The direction is the count of updates since the last reset, so a step shows resets too.
COUNTER = optax.trace(1.0)
ONE = np.float32(1)


def schedule(progress):
    return 1 / (1 + progress / 64)


def draw_trigger(rng):
    def sometimes(high):
        return rng.choice([None, rng.randint(1, high)])

    on_stall = orx.OnStall(rng.randint(1, 3), rng.choice([0, 0, 1, 3]))
    on_epoch = orx.OnEpochEnd(
        sometimes(6), or_after_stalls=sometimes(5), or_after_updates=sometimes(20)
    )
    return rng.choice([on_stall, on_stall, on_epoch, orx.OnUpdate(*rng.sample(range(1, 12), 2))])


def draw_settings(rng):
    # Scores, deltas and factors are sums of powers of two, so that float32 decides as Python does.
    names = rng.sample(NAMES, rng.randint(1, 3))
    monitor = orx.StallMonitor(
        {name: rng.choice(["min", "max"]) for name in names},
        combine=rng.choice(["first", "any", "all"]),
        min_delta={name: rng.choice([0, 0.25, 0.5]) for name in names},
        relative=rng.random() < 0.5,
        creep=rng.random() < 0.5,
        stop_after=rng.choice([None, 2, 4]),
        start_after=rng.choice([0, 0, 6]),
    )
    warmup = None
    if rng.random() < 0.8:
        shape = {"start": rng.choice([0, 0.25]), "cycle": rng.random() < 0.4}
        warmup = orx.Warmup(rng.randint(1, 9), unit=rng.choice(UNITS), **shape)
    decay = orx.LRDecay(
        rng.choice([0.5, 0.75]),
        [draw_trigger(rng) for _ in range(rng.randint(1, 3))],
        monitor=monitor,
        min_scale=rng.choice([0, 0, 0.125]),
        reset_optimizer=rng.random() < 0.5,
        repeat_warmup=warmup is not None and rng.random() < 0.5,
    )
    return decay, warmup, rng.choice(UNITS)


def draw_history(rng, length):
    kinds = {
        "update": 12,
        "report_validation": 14,
        "end_epoch": 4,
        "count_tokens": 4,
        "reset_stalls": 1,
        "restart_warmup": 1,
    }
    scores = dict.fromkeys(NAMES, 0.0)
    for kind in rng.choices(list(kinds), list(kinds.values()), k=length):
        if kind == "report_validation":
            scores = {name: x + rng.randint(-3, 3) / 4 for name, x in scores.items()}
            odd = [math.nan, math.inf, -math.inf]
            yield kind, [{name: rng.choice([x] * 20 + odd) for name, x in scores.items()}]
        elif kind == "count_tokens":
            yield kind, [rng.randint(0, 5)]
        else:
            yield kind, [rng.random() < 0.5] if kind == "reset_stalls" else []


def close_to(expected):
    return None if expected is None else pytest.approx(expected, rel=1e-5, abs=0)


def assert_agrees(state, model):
    found, expected = orx.status(state)._asdict(), model.status()
    for name in ("scale", "learning_rate"):
        assert found.pop(name) == close_to(expected.pop(name))
    assert found == expected


def set_up(seed):
    rng = random.Random(seed)
    decay, warmup, unit = draw_settings(rng)
    tx = orx.with_learning_rate(COUNTER, schedule, lr_decay=decay, warmup=warmup, unit=unit)
    return rng, tx, functools.partial(Model, decay, warmup, schedule, unit)


def advance(state, kind, arguments, update, events):
    if kind == "update":
        step, state = update(ONE, state)
        return state, -float(step)
    return events[kind](state, *arguments), None


EAGER = {
    event.__name__: event
    for event in (
        orx.report_validation,
        orx.end_epoch,
        orx.count_tokens,
        orx.reset_stalls,
        orx.restart_warmup,
    )
}
JITTED = {name: jax.jit(event) for name, event in EAGER.items()}
JITTED["reset_stalls"] = jax.jit(orx.reset_stalls, static_argnums=1)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))]
)
def test_jitted_eager_and_restored_runs_agree_with_the_model(seed):
    rng, tx, new_model = set_up(seed)
    update, fresh = jax.jit(tx.update), start(tx)
    for _ in range(2):
        model, eager, jitted, restored = new_model(), fresh, fresh, fresh
        for kind, arguments in draw_history(rng, 70):
            expected = getattr(model, kind)(*arguments)
            eager, step = advance(eager, kind, arguments, update, EAGER)
            jitted, _ = advance(jitted, kind, arguments, update, JITTED)
            restored = serialization.from_bytes(fresh, serialization.to_bytes(restored))
            restored, _ = advance(restored, kind, arguments, update, EAGER)
            assert step == close_to(expected)
            assert_agrees(eager, model)
            assert bits(eager) == bits(jitted) == bits(restored)
        chex.assert_trees_all_equal_structs(fresh, eager, jitted, restored)


def bits(state):
    return [(leaf.dtype, leaf.tobytes()) for leaf in map(np.asarray, jax.tree.leaves(state))]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 116))
def test_uncompiled_runs_agree_with_the_model(seed):
    rng, tx, new_model = set_up(seed)
    model, state = new_model(), start(tx)
    # Without compilation, many more settings fit in the same time.
    with jax.disable_jit():
        for kind, arguments in draw_history(rng, 50):
            state, step = advance(state, kind, arguments, tx.update, EAGER)
            assert step == close_to(getattr(model, kind)(*arguments))
            assert_agrees(state, model)
