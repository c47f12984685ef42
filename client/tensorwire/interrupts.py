"""Ctrl-C while a command is still loading. This module imports nothing that takes time."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED = 128 + signal.SIGINT


@contextmanager
def exit_on_interrupt(command: str) -> Iterator[None]:
    """For imports, which leave nothing to clean up.

    Catching KeyboardInterrupt would not do: an extension module turns it into an ImportError.
    """

    def leave(*_: object) -> None:
        os.write(2, f"{command}: interrupted\n".encode())
        os._exit(INTERRUPTED)

    usual = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, usual if usual == signal.SIG_IGN else leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
