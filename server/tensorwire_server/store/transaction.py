"""One call's use of the store: it reads one snapshot, and its writes commit together or never."""

import asyncio
import copy
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing

from tensorwire.errors import FailedPreconditionError
from tensorwire.results import StoredTensor
from tensorwire_server.core.attachments import Attachments
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.core.waiting import outlast
from tensorwire_server.store import npy
from tensorwire_server.store.changes import Change, Extend, Remove, Replace
from tensorwire_server.store.files import Draft, InDoubtError, TensorFile
from tensorwire_server.store.parts import FilePart, Resident
from tensorwire_server.store.store import Store
from tensorwire_server.store.version import Version, new_token
from tensorwire_server.store.writes import Staged, State, Write


class Transaction:
    """`stage` runs on the call's thread, and all else on the event loop. Close it at the end."""

    def __init__(self, store: Store) -> None:
        self.store = store
        # The versions that it reads, between `begin` and `commit`.
        self.snapshot: dict[str, Version] = {}
        self._reading = AsyncExitStack()
        self._staged: dict[str, Staged] = {}
        # The memory and the new files that it has made. A commit keeps those that it needs.
        self._claims, self._drafts = ExitStack(), ExitStack()
        self._has_drafts = False

    def stays_in_file(self, spec: Spec) -> bool:
        return self.store.folder.is_sharded(spec)

    def resident(
        self, array: Array, buffer: Array, claim: Claim, attachments: Attachments | None = None
    ) -> Resident:
        own = self._claims.enter_context(claim.split(buffer.nbytes))
        return Resident(array, buffer, own, attachments or self.store.new_attachments())

    def draft(self, name: str, spec: Spec) -> Draft:
        """A file that may become ``name``'s. It waits for the disk."""
        self._has_drafts = True
        return self._drafts.enter_context(closing(self.store.folder.draft(name, spec)))

    @asynccontextmanager
    async def begin(self, reads: Collection[str], writes: Sequence[Write]) -> AsyncIterator[None]:
        """Takes its turn on all that it writes at once, and only then its snapshot.

        So no write is lost between a read and a commit, and no two transactions deadlock.
        """
        async with self._reading, AsyncExitStack() as turn:
            if writes:
                await turn.enter_async_context(self.store.turn(writes))
            if reads:
                self.snapshot = await self._reading.enter_async_context(self.store.reading(reads))
            self._staged = {write.name: self.store.unchanged(write.name) for write in writes}
            try:
                yield
            finally:
                self._staged.clear()

    def state(self, name: str) -> State:
        """After the writes that are staged so far."""
        return (self._staged.get(name) or self.store.unchanged(name)).state

    def stage(self, ctx: Context, write: Write, claim: Claim) -> StoredTensor | None:
        """Describes the tensor after ``write``. What that stores is split off ``claim``."""
        old = self._staged[write.name]
        state, _ = write.plan(old.state, self)
        new = self._staged[write.name] = write.stage(ctx, old, state, self, claim)
        new.token = new_token()
        if (spec := state.spec) is None:
            return None
        return StoredTensor(write.name, spec.shape, spec.dtype, state.persistent, new.token)

    async def commit(self) -> None:
        """Lets go of the snapshot first: two that waited for each other's reads would deadlock."""
        store, staged = self.store, self._staged
        before = {name: store.unchanged(name) for name in staged}
        changes: list[Change] = []
        if any(each.state.persistent for each in (*before.values(), *staged.values())):
            changes = await store.in_thread(lambda: self._changes(before))
        await self._reading.aclose()
        # Readers of a tensor in memory outlive its file, but those of any other need it.
        disturbed = {
            c.name for c in changes if before[c.name].state.in_file and type(c) is not Extend
        }
        disturbed |= {name for name in staged if staged[name].patch is not None}
        async with store.without_readers(disturbed):
            if changes or disturbed:
                await outlast(asyncio.ensure_future(self._apply(changes)))
            else:
                self._publish({})

    async def close(self) -> None:
        self._claims.close()
        if self._has_drafts:
            await self.store.in_thread(self._drafts.close)

    def _changes(self, before: dict[str, Staged]) -> list[Change]:
        """Writes the new files, which may be copies of tensors in the snapshot."""
        changes: list[Change] = []
        for name, new in self._staged.items():
            had_file = before[name].state.persistent
            if new.state.persistent:
                if not had_file:
                    self.store.folder.check_new(name)
                changes.append(self._saving(name, new))
            elif had_file:
                changes.append(Remove(name))
        return changes

    def _saving(self, name: str, new: Staged) -> Change:
        spec, saved, parts = new.state.spec, new.saved, new.unsaved
        assert spec is not None
        if isinstance(saved, TensorFile):
            saved.check_unchanged()
            if saved.can_grow():
                return Extend(name, saved, spec, [part.read() for part in parts])
            parts = [new.resident] if new.resident else [FilePart(saved, saved.layout.spec), *parts]
        draft = saved if isinstance(saved, Draft) else self.draft(name, spec)
        for part in parts:
            for block in part.blocks():
                draft.write(npy.elements(block))
        draft.finish()
        return Replace(name, draft)

    async def _apply(self, changes: list[Change]) -> None:
        def write() -> dict[str, TensorFile | None]:
            files = self.store.folder.commit(changes) if changes else {}
            for new in self._staged.values():
                if new.patch is not None and new.resident is not None:
                    new.resident.overwrite(new.patch)
            return files

        try:
            self._publish(await self.store.in_thread(write))
        except InDoubtError as error:
            refusal = FailedPreconditionError(str(error), error.reason)
            for change in changes:
                self.store.set_aside(change.name, refusal)
            raise copy.copy(refusal) from None

    def _publish(self, files: dict[str, TensorFile | None]) -> None:
        """With no await in it, so that no call sees half."""
        for name, new in self._staged.items():
            spec, file = new.state.spec, files.get(name)
            part = new.resident or (self.store.file_part(file, spec) if file and spec else None)
            self.store.publish(name, Version(name, part, file, new.token) if part else None)
