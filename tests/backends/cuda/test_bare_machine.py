"""The GPU tests and benchmarks need only NumPy, CuPy, PyTorch and pytest."""

import os
import subprocess
import sys

# Hides every installed package but those, and then runs pytest. An emulated test gets as far as
# its first launch, by when it has imported what it needs.
BARE = """
import importlib.metadata, sys
kept = {"numpy", "pytest", "iniconfig", "packaging", "pluggy", "pygments", "tensorwire"}
for module, packages in importlib.metadata.packages_distributions().items():
    if not kept & {package.lower() for package in packages}:
        sys.modules.setdefault(module, None)
import pytest
import tensorwire_server.engine.check, tensorwire_server.engine.selection
import bench.gpu.stages
from tests.backends.cuda.emulator.backend import EmulatedBackend
EmulatedBackend.launch = lambda *arguments: pytest.skip("launched")
class Twins:
    def pytest_collection_modifyitems(self, items):
        on_gpu = {(i.path, i.originalname) for i in items if i.get_closest_marker("gpu")}
        emulated = [item for item in reversed(items) if "emulated" in item.name]
        twins = {(item.path, item.originalname): item for item in emulated}
        items[:] = [item for key, item in twins.items() if key in on_gpu]
sys.exit(pytest.main(["-q", "-rs", "tests/ops", "tests/backends/cuda"], [Twins()]))
"""


def test_the_gpu_tests_import_nothing_else(pytestconfig):
    path = os.pathsep.join(["client", "server"])
    variables = {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "CI": ""}
    done = subprocess.run(
        [sys.executable, "-c", BARE],
        env=os.environ | variables,
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    assert ": launched" in done.stdout
