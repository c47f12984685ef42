"""What goes to standard error: notes, and progress bars on a terminal."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from tensorwire.cli.problem import printable

# Work that ends sooner shows no bar.
DELAY_SECONDS = 0.5
TICK_SECONDS = 0.2
_STYLE: Any = {"unit_scale": True, "miniters": 0, "smoothing": 0, "leave": False}
_CLOCK = "{desc}: {elapsed}"
_SHARE = "{l_bar}{bar}| [{elapsed}<{remaining}]"

Report = Callable[[int, int], None]


def say(text: str) -> None:
    """Writes one line, whatever control characters a file's name has brought into it."""
    tqdm.write(f"tensorwire: {printable(text)}", file=sys.stderr)


@contextmanager
def bar(label: str, unit: str = "") -> Iterator[Report]:
    """Gives ``report(done, total)``. Until it is first called, the bar shows the time so far."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    shown = tqdm(desc=label, unit=unit, bar_format=_CLOCK, delay=DELAY_SECONDS, **_STYLE)
    finished = threading.Event()

    def draw() -> None:  # On its own thread, so that the clock runs on through one long call.
        with shown:
            while not finished.wait(TICK_SECONDS):
                shown.update(0)

    def report(done: int, total: int) -> None:
        shown.n, shown.total, shown.bar_format = done, total, None if unit else _SHARE

    (drawer := threading.Thread(target=draw, daemon=True)).start()
    try:
        yield report
    finally:
        finished.set()
        drawer.join()
