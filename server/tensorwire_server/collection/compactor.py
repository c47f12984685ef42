"""Reclaims the space of collections' dead rows: in the background, and at once when it is short."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from tensorwire.errors import Reason, ResourceExhaustedError, TensorwireError
from tensorwire_server.collection.names import LOG, VECTORS
from tensorwire_server.core.cancellation import CallCancelledError, Cancellation
from tensorwire_server.store import residence
from tensorwire_server.store.access import Access
from tensorwire_server.store.store import Store

if TYPE_CHECKING:
    from tensorwire_server.collection.state import State

log = logging.getLogger(__name__)
T = TypeVar("T")

# After a failure, such as a full disk, it waits this long, and twice that after the next.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 300.0
# A purge begins after this share of its time, which leaves the rest for the work.
PURGE_SHARE = 1 / 2
# Vectors that are in their file look this often for room in memory. They want this share more
# than they take, so that the next write does not send them back.
RETURN_SECONDS, RETURN_MARGIN = 5.0, 1 / 8


class Compactor:
    """Its thread exists only while work is due. What imports Arrow is loaded late."""

    def __init__(self, store: Store, purge_after: float) -> None:
        self.store, self._purge_after = store, purge_after
        # How many compactions it has made, and how many have failed.
        self.compactions = self.failures = 0
        # By `time.monotonic`: when to look at a collection, and not before when after a failure.
        self._due: dict[str, float] = {}
        self._paused: dict[str, tuple[float, float]] = {}
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._cancellation, self._closing = Cancellation(), False
        # One at a time, since the store keeps room for one.
        self._compacting = Access()

    def consider(self, names: Iterable[str]) -> None:
        """After these tensors have changed."""
        collections = {name.partition("@")[0] for name in names if name.endswith((LOG, VECTORS))}
        if self.store.spare_bytes < 0:
            collections |= {state.name for state in self._yielding()[:1]}
        for name in collections:
            if (wait := self._wait(name)) < math.inf:
                self._schedule(name, time.monotonic() + wait)

    def close(self) -> None:
        with self._changed:
            self._closing, thread = True, self._thread
            self._changed.notify()
        self._cancellation.cancel()
        if thread is not None:
            thread.join()

    def compact(self, name: str, cancellation: Cancellation) -> None:
        """Returns once no file holds a value that was deleted before."""
        from tensorwire_server.collection import compaction, state, thinning

        hold = self._compacting.acquire([""], True, cancellation)
        try:
            while compaction.stale_bytes(now := state.current(self.store, name)) or self._is_worth(
                now
            ):
                del now  # It would keep the values that the compaction frees.
                start = time.perf_counter()
                with suppress(compaction.SupersededError):
                    compaction.compact(self.store, name, cancellation)
                    self.compactions += 1
                    log.debug("compacted %r in %.3f s", name, time.perf_counter() - start)
                    return
        except TensorwireError as error:
            self.failures += error.reason != Reason.TENSOR_NOT_FOUND
            raise
        finally:
            self._compacting.release(hold)
        del now
        thinning.thin(self.store, name, cancellation)

    def with_room(self, attempt: Callable[[], T], cancellation: Cancellation) -> T:
        """Tries again for as long as ``attempt`` lacks memory or disk space that can be freed."""
        remedies = None
        while True:
            try:
                return attempt()
            except ResourceExhaustedError as error:
                if error.reason not in (Reason.MEMORY_LIMIT, Reason.DISK_FULL):
                    raise
                remedies = remedies or self._remedies(error.reason, cancellation)
                refusal = type(error)(str(error), error.reason)  # Without the attempt's frames.
            if not next(remedies, False):
                raise refusal

    @property
    def reclaimable_bytes(self) -> int:
        """A bound on the memory that `with_room` can free."""
        return sum(
            each.vectors.nbytes * 2 + each.ledger.nbytes
            for each in self.states()
            if each.persistent
            or each.ledger.unthinned_bytes
            or each.ledger.count < each.ledger.slots
        )

    def states(self) -> "list[State]":
        """Of all collections that are whole."""
        with self.store.lock:
            names = [each.removesuffix(LOG) for each in self.store.versions if each.endswith(LOG)]
        return [state for state in map(self._state, names) if state is not None]

    def _remedies(self, reason: str, cancellation: Cancellation) -> Iterator[bool]:
        """Frees some space before each item, the cheapest way first."""
        if not self.store.room.memory():
            return
        from tensorwire_server.collection.compaction import stale_bytes
        from tensorwire_server.collection.thinning import thin

        def largest(size: "Callable[[State], int]") -> list[str]:
            sizes = {state.name: size(state) for state in self.states()}
            return sorted(filter(sizes.get, sizes), key=sizes.__getitem__, reverse=True)

        on_disk = reason == Reason.DISK_FULL
        for name in () if on_disk else largest(lambda state: state.ledger.unthinned_bytes):
            thin(self.store, name, cancellation)
            yield True
        for name in () if on_disk else [state.name for state in self._yielding()]:
            residence.move_to_file(self.store, name + VECTORS, cancellation)
            yield True
        for name in largest(lambda s: (s.persistent or not on_disk) and stale_bytes(s)):
            if not self.store.read_only:
                with suppress(TensorwireError):
                    self.compact(name, cancellation)
                yield True
        yield True  # Another call may have freed it.

    def _state(self, name: str) -> "State | None":
        from tensorwire_server.collection.state import current

        with suppress(TensorwireError):  # It is gone, or damaged.
            return current(self.store, name)
        return None

    def _yielding(self) -> "list[State]":
        """Those whose vectors can give way to their file, largest first."""
        states = [each for each in self.states() if each.persistent and self._in_memory(each)]
        return sorted([s for s in states if s.vectors.size], key=lambda s: -s.vectors.nbytes)

    def _in_memory(self, state: "State") -> bool:
        version = self.store.versions.get(state.name + VECTORS)
        return version is None or version.part.in_memory

    def _is_worth(self, state: "State") -> bool:
        from tensorwire_server.collection.compaction import is_worth_compacting

        version = self.store.versions.get(state.name + LOG)
        return version is not None and is_worth_compacting(state, version.part.nbytes)

    def _until_compaction(self, state: "State") -> float:
        if self.store.read_only:
            return math.inf
        if self._is_worth(state):
            return 0
        if not state.persistent or state.stale_since is None:
            return math.inf
        age = max(time.time() - state.stale_since, 0)
        return PURGE_SHARE * self._purge_after - age

    def _wait(self, name: str) -> float:
        """The seconds until there is work to do on a collection."""
        from tensorwire_server.collection.thinning import is_worth_thinning

        if (state := self._state(name)) is None:
            return math.inf
        in_memory = self._in_memory(state)
        gives_way = (
            state.persistent and in_memory and state.vectors.size and self.store.spare_bytes < 0
        )
        if gives_way or is_worth_thinning(state.ledger):
            return 0
        paused_for = self._paused.get(name, (0, 0))[0] - time.monotonic()
        return min(
            max(self._until_compaction(state), paused_for),
            math.inf if in_memory else RETURN_SECONDS,
        )

    def _schedule(self, name: str, when: float) -> None:
        with self._changed:
            if self._closing or (self._thread and self._due.get(name, math.inf) <= when + 0.1):
                return
            self._due[name] = when
            self._changed.notify()
            if self._thread is None:
                thread = threading.Thread(
                    target=self._work, name="tensorwire-compactor", daemon=True
                )
                with suppress(RuntimeError):  # The next write will try again.
                    thread.start()
                    self._thread = thread

    def _work(self) -> None:
        while True:
            with self._changed:
                if self._closing or not self._due:
                    self._thread = None
                    return
                name = min(self._due, key=self._due.__getitem__)
                if (wait := self._due[name] - time.monotonic()) > 0:
                    self._changed.wait(min(wait, LONGEST_PAUSE_SECONDS))
                    continue
                del self._due[name]
            try:
                self._tend(name)
            except CallCancelledError:
                continue
            except Exception as error:
                if (
                    self._state(name) is not None
                    or getattr(error, "reason", "") == Reason.DAMAGED_FILE
                ):
                    expected = isinstance(error, TensorwireError)
                    log.warning("cannot compact %r yet: %s", name, error, exc_info=not expected)
                pause = min(
                    2 * self._paused.get(name, (0, FIRST_PAUSE_SECONDS / 2))[1],
                    LONGEST_PAUSE_SECONDS,
                )
                self._paused[name] = time.monotonic() + pause, pause
            self.consider([name + LOG])

    def _tend(self, name: str) -> None:
        from tensorwire_server.collection.thinning import is_worth_thinning, thin

        store, cancellation = self.store, self._cancellation
        if (state := self._state(name)) is None:
            self._paused.pop(name, None)
            return
        thins, nbytes = is_worth_thinning(state.ledger), state.vectors.nbytes
        paused = self._paused.get(name, (0, 0))[0] > time.monotonic()
        compacts = not paused and self._until_compaction(state) <= 0
        del state
        if thins:
            thin(store, name, cancellation)
        if store.spare_bytes < 0:
            residence.move_to_file(store, name + VECTORS, cancellation)
        if compacts:
            self.compact(name, cancellation)
            self._paused.pop(name, None)
        version = store.versions.get(name + VECTORS)
        if version and not version.part.in_memory and not paused:
            nbytes = version.part.nbytes
            if nbytes * (1 + RETURN_MARGIN) <= store.spare_bytes:
                residence.move_to_memory(store, name + VECTORS, cancellation)
