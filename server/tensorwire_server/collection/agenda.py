"""Runs tasks when they are due, one at a time, on a thread that exists only while there are any."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Generic, TypeVar

Task = TypeVar("Task", bound=Hashable)

# After a failure, such as a full disk, a task waits this long, and twice that after the next.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 300.0
# A task is not moved forward by less than this, or each write would wake the thread.
_SLACK_SECONDS = 0.1


class Agenda(Generic[Task]):
    def __init__(self, run: Callable[[Task], bool], name: str) -> None:
        """``run`` tells whether the task succeeded. One that did not comes again."""
        self._run, self._name = run, name
        # By `time.monotonic`.
        self._due: dict[Task, float] = {}
        # The last pause of each task that is failing.
        self._pauses: dict[Task, float] = {}
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closing = False

    def add(self, task: Task, seconds: float) -> None:
        with self._changed:
            when = time.monotonic() + seconds
            if task not in self._pauses and when < self._due.get(task, math.inf) - _SLACK_SECONDS:
                self._due[task] = when
                self._changed.notify()
            if self._thread is None and not self._closing:
                thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                with suppress(RuntimeError):  # The next `add` will try again.
                    thread.start()
                    self._thread = thread

    def close(self) -> None:
        with self._changed:
            self._closing, thread = True, self._thread
            self._changed.notify()
        if thread is not None:
            thread.join()

    def _work(self) -> None:
        while (task := self._next()) is not None:
            pause = self._pauses.pop(task, FIRST_PAUSE_SECONDS / 2)
            if not self._run(task):
                with self._changed:
                    self._pauses[task] = min(2 * pause, LONGEST_PAUSE_SECONDS)
                    self._due[task] = time.monotonic() + self._pauses[task]

    def _next(self) -> Task | None:
        with self._changed:
            while self._due and not self._closing:
                task = min(self._due, key=self._due.__getitem__)
                if (seconds := self._due[task] - time.monotonic()) <= 0:
                    del self._due[task]
                    return task
                self._changed.wait(min(seconds, LONGEST_PAUSE_SECONDS))
            self._thread = None
            return None
