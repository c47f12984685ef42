"""One call's writes, which commit together or never."""

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from tensorwire.errors import FailedPreconditionError
from tensorwire.results import StoredTensor
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.cancellation import Cancellation
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.store.attachments import Attachments
from tensorwire_server.store.buffers import Buffers
from tensorwire_server.store.disk.changes import Change, Extend, Remove, Replace
from tensorwire_server.store.disk.drafts import Draft, Link, can_grow, new_version
from tensorwire_server.store.disk.files import lineage
from tensorwire_server.store.disk.folder import InDoubtError
from tensorwire_server.store.names import is_internal
from tensorwire_server.store.parts import FilePart, Resident
from tensorwire_server.store.room import Needs
from tensorwire_server.store.snapshot import Snapshot
from tensorwire_server.store.store import Store, bytes_in_memory, fits
from tensorwire_server.store.version import Index, Version
from tensorwire_server.store.writes import Staged, State, Unsaved, Write


class Transaction:
    """Its writes are planned, staged where no reader sees them, and committed. Then close it."""

    def __init__(self, store: Store) -> None:
        self.store, self.has_folder = store, store.has_folder
        self._turn = ExitStack()
        self._staged: dict[str, Staged] = {}
        # The memory and the new files that it has made. A commit keeps those that it needs.
        self.buffers, self._drafts = Buffers(store.budgets), ExitStack()
        # Fixed for a while, so that a write is staged as it was planned.
        self._free = store.free_bytes
        # How much of that goes to the writes before the one that is being planned.
        self._written = 0

    def stays_in_file(self, name: str, spec: Spec, need: int) -> bool:
        self.store.check_has_folder()
        return self.store.stays_in_file(name, spec, need, self._free - self._written)

    def fits(self, need: int) -> bool:
        return fits(need, self._free - self._written)

    def draft(self, name: str, spec: Spec) -> Draft:
        """A file that may become ``name``'s. It waits for the disk."""
        return self._drafts.enter_context(closing(self._new_draft(name, spec)))

    def begin(self, writes: Sequence[Write], cancellation: Cancellation) -> None:
        creates = [write.name for write in writes if write.creates]
        self.take_turn([write.name for write in writes], cancellation, creates)

    def take_turn(
        self, names: Collection[str], cancellation: Cancellation, creates: Collection[str] = ()
    ) -> None:
        """On all that it writes at once. Take the snapshot only after this.

        So no write is lost between a read and a commit, and no two transactions deadlock.
        """
        self._turn.enter_context(self.store.turn(names, cancellation, creates))
        self._free = self.store.free_bytes

    def state(self, name: str) -> State:
        """After the writes that are staged so far."""
        return (self._staged.get(name) or self.store.unchanged(name)).state

    def plan(self, write: Write, state: State, written: int) -> tuple[State, int]:
        """`Write.plan`, when the transaction's earlier writes hold ``written`` bytes."""
        self._written = written
        return write.plan(state, self)

    def stage(self, ctx: Context, write: Write, claim: Claim, written: int) -> StoredTensor | None:
        """Describes the tensor after ``write``. What that stores is split off ``claim``."""
        if (old := self._staged.get(write.name)) is None:
            with self.store.lock:  # A name is set aside with no turn, and its file must stay.
                self.store.check_usable(write)
                old = self.store.unchanged(write.name)
        state, _ = self.plan(write, old.state, written)
        new = self._staged[write.name] = write.stage(ctx, old, state, self, claim)
        new.tag = _next_version(new)
        if (spec := state.spec) is None:
            return None
        return StoredTensor(write.name, spec.shape, spec.dtype, state.persistent, new.tag)

    def replace(self, name: str, new: Staged) -> str:
        """Stages what was made without the turn, and gives its version."""
        self._staged[name], new.tag = new, _next_version(new)
        return new.tag

    def remove(self, name: str) -> None:
        self._staged[name] = Staged(State())

    def keep_in_place(self, name: str, kept: Array) -> str:
        """Drops the rows that are not flagged, of a tensor that has no file, with no copy."""
        return self.replace(name, replace(self.store.unchanged(name), kept=kept))

    def rename(self, old: str, new: str) -> None:
        """It copies no rows, and the version stays."""
        moved, version = self.store.unchanged(old), self.store.versions[old]
        if version.file is not None:
            link = self.store.folder.link(new, version.file)
            moved.saved = self._drafts.enter_context(closing(link))
        if (held := moved.resident) is not None:
            attachments = Attachments(self.store.budgets[-1])
            moved.resident = Resident(held.array, held.buffer, held.claim, attachments)
        # In this order, so that the memory always has a holder.
        self._staged[new] = replace(moved, tag=version.tag, index=version.index)
        self.remove(old)

    def set_index(self, name: str, index: Index) -> None:
        """After the writes to that name. One that has no file needs none."""
        self._staged.setdefault(name, self.store.unchanged(name)).index = index

    def commit(
        self,
        cancellation: Cancellation,
        snapshot: Snapshot | None = None,
        frees_space: bool = False,
    ) -> None:
        """Lets go of the snapshot first: two that waited for each other's reads would deadlock.

        Unless it ``frees_space``, it must leave the store's `Room`. It keeps its turn, and after a
        refusal for want of space it may be tried again.
        """
        store, staged = self.store, self._staged
        growth = 0 if frees_space else sum(map(self._growth, staged))
        with store.growing(
            max(growth, 0), {n: _needs(n, new) for n, new in staged.items()}
        ) as disk:
            changes = self._changes({name: store.unchanged(name) for name in staged})
            if snapshot is not None:
                snapshot.release()
            disturbed = {
                c.name for c in changes if type(c) is not Extend and store.needs_its_path(c.name)
            }
            disturbed |= {
                n for n, new in staged.items() if new.patch is not None or new.kept is not None
            }
            hold = store.readers.acquire(disturbed, True, cancellation)
            try:
                cancellation.check()  # The last time that a write can be called off.
                self._apply(changes, disk, frees_space)
            finally:
                store.readers.release(hold)
        staged.clear()

    def close(self) -> None:
        with self._drafts, self._turn:
            self.buffers.close()
            self._staged.clear()

    def _growth(self, name: str) -> int:
        """Of the memory that cannot give way to a file."""
        old, new = self.store.versions.get(name), self._staged[name]
        growth = (new.index.nbytes if new.index else 0) - (
            old.index.nbytes if old and old.index else 0
        )
        if is_internal(name) and new.state.persistent:
            return growth
        return growth + (new.resident.buffer.nbytes if new.resident else 0) - bytes_in_memory(old)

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
        if isinstance(saved, Draft | Link):
            return Replace(name, saved)
        if saved is not None:
            if lineage(new.tag) == saved.lineage:
                return Extend(name, saved, spec, new.tag, _blocks(parts))
            parts = [new.resident] if new.resident else [FilePart(saved, saved.spec), *parts]
        with ExitStack() as on_failure:  # Another try would need the draft's path.
            draft = on_failure.enter_context(closing(self._new_draft(name, spec, new.tag)))
            draft.fill(_blocks(parts))
            self._drafts.push(on_failure.pop_all())
        new.saved = draft
        return Replace(name, draft)

    def _new_draft(self, name: str, spec: Spec, version: str | None = None) -> Draft:
        folder, frees_space = self.store.folder, is_internal(name)
        folder.check_room(name, spec, self.store.room.disk(), frees_space)
        return folder.draft(name, spec, version, frees_space=frees_space)

    def _apply(self, changes: list[Change], spare: int, frees_space: bool) -> None:
        try:
            files = self.store.folder.commit(changes, spare, frees_space) if changes else {}
        except InDoubtError as error:
            refusal = FailedPreconditionError(str(error), error.reason)
            self.store.publish({change.name: refusal for change in changes})
            raise copy.copy(refusal) from None
        versions = {}
        for name, new in self._staged.items():
            file = files.get(name)
            if new.state.in_file and file and new.index is None:
                file.hold()
            if new.patch is not None and new.resident is not None:
                new.resident.overwrite(new.patch)
            if new.kept is not None and new.resident is not None:
                new.resident = self.buffers.shrink(new.resident, new.kept)
            part = new.resident or (self.store.file_part(name, file) if file else None)
            versions[name] = Version(name, part, file, new.tag, new.index) if part else None
        self.buffers.keep_growth()
        self.store.publish(versions)


def _needs(name: str, new: Staged) -> Needs:
    spec = new.state.spec
    return Needs.of(name, spec.nbytes if spec and new.state.persistent else None, new.index)


def _next_version(new: Staged) -> str:
    """It also says whether the file will grow where it is, or be written anew."""
    saved, spec = new.saved, new.state.spec
    if isinstance(saved, Draft | Link):
        return saved.version
    if saved is None or spec is None:
        return new_version()
    saved.check_unchanged()
    return new_version(saved.lineage if can_grow(saved, spec) else None)


def _blocks(parts: Sequence[Unsaved]) -> Iterator[Array]:
    return (block for part in parts for block in part.blocks())
