import pytest

from tests.bucket.client import Client
from tests.bucket.server import serving
from tests.bucket.storage import Bucket, Folder


@pytest.fixture(scope="session")
def _server():
    with serving(Bucket()) as server:
        yield server


@pytest.fixture(scope="session")
def client(_server, tmp_path_factory):
    """One child process serves many tests, because importing JAX and the clients takes seconds."""
    client = Client(_server, tmp_path_factory.mktemp("home"))
    yield client
    client.close()


@pytest.fixture
def bucket(_server):
    """The bucket, emptied. Give each test a prefix of its own: the child caches listings."""
    _server.bucket.reset()
    _server.refusing = False
    return _server.bucket


@pytest.fixture
def folder(bucket):
    """A run's folder in the bucket, under a name that no other test has used."""
    return Folder(bucket)
