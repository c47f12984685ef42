"""Reclaims the space of a collection's dead rows, by calls that the engine makes to itself."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable

from tensorwire.call import Call
from tensorwire.errors import NotFoundError, TensorwireError
from tensorwire_server.collection.names import LOG
from tensorwire_server.core.cancellation import CallCancelledError, Cancellation
from tensorwire_server.store.snapshot import Snapshot
from tensorwire_server.store.store import Store

log = logging.getLogger(__name__)

# After a failure, such as a full disk, it waits this long, and twice that after the next.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 300.0


class Compactor:
    """Reads go on during a compaction. Writes to that collection wait for it."""

    def __init__(self, store: Store, run: Callable[[Call, Cancellation], object]) -> None:
        self._store, self._run = store, run
        self._lock = threading.Lock()
        self._running: dict[str, tuple[threading.Thread, Cancellation]] = {}
        self._closing = threading.Event()

    def consider(self, written: Iterable[str]) -> None:
        """After a write to these tensors."""
        for name in [each.removesuffix(LOG) for each in written if each.endswith(LOG)]:
            with self._lock:
                if name not in self._running and self._call(name):
                    cancellation = Cancellation()
                    thread = threading.Thread(
                        target=self._compact,
                        args=(name, cancellation),
                        name="tensorwire-compactor",
                        daemon=True,
                    )
                    with contextlib.suppress(RuntimeError):  # The next write will try again.
                        thread.start()
                        self._running[name] = thread, cancellation

    def close(self) -> None:
        with self._lock:
            self._closing.set()
            running = list(self._running.values())
        for thread, cancellation in running:
            cancellation.cancel()
            thread.join()

    def _call(self, name: str) -> Call | None:
        """The compaction that the collection needs now, if any."""
        from tensorwire_server.collection.compaction import is_fragmented, is_stale
        from tensorwire_server.collection.state import look_up

        try:
            state = look_up(name, Snapshot(self._store))
        except TensorwireError:  # It is gone, or damaged.
            return None
        stale = is_stale(state, self._store.free_bytes)
        if self._closing.is_set() or not (stale or is_fragmented(state)):
            return None
        drops_dead = stale and state.ledger.count < state.ledger.slots
        return Call.of("compact", {"collection": name, "drops_dead": drops_dead})

    def _compact(self, name: str, cancellation: Cancellation) -> None:
        pause = FIRST_PAUSE_SECONDS
        while True:
            with self._lock:
                if (call := self._call(name)) is None:
                    del self._running[name]
                    return
            start = time.perf_counter()
            try:
                self._run(call, cancellation)
            except (NotFoundError, CallCancelledError):
                continue
            except Exception as error:
                expected = isinstance(error, TensorwireError)
                log.warning("cannot compact %r yet: %s", name, error, exc_info=not expected)
            else:
                log.debug("compacted %r in %.3f s", name, time.perf_counter() - start)
                continue
            self._closing.wait(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
