"""Arrays that grow where they are, and whose memory goes back to the system."""

import subprocess
import sys

import numpy as np
import psutil

from tensorwire_server.core import mappings
from tensorwire_server.core.mappings import Mapping
from tensorwire_server.core.spec import Spec

MIB = 1 << 20
BYTE = np.dtype(np.uint8)


def test_an_array_grows_without_moving_and_outlives_the_others():
    first = mappings.empty(Spec((8, MIB), BYTE))
    first[:] = 7
    grown = Mapping.of(first[:3]).array(Spec((40, MIB), BYTE))
    assert grown.ctypes.data == first.ctypes.data
    assert grown.ctypes.data % mappings.HUGE_PAGE_BYTES == 0
    assert [Mapping.of(other) for other in (first[1:], first.T, np.ones(3))] == [None] * 3
    del first
    grown[-1] = 9
    assert (grown[7, -1], grown[8, 0], grown[39, -1]) == (7, 0, 9)


def test_only_the_array_takes_memory_and_only_while_it_lives():
    process = psutil.Process()
    before = process.memory_info()
    array = mappings.empty(Spec((33 * MIB,), BYTE))
    array[:] = 1
    assert 32 * MIB < process.memory_info().rss - before.rss < 34 * MIB
    del array
    after = process.memory_info()
    assert max(after.rss - before.rss, after.vms - before.vms) < 2 * MIB


def test_a_limit_on_address_space_costs_only_the_reserve():
    program = """
import resource, numpy, psutil
from tensorwire_server.core import mappings, spec
limit = psutil.Process().memory_info().vms + (100 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
print(mappings.Mapping.of(mappings.empty(spec.Spec((32 << 20,), numpy.dtype("u1")))).reserve)
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) == 32 * MIB
