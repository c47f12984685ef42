"""Ctrl-C at chosen moments of a command's start."""

import subprocess
import sys

import pytest

from tests.support.servers import clean_environment

# Runs a module as a command, and interrupts it as it imports another.
INTERRUPTING = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
command, at = sys.argv.pop(1), sys.argv.pop(1)

class Interrupt:
    def find_spec(name, *_):
        if name == at:
            signal.raise_signal(signal.SIGINT)

sys.meta_path.insert(0, Interrupt)
runpy.run_module(command, run_name="__main__", alter_sys=True)
"""


@pytest.mark.parametrize("at", ["click", "numpy", "tensorwire_server.engine"])
@pytest.mark.parametrize(
    ("command", "argument"),
    [("tensorwire.cli", "info"), ("tensorwire_server", "--listen=127.0.0.1:0")],
)
def test_it_ends_with_one_line_and_no_traceback(command, argument, at):
    done = subprocess.run(
        [sys.executable, "-c", INTERRUPTING, command, at, argument],
        env=clean_environment(TENSORWIRE_BACKEND="numpy"),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode != 0
    assert done.stderr.strip().endswith((": interrupted", "Aborted!"))
    assert "Traceback" not in done.stderr
