"""The current version of each name."""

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
from tensorwire_server.core.spec import Spec
from tensorwire_server.core.waiting import outlast
from tensorwire_server.store import npy
from tensorwire_server.store.access import Access
from tensorwire_server.store.files import InDoubtError, TensorFile
from tensorwire_server.store.folder import Folder
from tensorwire_server.store.names import check_name
from tensorwire_server.store.version import Resident, Version
from tensorwire_server.store.writes import Slot, Write

log = logging.getLogger(__name__)

T = TypeVar("T")

# They mostly wait for the disk, and a write in memory should not queue behind a few that do.
THREADS = 16


class Cluster(Protocol):
    """Holds and searches the rows of the sharded tensors."""

    def shards(self, file: TensorFile, spec: Spec) -> object:
        """What an op is given in place of the values of ``file`` as it was at ``spec``."""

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

    def describe_all(self) -> list[StoredTensor]:
        return [self._versions[name].describe() for name in sorted(self._versions)]

    def current(self, name: str) -> Version:
        """The version to plan with. Its values may be used only through `reading`."""
        if name not in self._versions:
            check_name(name)
            self._check_usable(name)
            raise NotFoundError(f"no tensor is stored as {name!r}")
        return self._versions[name]

    def shards(self, version: Version) -> object | None:
        if self._cluster and version.file and not version.resident:
            return self._cluster.shards(version.file, version.spec)
        return None

    @asynccontextmanager
    async def reading(self, names: Collection[str]) -> AsyncIterator[dict[str, Version]]:
        """The current versions of ``names``, which stay whole meanwhile."""
        async with self._readers.hold(names, alone=False):
            with ExitStack() as claims:
                versions = {name: self.current(name) for name in names}
                for version in versions.values():
                    if version.resident:
                        claims.enter_context(version.resident.claim.retain())
                claims.callback(versions.clear)  # Or the caller would keep what no claim covers.
                yield versions

    def slot(self, name: str) -> Slot:
        current = self._versions.get(name)
        has_file = current.file is not None if current else name in self._unusable
        return Slot(current, has_file, self._folder, self._attachment_budget)

    def plan(self, write: Write) -> int:
        """Refuses a write that cannot succeed as things stand, or gives its extra bytes."""
        check_name(write.name)
        if self._read_only:
            raise FailedPreconditionError("the server is read-only", Reason.READ_ONLY)
        if not write.replaces or write.if_version is not None:
            self._check_usable(write.name)
        slot = self.slot(write.name)
        token = slot.current.token if slot.current else ""
        if write.if_version not in (None, token):
            state = f"is at version {token!r}" if slot.current else "does not exist"
            raise FailedPreconditionError(
                f"{write.name!r} {state}, and if_version is {write.if_version!r:.100}",
                Reason.VERSION_MISMATCH,
            )
        if write.creates and slot.current is None:
            self._check_count(write.name)
        return write.plan(slot)

    def turn(self, name: str) -> AbstractAsyncContextManager[None]:
        """Keeps other writes off a name, and off those that a disk might take for it."""
        return self._writers.hold([name.lower()], alone=True)

    async def write(self, write: Write, claim: Claim, operand_bytes: int) -> StoredTensor | None:
        """Applies ``write`` whole or not at all, in its `turn` and outside any `reading`.

        What it stores is split off ``claim``.
        """
        claim.resize(operand_bytes + self.plan(write))
        slot = self.slot(write.name)
        disturbs = slot.current is not None and write.disturbs_readers(slot.current)
        if write.creates and slot.current is None:
            self._arriving.add(write.name)
        try:
            async with self._readers.hold([write.name] if disturbs else [], alone=True):
                return await outlast(asyncio.ensure_future(self._commit(write, slot, claim)))
        finally:
            self._arriving.discard(write.name)

    async def in_thread(self, work: Callable[[], T]) -> T:
        """For copies and the disk. Once it has begun, ``work`` ends before its caller does."""
        return await outlast(asyncio.get_running_loop().run_in_executor(self._threads, work))

    async def _commit(self, write: Write, slot: Slot, claim: Claim) -> StoredTensor | None:
        try:
            new = await self.in_thread(lambda: write.apply(slot, claim))
        except InDoubtError as error:
            refusal = FailedPreconditionError(str(error), error.reason)
            self._set_aside(write.name, refusal)
            raise copy.copy(refusal) from None
        self._publish(write.name, new)
        return new.describe() if new else None

    def _publish(self, name: str, new: Version | None) -> None:
        self._unusable.pop(name, None)
        self._arriving.discard(name)
        old = self._versions.pop(name, None)
        if new is not None:
            self._versions[name] = new
        before, after = old and old.resident, new and new.resident
        if after:
            self._budget.stored += after.claim.nbytes
        if before:
            self._budget.stored -= before.claim.nbytes
            if not after or after.attachments is not before.attachments:
                before.attachments.close()
            if not after or after.claim is not before.claim:
                before.claim.release()
        elif self._cluster and old and old.file and not (new and new.file is old.file):
            self._cluster.forget(old.file)
        self._budget.on_release()  # A waiting call may now never fit, and should be told.

    def _check_usable(self, name: str) -> None:
        if name in self._unusable:
            # A copy, since an error that is raised keeps its call's frames.
            raise copy.copy(self._unusable[name])

    def _check_count(self, name: str) -> None:
        if len(self._versions) + len(self._arriving - {name}) >= self._max_tensors:
            raise ResourceExhaustedError(
                f"the store has its limit of {self._max_tensors:,} tensors; delete some, or raise "
                "--max-tensors"
            )

    def _set_aside(self, name: str, error: TensorwireError) -> None:
        """Leaves the name's file as it is, until a put or a delete says otherwise."""
        log.warning("%s", error)
        self._publish(name, None)
        self._unusable[name] = error

    def _load_all(self, folder: Folder) -> None:
        for name, path in folder.found():
            try:
                self._publish(name, self._load(folder, name, path))
            except TensorwireError as error:
                self._set_aside(name, type(error)(f"{name!r} is not loaded: {error}", error.reason))
        log.info("tensors from the data folder: %d", len(self._versions))

    def _load(self, folder: Folder, name: str, path: Path) -> Version:
        self._check_count(name)
        with TensorFile.open(path) as (file, fd), Claim(self._budget) as claim:
            spec = file.layout.spec
            if folder.is_sharded(spec):
                return Version(name, spec, None, file)
            claim.resize(spec.nbytes)
            array = np.empty(spec.shape, spec.dtype)
            npy.read_into(fd, file.layout, array)
            if not self._read_only:  # A replica's writer may be at work.
                file.check_unchanged()
            return Version(name, spec, Resident.of(array, claim, self._attachment_budget), file)
