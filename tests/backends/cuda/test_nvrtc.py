"""Every variant of every kernel compiles for each generation of GPU, and stays in registers."""

import re

import pytest

from tensorwire_server.backends.cuda.kernel import Kernel, Source
from tests.backends.cuda import nvrtc

pytest.importorskip("cuda.bindings", reason="NVRTC is installed on Linux only")

SOURCES = nvrtc.sources()
EVERY_RUN = "sm_90"


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.name)
@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(name, marks=() if name == EVERY_RUN else pytest.mark.slow)
        for name in nvrtc.ARCHITECTURES
    ],
)
def test_compiles_without_spills(architecture, source):
    report = nvrtc.compile_for(architecture, source, SOURCES[source])
    assert all(resources.registers for resources in report.values())
    assert not {name: resources for name, resources in report.items() if resources.spilled_bytes}


def test_no_kernel_is_overlooked():
    declared = {
        (path.resolve(), variant.kernel.name)
        for source, variants in SOURCES.items()
        for path in source.paths
        for variant in variants
        # Raises unless each parameter has a type that a launch can check.
        if variant.parameters is not None
    }
    for path in nvrtc.ROOT.rglob("*.cu*"):
        code = re.sub(r"//.*|__launch_bounds__\(.*?\)(?=\s+\w)", "", path.read_text("utf-8"))
        assert "#include" not in code, path
        for name in re.findall(r"__global__\s+void\s+(\w+)", code):
            assert (path.resolve(), name) in declared


def test_a_spill_is_seen():
    source = Source(__file__, "faults.cu", THREADS=64)
    report = nvrtc.compile_for(
        EVERY_RUN, source, Kernel(source, "spill", [8, 96]).variants.values()
    )
    assert report["spill<8>"].spilled_bytes == 0
    assert report["spill<96>"].spilled_bytes > 0
