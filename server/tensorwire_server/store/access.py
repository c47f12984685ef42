"""Who may use a name now: many that share it or one that does not, in order of arrival."""

import threading
from collections.abc import Collection
from dataclasses import dataclass

from tensorwire_server.core.cancellation import Cancellation


@dataclass(eq=False, slots=True)
class Hold:
    """One caller's place in the lines of some names."""

    names: Collection[str]
    alone: bool
    # While it waits, how to wake it.
    waiting: Cancellation | None = None
    ended: bool = False


class Access:
    """A caller waits only for those that came before it, so none starves and none deadlocks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # For each name in use, its holders and waiters.
        self._lines: dict[str, list[Hold]] = {}

    def acquire(self, names: Collection[str], alone: bool, cancellation: Cancellation) -> Hold:
        """``names`` must be distinct."""
        hold, ahead = Hold(names, alone), list[Hold]()
        with self._lock:
            for name in names:
                if line := self._lines.setdefault(name, []):
                    ahead += [other for other in line if alone or other.alone]
                line.append(hold)
            hold.waiting = cancellation if ahead else None
        if ahead:
            try:
                cancellation.wait_until(lambda: all(other.ended for other in ahead))
            except BaseException:
                self.release(hold)
                raise
            hold.waiting = None
        return hold

    def release(self, hold: Hold) -> None:
        with self._lock:
            hold.ended = True
            for name in hold.names:
                line = self._lines[name]
                line.remove(hold)
                if not line:
                    del self._lines[name]
                for other in line:
                    if (waiting := other.waiting) is not None:
                        waiting.wake()
