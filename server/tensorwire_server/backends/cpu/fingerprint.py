"""A digest of all that is compiled into a kernel, so that a cached one is never stale.

Numba looks only at the kernel's own code. This follows its globals: helpers by their code,
constants by their values, and anything else of ours by the source of its module. So an edit to
the Python around a kernel, or a release that leaves it alone, does not compile it again.
"""

import functools
import hashlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.dispatcher import Dispatcher

_PACKAGE = "tensorwire_server"
_IMPORT = re.compile(rf"^from ({_PACKAGE}[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def fingerprint(kernel: Dispatcher) -> str:
    settings = f"{numba.config.BOUNDSCHECK} {np.__version__}"
    return hashlib.sha256("\n".join([settings, *_facts(kernel, (), set())]).encode()).hexdigest()


def _facts(value: Any, names: tuple[str, ...], seen: set[int]) -> Iterator[str]:
    """``names`` are those that the code which refers to ``value`` mentions."""
    if isinstance(value, Dispatcher):
        if id(value) not in seen:
            seen.add(id(value))
            yield repr(sorted(value.targetoptions.items()))
            yield from _function_facts(value.py_func, seen)
    elif isinstance(value, ModuleType):
        for name in names if value.__name__.startswith("tensorwire") else ():
            if name in vars(value):
                yield from _facts(vars(value)[name], names, seen)
    elif isinstance(value, tuple | list):
        if isinstance(value, tuple) and any(isinstance(item, tuple) for item in value):
            yield repr([len(item) if isinstance(item, tuple) else None for item in value])
        for item in value:
            yield from _facts(item, names, seen)
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype} {value.shape} {value.tobytes().hex()}"
    elif (module := getattr(value, "__module__", None) or "").startswith(_PACKAGE):
        yield f"{getattr(value, '__qualname__', None) or repr(value)} {source_digest(module)}"
    else:
        yield getattr(value, "__qualname__", None) or repr(value)


def _function_facts(function: Any, seen: set[int]) -> Iterator[str]:
    codes, names = [function.__code__], tuple[str, ...]()
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
        yield f"{code.co_name} {code.co_argcount} {code.co_code.hex()} {code.co_names} {constants}"
        names += code.co_names
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    facts = list(_facts([function.__defaults__, closure, used], names, seen))
    yield from facts
    # What a factory made depends on the arguments that it was given, somewhere in this module.
    if any("<locals>" in fact for fact in facts):
        yield source_digest(function.__module__)


@functools.cache
def source_digest(name: str) -> str:
    """Of a module, and of those of ours that it imports, which may hold its overloads.

    Take it at import: an upgrade may replace the files while the old code is still running.
    """
    digest, modules = hashlib.sha256(), [name]
    for module in modules:
        digest.update((text := _source(module)).encode())
        for source, imported in _IMPORT.findall(text):
            found = (source, *(f"{source}.{each}" for each in re.findall(r"\w+", imported)))
            modules += [each for each in found if each in sys.modules and each not in modules]
    return digest.hexdigest()


@functools.cache
def _source(module: str) -> str:
    return Path(sys.modules[module].__file__ or "").read_text("utf-8")
