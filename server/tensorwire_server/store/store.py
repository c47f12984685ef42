"""The current version of each name."""

import asyncio
from collections.abc import AsyncIterator, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager

from tensorwire.errors import FailedPreconditionError, NotFoundError, Reason
from tensorwire.results import StoredTensor
from tensorwire_server.backends.memory import Budget, Claim
from tensorwire_server.backends.waiting import outlast
from tensorwire_server.store.access import Access
from tensorwire_server.store.names import check_name
from tensorwire_server.store.version import Version
from tensorwire_server.store.writes import Means, Write

# Writes mostly copy memory or wait for the disk, and should not queue behind kernels.
WRITER_THREADS = 4


class Store:
    """For the event loop alone. Writes do their work on threads of their own."""

    def __init__(self, budget: Budget, attachment_budget: Budget, read_only: bool) -> None:
        self._budget = budget
        self._attachment_budget = attachment_budget
        self._read_only = read_only
        self._versions: dict[str, Version] = {}
        self._access = Access()
        self._writers = ThreadPoolExecutor(WRITER_THREADS, "tensorwire-store")

    def describe_all(self) -> list[StoredTensor]:
        return [self._versions[name].describe() for name in sorted(self._versions)]

    def current(self, name: str) -> Version:
        """The version to plan with. Its values may be used only through `reading`."""
        if name not in self._versions:
            check_name(name)
            raise NotFoundError(f"no tensor is stored as {name!r}")
        return self._versions[name]

    @asynccontextmanager
    async def reading(self, names: Collection[str]) -> AsyncIterator[dict[str, Version]]:
        """The current versions of ``names``, which stay whole and in memory meanwhile."""
        async with self._access.reading(names):
            with ExitStack() as claims:
                versions = {name: self.current(name) for name in names}
                for version in versions.values():
                    claims.enter_context(version.claim.retain())
                yield versions

    def plan(self, write: Write) -> int:
        """Refuses a write that cannot succeed as things stand, or gives its extra bytes."""
        check_name(write.name)
        if self._read_only:
            raise FailedPreconditionError("the server is read-only", Reason.READ_ONLY)
        current = self._versions.get(write.name)
        token = current.token if current else ""
        if write.if_version not in (None, token):
            state = f"is at version {token!r}" if current else "does not exist"
            raise FailedPreconditionError(
                f"{write.name!r} {state}, and if_version is {write.if_version!r:.100}",
                Reason.VERSION_MISMATCH,
            )
        return write.plan(current)

    async def write(self, write: Write, claim: Claim, operand_bytes: int) -> StoredTensor | None:
        """Applies ``write`` whole or not at all. What it stores is split off ``claim``."""
        async with self._access.writing(write.name, write.in_place):
            claim.resize(operand_bytes + self.plan(write))
            return await outlast(asyncio.ensure_future(self._commit(write, claim)))

    async def _commit(self, write: Write, claim: Claim) -> StoredTensor | None:
        old = self._versions.get(write.name)
        means = Means(claim, self._attachment_budget)
        loop = asyncio.get_running_loop()
        new = await loop.run_in_executor(self._writers, write.apply, old, means)
        self._publish(write.name, new)
        return new.describe() if new else None

    def _publish(self, name: str, new: Version | None) -> None:
        old = self._versions.pop(name, None)
        if new is not None:
            self._versions[name] = new
            self._budget.stored += new.claim.nbytes
        if old is not None:
            self._budget.stored -= old.claim.nbytes
            if new is None or new.attachments is not old.attachments:
                old.attachments.close()
            if new is None or new.claim is not old.claim:
                old.claim.release()
        self._budget.on_release()  # A waiting call may now never fit, and should be told.
