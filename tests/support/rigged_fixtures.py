"""A rigged server that many tests share."""

import pytest

from tests.support.service import Rigged, empty


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    flags = "--memory-limit=256MiB", "--max-queue=3", "--max-calls=12", "--stall-timeout=0"
    with Rigged(tmp_path_factory.mktemp("rig"), *flags, "--log-level=debug") as server:
        yield server


@pytest.fixture
def server(shared_server):
    """One server for many tests. After each it must be whole, and hold no memory."""
    yield shared_server
    shared_server.raw.close()  # Cancels what a failed test has left running.
    shared_server.connect()
    shared_server.until("open_calls", 0)
    with shared_server.client() as client:
        empty(client)
    shared_server.settle()


@pytest.fixture
def client(server):
    with server.client(timeout=60) as client:
        yield client
