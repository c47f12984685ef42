"""The GPU tests and benchmarks need only NumPy, CuPy, PyTorch and pytest."""

import os
import subprocess
import sys

import pytest

# Runs a module with every other installed package hidden.
BARE = """
import importlib.metadata, runpy, sys
kept = {"numpy", "pytest", "iniconfig", "packaging", "pluggy", "pygments", "tensorwire"}
for module, packages in importlib.metadata.packages_distributions().items():
    if not kept & {package.lower() for package in packages}:
        sys.modules.setdefault(module, None)
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("pytest -m gpu tests/ops tests/backends/cuda --collect-only -q", "[gpu"),
    ],
)
def test_the_documented_commands_find_their_work(pytestconfig, command, printed):
    path = os.pathsep.join(["client", "server"])
    done = subprocess.run(
        [sys.executable, "-c", BARE, *command.split()],
        env=os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    assert printed in done.stdout
