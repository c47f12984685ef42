"""No small search waits for the compiler. Each test is a new process with an empty kernel cache."""

import os
import pty
import subprocess
import sys

import pytest

from tests.support.servers import clean_environment

START = """
import sys, threading, time
import numpy as np
from tensorwire.call import Call, Stored
from tensorwire_server.assembly import assemble
from tensorwire_server.backends.cpu import compiling, deferred
from tensorwire_server.settings import EngineSettings

engine = assemble(EngineSettings(threads=2))
rows = np.random.default_rng(0).standard_normal((300, 24), np.float32)
engine.run(Call.of("put", {"name": "rows", "tensor": rows}))

def search():
    fields = {"queries": rows[7] / 3, "corpus": Stored("rows"), "k": 9}
    (found,) = engine.run(Call.of("knn", fields))
    return found["distances"].tobytes(), found["indices"].tobytes()
"""


def run(tmp_path, program, **streams):
    variables = clean_environment(NUMBA_CACHE_DIR=str(tmp_path))
    subprocess.run([sys.executable, "-c", START + program], env=variables, check=True, **streams)


def test_a_few_small_searches_never_import_numba(tmp_path):
    run(tmp_path, "search(); assert engine.backend.name == 'numba' not in sys.modules")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_kernels_take_over_with_the_same_bits_and_no_search_waits_for_them(tmp_path):
    program = """
waits, waiting = [], compiling.waiting
compiling.waiting = lambda: (waits.append(threading.current_thread().name), waiting())[1]
deferred.PATIENCE_SECONDS, first, stood_in = 0, search(), None
while stood_in != (stood_in := engine.backend._stood_in):
    time.sleep(0.05)
    assert search() == first
assert "numba" in sys.modules and "MainThread" not in waits
engine.close()
"""
    run(tmp_path, program)
    assert len(list(tmp_path.glob("*.kernel"))) > 1


@pytest.mark.parametrize("on_a_terminal", [True, False])
def test_a_long_wait_for_the_compiler_says_so_on_a_terminal(tmp_path, on_a_terminal):
    program = """
compiling._NOTICE_SECONDS = 0.01
for _ in range(2):
    with compiling.waiting():
        time.sleep(0.3)
print("done", file=sys.stderr)
"""
    reader, writer = pty.openpty() if on_a_terminal else os.pipe()
    try:
        run(tmp_path, program, stderr=writer)
        said = os.read(reader, 4096).decode()
    finally:
        os.close(reader)
        os.close(writer)
    assert (said.count("compiling kernels"), "done" in said) == (on_a_terminal, True)
