"""Where a call's threads pause between tiles, while other calls have the cores."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Gate:
    """One call's threads pass through it, and the scheduler opens and closes it."""

    def __init__(self) -> None:
        self.open = threading.Event()
        self.open.set()
        # When a thread last came through. Infinite while one stands here, ready to go on.
        self.passed = time.monotonic()
        # An item for each parallel tile in progress, and for each `exempt` block. These are
        # counters that any thread can change without a lock.
        self.tiles: list[None] = []
        self._exemptions: list[None] = []

    @property
    def cores(self) -> int:
        """How many the call would keep busy now."""
        return 0 if self._exemptions else max(len(self.tiles), 1)

    def pass_through(self) -> None:
        if not self.open.is_set() and not self._exemptions:
            self.passed = math.inf
            self.open.wait()
        self.passed = time.monotonic()

    @contextmanager
    def exempt(self) -> Iterator[None]:
        self._exemptions.append(None)
        try:
            yield
        finally:
            self._exemptions.pop()
