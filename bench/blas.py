"""Which BLAS kernels a process runs. An old OpenBLAS may take a new CPU for a far older one."""

import sys
from pathlib import Path

# OpenBLAS's kernels for each instruction set, the widest first, by Linux's name for the set. The
# first kernel is the one to ask for.
_KERNELS = {
    "avx512bw": ("SkylakeX", "Cooperlake", "SapphireRapids"),
    "avx2": ("Haswell", "Zen"),
}


class FallbackError(Exception):
    """A BLAS runs a slower kernel than the CPU allows, so no time against it would be fair."""


def fitting_kernels():
    """The OpenBLAS kernels that use this CPU's widest vectors. None are known beyond x86."""
    flags = Path("/proc/cpuinfo").read_text().split()
    return next((kernels for name, kernels in _KERNELS.items() if name in flags), ())


def loaded():
    """A description of each BLAS in this process, by the package that brought it."""
    from threadpoolctl import threadpool_info

    found = describe(threadpool_info(), fitting_kernels())
    if "torch" in sys.modules and sys.modules["torch"].backends.mkl.is_available():
        found["torch"] = "MKL, which does not name its kernel"
    return found


def describe(libraries, fitting):
    found = {}
    for library in libraries:
        if library["user_api"] != "blas":
            continue
        folder = Path(library["filepath"]).parent
        package = folder.parent.name if folder.name == "libs" else folder.name.removesuffix(".libs")
        kernel = library.get("architecture")
        if library["internal_api"] == "openblas" and fitting and kernel not in fitting:
            raise FallbackError(
                f"{package}'s OpenBLAS runs its {kernel} kernel, and this CPU can run "
                f"{fitting[0]}; unset OPENBLAS_CORETYPE and OPENBLAS_L2_SIZE if they are set"
            )
        name = {"openblas": "OpenBLAS", "mkl": "MKL"}.get(
            library["internal_api"], library["prefix"]
        )
        found[package] = f"{name} {library['version']}" + (f", {kernel} kernel" if kernel else "")
    return found
