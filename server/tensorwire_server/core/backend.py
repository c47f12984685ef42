"""A back end: where arrays live, and which kernels run on them."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np

from tensorwire_server.core.spec import Array
from tensorwire_server.core.threads import Threads

T = TypeVar("T")

# A paused call keeps its kernel threads, so the pool has enough for this many calls at once.
CALLS_WITH_HELPERS = 16
_NOTHING = nullcontext()


class Backend:
    """The ``numpy`` and ``numba`` back ends, whose arrays are in host memory."""

    # The array module: NumPy, or CuPy on a GPU.
    xp: Any = np
    # The bytes of device memory, or None where arrays are in host memory.
    device_memory: int | None = None
    # Why a GPU that is present is not in use, if that is so.
    gpu_failure = ""

    def __init__(self, name: str, threads: int) -> None:
        self.name = name
        self.threads = Threads(threads, CALLS_WITH_HELPERS)
        self.device = f"CPU, {threads} thread{'s' * (threads != 1)}"

    @functools.cached_property
    def kernels(self) -> str:
        """The back end whose kernels run. It may take a while to tell, the first time."""
        return self.name

    def run_small(self, ctx: Any, run: Callable[[Any], T]) -> T:
        """``run(ctx)``, for work that NumPy would do as well, and soon. See `Plan.small`."""
        return run(ctx)

    def to_device(self, array: Array) -> Array:
        """A host array as an array of this back end."""
        return array

    def to_host(self, array: Array) -> Array:
        """An array of this back end as a host array."""
        return array

    def all_to_host(self, arrays: Sequence[Array]) -> list[Array]:
        """`to_host` of each. A GPU is waited for only once, if they are small."""
        return [self.to_host(array) for array in arrays]

    def synchronize(self) -> None:
        """Waits for the work that this thread's call has queued, so that other calls can see it."""

    def running(self) -> AbstractContextManager[None]:
        """Surrounds a call's computing, on the thread that does it."""
        return _NOTHING

    def close(self) -> None:
        """Ends its threads, once no call is running."""
        self.threads.close()


class BackendBrokenError(RuntimeError):
    """The back end can run nothing more in this process, as after an illegal access on a GPU."""
