"""A call's deadline, and when it is tried again."""

import math
import numbers
import random
import time
from typing import Any

from tensorwire.errors import InvalidArgumentError, Reason, UnavailableError

FIRST_PAUSE = 0.05
LONGEST_PAUSE = 1.0
# How long to go on trying: briefly for a server that is not there, longer for one that is busy.
UNREACHABLE_SECONDS = 2.5
BUSY_SECONDS = 60.0


def check_timeout(op: str, timeout: Any) -> None:
    if timeout is None:
        return
    is_number = isinstance(timeout, (float, int, numbers.Real)) and not isinstance(timeout, bool)
    if not (is_number and timeout >= 0):
        raise InvalidArgumentError(f"{op}: timeout must be 0 or more seconds, got {timeout!r:.200}")


class Attempts:
    """The deadline of one call, and the pauses between its attempts."""

    def __init__(self, op: str, timeout: float | None, replicas: int) -> None:
        check_timeout(op, timeout)
        self.op = op
        self._deadline = math.inf if timeout is None else time.monotonic() + float(timeout)
        self._replicas = replicas
        self._failures = 0
        self._first_failure = math.inf

    def time_left(self) -> float | None:
        left = self._deadline - time.monotonic()
        # gRPC takes a deadline that overflows its clock for one that has passed.
        return max(left, 0.0) if left < 1e8 else None

    def pause_after(self, error: UnavailableError) -> float | None:
        """The seconds to wait before the next attempt, or None to give up."""
        now = time.monotonic()
        self._first_failure = min(self._first_failure, now)
        self._failures += 1
        rounds, untried = divmod(self._failures, self._replicas)
        if untried:
            return 0.0
        pause = min(FIRST_PAUSE * 2.0 ** min(rounds - 1, 10), LONGEST_PAUSE)
        pause *= random.uniform(0.5, 1.0)
        patience = BUSY_SECONDS if error.reason == Reason.SERVER_BUSY else UNREACHABLE_SECONDS
        return pause if now + pause < min(self._deadline, self._first_failure + patience) else None
