"""Listing checkpoints and loading weights from a bucket, which counts the bytes that are read."""

import numpy as np
import pytest

import optax_ranger as orx

pytestmark = pytest.mark.slow

WEIGHTS = np.random.default_rng(0).normal(size=(3, 2**17)).astype(np.float32)


def save(directory):
    state = orx.scale_by_radam().init(WEIGHTS[0])._replace(mu=WEIGHTS[1], nu=WEIGHTS[2])
    orx.save(directory, 1, (WEIGHTS[0], state), metrics={"loss": 0.5})


def test_the_list_reads_no_array_and_load_params_only_the_weights(bucket, client):
    bucket.directory_markers = True
    client.call(save, "gs://bucket/weights")
    before = sum(bucket.downloaded.values())
    (found,) = client.call(orx.checkpoints, "gs://bucket/weights")
    assert found.size == sum(map(len, bucket.contents("weights/1/").values()))
    assert sum(bucket.downloaded.values()) - before < 0.02 * WEIGHTS[0].nbytes
    np.testing.assert_array_equal(client.call(orx.load_params, "gs://bucket/weights"), WEIGHTS[0])
    assert 0.8 < (sum(bucket.downloaded.values()) - before) / WEIGHTS[0].nbytes < 1.1
