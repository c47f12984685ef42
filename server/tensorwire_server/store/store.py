"""The current version of each name, and who may read or write it now."""

import asyncio
import copy
import logging
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from tensorwire.errors import (
    FailedPreconditionError,
    NotFoundError,
    Reason,
    ResourceExhaustedError,
    TensorwireError,
)
from tensorwire.results import StoredTensor
from tensorwire_server.core.budget import Budget, Claim
from tensorwire_server.core.parts import Location, Part
from tensorwire_server.core.spec import Spec
from tensorwire_server.core.waiting import outlast
from tensorwire_server.store import npy
from tensorwire_server.store.access import Access
from tensorwire_server.store.attachments import Attachments
from tensorwire_server.store.files import TensorFile
from tensorwire_server.store.folder import Folder
from tensorwire_server.store.names import check_name
from tensorwire_server.store.parts import FilePart, Resident
from tensorwire_server.store.version import Version, new_token
from tensorwire_server.store.writes import Staged, State, Write

log = logging.getLogger(__name__)

T = TypeVar("T")

# They mostly wait for the disk, and a write in memory should not queue behind a few that do.
THREADS = 16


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
        self._budget, self._attachment_budget = budgets[0], budgets[-1]
        self._folder = folder
        self._cluster = cluster
        self._read_only = read_only
        self._max_tensors = max_tensors
        self._versions: dict[str, Version] = {}
        # Names whose files gave no tensor, each with what its users are told.
        self._unusable: dict[str, TensorwireError] = {}
        # Names whose first write is under way.
        self._arriving: set[str] = set()
        self._readers, self._writers = Access(), Access()
        self._threads = ThreadPoolExecutor(THREADS, "tensorwire-store")
        if folder is not None:
            self._load_all(folder)

    @property
    def folder(self) -> Folder:
        if self._folder is None:
            raise FailedPreconditionError("persistent=True needs a server with --data-dir")
        return self._folder

    def describe_all(self) -> list[StoredTensor]:
        return [self._versions[name].describe() for name in sorted(self._versions)]

    def current(self, name: str) -> Version:
        """The version to plan with. Its values may be used only through `reading`."""
        if name not in self._versions:
            check_name(name)
            self._check_usable(name)
            raise NotFoundError(f"no tensor is stored as {name!r}")
        return self._versions[name]

    @asynccontextmanager
    async def reading(self, names: Collection[str]) -> AsyncIterator[dict[str, Version]]:
        """The current versions of those of ``names`` that exist, which stay whole meanwhile."""
        async with self._readers.hold(names, alone=False):
            with ExitStack() as claims:
                versions = {name: self._versions[name] for name in names if name in self._versions}
                for version in versions.values():
                    if isinstance(version.part, Resident):
                        claims.enter_context(version.part.claim.retain())
                claims.callback(versions.clear)  # Or the caller would keep what no claim covers.
                yield versions

    def check(self, write: Write) -> None:
        """Refuses a write that cannot succeed as things stand, whatever its tensors are."""
        check_name(write.name)
        if self._read_only:
            raise FailedPreconditionError("the server is read-only", Reason.READ_ONLY)
        if not write.replaces or write.if_version is not None:
            self._check_usable(write.name)
        current = self._versions.get(write.name)
        if write.if_version not in (None, current.token if current else ""):
            state = f"is at version {current.token!r}" if current else "does not exist"
            raise FailedPreconditionError(
                f"{write.name!r} {state}, and if_version is {write.if_version!r:.100}",
                Reason.VERSION_MISMATCH,
            )
        if write.creates and current is None:
            self._check_count({write.name})

    @asynccontextmanager
    async def turn(self, writes: Sequence[Write]) -> AsyncIterator[None]:
        """Keeps other writes off these names, and off names that differ from them only in case,
        which some file systems treat as one."""
        async with self._writers.hold([write.name.lower() for write in writes], alone=True):
            new = {write.name for write in writes if write.creates} - self._versions.keys()
            if new:
                self._check_count(new)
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
        if name not in self._versions:
            return Staged(State(persistent=name in self._unusable))
        part, file = self._versions[name].part, self._versions[name].file
        resident = part if isinstance(part, Resident) else None
        capacity = len(resident.buffer) if resident and part.ndim else 0
        in_file = part.location is not Location.HOST
        state = State(Spec(part.shape, part.dtype), file is not None, in_file, capacity)
        return Staged(state, resident, file)

    def new_attachments(self) -> Attachments:
        return Attachments(self._attachment_budget)

    def file_part(self, file: TensorFile, spec: Spec) -> Part:
        return self._cluster.part(file, spec) if self._cluster else FilePart(file, spec)

    async def in_thread(self, work: Callable[[], T]) -> T:
        """For copies and the disk. Once it has begun, ``work`` ends before its caller does."""
        return await outlast(asyncio.get_running_loop().run_in_executor(self._threads, work))

    def publish(self, name: str, new: Version | None) -> None:
        self._unusable.pop(name, None)
        self._arriving.discard(name)
        old = self._versions.pop(name, None)
        if new is not None:
            self._versions[name] = new
            if isinstance(new.part, Resident):
                self._budget.stored += new.part.claim.retain().nbytes
        if old is not None:
            attachments = old.part.attachments
            if attachments and not (new and new.part.attachments is attachments):
                attachments.close()
            if isinstance(old.part, Resident):
                self._budget.stored -= old.part.claim.nbytes
                old.part.claim.release()
            elif self._cluster and old.file and not (new and new.file is old.file):
                self._cluster.forget(old.file)
        self._budget.on_release()  # A waiting call may now never fit, and should be told.

    def set_aside(self, name: str, error: TensorwireError) -> None:
        """Leaves the name's file as it is, until a put or a delete says otherwise."""
        log.warning("%s", error)
        self.publish(name, None)
        self._unusable[name] = error

    def _check_usable(self, name: str) -> None:
        if name in self._unusable:
            # A copy, since an error that is raised keeps its call's frames.
            raise copy.copy(self._unusable[name])

    def _check_count(self, new: set[str]) -> None:
        if len(self._versions) + len(self._arriving | new) > self._max_tensors:
            raise ResourceExhaustedError(
                f"the store has its limit of {self._max_tensors:,} tensors; delete some, or raise "
                "--max-tensors"
            )

    def _load_all(self, folder: Folder) -> None:
        for name, path in folder.found():
            try:
                self._load(folder, name, path)
            except TensorwireError as error:
                self.set_aside(name, type(error)(f"{name!r} is not loaded: {error}", error.reason))
        log.info("tensors from the data folder: %d", len(self._versions))

    def _load(self, folder: Folder, name: str, path: Path) -> None:
        self._check_count({name})
        with TensorFile.open(path) as (file, fd), Claim(self._budget) as claim:
            spec = file.layout.spec
            if folder.is_sharded(spec):
                part = self.file_part(file, spec)
            else:
                claim.resize(spec.nbytes)
                array = np.empty(spec.shape, spec.dtype)
                npy.read_into(fd, file.layout, array)
                if not self._read_only:  # A replica's writer may be at work.
                    file.check_unchanged()
                part = Resident(array, array, claim, self.new_attachments())
            self.publish(name, Version(name, part, file, new_token()))
