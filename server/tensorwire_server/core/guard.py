"""Holds a setting of the whole process for as long as any thread needs it."""

import os
import threading
from collections.abc import Callable
from typing import Any


class CountedGuard:
    """The first thread to enter sets ``value``, and the last to leave puts back what was there.

    Make one for each setting, for the life of the process.
    """

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object], value: Any) -> None:
        self._read, self._write, self._value = read, write, value
        self._lock = threading.Lock()
        self._holders = 0
        self._before = value
        os.register_at_fork(after_in_child=self._start_afresh)

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._before = self._read()
                self._write(self._value)
            self._holders += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._write(self._before)

    def _start_afresh(self) -> None:
        """The threads that held it are not in a forked child."""
        if self._holders:
            self._write(self._before)
        self._lock, self._holders = threading.Lock(), 0
