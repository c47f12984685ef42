"""Imports every module with kernels, so that a missing, unnamed or mismatched override raises."""

import importlib
import pkgutil

from tensorwire_server import ops, store
from tensorwire_server.core.dispatch import Overridable
from tensorwire_server.engine.selection import CANDIDATES

if __name__ == "__main__":
    for found in [
        found
        for layer in (ops, store)
        for found in pkgutil.walk_packages(layer.__path__, f"{layer.__name__}.")
    ]:
        for value in list(vars(importlib.import_module(found.name)).values()):
            for backend in value.modules if isinstance(value, Overridable) else ():
                if backend not in CANDIDATES:
                    raise LookupError(f"{value.name} names the unknown back end {backend}")
                value.version(backend)
