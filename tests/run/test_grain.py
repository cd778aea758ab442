import grain
import pytest

import optax_ranger as orx
from tests.run.test_data import take


def numbers(count=8):
    return grain.MapDataset.range(count)


def loader():
    sampler = grain.samplers.IndexSampler(8, shuffle=True, seed=0, num_epochs=1)
    source = grain.sources.RangeDataSource(0, 8, 1)
    batch = [grain.transforms.Batch(2)]
    return grain.DataLoader(data_source=source, sampler=sampler, operations=batch)


PIPELINES = {
    "by epoch": lambda: {"data": lambda epoch: numbers().shuffle(epoch).batch(2)},
    "filtered": lambda: {"data": numbers(16).filter(lambda x: x % 2).to_iter_dataset().batch(2)},
    "endless": lambda: {"data": numbers(6).shuffle(0).repeat().batch(2), "steps_per_epoch": 4},
    "loader": lambda: {"data": loader()},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", PIPELINES)
def test_grain_resumes(kind, tmp_path):
    expected = take(tmp_path / "unbroken", epochs=2, **PIPELINES[kind]())
    pieces = [take(tmp_path / "run", stop=s, epochs=2, **PIPELINES[kind]()) for s in (3, 4, 6, 0)]
    assert len(expected) == 8
    assert [step for piece in pieces for step in piece] == expected


def test_grain_seeks_without_reading_what_came_before(tmp_path):
    read = []
    data = numbers(500).map(lambda x: read.append(x) or x).to_iter_dataset()
    take(tmp_path, data, steps=400)
    read.clear()
    assert take(tmp_path, data, steps=401) == [(1, 400, False)]
    assert min(read) == 400


def test_a_pipeline_without_its_shuffle_is_refused(tmp_path):
    take(tmp_path, lambda epoch: numbers(64).shuffle(epoch).batch(8), steps=3)
    with pytest.raises(orx.CheckpointMismatch, match="the batch after step 3 differs"):
        take(tmp_path, lambda epoch: numbers(64).batch(8), steps=9)
