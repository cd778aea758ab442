"""Loops that would spoil their checkpoints without an error, and loops that only look like them."""

import collections
import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, struct
from flax.jax_utils import prefetch_to_device
from omegaconf import OmegaConf
from tqdm import tqdm

import optax_ranger as orx
from tests.run.helpers import total


def train(directory, loop, state=None, data=range(9), **options):
    with orx.Run(directory, jnp.zeros(()) if state is None else state, data, **options) as run:
        loop(run)
    return run


def add(run, batches):
    for _ in batches:
        run.state += 1


def test_a_zip_that_ends_the_loop_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match=r"6 steps were not saved.*run\.stop\(\)"):
        train(tmp_path, lambda run: add(run, zip(range(6), run, strict=False)))


@pytest.mark.parametrize("state", [jnp.zeros(2), {"w": np.zeros(2), "step": 0}], ids=type)
def test_a_state_that_is_never_assigned_is_warned_of(state, tmp_path):
    with pytest.warns(UserWarning, match="run.state never changed"):
        train(tmp_path, list, state, epochs=1)


def test_the_runs_own_events_do_not_pass_for_training(tmp_path):
    w = jnp.zeros(2)
    state = w, orx.radam(0.1, lr_decay=orx.LRDecay()).init(w)
    with pytest.warns(UserWarning, match="run.state never changed"):
        train(tmp_path, lambda run: [run.validate(1.0) for _ in run], state, steps=2)


def by_hand(batches):
    queue = collections.deque()
    for batch in batches:
        queue.append(batch)
        if len(queue) > 1:
            yield queue.popleft()
    yield from queue


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("prefetch", [lambda run: prefetch_to_device(iter(run), 3), by_hand])
def test_prefetching_around_the_run_is_warned_of_at_once(prefetch, tmp_path):
    data = [np.zeros(jax.local_device_count())] * 9
    with pytest.raises(UserWarning, match="Prefetch inside `data`"):
        train(tmp_path, lambda run: add(run, prefetch(run)), data=data, epochs=1)
    assert orx.latest_step(tmp_path) is None


def test_prefetching_in_the_loop_itself_is_warned_of_at_its_end(tmp_path):
    def loop(run):
        for _ in run:
            run.state = run.state + 1 if run.step > 1 else run.state
        run.state += 1

    with pytest.warns(UserWarning, match="last steps are in no checkpoint"):
        train(tmp_path, loop, epochs=1)


def test_a_progress_bar_a_skipped_first_step_and_a_change_after_the_loop_are_fine(tmp_path):
    def skipping(run):
        for _ in run:
            run.state = run.state + 1 if run.step > 1 else run.state

    def with_bar(run):
        add(run, tqdm(run, disable=True))
        run.state *= 2

    assert train(tmp_path / "a", skipping, epochs=1).state == 8
    assert train(tmp_path / "b", with_bar, epochs=1).state == 18


@struct.dataclass
class Holder:
    w: jax.Array
    level: int = struct.field(pytree_node=False, default=0)


def test_a_static_field_that_the_loop_changes_is_warned_of(tmp_path):
    def loop(run):
        for _ in run:
            run.state = run.state.replace(w=run.state.w + 1, level=run.step)

    with pytest.warns(UserWarning, match=r"level \(0 -> 2\), which is not stored"):
        train(tmp_path, loop, Holder(jnp.zeros(())), steps=2)


class Net(nnx.Module):
    def __init__(self):
        self.w, self.dropout, self.seen = nnx.Param(jnp.zeros(())), nnx.Dropout(0.5), []


class Unregistered(nnx.Module, pytree=False):
    __init__ = Net.__init__


@pytest.mark.parametrize("kind", [Net, Unregistered])
@pytest.mark.parametrize("changed", ["dropout/rate", "seen", None])
def test_a_plain_attribute_that_the_loop_changes_is_warned_of(kind, changed, tmp_path, recwarn):
    def loop(run):
        for _ in run:
            net.dropout.deterministic = False
            net.w[...] += 1
            net.dropout.rate /= 2 if changed == "dropout/rate" else 1
            net.seen += [1] if changed == "seen" else []
            if run.step == 2:
                net.dropout.deterministic = True
                run.validate(1.0)

    net = kind()
    train(tmp_path, loop, net, steps=2)
    told = [str(w.message).split()[4] for w in recwarn if "is not stored" in str(w.message)]
    assert told == ([changed] if changed else [])


def test_a_first_step_without_an_update_needs_no_tokens(tmp_path):
    tx, w = orx.radam(0.1, warmup=orx.Warmup(100, unit="tokens")), jnp.zeros(())

    def loop(run, tokens=5):
        for _ in run:
            if run.step % 2 == 0:
                run.state = orx.count_tokens(tx.update(w, run.state)[1], tokens)

    for steps in (2, 4):
        run = train(tmp_path, loop, tx.init(w), steps=steps)
    assert orx.status(run.state).tokens == 10
    with pytest.warns(UserWarning, match="count_tokens"):
        train(tmp_path, lambda run: loop(run, 0), tx.init(w), steps=6)


@dataclasses.dataclass
class Config:
    activation: object = jax.nn.relu
    layer: object = nnx.Linear
    sizes: object = dataclasses.field(
        default_factory=lambda: OmegaConf.create({"a": [1, {"b": 2}]})
    )


def test_a_config_may_hold_an_omegaconf_and_functions(tmp_path):
    total(tmp_path, [1], steps=1, config=Config())
    assert total(tmp_path, [1], steps=1, config=Config()).resumed_from == 1
    changes = {
        '"relu" -> "gelu"': Config(jax.nn.gelu),
        '"Linear" -> "Conv"': Config(layer=nnx.Conv),
        "negative_slope": Config(functools.partial(jax.nn.leaky_relu, negative_slope=0.2)),
        "config.sizes.a": Config(sizes=OmegaConf.create({"a": [1, {"b": 3}]})),
    }
    for line, config in changes.items():
        with pytest.raises(orx.CheckpointMismatch, match=line):
            total(tmp_path, [1], steps=1, config=config)


def test_each_changed_argument_is_named_and_compiles_nothing(tmp_path):
    def state(**changes):
        arguments = {"weight_decay": 0.01, "warmup": orx.Warmup(5)} | changes
        return orx.ranger(0.1, **arguments).init(jnp.zeros(2))

    train(tmp_path, list, state(), steps=1)
    train(tmp_path, list, state(b1=np.float32(0.9)), steps=1)
    changed = state(b2=0.99, sync_period=3, weight_decay=0.1, warmup=orx.Warmup(6))
    assert jax.tree.structure(changed) == jax.tree.structure(state())
    with pytest.warns(UserWarning, match="new values take effect") as told:
        train(tmp_path, list, changed, steps=1)
    assert str(told[0].message).split("\n  ")[1:] == [
        "b2: 0.999 -> 0.99",
        "sync_period: 6 -> 3",
        "weight_decay: 0.01 -> 0.1",
        "warmup.length: 5 -> 6",
    ]


def test_a_lowered_limit_and_another_random_number_generator_are_named(tmp_path):
    total(tmp_path, [1, 2], steps=3)
    for limit, line in (({"steps": 2}, "steps=2.*step 3"), ({"epochs": 1}, "epochs=1.*epoch 2")):
        with pytest.warns(UserWarning, match=line):
            total(tmp_path, [1, 2], **limit)
    flipped = jax.threefry_partitionable(not jax.config.jax_threefry_partitionable)
    with flipped, pytest.warns(UserWarning, match="jax_threefry_partitionable"):
        total(tmp_path, [1, 2], steps=3)


def from_own_variable(run, state):
    for _ in run:
        state += 1
        run.state = state


def test_a_loop_that_overwrites_the_restored_state_is_warned_of_before_it_saves(tmp_path):
    train(tmp_path, lambda run: from_own_variable(run, jnp.zeros(())), steps=2)
    with pytest.raises(UserWarning, match="without being read since the restore of step 2"):
        train(tmp_path, lambda run: from_own_variable(run, jnp.zeros(())), steps=4)
    assert orx.latest_step(tmp_path) == 2
    assert train(tmp_path, lambda run: from_own_variable(run, run.state), steps=4).state == 4


@pytest.mark.parametrize("cause", ["a validation", "the end of an epoch"])
def test_a_loop_that_overwrites_an_event_is_warned_of(cause, tmp_path):
    tx = orx.scale_by_lr_decay(orx.LRDecay(0.5))

    def loop(run):
        state = run.state
        for _ in run:
            run.state = state = tx.update(jnp.ones(()), state)[1]
            if cause == "a validation":
                run.validate({"loss": 1.0})

    with pytest.warns(UserWarning, match=f"without being read since {cause}") as told:
        train(tmp_path, loop, tx.init(0), range(2), epochs=2)
    assert len(told) == 1


def test_nnx_objects_that_were_restored_in_place_may_be_assigned_unread(tmp_path):
    def loop(run):
        for _ in run:
            net.w[...] += 1
            run.state = net

    for steps in (2, 4):
        net = nnx.Dict(w=nnx.Param(jnp.zeros(())))
        train(tmp_path, loop, net, steps=steps)
    assert net.w[...] == 4


def test_a_decay_by_epoch_on_endless_data_is_warned_of(tmp_path):
    tx = orx.scale_by_lr_decay(orx.LRDecay(0.5, [orx.OnEpochEnd()]))

    def loop(run):
        for _ in run:
            run.state = tx.update(jnp.ones(()), run.state)[1]

    with pytest.warns(UserWarning, match="no epoch has ended in 5 steps.*steps_per_epoch"):
        train(tmp_path / "a", loop, tx.init(0), itertools.count(), steps=5)
    train(tmp_path / "b", loop, tx.init(0), range(9), steps=5)
    run = train(tmp_path / "c", loop, tx.init(0), itertools.count(), steps=5, steps_per_epoch=2)
    assert orx.status(run.state).scale == 0.25
