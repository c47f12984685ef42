"""Fixtures for all tests. gRPC is imported only by those that need it, so that the kernel tests
run with NumPy, CuPy and pytest alone."""

import functools
import os

import numpy as np
import pytest

from tensorwire_server.backends.cpu import machine
from tensorwire_server.core.backend import Backend
from tests.backends.cuda import sanitizers
from tests.support.in_process import InProcess

CPU = ["numpy", "numba"]
CUDA = ["emulated", "emulated-reversed", pytest.param("gpu", marks=pytest.mark.gpu)]
# The same for both kinds of client, since errors name it.
MEMORY_LIMIT = int(machine.memory_bytes() * 0.8)


def pytest_configure(config):
    sanitizers.restart(config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI a skip would hide a missing tool, so only the want of a GPU may cause one."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


@functools.cache
def in_process(target):
    if target in CPU:
        return InProcess(Backend(target, threads=2))
    from tests.backends.cuda.backends import cuda_backend

    return InProcess(cuda_backend(target))


@pytest.fixture(scope="session")
def local_client():
    """A client of a real server process, shared by tests that leave it as they found it."""
    import tensorwire

    with tensorwire.local(memory_limit=MEMORY_LIMIT) as client:
        yield client


@pytest.fixture(scope="session")
def embedded_client():
    """Likewise, in this process."""
    import tensorwire

    with tensorwire.embedded(memory_limit=MEMORY_LIMIT) as client:
        yield client


@pytest.fixture(params=["embedded", "server"])
def client(request):
    name = "embedded_client" if request.param == "embedded" else "local_client"
    return request.getfixturevalue(name)


@pytest.fixture
def both(embedded_client, local_client):
    """A client that makes each call both ways, and wants the same bits or the same error."""
    from tests.support.both_ways import BothWays

    return BothWays(embedded_client, local_client)


@pytest.fixture(params=[*CPU, *CUDA, "embedded-and-server"])
def ops(request):
    """The typed methods on every back end, and through both kinds of client."""
    if request.param == "embedded-and-server":
        return request.getfixturevalue("both")
    return in_process(request.param)


@pytest.fixture(params=CPU)
def cpu_ops(request):
    """The typed methods on the CPU back ends, for sizes that the emulator would crawl through."""
    return in_process(request.param)


@pytest.fixture(params=CUDA)
def cuda_ops(request):
    return in_process(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(20261225)
