"""Where a call's threads pause between tiles, while other calls have the cores."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tensorwire_server.core.cancellation import CallCancelledError, Cancellation


class Gate:
    """One call's threads pass through it, and the scheduler opens and closes it."""

    __slots__ = (
        "_exemptions",
        "_reopened",
        "calls",
        "cancellation",
        "counted",
        "passed",
        "ran",
        "tiles",
    )

    def __init__(self, cancellation: Cancellation) -> None:
        self.cancellation = cancellation
        # The calls that the work is for: this one, or all that share its pass.
        self.calls = [cancellation]
        # When a thread last came through. Infinite while one stands here, ready to go on.
        self.passed = time.monotonic()
        # The seconds for which the call has had cores, up to the time `counted`.
        self.ran, self.counted = 0.0, self.passed
        # An item for each parallel tile in progress, and for each `exempt` block. These are
        # counters that any thread can change without a lock.
        self.tiles: list[None] = []
        self._exemptions: list[None] = []
        # None while the gate is open, which for most calls is always.
        self._reopened: threading.Event | None = None

    @property
    def is_open(self) -> bool:
        return self._reopened is None

    @property
    def cores(self) -> int:
        """How many the call would keep busy now."""
        return 0 if self._exemptions else max(len(self.tiles), 1)

    def is_cancelled(self, now: float) -> bool:
        return all(now > call.deadline for call in self.calls)

    def open(self) -> None:
        reopened, self._reopened = self._reopened, None
        if reopened is not None:
            reopened.set()

    def close(self) -> None:
        self._reopened = self._reopened or threading.Event()

    def pass_through(self) -> None:
        """Pauses while other calls have the cores, and stops the op if its call was cancelled."""
        if (reopened := self._reopened) is not None and not self._exemptions:
            self.passed = math.inf
            reopened.wait()
        self.passed = now = time.monotonic()
        if now > self.cancellation.deadline and self.is_cancelled(now):
            raise CallCancelledError

    @contextmanager
    def exempt(self) -> Iterator[None]:
        self._exemptions.append(None)
        try:
            yield
        finally:
            self._exemptions.pop()
