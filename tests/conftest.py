"""Fixtures for all tests. gRPC is imported only by those that need it, so that the kernel tests
run with NumPy, CuPy and pytest alone."""

import functools
import os

import numpy as np
import pytest

from tensorwire_server.core.backend import Backend
from tests.backends.cuda import sanitizers
from tests.support.in_process import InProcess

CPU = ["numpy", "numba"]
CUDA = ["emulated", "emulated-reversed", pytest.param("gpu", marks=pytest.mark.gpu)]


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
def client():
    """A client of a real server process, shared by tests that leave it as they found it."""
    import tensorwire

    with tensorwire.local() as client:
        yield client


@pytest.fixture(params=[*CPU, *CUDA, "server"])
def ops(request):
    """The typed methods on every back end, and through a real server."""
    if request.param == "server":
        return request.getfixturevalue("client")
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
