"""The work that keeps collections small: what is due when, and what helps when space is short."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeAlias

from tensorwire.errors import Reason, TensorwireError
from tensorwire_server.collection import compaction, thinning
from tensorwire_server.collection.compaction import is_worth_compacting, stale_bytes
from tensorwire_server.collection.names import LOG, VECTORS
from tensorwire_server.collection.state import State, current
from tensorwire_server.core.cancellation import Cancellation
from tensorwire_server.store import residence
from tensorwire_server.store.access import Access
from tensorwire_server.store.store import Store

log = logging.getLogger(__name__)

# Takes a collection's name.
Work: TypeAlias = Callable[[str, Cancellation], None]

# A purge begins after this share of its time, which leaves the rest for the work.
PURGE_SHARE = 1 / 2
# Vectors that are in their file look this often for room in memory. They want this share more
# than they take, so that the next write does not send them back.
RETURN_SECONDS, RETURN_MARGIN = 3.0, 1 / 8
# The space of the files that a compaction replaced is free once replicas have closed them too.
REPLICA_SECONDS = 2.0


class Upkeep:
    """It holds no `State` while it works, as that would keep the memory which it is to free."""

    def __init__(self, store: Store, purge_after: float, compactions: Counter[str]) -> None:
        self._store, self._purge_after = store, purge_after
        self._compactions = compactions
        self._compacted_at = -math.inf
        # One at a time, since the store keeps room for one.
        self._compacting = Access()

    def states(self) -> list[State]:
        """Of all collections that are whole."""
        with self._store.lock:
            names = [each.removesuffix(LOG) for each in self._store.versions if each.endswith(LOG)]
        return [state for state in map(self._state, names) if state is not None]

    def due(self, name: str) -> dict[Work, float]:
        """The work that a collection needs, with the seconds until each."""
        if (state := self._state(name)) is None:
            return {}
        due: dict[Work, float] = {}
        if thinning.is_worth_thinning(state.ledger):
            due[self.thin] = 0
        if state.in_file:
            due[self.move_to_memory] = RETURN_SECONDS
        elif _yielding_bytes(state) and self._store.spare_bytes < 0:
            due[self.move_to_file] = 0
        if self._store.read_only:
            return due
        if is_worth_compacting(state):
            due[self.compact] = 0
        elif state.stale_since is not None:
            age = max(time.time() - state.stale_since, 0)
            due[self.compact] = PURGE_SHARE * self._purge_after - age
        return due

    def yielding(self) -> list[str]:
        """The collections whose vectors can give way to their file, largest first."""
        return self._largest(_yielding_bytes)

    def reclaimable_bytes(self) -> int:
        """A bound on the memory that the `remedies` can free."""
        return sum(
            _yielding_bytes(each) * 2 + (stale_bytes(each) + each.ledger.unthinned_bytes) * 4
            for each in self.states()
        )

    def remedies(self, reason: str, cancellation: Cancellation) -> Iterator[None]:
        """For a refusal: frees some space before each item, the cheapest way first."""
        if not (on_disk := reason == Reason.DISK_FULL):
            for name in self._largest(lambda state: state.ledger.unthinned_bytes):
                self.thin(name, cancellation)
                yield
            for name in self.yielding():
                self.move_to_file(name, cancellation)
                yield
        for name in self._largest(lambda s: stale_bytes(s) * (s.persistent or not on_disk)):
            if not self._store.read_only:
                with suppress(TensorwireError):
                    self.compact(name, cancellation)
                yield
        yield  # Another call may have freed it.
        while on_disk and time.monotonic() < self._compacted_at + REPLICA_SECONDS:
            time.sleep(REPLICA_SECONDS / 8)
            cancellation.check()
            yield

    def thin(self, name: str, cancellation: Cancellation) -> None:
        thinning.thin(self._store, name, cancellation)

    def move_to_file(self, name: str, cancellation: Cancellation) -> None:
        residence.move_to_file(self._store, name + VECTORS, cancellation)

    def move_to_memory(self, name: str, cancellation: Cancellation) -> None:
        if (
            current(self._store, name).vectors.nbytes * (1 + RETURN_MARGIN)
            <= self._store.spare_bytes
        ):
            residence.move_to_memory(self._store, name + VECTORS, cancellation)

    def compact(self, name: str, cancellation: Cancellation) -> None:
        """Returns once no file holds a value that was deleted before."""
        hold = self._compacting.acquire([""], True, cancellation)
        try:
            while compaction.would_help(current(self._store, name)):
                start = time.monotonic()
                with suppress(compaction.SupersededError):
                    compaction.compact(self._store, name, cancellation)
                    self._compactions["finished"] += 1
                    self._compacted_at = time.monotonic()
                    log.debug("compacted %r in %.3f s", name, self._compacted_at - start)
                    return
        except TensorwireError as error:
            self._compactions["failed"] += error.reason != Reason.TENSOR_NOT_FOUND
            raise
        finally:
            self._compacting.release(hold)
        self.thin(name, cancellation)

    def _state(self, name: str) -> State | None:
        with suppress(TensorwireError):  # It is gone, or damaged.
            return current(self._store, name)
        return None

    def _largest(self, size: Callable[[State], int]) -> list[str]:
        sizes = {state.name: size(state) for state in self.states()}
        return sorted(filter(sizes.get, sizes), key=sizes.__getitem__, reverse=True)


def _yielding_bytes(state: State) -> int:
    return state.vectors.nbytes if state.persistent and not state.in_file else 0
