"""Reports how far a call is. Ops only note that, so no kernel ever waits for a listener."""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from tensorwire_server.core.cancellation import Cancellation

R = TypeVar("R")
T = TypeVar("T")

# Ops count their work in units of their own, so every call is reported as this many.
TOTAL = 10_000
INTERVAL_SECONDS = 0.1


def watched(
    work: Callable[[], T], cancellation: Cancellation, report: Callable[[int, int], R]
) -> Generator[R, None, T]:
    """Runs ``work`` on a thread of its own, and meanwhile yields ``report(done, total)``.

    ``done`` rises from 0, and is the total only once the work has succeeded. If a report raises or
    the generator is closed, the work is cancelled and waited for.
    """
    yield report(done := 0, TOTAL)
    with ThreadPoolExecutor(1, "tensorwire-watched") as thread:
        try:
            running = thread.submit(work)
            while not wait([running], INTERVAL_SECONDS).done:
                if (now := min(int(cancellation.share_done * TOTAL), TOTAL - 1)) > done:
                    yield report(done := now, TOTAL)
        except BaseException:
            cancellation.cancel()
            raise
    result = running.result()
    yield report(TOTAL, TOTAL)
    return result
