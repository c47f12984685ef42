"""Waiting: for work that cancelling a call cannot interrupt, and where none is allowed."""

import asyncio
import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

# Set while the event loop runs an op itself. What could take long raises, and a worker retries.
must_not_wait = ContextVar("must_not_wait", default=False)


async def outlast(work: "asyncio.Future[T]", on_cancel: Callable[[], object] = lambda: None) -> T:
    """Awaits ``work``. If cancelled, calls ``on_cancel`` and still waits for it to end.

    The caller's memory and locks are then released after its thread has let go of them.
    """
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        on_cancel()
        while not work.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([work])
        if not work.cancelled() and (error := work.exception()):
            error.__traceback__ = None  # Its frames hold the call's arrays, in a cycle.
        raise
