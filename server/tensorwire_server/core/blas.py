"""Matrix products on the CPU, each on one thread.

Ops spread their products over the engine's threads. BLAS's own would compete with those, and could
change the order of a sum. But BLAS's limit is the whole process's. A server sets it for good, and
an embedded engine holds it only while one of its products runs.
"""

import functools
import os
from contextlib import nullcontext
from typing import Any

import numpy as np

from tensorwire_server.core.guard import CountedGuard
from tensorwire_server.core.spec import Array

# Up to this size, an array that is both operands reaches a server as two.
_SENT_TWICE_BYTES = 512 << 10
# Importing threadpoolctl sets this variable, and a guest leaves the environment as it was.
_SET_BY_THREADPOOLCTL = "KMP_DUPLICATE_LIB_OK"

_guard: CountedGuard | None = None


def share_the_process() -> None:
    """From now on, each product sets the limit and puts it back."""
    global _guard
    _guard = _one_thread()


def matmul(x: Array, y: Array, out: Array | None = None) -> Array:
    """``x @ y``. Ops reach BLAS only through this module."""
    # BLAS rounds the product of an array and its own transpose differently.
    if y.nbytes <= _SENT_TWICE_BYTES and np.may_share_memory(x, y):
        y = y.copy("K")
    product: Array
    if _guard is None:
        product = np.matmul(x, y, out=out)
    else:
        with _guard:
            product = np.matmul(x, y, out=out)
    return product


def eigenvectors(symmetric: Array) -> Array:
    """As columns, from the least eigenvalue up. LAPACK calls BLAS, so it needs the same limit."""
    with _guard or nullcontext():
        vectors: Array = np.linalg.eigh(symmetric)[1]
    return vectors


def orthonormal(columns: Array) -> Array:
    """As many orthonormal columns, whose span has these."""
    with _guard or nullcontext():
        basis: Array = np.linalg.qr(columns)[0]
    return basis


@functools.cache
def _one_thread() -> CountedGuard:
    was_set = _SET_BY_THREADPOOLCTL in os.environ
    from threadpoolctl import ThreadpoolController

    if not was_set:
        os.environ.pop(_SET_BY_THREADPOOLCTL, None)
    libraries: list[Any] = ThreadpoolController().select(user_api="blas").lib_controllers
    setters = [_setter(library) for library in libraries]

    def set_limits(limits: list[int]) -> None:
        for setter, limit in zip(setters, limits, strict=True):
            setter(limit)

    return CountedGuard(
        lambda: [library.get_num_threads() for library in libraries],
        set_limits,
        [1] * len(libraries),
    )


def _setter(library: Any) -> Any:
    """The library's own function, since threadpoolctl heeds only the first thread that asks."""
    names = [
        f"{prefix}openblas_set_num_threads{suffix}"
        for prefix in ("", "scipy_")
        for suffix in ("", "64_", "_64")
    ]
    found = [getattr(library.dynlib, name, None) for name in (*names, "MKL_Set_Num_Threads")]
    return next(filter(None, found), library.set_num_threads)
