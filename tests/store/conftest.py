import pytest

from tests.store.harness import OWN_FILES, OnFaultyDisk
from tests.support.servers import eventually


@pytest.fixture(scope="package")
def shared_server(tmp_path_factory):
    flags = "--memory-limit=64MiB", "--max-tensors=12", "--threads=2"
    with OnFaultyDisk(tmp_path_factory.mktemp("store"), *flags) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """One server for many tests. Once emptied, it must hold no memory and no draft."""
    yield shared_server
    shared_server.cue()
    with shared_server.client(timeout=60) as client:
        for tensor in client.list_tensors():
            client.delete(tensor)
        eventually(lambda: client.info().memory_used == 0)
    assert {path.name for path in shared_server.data.iterdir()} == OWN_FILES


@pytest.fixture
def client(server):
    with server.client(timeout=60) as client:
        yield client
