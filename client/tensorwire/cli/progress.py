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

Report = Callable[[int, int], None]


def say(text: str) -> None:
    """Writes one line, whatever control characters a file's name has brought into it."""
    tqdm.write(f"tensorwire: {printable(text)}", file=sys.stderr)


@contextmanager
def bar(label: str, unit: str = "") -> Iterator[Report]:
    """Gives ``report(done, total)``. Until it is first called, the bar shows the time so far."""
    state: dict[str, tuple[int, int]] = {}
    finished = threading.Event()

    def draw(shown: "tqdm[Any]") -> None:
        # On its own thread, so that the clock runs on through one long call.
        with shown:
            while not finished.wait(TICK_SECONDS):
                if "latest" in state:
                    done, shown.total = state["latest"]
                    shown.bar_format = None
                shown.update(done - shown.n if shown.total else 0)

    def report(done: int, total: int) -> None:
        state["latest"] = done, total

    if not sys.stderr.isatty():
        yield report
        return
    shown = tqdm(
        desc=label,
        unit=unit,
        unit_scale=True,
        bar_format="{desc}: {elapsed}",
        delay=DELAY_SECONDS,
        miniters=0,
        smoothing=0,
        leave=False,
    )
    drawer = threading.Thread(target=draw, args=(shown,), daemon=True)
    drawer.start()
    try:
        yield report
    finally:
        finished.set()
        drawer.join()
