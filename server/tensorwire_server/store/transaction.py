"""One call's use of the store: it reads one snapshot, and its writes commit together or never."""

import asyncio
import copy
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing

from tensorwire.errors import FailedPreconditionError
from tensorwire.results import StoredTensor
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.core.waiting import outlast
from tensorwire_server.store.buffers import Buffers
from tensorwire_server.store.disk.changes import Change, Extend, Remove, Replace
from tensorwire_server.store.disk.drafts import Draft, can_grow, new_version
from tensorwire_server.store.disk.files import TensorFile, lineage
from tensorwire_server.store.disk.folder import InDoubtError
from tensorwire_server.store.parts import FilePart
from tensorwire_server.store.store import Store, fits
from tensorwire_server.store.version import Version
from tensorwire_server.store.writes import Staged, State, Unsaved, Write


class Transaction:
    """`stage` runs on the call's thread, and all else on the event loop. Close it at the end."""

    def __init__(self, store: Store) -> None:
        self.store, self.has_folder = store, store.has_folder
        # The versions that it reads, between `begin` and `commit`.
        self.snapshot: dict[str, Version] = {}
        self._reading = AsyncExitStack()
        self._staged: dict[str, Staged] = {}
        # The memory and the new files that it has made. A commit keeps those that it needs.
        self.buffers, self._drafts = Buffers(store.budgets), ExitStack()
        # Fixed for a while, so that a write is staged as it was planned.
        self._free = store.free_bytes
        # How much of that goes to the writes before the one that is being planned.
        self._written = 0
        self._has_drafts = False

    def stays_in_file(self, name: str, spec: Spec, need: int) -> bool:
        self.store.check_has_folder()
        return self.store.stays_in_file(name, spec, need, self._free - self._written)

    def fits(self, need: int) -> bool:
        return fits(need, self._free - self._written)

    def draft(self, name: str, spec: Spec, version: str | None = None) -> Draft:
        """A file that may become ``name``'s. It waits for the disk."""
        self._has_drafts = True
        self.store.folder.check_room(name, spec)
        return self._drafts.enter_context(closing(self.store.folder.draft(name, spec, version)))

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
            self._free = self.store.free_bytes
            try:
                yield
            finally:
                self.buffers.close()
                self._staged.clear()

    def state(self, name: str) -> State:
        """After the writes that are staged so far."""
        return (self._staged.get(name) or self.store.unchanged(name)).state

    def plan(self, write: Write, state: State, written: int) -> tuple[State, int]:
        """`Write.plan`, when the transaction's earlier writes hold ``written`` bytes."""
        self._written = written
        return write.plan(state, self)

    def stage(self, ctx: Context, write: Write, claim: Claim, written: int) -> StoredTensor | None:
        """Describes the tensor after ``write``. What that stores is split off ``claim``."""
        old = self._staged[write.name]
        state, _ = self.plan(write, old.state, written)
        new = self._staged[write.name] = write.stage(ctx, old, state, self, claim)
        new.token = _next_version(new)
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
        disturbed = {
            c.name for c in changes if type(c) is not Extend and store.needs_its_path(c.name)
        }
        disturbed |= {name for name in staged if staged[name].patch is not None}
        async with store.without_readers(disturbed):
            if changes or disturbed:
                await outlast(asyncio.ensure_future(self._apply(changes)))
            else:
                self._publish({})

    async def close(self) -> None:
        if self._has_drafts:
            await self.store.in_thread(self._drafts.close)

    def _changes(self, before: dict[str, Staged]) -> list[Change]:
        """Writes the new files, which may be copies of tensors in the snapshot."""
        changes: list[Change] = []
        for name, new in self._staged.items():
            had_file = before[name].state.persistent
            if new.state.persistent:
                if not had_file:
                    self.store.folder.check_new(name, beside=[change.name for change in changes])
                changes.append(self._saving(name, new))
            elif had_file:
                changes.append(Remove(name))
        return changes

    def _saving(self, name: str, new: Staged) -> Change:
        spec, saved, parts = new.state.spec, new.saved, new.unsaved
        assert spec is not None
        if isinstance(saved, Draft):
            return Replace(name, saved)
        if saved is not None:
            if lineage(new.token) == saved.lineage:
                return Extend(name, saved, spec, new.token, _blocks(parts))
            parts = [new.resident] if new.resident else [FilePart(saved, saved.spec), *parts]
        draft = self.draft(name, spec, new.token)
        draft.fill(_blocks(parts))
        return Replace(name, draft)

    async def _apply(self, changes: list[Change]) -> None:
        def write() -> dict[str, TensorFile | None]:
            files = self.store.folder.commit(changes) if changes else {}
            for name, new in self._staged.items():
                if new.state.in_file and (file := files[name]):
                    file.hold()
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
        self.buffers.keep_growth()
        for name, new in self._staged.items():
            file = files.get(name)
            part = new.resident or (self.store.file_part(name, file) if file else None)
            self.store.publish(name, Version(name, part, file, new.token) if part else None)


def _next_version(new: Staged) -> str:
    """It also says whether the file will grow where it is, or be written anew."""
    saved, spec = new.saved, new.state.spec
    if isinstance(saved, Draft):
        return saved.version
    if saved is None or spec is None:
        return new_version()
    saved.check_unchanged()
    return new_version(saved.lineage if can_grow(saved, spec) else None)


def _blocks(parts: Sequence[Unsaved]) -> Iterator[Array]:
    return (block for part in parts for block in part.blocks())
