"""What happens when a call meets a kernel that is not compiled yet. This does not import Numba."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# False while a call would rather be told that a kernel is not ready.
may_wait = ContextVar("may_wait", default=True)
# Set by a process that is all ours, which may change the interpreter's own settings.
owns_process = False

# The compiler is mostly Python, and keeps the GIL until it is made to let go. Another call needs
# the GIL dozens of times, and by default would wait 5 ms for each. This is how long it waits.
_SWITCH_SECONDS = 0.0002
_NOTICE_SECONDS = 1.0
_NOTICE = "tensorwire: compiling kernels for this machine, once; they are then kept on disk"
_waited = 0.0


class KernelNotReadyError(Exception):
    def __init__(self, compile_it: Callable[[], object]) -> None:
        self.compile_it = compile_it


@contextmanager
def waiting() -> Iterator[None]:
    """Surrounds a call's wait for the compiler. A terminal is told once they add up to a second.

    Hold the compiler's lock.
    """
    global _waited
    notice = threading.Timer(_NOTICE_SECONDS - _waited, print, [_NOTICE], {"file": sys.stderr})
    if _waited < _NOTICE_SECONDS and sys.stderr is not None and sys.stderr.isatty():
        notice.start()
    start, usual = time.monotonic(), sys.getswitchinterval()
    if owns_process:
        sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        notice.cancel()
        _waited += time.monotonic() - start
        if owns_process:
            sys.setswitchinterval(usual)


@contextmanager
def giving_way() -> Iterator[None]:
    """Makes this thread let go of the GIL often, and changes nothing for the others."""
    due = 0.0

    def give_way(*event: object) -> None:
        nonlocal due
        if time.monotonic() > due:
            time.sleep(0)
            due = time.monotonic() + _SWITCH_SECONDS

    sys.setprofile(give_way)
    try:
        yield
    finally:
        sys.setprofile(None)
