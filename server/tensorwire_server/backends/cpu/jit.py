"""Compiles Numba kernels, and caches them on disk without ever serving a stale one."""

import functools
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import platformdirs
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import OmittedArg

from tensorwire.paths import user_path
from tensorwire_server.backends.cpu import compiling
from tensorwire_server.backends.cpu.fingerprint import source_digest
from tensorwire_server.backends.cpu.kernel_cache import KernelCache

F = TypeVar("F", bound=Callable[..., Any])

log = logging.getLogger(__name__)

# Division by zero gives IEEE results, and costs no branch.
_OPTIONS = {"nogil": True, "error_model": "numpy"}


def jit(function: F) -> F:
    """A serial kernel that releases the GIL and keeps to IEEE arithmetic, in the written order."""
    kernel = numba.njit(function, **_OPTIONS)
    if function.__module__.startswith("tensorwire_server"):
        source_digest(function.__module__)
    kernel._cache = KernelCache(kernel, _cache_folder())  # Where cache=True would put Numba's own.
    # What the dispatcher calls when it has no version for the types of some arguments.
    kernel._compile_for_args = functools.partial(_compile, kernel, kernel._compile_for_args)
    return cast(F, kernel)


def inline(function: F) -> F:
    """A piece of a kernel, compiled into each caller."""
    return cast(F, numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS))


def inline_without_refcounts(function: F) -> F:
    """`inline`, for a piece that neither makes nor returns an array.

    Numba counts references to the arrays that a piece with branches is given, with atomic steps
    that can take longer than the piece itself. This one goes without.
    """
    options = {"forceinline": True, "no_cpython_wrapper": True, "_nrt": False}
    return cast(F, numba.njit(function, **options, **_OPTIONS))


def _compile(kernel: Any, compile_for: Callable[..., Any], *arguments: Any) -> Any:
    if compiling.may_wait.get():
        with global_compiler_lock, compiling.waiting():
            return compile_for(*arguments)
    types = tuple(
        numba.types.Omitted(each.value)
        if isinstance(each, OmittedArg)
        else kernel.typeof_pyval(each)
        for each in arguments
    )
    if types in kernel.overloads:  # Another thread has just compiled it.
        return kernel.overloads[types].entry_point
    raise compiling.KernelNotReadyError(lambda: kernel.compile(types))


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
