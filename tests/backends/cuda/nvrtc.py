"""Compiles the kernels as a GPU's first call would, with no GPU or driver.

``python -m tests.backends.cuda.nvrtc [ARCHITECTURE] [WORD]`` prints what each kernel takes of a
multiprocessor, for the sources whose name has WORD in it.
"""

import collections
import re
import sys
from pathlib import Path
from typing import NamedTuple

import tensorwire_server
from tensorwire_server.backends.cuda.kernel import COMPILE_OPTIONS
from tensorwire_server.ops import cuda_kernels

ROOT = Path(tensorwire_server.__file__).parent
ARCHITECTURES = ("sm_75", "sm_80", "sm_90", "sm_120")
ADDED_BY_CUPY = ("-ftz=true", "--device-as-default-execution-space")
OPTIONS = (*COMPILE_OPTIONS, *ADDED_BY_CUPY, "--ptxas-options=-v")


class Resources(NamedTuple):
    registers: int
    shared_bytes: int
    stack_bytes: int
    spilled_bytes: int


def sources():
    """The variants of every kernel that an op declares, by their source."""
    found = collections.defaultdict(list)
    for variant in cuda_kernels.variants():
        found[variant.kernel.source].append(variant)
    return found


def compile_for(architecture, source, variants):
    """The `Resources` of each variant, by its expression. Warnings count as errors."""
    from cuda.bindings import nvrtc

    def checked(result):
        assert result[0] == nvrtc.nvrtcResult.NVRTC_SUCCESS, result[0]
        return result[-1]

    program = checked(nvrtc.nvrtcCreateProgram(source.text.encode(), b"program.cu", 0, [], []))
    try:
        for variant in variants:
            checked(nvrtc.nvrtcAddNameExpression(program, variant.expression.encode()))
        options = [option.encode() for option in (*OPTIONS, f"-arch={architecture}")]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        buffer = b" " * checked(nvrtc.nvrtcGetProgramLogSize(program))
        checked(nvrtc.nvrtcGetProgramLog(program, buffer))
        log = buffer.decode()
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log
        assert "warning" not in log, log[log.rfind("\n", 0, log.find("warning")) + 1 :][:2000]
        lowered = {
            variant.expression: nvrtc.nvrtcGetLoweredName(program, variant.expression.encode())
            for variant in variants
        }
        return {name: _resources(log, checked(found).decode()) for name, found in lowered.items()}
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _resources(log, symbol):
    report = log.split(f"Compiling entry function '{symbol}'")[1].split("Compiling entry")[0]
    units = ("registers", "bytes smem", "bytes stack frame", "bytes spill stores")
    return Resources(*(sum(map(int, re.findall(rf"(\d+) {unit}", report))) for unit in units))


def main(architecture="sm_90", word=""):
    print("registers  shared   stack  spills")
    for source, variants in sources().items():
        if word in source.name:
            for name, resources in compile_for(architecture, source, variants).items():
                print("{:9} {:7} {:7} {:7} ".format(*resources), f"{source.name}: {name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
