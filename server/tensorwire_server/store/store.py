"""The current version of each name, and who may read or write it now."""

import copy
import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Protocol

from tensorwire.errors import (
    FailedPreconditionError,
    NotFoundError,
    Reason,
    ResourceExhaustedError,
    TensorwireError,
)
from tensorwire.results import StoredTensor
from tensorwire_server.core import mappings
from tensorwire_server.core.budget import Budget, Claim
from tensorwire_server.core.cancellation import Cancellation
from tensorwire_server.core.parts import Part
from tensorwire_server.core.spec import BLOCK_BYTES, Spec
from tensorwire_server.store.access import Access
from tensorwire_server.store.attachments import Attachments
from tensorwire_server.store.disk.files import TensorFile
from tensorwire_server.store.disk.folder import Folder
from tensorwire_server.store.names import is_internal
from tensorwire_server.store.parts import FilePart, Resident
from tensorwire_server.store.room import Needs, Room
from tensorwire_server.store.version import Indexer, Version
from tensorwire_server.store.writes import Staged, State, Write

log = logging.getLogger(__name__)

# Whenever this share of the budget has been stored or freed, the heap's free pages go back to the
# system. Large tensors have mappings of their own, which could not use those pages.
TRIM_SHARE = 1 / 64
MAX_UNTRIMMED_BYTES = 64 << 20
# The most that a stream holds in flight.
STREAM_BYTES = 8 << 20


class Cluster(Protocol):
    """Holds and searches the rows of the sharded tensors."""

    def part(self, file: TensorFile, spec: Spec) -> Part:
        """The rows of ``file`` as it is at ``spec``."""

    def forget(self, file: TensorFile) -> None:
        """The file has been replaced or removed."""


class Follower(Protocol):
    """Keeps a replica up with the writer."""

    @property
    def lag(self) -> float: ...

    @property
    def is_stale(self) -> bool: ...

    def check_current(self, name: str | None) -> None: ...


class Store:
    """Any thread may use it. A call reads through a `Snapshot`, and writes in a `Transaction`."""

    def __init__(
        self,
        budgets: Sequence[Budget],
        folder: Folder | None = None,
        cluster: Cluster | None = None,
        read_only: bool = False,
        max_tensors: int = 10_000,
        indexer: Indexer | None = None,
    ) -> None:
        # Tensors are in the host's memory, and attachments in the back end's.
        self.budgets, self._budget = budgets, budgets[0]
        self._folder = folder
        self._cluster = cluster
        self.read_only = read_only
        self._max_tensors = max_tensors
        self.indexer = indexer
        self.room = Room(self._budget.limit)
        # The growth of the commits that are under way.
        self._promised = 0
        # Each is told the names that have changed.
        self.watchers: list[Callable[[Collection[str]], None]] = []
        # Makes an attempt, again and again while it lacks space that a layer above can free.
        self.with_room: Callable[[Callable[[], None], Cancellation], None] = lambda run, _: run()
        self.follower: Follower | None = None
        # Held to change the versions, and to read several as they are at one moment.
        self.lock = threading.RLock()
        self.versions: dict[str, Version] = {}
        # Names whose files gave no tensor, each with what its users are told.
        self.unusable: dict[str, TensorwireError] = {}
        # Names whose first write is under way.
        self._arriving: set[str] = set()
        self.readers, self._writers = Access(), Access()
        self._trimmer = ThreadPoolExecutor(1, "tensorwire-trim")
        self._turnover = 0
        self._indexes = Claim(self._budget)

    def close(self) -> None:
        """Gives back its memory, once no call is running."""
        self.publish(dict.fromkeys(self.versions))
        self._trimmer.shutdown()

    @property
    def has_folder(self) -> bool:
        return self._folder is not None

    @property
    def folder(self) -> Folder:
        """For a write that has or makes a file."""
        assert self._folder is not None
        return self._folder

    def check_has_folder(self) -> None:
        if self._folder is None:
            raise FailedPreconditionError("persistent=True needs a server with --data-dir")

    def describe_all(self) -> list[StoredTensor]:
        with self.lock:
            versions = self.versions.copy()
        return [versions[name].describe() for name in sorted(versions) if not is_internal(name)]

    def missing(self, name: str) -> TensorwireError:
        """What a user of a name with no tensor is told."""
        # A copy, since an error that is raised keeps its call's frames.
        unusable = copy.copy(self.unusable.get(name))
        return unusable or NotFoundError(f"no tensor is stored as {name!r}")

    def is_indexed(self, name: str) -> bool:
        return self.indexer is not None and name.endswith(self.indexer.suffix)

    def check_writable(self) -> None:
        if self.read_only:
            raise FailedPreconditionError("the server is read-only", Reason.READ_ONLY)

    def check_usable(self, write: Write) -> None:
        if write.name in self.unusable and (not write.replaces or write.if_version is not None):
            raise self.missing(write.name)

    def check(self, write: Write) -> None:
        """Refuses a write that cannot succeed as things stand, whatever its tensors are."""
        self.check_writable()
        self.check_usable(write)
        current = self.versions.get(write.name)
        if write.if_version not in (None, current.tag if current else ""):
            state = f"is at version {current.tag!r}" if current else "does not exist"
            raise FailedPreconditionError(
                f"{write.name!r} {state}, and if_version is {write.if_version!r:.100}",
                Reason.VERSION_MISMATCH,
            )
        if write.creates and current is None:
            self._check_room_for({write.name})

    @contextmanager
    def turn(
        self, names: Collection[str], cancellation: Cancellation, creates: Collection[str] = ()
    ) -> Iterator[None]:
        """Keeps other writes off these names, and off names that differ from them only in case,
        which some file systems treat as one."""
        hold = self._writers.acquire({name.lower() for name in names}, True, cancellation)
        arriving: set[str] = set()
        try:
            with self.lock:
                if new := {name for name in creates if name not in self.versions}:
                    self._check_room_for(new)
                self._arriving |= (arriving := new)
            yield
        finally:
            with self.lock:
                self._arriving -= arriving
            self._writers.release(hold)

    def unchanged(self, name: str) -> Staged:
        """A name as a transaction finds it."""
        if (version := self.versions.get(name)) is None:
            return Staged(State(persistent=name in self.unusable))
        part, file = version.part, version.file
        resident = part if isinstance(part, Resident) else None
        state = State(Spec(part.shape, part.dtype), file is not None, in_file=resident is None)
        return Staged(state.held_by(resident) if resident else state, resident, file)

    @property
    def free_bytes(self) -> int:
        """What a call could have of the host's memory, if it waited for all others."""
        return self._budget.limit - self._budget.stored

    @property
    def spare_bytes(self) -> int:
        """What could be stored in the host's memory. Below 0, vectors have to give way."""
        with self.lock:
            return self.free_bytes - self.room.memory()

    @contextmanager
    def growing(self, nbytes: int, coming: Mapping[str, Needs]) -> Iterator[int]:
        """Around a commit that stores ``nbytes`` more in memory. It refuses one that would not
        leave the `room`, and gives the disk space that the commit has to leave."""
        with self.lock:
            kept, disk = self.room.memory(coming), self.room.disk(coming)
            free = self.free_bytes - self._promised
            if nbytes > 0 and kept and nbytes + kept > free:
                yielding = [v for v in self.versions.values() if v.file and is_internal(v.name)]
                if nbytes + kept > (free := free + sum(map(bytes_in_memory, yielding))):
                    raise ResourceExhaustedError(
                        f"needs {nbytes:,} bytes of memory, and the limit is "
                        f"{self._budget.limit:,} bytes, of which {max(free, 0):,} are free and "
                        f"{kept:,} are kept for searching, deleting and compacting collections"
                    )
            self._promised += nbytes
        try:
            yield disk
        finally:
            with self.lock:
                self._promised -= nbytes

    def stays_in_file(self, name: str, spec: Spec, need: int, free: int) -> bool:
        """Whether a persistent tensor is kept out of memory, where it would ``need`` more bytes."""
        if spec.ndim != 2:
            return self.is_indexed(name)
        # What memory the matrices leave must be enough to download one from its file.
        headroom = min(STREAM_BYTES + 2 * BLOCK_BYTES, self._budget.limit // 2)
        with self.lock:
            headroom = max(headroom, self.room.memory())
        is_sharded = self._cluster is not None and not is_internal(name)
        return is_sharded or not fits(need, free) or need > max(free - headroom, 0)

    def file_part(self, name: str, file: TensorFile) -> Part:
        """For the next version of ``name``. The attachments go on through appends."""
        if self._cluster and not is_internal(name):
            return self._cluster.part(file, file.spec)
        if self.is_indexed(name):
            return FilePart(file, file.spec)
        old = self.versions.get(name)
        grew = old is not None and _same_file(old.file, file)
        if not (old and grew and isinstance(old.part, FilePart)):
            log.info("%r does not fit in memory, so its rows stay in its file", name)
        attachments = old.part.attachments if old and grew else Attachments(self.budgets[-1])
        return FilePart(file, file.spec, attachments=attachments)

    def needs_its_path(self, name: str) -> bool:
        """Whether readers would lose their rows if the name's file were replaced or removed."""
        part = self.versions[name].part if name in self.versions else None
        if not isinstance(part, FilePart) or self.is_indexed(name):
            return False
        return bool(self._cluster) or part.file.inode.fd is None

    def publish(self, news: Mapping[str, Version | TensorwireError | None]) -> None:
        """Gives names their next versions, all at one moment. None removes a name.

        An error sets it aside: its file stays as it is, until a put or a delete says otherwise.
        """
        successors = [new.index for new in news.values() if isinstance(new, Version) and new.index]
        with self.lock:
            for name, new in news.items():
                old = self.versions.get(name)
                self._replace(name, new if isinstance(new, Version) else None)
                if old is not None and old.index is not None:
                    old.index.retire(successors)
                earlier = self.unusable.pop(name, None)
                if isinstance(new, TensorwireError):
                    self.unusable[name] = new
                    if str(new) != str(earlier):
                        log.warning("%s", new)
        self._budget.on_release()  # A waiting call may now never fit, and should be told.
        for watcher in self.watchers.copy() if news else ():
            watcher(news.keys())

    def set_aside(self, found: Version, damage: TensorwireError) -> None:
        """For damage that came to light after a file was loaded."""
        with self.lock:
            now = self.versions.get(found.name)
            if now and found.file and _same_file(now.file, found.file):
                self.publish({found.name: copy.copy(damage)})

    def _replace(self, name: str, new: Version | None) -> None:
        self._arriving.discard(name)
        old, stored = self.versions.get(name), self._budget.stored
        if new is None:
            self.versions.pop(name, None)
        else:
            self.versions[name] = new
            if isinstance(new.part, Resident):
                new.part.claim.retain()
        file_bytes = new.part.nbytes if new and new.file else None
        self.room.note(name, Needs.of(name, file_bytes, new.index if new else None))
        indexes = _index_bytes(new) - _index_bytes(old)
        self._indexes.insist(self._indexes.nbytes + indexes)
        self._budget.stored = stored + bytes_in_memory(new) - bytes_in_memory(old) + indexes
        if old is not None:
            attachments = old.part.attachments
            if attachments and not (new and new.part.attachments is attachments):
                attachments.close()
            if isinstance(old.part, Resident):
                old.part.claim.release()
            elif self._cluster and old.file and not (new and _same_file(new.file, old.file)):
                self._cluster.forget(old.file)
        self._count_turnover(abs(self._budget.stored - stored))

    def check_count(self, count: int) -> None:
        if count > self._max_tensors:
            raise ResourceExhaustedError(
                f"the store has its limit of {self._max_tensors:,} tensors; delete some, or raise "
                "--max-tensors"
            )

    def _check_room_for(self, new: set[str]) -> None:
        with self.lock:
            self.check_count(len(self.versions) + len(self._arriving | new))

    def _count_turnover(self, nbytes: int) -> None:
        self._turnover += nbytes
        if self._turnover > untrimmed_bytes(self._budget):
            self._turnover = 0
            with suppress(RuntimeError):  # Once the main thread has ended, it takes no more work.
                self._trimmer.submit(mappings.trim_heap)


def untrimmed_bytes(budget: Budget) -> int:
    return min(int(TRIM_SHARE * budget.limit), MAX_UNTRIMMED_BYTES)


def in_flight_bytes(payload: int) -> int:
    """The copies of a payload that is sent or received: two of a message, or a few chunks."""
    return min(2 * payload, STREAM_BYTES)


def fits(need: int, free: int) -> bool:
    """With room to send or receive those bytes."""
    return need + in_flight_bytes(need) <= free


def bytes_in_memory(version: Version | None) -> int:
    return version.part.buffer.nbytes if version and isinstance(version.part, Resident) else 0


def _index_bytes(version: Version | None) -> int:
    return version.index.nbytes if version and version.index else 0


def _same_file(one: TensorFile | None, other: TensorFile) -> bool:
    return one is not None and one.identity == other.identity
