"""What happens to this process's connections when it forks.

gRPC can start afresh in a child only if no thread was inside it at the fork. Even then the child
must leave its parent's channels alone: closing one can hang, and older releases of gRPC go on
using the numbers of its sockets. So idle connections are closed just before a fork, and each
process then makes its own.
"""

import atexit
import gc
import os
import threading
import weakref
from typing import Protocol

from tensorwire.errors import FailedPreconditionError

IN_FLIGHT = "a call was in flight"
ASYNCIO_IN_USE = "an AsyncClient was connected"
# How long gRPC's asyncio thread gets to end once its last channel is gone.
_POLLER_EXIT_SECONDS = 0.5


class Holder(Protocol):
    """Holds channels, which it opens and lends only under `lock`."""

    def obstacle(self) -> str | None:
        """What it is doing that would make gRPC hang in a child."""

    def disconnect(self) -> None:
        """Closes its sockets, and stays usable. It is asked only when it has no `obstacle`."""

    def disown(self) -> object:
        """Gives up its channels without touching them."""


# Held across a fork, so that no call starts meanwhile.
lock = threading.RLock()
_holders: weakref.WeakSet[Holder] = weakref.WeakSet()
_pid = os.getpid()
# Kept for good, since gRPC closes a channel that is collected.
_inherited: list[object] = []
# Why this process cannot use gRPC, and why the child that it is forking will not.
_obstacle: str | None = None
_childs_obstacle: str | None = None


def watch(holder: Holder) -> None:
    with lock:
        _holders.add(holder)


def check(op: str) -> None:
    """Refuses a call that might never return."""
    if os.getpid() != _pid:  # A server written in C may fork without running Python's hooks.
        with lock:
            if os.getpid() != _pid:
                _start_afresh(_find_obstacle())
    if _obstacle:
        raise FailedPreconditionError(
            f"{op}: {_obstacle} when this process was forked, so gRPC may hang here; start "
            'processes with "spawn", as by multiprocessing.get_context("spawn")'
        )


def _find_obstacle() -> str | None:
    return _obstacle or next(filter(None, [holder.obstacle() for holder in _holders]), None)


def _end_asyncio_poller() -> bool:
    """Whether the thread is gone in which ``grpc.aio`` waits inside gRPC.

    It runs until the last channel and call are freed, and a failed call is in a reference cycle.
    """
    for thread in threading.enumerate():
        if thread.name.endswith("(_poll_wrapper)"):
            gc.collect()
            thread.join(_POLLER_EXIT_SECONDS)
            return not thread.is_alive()
    return True


def _start_afresh(obstacle: str | None) -> None:
    global _pid, _obstacle
    _inherited.extend(holder.disown() for holder in _holders)
    _obstacle, _pid = obstacle, os.getpid()


def _before_fork() -> None:
    global _childs_obstacle
    lock.acquire()
    _childs_obstacle = _find_obstacle() or (None if _end_asyncio_poller() else ASYNCIO_IN_USE)
    if not _childs_obstacle:
        for holder in _holders:
            holder.disconnect()


def _in_child() -> None:
    _start_afresh(_childs_obstacle)
    lock.release()


# After this, Python stops the poller where it is, and freeing a call could wait for it for ever.
atexit.register(_end_asyncio_poller)
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(before=_before_fork, after_in_parent=lock.release, after_in_child=_in_child)
