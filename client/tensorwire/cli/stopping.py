"""Ends the command soon after Ctrl-C, even while it compiles a kernel, which cannot be stopped."""

import os
import signal
import threading
import time
from collections.abc import Callable

# For the command to unwind by itself. A data folder is as safe after this as after a crash.
GRACE_SECONDS = 0.5

# What removes the command's temporary files. Each may be called again.
cleanups: list[Callable[[], object]] = []


def exit_soon_after_a_signal() -> None:
    """A thread hears of it, since a handler runs only when the main thread is back in Python."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing)

    def wait_and_exit() -> None:
        (number,) = os.read(reading, 1)
        time.sleep(GRACE_SECONDS)
        try:
            for cleanup in cleanups:
                cleanup()
            if number == signal.SIGINT and threading.main_thread().is_alive():
                os.write(2, b"\ntensorwire: interrupted\n")
        finally:
            os._exit(128 + number)

    threading.Thread(target=wait_and_exit, daemon=True).start()
