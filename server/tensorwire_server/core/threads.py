"""The threads that CPU kernels run on.

Kernels are serial and release the GIL. Numba's own parallel mode aborts the process when two
calls enter it at once, and could not be stopped between tiles.
"""

import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


class Threads:
    """A pool that all calls share. A caller works too, so a busy pool never stalls it."""

    def __init__(self, count: int, callers: int = 1) -> None:
        """Grows as needed, until so many ``callers`` at once have ``count`` threads each."""
        self.count = count
        self._helpers = ThreadPoolExecutor(max(count - 1, 1) * callers, "tensorwire-kernel")

    def close(self) -> None:
        self._helpers.shutdown()

    def map(self, work: Callable[[int], T], tasks: int, threads: int) -> list[T]:
        """``[work(0), ..., work(tasks - 1)]``, computed on up to ``threads`` threads."""
        if min(tasks, threads) <= 1:
            return [work(task) for task in range(tasks)]
        results: dict[int, T] = {}
        unclaimed = iter(range(tasks))
        failed = False

        def drain() -> None:
            nonlocal failed
            try:
                while not failed and (task := next(unclaimed, None)) is not None:
                    results[task] = work(task)
            except BaseException:
                failed = True
                raise

        helpers = []
        with suppress(RuntimeError):  # Once the main thread has ended, a pool takes no more work.
            for _ in range(min(tasks, threads) - 1):
                helpers.append(self._helpers.submit(contextvars.copy_context().run, drain))
        try:
            drain()
        finally:
            started = [helper for helper in helpers if not helper.cancel()]
            wait(started)
            # A cancelled helper stays in the pool's queue, and must not keep the arrays alive.
            work = None  # type: ignore[assignment]
        for helper in started:
            helper.result()
        return [results.pop(task) for task in range(tasks)]
