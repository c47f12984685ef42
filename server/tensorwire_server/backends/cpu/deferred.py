"""The ``numba`` back end for a process that may never need it.

Importing Numba takes half a second, and a search's kernels take several to compile. So NumPy
answers the small searches, with the same bits, and compiling starts only once it would pay.
"""

import functools
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from tensorwire_server.backends.cpu import compiling
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.context import Context

log = logging.getLogger(__name__)

T = TypeVar("T")

# Once NumPy has stood in for this long, the kernels that calls have missed are compiled. It is
# about what importing Numba and loading cached kernels take.
PATIENCE_SECONDS = 0.5

# A fork waits for the compiler's thread, or the child would find the compiler's locks held.
_busy = threading.Lock()
os.register_at_fork(
    before=_busy.acquire, after_in_parent=_busy.release, after_in_child=_busy.release
)


class DeferredNumba(Backend):
    def __init__(self, threads: int, works: Callable[[], bool]) -> None:
        """``works`` is the start-up check, which runs when a kernel is first needed."""
        super().__init__("numba", threads)
        self._works = works
        self._numpy = Backend("numpy", threads)
        self._compiler = ThreadPoolExecutor(1, "tensorwire-compiler")
        self._compiling: Future[object] | None = None
        # The seconds for which NumPy has answered.
        self._stood_in = 0.0

    @functools.cached_property
    def kernels(self) -> str:
        if not self._works():
            self.name = "numpy"
        return self.name

    def run_small(self, ctx: Context, run: Callable[[Context], T]) -> T:
        if "kernels" not in self.__dict__:
            return self._stand_in(ctx, run, lambda: self.kernels)
        token = compiling.may_wait.set(False)
        try:
            return run(ctx)
        except compiling.KernelNotReadyError as missing:
            compile_it = missing.compile_it
        finally:
            compiling.may_wait.reset(token)
        return self._stand_in(ctx, run, compile_it)

    def close(self) -> None:
        self._compiler.shutdown()
        self._numpy.close()
        super().close()

    def _stand_in(self, ctx: Context, run: Callable[[Context], T], need: Callable[[], object]) -> T:
        start, ctx.backend = time.perf_counter(), self._numpy
        try:
            return run(ctx)
        finally:
            ctx.backend = self
            self._stood_in += time.perf_counter() - start
            idle = self._compiling is None or self._compiling.done()
            if idle and self._stood_in > PATIENCE_SECONDS:
                with suppress(RuntimeError):  # Once the main thread has ended, it takes no more.
                    self._compiling = self._compiler.submit(self._prepare, need)

    def _prepare(self, need: Callable[[], object]) -> None:
        try:
            with _busy, compiling.giving_way():
                need()
        except Exception:
            log.exception("a kernel does not compile, so NumPy goes on answering small searches")
            self._stood_in = -float("inf")
