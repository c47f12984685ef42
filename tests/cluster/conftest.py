from types import SimpleNamespace

import pytest

from tests.cluster.harness import Cluster
from tests.store.harness import contents
from tests.support.servers import eventually


@pytest.fixture
def cluster(tmp_path):
    """With no process yet."""
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def shared_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start_scheduler()
        workers = cluster.start_workers(2)
        client = cluster.start_server("--memory-limit=48MiB", "--threads=2")
        yield SimpleNamespace(cluster=cluster, workers=workers, client=client)


@pytest.fixture
def sharded(shared_cluster):
    """A client of a server with two workers. Once emptied, it must hold no memory and no file."""
    client = shared_cluster.client
    logged = len(client.server.log)
    yield client
    assert "Traceback" not in client.server.log[logged:], client.server.log[logged:]
    for tensor in client.list_tensors():
        client.delete(tensor)
    eventually(lambda: client.info().memory_used == 0)
    assert not contents(shared_cluster.cluster.data)
