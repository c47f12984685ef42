"""The current version of each name, and who may read or write it now."""

import asyncio
import copy
import logging
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from typing import Protocol, TypeVar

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
from tensorwire_server.core.parts import Part
from tensorwire_server.core.spec import BLOCK_BYTES, Spec
from tensorwire_server.core.waiting import outlast
from tensorwire_server.store.access import Access
from tensorwire_server.store.attachments import Attachments
from tensorwire_server.store.disk.files import TensorFile
from tensorwire_server.store.disk.folder import Folder
from tensorwire_server.store.names import LOG, VECTORS, is_of_collection, public
from tensorwire_server.store.parts import FilePart, Resident
from tensorwire_server.store.version import Version
from tensorwire_server.store.writes import Staged, State, Write

log = logging.getLogger(__name__)

T = TypeVar("T")

# They mostly wait for the disk, and a write in memory should not queue behind a few that do.
THREADS = 16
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


class Store:
    """For the event loop alone. What takes time runs on threads of its own."""

    def __init__(
        self,
        budgets: Sequence[Budget],
        folder: Folder | None,
        cluster: Cluster | None,
        read_only: bool,
        max_tensors: int,
    ) -> None:
        # Tensors are in the host's memory, and attachments in the back end's.
        self.budgets, self._budget = budgets, budgets[0]
        self._folder = folder
        self._cluster = cluster
        self._read_only = read_only
        self._max_tensors = max_tensors
        self.versions: dict[str, Version] = {}
        # Names whose files gave no tensor, each with what its users are told.
        self.unusable: dict[str, TensorwireError] = {}
        # Names whose first write is under way.
        self._arriving: set[str] = set()
        self._readers, self._writers = Access(), Access()
        self._threads = ThreadPoolExecutor(THREADS, "tensorwire-store")
        self._turnover = 0
        # What all ledgers take beside their logs.
        self._ledgers = Claim(self._budget)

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
        return [
            self.versions[name].describe()
            for name in sorted(self.versions)
            if not is_of_collection(name)
        ]

    def current(self, name: str) -> Version:
        """The version to plan with. Its values may be used only through `reading`."""
        if name not in self.versions:
            self._check_usable(name)
            raise self._missing(name)
        return self.versions[name]

    @asynccontextmanager
    async def reading(self, names: Collection[str]) -> AsyncIterator[dict[str, Version]]:
        """The current versions of those of ``names`` that exist, which stay whole meanwhile."""
        async with self._readers.hold(names, alone=False):
            with ExitStack() as claims:
                versions = {name: self.versions[name] for name in names if name in self.versions}
                for version in versions.values():
                    if isinstance(version.part, Resident):
                        claims.enter_context(version.part.claim.retain())
                claims.callback(versions.clear)  # Or the caller would keep what no claim covers.
                yield versions

    def check(self, write: Write) -> None:
        """Refuses a write that cannot succeed as things stand, whatever its tensors are."""
        if self._read_only:
            raise FailedPreconditionError("the server is read-only", Reason.READ_ONLY)
        if not write.replaces or write.if_version is not None:
            self._check_usable(write.name)
        current = self.versions.get(write.name)
        if write.if_version not in (None, current.token if current else ""):
            state = f"is at version {current.token!r}" if current else "does not exist"
            raise FailedPreconditionError(
                f"{write.name!r} {state}, and if_version is {write.if_version!r:.100}",
                Reason.VERSION_MISMATCH,
            )
        if write.creates and current is None:
            self._check_room_for({write.name})

    @asynccontextmanager
    async def turn(self, writes: Sequence[Write]) -> AsyncIterator[None]:
        """Keeps other writes off these names, and off names that differ from them only in case,
        which some file systems treat as one."""
        async with self._writers.hold([write.name.lower() for write in writes], alone=True):
            new = {write.name for write in writes if write.creates} - self.versions.keys()
            if new:
                self._check_room_for(new)
            self._arriving |= new
            try:
                yield
            finally:
                self._arriving -= new

    def without_readers(self, names: Collection[str]) -> AbstractAsyncContextManager[None]:
        """Waits for the calls that are reading ``names``, and makes later ones wait."""
        return self._readers.hold(names, alone=True)

    def unchanged(self, name: str) -> Staged:
        """A name as a transaction finds it."""
        if name not in self.versions:
            return Staged(State(persistent=name in self.unusable))
        part, file = self.versions[name].part, self.versions[name].file
        resident = part if isinstance(part, Resident) else None
        state = State(Spec(part.shape, part.dtype), file is not None, in_file=resident is None)
        return Staged(state.held_by(resident) if resident else state, resident, file)

    @property
    def free_bytes(self) -> int:
        """What a call could have of the host's memory, if it waited for all others."""
        return self._budget.limit - self._budget.stored

    def stays_in_file(self, name: str, spec: Spec, need: int, free: int) -> bool:
        """Whether a persistent tensor is kept out of memory, where it would ``need`` more bytes."""
        if spec.ndim != 2:
            return False
        # What memory the matrices leave must be enough to download one from its file.
        headroom = min(STREAM_BYTES + 2 * BLOCK_BYTES, self._budget.limit // 2)
        is_sharded = self._cluster is not None and not is_of_collection(name)
        return is_sharded or not fits(need, free) or need > max(free - headroom, 0)

    def file_part(self, name: str, file: TensorFile) -> Part:
        """For the next version of ``name``. The attachments go on through appends."""
        if self._cluster and not is_of_collection(name):
            return self._cluster.part(file, file.spec)
        old = self.versions.get(name)
        grew = old is not None and _same_file(old.file, file)
        if not (old and grew and isinstance(old.part, FilePart)):
            log.info("%r does not fit in memory, so its rows stay in its file", name)
        attachments = old.part.attachments if old and grew else Attachments(self.budgets[-1])
        return FilePart(file, file.spec, attachments=attachments)

    def needs_its_path(self, name: str) -> bool:
        """Whether readers would lose their rows if the name's file were replaced or removed."""
        part = self.versions[name].part if name in self.versions else None
        return isinstance(part, FilePart) and (bool(self._cluster) or part.file.inode.fd is None)

    async def in_thread(self, work: Callable[[], T]) -> T:
        """For copies and the disk. Once it has begun, ``work`` ends before its caller does."""
        return await outlast(asyncio.get_running_loop().run_in_executor(self._threads, work))

    def publish(self, name: str, new: Version | None) -> None:
        if new is not None and name.endswith(LOG):
            try:
                new = new.with_ledger(self.versions.get(name))
            except FailedPreconditionError as error:
                return self.set_aside(name, error)
        self.unusable.pop(name, None)
        self._arriving.discard(name)
        old = self.versions.pop(name, None)
        stored = self._budget.stored
        if new is not None:
            self.versions[name] = new
            if isinstance(new.part, Resident):
                new.part.claim.retain()
        indexes = _ledger_bytes(new) - _ledger_bytes(old)
        self._ledgers.insist(self._ledgers.nbytes + indexes)
        self._budget.stored = stored + _bytes_of(new) - _bytes_of(old) + indexes
        if old is not None:
            attachments = old.part.attachments
            if attachments and not (new and new.part.attachments is attachments):
                attachments.close()
            if isinstance(old.part, Resident):
                old.part.claim.release()
            elif self._cluster and old.file and not (new and _same_file(new.file, old.file)):
                self._cluster.forget(old.file)
        self._count_turnover(abs(self._budget.stored - stored))
        self._budget.on_release()  # A waiting call may now never fit, and should be told.
        return None

    def set_aside(self, name: str, error: TensorwireError) -> None:
        """Leaves the name's file as it is, until a put or a delete says otherwise."""
        if str(error) != str(self.unusable.get(name)):
            log.warning("%s", error)
        self.publish(name, None)
        self.unusable[name] = error

    def _missing(self, name: str) -> TensorwireError:
        if not is_of_collection(name):
            return NotFoundError(f"no tensor is stored as {name!r}")
        collection = public(name)
        if not any(collection + end in self.versions for end in (LOG, VECTORS)):
            return NotFoundError(f"no collection is named {collection!r}")
        return FailedPreconditionError(
            f"the collection {collection!r} has lost its file {name}.npy; restore it from a "
            "backup, or delete the collection",
            Reason.DAMAGED_FILE,
        )

    def _check_usable(self, name: str) -> None:
        if name in self.unusable:
            # A copy, since an error that is raised keeps its call's frames.
            raise copy.copy(self.unusable[name])

    def check_count(self, count: int) -> None:
        if count > self._max_tensors:
            raise ResourceExhaustedError(
                f"the store has its limit of {self._max_tensors:,} tensors; delete some, or raise "
                "--max-tensors"
            )

    def _check_room_for(self, new: set[str]) -> None:
        self.check_count(len(self.versions) + len(self._arriving | new))

    def _count_turnover(self, nbytes: int) -> None:
        self._turnover += nbytes
        if self._turnover > min(TRIM_SHARE * self._budget.limit, MAX_UNTRIMMED_BYTES):
            self._turnover = 0
            self._threads.submit(mappings.trim_heap)


def fits(need: int, free: int) -> bool:
    """With room to send or receive those bytes."""
    return need + min(2 * need, STREAM_BYTES) <= free


def _bytes_of(version: Version | None) -> int:
    return version.part.buffer.nbytes if version and isinstance(version.part, Resident) else 0


def _ledger_bytes(version: Version | None) -> int:
    return version.ledger.nbytes if version and version.ledger else 0


def _same_file(one: TensorFile | None, other: TensorFile) -> bool:
    return one is not None and one.identity == other.identity
