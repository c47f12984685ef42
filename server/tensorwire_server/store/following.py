"""Keeps a replica up with the writer, and knows how far behind it is."""

import logging
import threading
import time

from tensorwire.errors import Reason, TensorwireError, UnavailableError
from tensorwire_server.store.disk.log import NewerFormatError
from tensorwire_server.store.loading import Loader

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
# So that a replica which keeps up never passes even a short ``max_lag``.
_POLLS_IN_MAX_LAG = 4


class Follower:
    """Make it before the loader's first load, and then start it."""

    def __init__(self, loader: Loader, max_lag: float) -> None:
        self._loader, self._max_lag = loader, max_lag or float("inf")
        # It has all that was committed before this time.
        self._current_at = time.monotonic()
        # Why its last try failed, if it did.
        self._problem = ""
        self._format_is_newer = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="tensorwire-replica", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    @property
    def lag(self) -> float:
        """The seconds since it last saw that it was current, whatever the writer's clock says."""
        return time.monotonic() - self._current_at

    @property
    def is_stale(self) -> bool:
        return self._format_is_newer or self.lag > self._max_lag

    def check_current(self, name: str | None) -> None:
        """Refuses a read of ``name``, or with None of the list of names, if it may be too old."""
        if not self.is_stale:
            return
        if self._format_is_newer:
            raise UnavailableError(self._problem, Reason.REPLICA_STALE)
        looked_at, changed = self._loader.replica.last_look
        if name is None or name in changed or time.monotonic() - looked_at > self._max_lag:
            # The cause stays in the log, as it may name what this caller has no right to see.
            raise UnavailableError(
                f"this replica was last current {self.lag:.1f} seconds ago, and --max-lag is "
                f"{self._max_lag:g}; its log says why",
                Reason.REPLICA_STALE,
            )

    def _follow(self) -> None:
        while True:
            self._catch_up()
            if self._stop.wait(min(POLL_SECONDS, self._max_lag / _POLLS_IN_MAX_LAG)):
                return

    def _catch_up(self) -> None:
        began = time.monotonic()
        try:
            self._loader.catch_up()
        except Exception as error:  # Or it would stop following for good, without a word.
            if self._problem != str(error):
                expected = isinstance(error, TensorwireError)
                log.warning("keeping the last state: %s", error, exc_info=not expected)
            self._problem, self._format_is_newer = str(error), isinstance(error, NewerFormatError)
        else:
            if self._problem:
                log.info("caught up with the writer")
            self._current_at, self._format_is_newer, self._problem = began, False, ""
