"""Finds the CUDA kernels: each `Kernel` at the top level of a module with "cuda" in its path."""

import importlib
import pkgutil

from tensorwire_server import ops
from tensorwire_server.backends.cuda.kernel import Kernel, Variant


def variants() -> list[Variant]:
    """Every instantiation of every kernel, once."""
    modules = pkgutil.walk_packages(ops.__path__, f"{ops.__name__}.")
    kernels = dict.fromkeys(
        value
        for module in modules
        if "cuda" in module.name
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, Kernel)
    )
    return [variant for kernel in kernels for variant in kernel.variants.values()]
