"""Sources whose length, indexing, state or containers are not what they seem."""

import collections
import dataclasses
import types

import grain
import numpy as np
import pytest

import optax_ranger as orx
from optax_ranger._run.data.fingerprints import fingerprint
from tests.run.helpers import Crash, at, crash, stop_at, total
from tests.run.test_data import take


def test_a_spent_generator_stays_spent(tmp_path):
    assert [total(tmp_path, (x for x in range(5))).step for _ in range(3)] == [5, 5, 5]
    with pytest.warns(UserWarning, match="starts again from its first batch"):
        assert total(tmp_path, (x for x in range(5)), steps=7).state == 11


@dataclasses.dataclass(frozen=True)
class Fields:
    x: object


class Slots:
    __slots__ = ("time", "x")

    def __init__(self, x):
        self.x, self.time = x, np.random.rand()


CONTAINERS = {
    "UserDict": lambda x: collections.UserDict(x=x),
    "UserList": lambda x: collections.UserList([x]),
    "deque": lambda x: collections.deque([x]),
    "mapping proxy": lambda x: types.MappingProxyType({"x": x}),
    "slice": lambda x: slice(*x.tolist()),
    "set": lambda x: set(x.tolist()),
    "dataclass": Fields,
    "namespace": lambda x: types.SimpleNamespace(x=x),
    "slots": Slots,
    "nested": lambda x: Fields([collections.UserDict(x=types.SimpleNamespace(x=x))]),
    "lists of tokens": lambda x: collections.UserDict(x=x.tolist()),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_fingerprint_sees_the_arrays_in_any_container(kind):
    same, again, other = (fingerprint(CONTAINERS[kind](np.arange(3) * n)) for n in (1, 1, 2))
    assert same == again != other


def test_reshuffled_batches_in_a_user_dict_are_refused(tmp_path):
    def data(seed):
        return [collections.UserDict(x=x) for x in np.random.default_rng(seed).permutation(20)]

    list(orx.Run(tmp_path, 0, data(0), steps=2))
    with pytest.raises(orx.CheckpointMismatch, match="differs"):
        orx.Run(tmp_path, 0, data(1), steps=4)


def test_the_first_releases_fingerprints_are_still_made():
    assert fingerprint(Fields(np.ones(2)), version=1) == "144d3489cca24c64"  # recorded from it
    assert fingerprint(CONTAINERS["UserDict"](1), 1) == fingerprint(CONTAINERS["UserDict"](2), 1)


@pytest.mark.parametrize("kind", ["UserDict", "dataclass"])
def test_a_reused_buffer_is_copied_out_of_any_container(kind, tmp_path):
    def reusing(epoch):
        buffer = np.zeros(2)
        for buffer[:] in range(3):
            yield CONTAINERS[kind](buffer)

    batches = list(orx.Run(tmp_path, 0, reusing, epochs=1))
    assert [(b["x"] if kind == "UserDict" else b.x)[0] for b in batches] == [0, 1, 2]


SETS = {
    "Batches": lambda size, shift: lambda epoch: orx.Batches(np.arange(8) + shift, size),
    "generator": lambda size, shift: lambda epoch: iter(np.arange(8).reshape(-1, size) + shift),
}


@pytest.mark.parametrize("kind", SETS)
def test_a_finished_runs_data_is_compared_when_it_is_extended(kind, tmp_path):
    total(tmp_path, SETS[kind](2, 0), epochs=1)
    assert total(tmp_path, pytest.fail, epochs=1).step == 4  # Nothing is asked of the data.
    for changed in (SETS[kind](4, 0), SETS[kind](2, 1)):
        with pytest.raises(orx.CheckpointMismatch, match="batch 1 of epoch 1 differs"):
            total(tmp_path, changed, epochs=2)
    assert total(tmp_path, SETS[kind](2, 0), epochs=2).state == 56


class Estimated:
    """As PyTorch's `IterableDataset`, which inherits an indexing that raises."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        raise NotImplementedError

    def __iter__(self):
        return iter(range(4))


ESTIMATES = {
    "too long": lambda: Estimated(9),
    "too short": lambda: Estimated(2),
    "filter": lambda: grain.MapDataset.range(9).filter(lambda x: x < 4),
}


@pytest.mark.parametrize("kind", ESTIMATES)
def test_last_in_epoch_is_right_when_len_is_not(kind, tmp_path):
    seen = [x for stop in (3, 0) for x in take(tmp_path, ESTIMATES[kind](), stop, epochs=2)]
    assert seen == [(epoch, i, i == 3) for epoch in (1, 2) for i in range(4)]


class StateDict:
    """A loader whose generator starts lazily, with the quirks of real ones as options."""

    def __init__(self, length=4, sticky=False, buffered=False, opaque=False):
        self.length, self.sticky, self.buffered, self.opaque = length, sticky, buffered, opaque
        self.start = self.position = self.reads = 0

    def __iter__(self):
        self.position, self.start = self.start, self.start * self.sticky
        buffer = []
        while self.position < self.length:
            buffer.append(self.position)
            self.position, self.reads = self.position + 1, self.reads + 1
            if len(buffer) > self.buffered:
                yield buffer.pop(0)
        yield from buffer

    def state_dict(self):
        return {"position": object() if self.opaque else self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


def test_a_loader_with_a_state_dict_seeks(tmp_path):
    take(tmp_path, StateDict(1000), steps=500)
    loader = StateDict(1000)
    assert (take(tmp_path, loader, steps=501), loader.reads) == ([(1, 500, False)], 2)


@pytest.mark.parametrize("quirk", [None, "sticky", "buffered", "opaque"])
def test_a_loader_with_a_state_dict_gives_every_batch_once(quirk, tmp_path):
    options = {quirk: True} if quirk else {}
    seen = [x for stop in (2, 8, 0) for x in take(tmp_path, StateDict(**options), stop, epochs=4)]
    assert seen == [(epoch, i, i == 3) for epoch in (1, 2, 3, 4) for i in range(4)]


def test_a_sources_own_randomness_shows_in_the_replay(tmp_path):
    def augmented(seed):
        noise = np.random.default_rng(seed)
        return (x + (x > 2) * noise.random() for x in range(9))

    total(tmp_path, augmented(0), stop_at(2))
    with pytest.raises(Crash):
        total(tmp_path, augmented(0), at(6, crash))
    with pytest.warns(
        UserWarning, match=r"replay of step 4 .* loss was 6\.\d+, and is now"
    ) as told:
        total(tmp_path, augmented(1), stop_at(8))
    assert len(told) == 1
    assert (tmp_path / "history.replaced.jsonl").read_text().count("\n") == 3


def test_a_generator_that_a_loaders_state_leaves_out_is_warned_of(tmp_path):
    def loader(epoch=None):
        made = StateDict()
        made.generator = types.SimpleNamespace(manual_seed=None)
        return made

    with pytest.warns(UserWarning, match="`generator` is not part of its state_dict"):
        total(tmp_path / "a", loader(), epochs=2)
    assert total(tmp_path / "b", loader, epochs=2).state == 12


def test_a_loader_that_shuffles_by_itself_is_refused_with_the_remedy(tmp_path):
    class Loader:
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def __iter__(self):
            return iter(self.rng.permutation(36).reshape(9, 4))

    total(tmp_path, Loader(), steps=12)
    with pytest.raises(orx.CheckpointMismatch, match="a function of the epoch that seeds it"):
        total(tmp_path, Loader(), steps=20)
