"""How a call is told to stop, how it waits without missing that, and how far it has come."""

import contextlib
import math
import queue
import time
from collections.abc import Callable

# Longer waits overflow the system's timer.
_LONGEST_WAIT_SECONDS = 86_400.0


class CallCancelledError(Exception):
    """Nobody waits for this call's result any more."""


class Cancellation:
    """Belongs to one call. Any thread, or a signal handler, may cancel or wake it."""

    __slots__ = ("_wakeups", "deadline", "share_done")

    def __init__(self, timeout: float | None = None) -> None:
        # By `time.monotonic`. Cancelling moves it into the past.
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout
        # From 0 to 1. The op writes it, and a front that was asked for progress reads it.
        self.share_done = 0.0
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def cancel(self) -> None:
        self.deadline = -math.inf
        self._wakeups.put(None)

    def wake(self) -> None:
        """Makes `wait_until` test its condition again."""
        self._wakeups.put(None)

    def check(self) -> None:
        if time.monotonic() > self.deadline:
            raise CallCancelledError

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Whoever makes ``condition`` true must then call `wake`."""
        while not condition():
            if (left := self.deadline - time.monotonic()) < 0:
                raise CallCancelledError
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=min(left, _LONGEST_WAIT_SECONDS))
