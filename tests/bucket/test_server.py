"""The mock behaves as the real clients expect, so that the other tests here mean something."""

import numpy as np
import pytest

from tests.bucket.client import Killed
from tests.bucket.storage import WRITES

pytestmark = pytest.mark.slow


def gcsfs_call(method, *arguments, **keywords):
    import gcsfs

    files = gcsfs.GCSFileSystem()
    files.invalidate_cache()
    return getattr(files, method)(*arguments, **keywords)


def write_in_chunks(path, data):
    import gcsfs

    with gcsfs.GCSFileSystem().open(path, "wb", block_size=2**18) as file:
        for start in range(0, len(data), 2**18):
            file.write(data[start : start + 2**18])


def through_orbax(directory, values):
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(directory) as manager:
        manager.save(1, args=ocp.args.StandardSave({"w": values}))
        manager.wait_until_finished()
        return manager.restore(1, args=ocp.args.StandardRestore({"w": values * 0}))["w"]


def test_gcsfs_writes_reads_copies_and_deletes(bucket, client):
    data = np.random.RandomState(0).bytes(600_000)
    client.call(write_in_chunks, "gs://bucket/a/b [1]", data)
    client.call(gcsfs_call, "pipe_file", "gs://bucket/a/c", b"\n\r\n--\n")
    assert bucket.uploaded == {"a/b [1]": len(data), "a/c": 6}
    assert client.call(gcsfs_call, "cat_file", "gs://bucket/a/b [1]", 5, 9) == data[5:9]
    assert client.call(gcsfs_call, "cat_file", "gs://bucket/a/b [1]", -3) == data[-3:]
    with pytest.raises(FileExistsError):
        client.call(gcsfs_call, "pipe_file", "gs://bucket/a/c", b"", mode="create")
    client.call(gcsfs_call, "cp_file", "gs://bucket/a/c", "gs://bucket/d")
    client.call(gcsfs_call, "merge", "gs://bucket/e", ["gs://bucket/d", "gs://bucket/a/c"])
    client.call(gcsfs_call, "mv_file", "gs://bucket/d", "gs://bucket/f")
    client.call(gcsfs_call, "rm", "gs://bucket/a", recursive=True)
    assert bucket.contents() == {"e": b"\n\r\n--\n" * 2, "f": b"\n\r\n--\n"}


def test_listings_come_in_pages(bucket, client):
    bucket.page_size = 2
    bucket.fill("paged/", dict.fromkeys(["a", "b/1", "b/2", "c", "d/1"], b""))
    listed = client.call(gcsfs_call, "ls", "gs://bucket/paged")
    assert listed == [f"bucket/paged/{name}" for name in "abcd"]
    assert bucket.requests.count(("list", "paged/")) == 2


@pytest.mark.parametrize("markers", [False, True])
def test_plain_orbax_saves_and_restores(bucket, client, markers):
    bucket.page_size, bucket.directory_markers = 3, markers
    restored = client.call(through_orbax, f"gs://bucket/orbax-{markers}", np.arange(5))
    assert restored.tolist() == [0, 1, 2, 3, 4]
    assert (f"orbax-{markers}/1/" in bucket) == markers


def test_a_refused_or_killed_request_has_no_effect(bucket, client):
    bucket.fail("upload", "refused")
    with pytest.raises(OSError, match="Forbidden"):
        client.call(gcsfs_call, "pipe_file", "gs://bucket/refused", b"1")
    client.kill_before(WRITES, "", nth=2)
    client.call(gcsfs_call, "pipe_file", "gs://bucket/first", b"1")
    with pytest.raises(Killed):
        client.call(gcsfs_call, "pipe_file", "gs://bucket/second", b"2")
    assert bucket.contents() == {"first": b"1"}
    script = "import gcsfs, sys; print(gcsfs.GCSFileSystem().cat(sys.argv[1]))"
    assert client.script(script, "gs://bucket/first") == "b'1'\n"
