"""Compiles Numba kernels, and caches them on disk without ever serving a stale one."""

import functools
import hashlib
import logging
import os
import re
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

_ROOT = Path(__file__).parents[3]
# Of the data model in `core`, only the codes of the element types are compiled into kernels.
_IMPORT = re.compile(
    r"^from (tensorwire_server(?!\.core\.(?!dtypes))[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE
)
# Division by zero gives IEEE results, and costs no branch.
_OPTIONS = {"nogil": True, "error_model": "numpy"}
# How long the compiler may keep the GIL from a thread that asks for it.
_COMPILING_SWITCH_SECONDS = 0.0002


def jit(function: F) -> F:
    """A serial kernel that releases the GIL and keeps to IEEE arithmetic, in the written order."""
    kernel = numba.njit(function, **_OPTIONS)
    if (folder := _cache_folder()) is not None:
        # Numba misses edits to a kernel's helpers, so each state of the source has a folder.
        source = Path(sys.modules[function.__module__].__file__ or "")
        # Where cache=True would put Numba's own.
        kernel._cache = KernelCache(function, folder / _fingerprint(source))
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


@functools.cache
def _fingerprint(source: Path) -> str:
    """A digest of ``source``, of the server's modules that it imports, and of theirs."""
    digest = hashlib.sha256(repr(numba.config.BOUNDSCHECK).encode())
    files = [source]
    for file in files:
        text = file.read_text("utf-8")
        digest.update(text.encode())
        for module, names in _IMPORT.findall(text):
            path = _ROOT.joinpath(*module.split("."))
            for stem in (path, *(path / name for name in re.findall(r"\w+", names))):
                if (imported := stem.with_suffix(".py")).exists() and imported not in files:
                    files.append(imported)
    return digest.hexdigest()[:16]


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
