"""Compiles Numba kernels, and caches them on disk without ever serving a stale one."""

import functools
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import platformdirs
from numba.core import event

from tensorwire.paths import user_path
from tensorwire_server.backends.cpu.kernel_cache import KernelCache

F = TypeVar("F", bound=Callable[..., Any])

log = logging.getLogger(__name__)

# Division by zero gives IEEE results, and costs no branch.
_OPTIONS = {"nogil": True, "error_model": "numpy"}
# How long the compiler may keep the GIL from a thread that asks for it.
_COMPILING_SWITCH_SECONDS = 0.0002


def jit(function: F) -> F:
    """A serial kernel that releases the GIL and keeps to IEEE arithmetic, in the written order."""
    kernel = numba.njit(function, **_OPTIONS)
    kernel._cache = KernelCache(kernel, _cache_folder())  # Where cache=True would put Numba's own.
    return cast(F, kernel)


def inline(function: F) -> F:
    """A piece of a kernel, compiled into each caller."""
    return cast(F, numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS))


def borrowing(function: F) -> F:
    """An `inline` piece that neither makes nor returns an array.

    Numba counts references to the arrays that a piece with branches is given, with atomic steps
    that can take longer than the piece itself. This one goes without.
    """
    options = {"forceinline": True, "no_cpython_wrapper": True, "_nrt": False}
    return cast(F, numba.njit(function, **options, **_OPTIONS))


@functools.cache
def _cache_folder() -> Path | None:
    given = os.environ.get("NUMBA_CACHE_DIR")
    folder = user_path(given or platformdirs.user_cache_dir("tensorwire"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        log.warning("kernels compile at every start; set NUMBA_CACHE_DIR to keep them (%s)", error)
        return None
    return folder


class _ShareTheGil(event.Listener):  # type: ignore[misc]
    """The compiler is mostly Python, and keeps the GIL until it is made to let go.

    Another call needs the GIL dozens of times, and by default would wait 5 ms for each.
    """

    def __init__(self) -> None:
        # A stack, as kernels compile their helpers. The compiler's lock guards it.
        self._intervals: list[float] = []

    def on_start(self, compiling: Any) -> None:
        self._intervals.append(sys.getswitchinterval())
        sys.setswitchinterval(_COMPILING_SWITCH_SECONDS)

    def on_end(self, compiling: Any) -> None:
        sys.setswitchinterval(self._intervals.pop())


def share_the_gil_while_compiling() -> None:
    """For a process that is all ours: it changes the interpreter's switch interval."""
    event.register("numba:compile", _ShareTheGil())
