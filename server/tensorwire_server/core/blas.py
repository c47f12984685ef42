"""Matrix products on the CPU, each on one thread.

Ops spread their products over the engine's threads. BLAS's own would compete with those, and could
change the order of a sum. But BLAS's limit is the whole process's. A server sets it for good, and
an embedded engine holds it only while one of its products runs.
"""

import functools
from typing import Any

import numpy as np

from tensorwire_server.core.guard import CountedGuard
from tensorwire_server.core.spec import Array

_guard: CountedGuard | None = None


def share_the_process() -> None:
    """From now on, each product sets the limit and puts it back."""
    global _guard
    _guard = _one_thread()


def matmul(x: Array, y: Array, out: Array | None = None) -> Array:
    """``x @ y``. Ops reach BLAS in no other way."""
    product: Array
    if _guard is None:
        product = np.matmul(x, y, out=out)
    else:
        with _guard:
            product = np.matmul(x, y, out=out)
    return product


@functools.cache
def _one_thread() -> CountedGuard:
    from threadpoolctl import ThreadpoolController

    libraries: list[Any] = ThreadpoolController().select(user_api="blas").lib_controllers

    def set_limits(limits: list[int]) -> None:
        for library, limit in zip(libraries, limits, strict=True):
            library.set_num_threads(limit)

    return CountedGuard(
        lambda: [library.get_num_threads() for library in libraries],
        set_limits,
        [1] * len(libraries),
    )
