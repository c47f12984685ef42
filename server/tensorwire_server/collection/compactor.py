"""Has the upkeep of collections done: in the background, and at once when a call lacks space."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from tensorwire.errors import NotFoundError, Reason, ResourceExhaustedError, TensorwireError
from tensorwire_server.collection.agenda import Agenda
from tensorwire_server.collection.names import LOG, collections_in
from tensorwire_server.core.cancellation import CallCancelledError, Cancellation
from tensorwire_server.store.store import Store

if TYPE_CHECKING:
    from tensorwire_server.collection.state import State
    from tensorwire_server.collection.upkeep import Upkeep, Work

log = logging.getLogger(__name__)
T = TypeVar("T")


class Compactor:
    def __init__(self, store: Store, purge_after: float) -> None:
        self.store, self._purge_after = store, purge_after
        self._agenda: Agenda[tuple[Work, str]] = Agenda(self._run, "tensorwire-compactor")
        self._cancellation = Cancellation()
        # How many have "finished", and how many "failed".
        self.compactions = Counter[str]()
        self._upkeep: Upkeep | None = None

    @property
    def has_collections(self) -> bool:
        return self.store.room.memory() > 0

    @property
    def upkeep(self) -> "Upkeep":
        if self._upkeep is None:
            from tensorwire_server.collection.upkeep import Upkeep  # Arrow is slow to import.

            with self.store.lock:
                self._upkeep = self._upkeep or Upkeep(
                    self.store, self._purge_after, self.compactions
                )
        return self._upkeep

    def states(self) -> "list[State]":
        return self.upkeep.states() if self.has_collections else []

    def consider(self, names: Iterable[str]) -> None:
        """After these tensors have changed."""
        collections = collections_in(names)
        if self.store.spare_bytes < 0 and self.has_collections:
            collections.update(self.upkeep.yielding()[:1])
        for name in collections:
            for work, seconds in self.upkeep.due(name).items():
                self._agenda.add((work, name), seconds)

    def with_room(self, attempt: Callable[[], T], cancellation: Cancellation) -> T:
        """Tries again for as long as ``attempt`` lacks memory or disk space that can be freed."""
        remedies: Iterator[None] | None = None
        while True:
            try:
                return attempt()
            except ResourceExhaustedError as error:
                is_short = error.reason in (Reason.MEMORY_LIMIT, Reason.DISK_FULL)
                if not (is_short and self.has_collections):
                    raise
                remedies = remedies or self.upkeep.remedies(error.reason, cancellation)
                message, reason = str(error), error.reason  # The error holds the attempt's frames.
            if next(remedies, remedies) is remedies:
                raise ResourceExhaustedError(message, reason)

    def close(self) -> None:
        self._cancellation.cancel()
        self._agenda.close()

    def _run(self, task: "tuple[Work, str]") -> bool:
        work, name = task
        try:
            seconds = self.upkeep.due(name).get(work)
            if seconds is not None and (seconds <= 0 or work == self.upkeep.move_to_memory):
                work(name, self._cancellation)
        except (CallCancelledError, NotFoundError):
            return True
        except Exception as error:
            doing, expected = work.__name__.replace("_", " "), isinstance(error, TensorwireError)
            log.warning("%r: cannot %s yet: %s", name, doing, error, exc_info=not expected)
            return False
        self.consider([name + LOG])
        return True
