"""Brings the data folder's files into the store: at start, and as a replica follows."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from tensorwire.errors import Reason, ResourceExhaustedError, TensorwireError, UnavailableError
from tensorwire_server.core import mappings
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.cancellation import Cancellation
from tensorwire_server.settings import StartupError
from tensorwire_server.store.buffers import Buffers, reserve_bytes
from tensorwire_server.store.disk.files import Role, TensorFile
from tensorwire_server.store.disk.replica import Found, Replica
from tensorwire_server.store.disk.system import allow_many_open_files
from tensorwire_server.store.parts import FilePart, Resident
from tensorwire_server.store.store import Store
from tensorwire_server.store.version import Index, Version

log = logging.getLogger(__name__)

# A name that is set aside for one of these waits for its next commit. Others are tried again.
_LASTING = (Reason.DAMAGED_FILE, Reason.MEMORY_LIMIT)


@dataclass
class _Load:
    """A file, and the memory that it will be read into, unless its rows stay where they are."""

    file: TensorFile
    # The version of it that the store has, if only rows were added since.
    earlier: TensorFile | None
    resident: Resident | None
    index: Index | None = None


_Outcome: TypeAlias = _Load | TensorwireError | None


class Loader:
    def __init__(self, store: Store, folder: Path, role: Role) -> None:
        self._store = store
        self._replica = Replica(folder, role)

    @property
    def replica(self) -> Replica:
        return self._replica

    def load(self) -> None:
        """For an empty store. Each name is loaded or set aside on its own."""
        allow_many_open_files()
        try:
            found = self._replica.changes()
        except TensorwireError as error:
            path = self._replica.path
            raise StartupError(f"cannot read the data folder {path}: {error}") from None
        for name in _in_order(found):
            self._bring_in({name: found.pop(name)}, starting=True)
        self._replica.advance()
        log.info("tensors from the data folder: %d", len(self._store.versions))

    def catch_up(self) -> None:
        """Publishes all that has changed at once. If it raises, nothing new is published."""
        store = self._store
        lost = {n for n, v in store.versions.items() if v.file and v.file.inode.changed}
        failed = {n for n, error in store.unusable.items() if error.reason not in _LASTING}
        found = self._replica.changes([*store.versions, *store.unusable], lost | failed)
        # Until a lost file has a successor, its users are told to try again.
        waiting = {name for name in lost if isinstance(found[name], TensorwireError)}
        news = {n: f for n, f in found.items() if n not in waiting and not self._has(n, f)}
        self._withdraw(self._in_the_way(news))
        try:
            store.with_room(lambda: self._bring_in(news), Cancellation())
        except ResourceExhaustedError:
            # Only the writer can make the next index out of the last, and so hold the two at once.
            if not (indexed := [n for n in news if n in store.versions and store.is_indexed(n)]):
                raise
            self._withdraw(indexed)
            self._bring_in(news)
        self._replica.advance()

    def _withdraw(self, names: list[str]) -> None:
        with self._store.turn(names, Cancellation()):
            for name in names:
                self._store.publish(
                    {name: UnavailableError(f"this replica has to catch up on {name!r}")}
                )

    def _bring_in(self, found: dict[str, Found], starting: bool = False) -> None:
        store = self._store
        with store.turn(found, Cancellation()), closing(Buffers(store.budgets)) as buffers:
            with Claim(store.budgets[0]) as indexes:
                outcomes = self._read(found, buffers, indexes, starting)
            self._publish(outcomes, buffers)

    def _in_the_way(self, news: dict[str, Found]) -> list[str]:
        """The names whose old tensors must go first, if the new ones fit only in their place.

        The writer may have deleted one and then put another, where a replica sees both at once.
        """
        need, outgoing = 0, dict[str, int]()
        for name, file in news.items():
            old = self._store.versions.get(name)
            held = old.part.buffer.nbytes if old and isinstance(old.part, Resident) else 0
            grew = isinstance(file, TensorFile) and self._earlier(name, file) is not None
            if held and not grew:
                outgoing[name] = held
            if (
                isinstance(file, TensorFile)
                and file.spec.ndim != 2
                and not self._store.is_indexed(name)
            ):
                need += max(file.spec.nbytes - held * grew, 0)
        return list(outgoing) if 0 < need - self._store.free_bytes <= sum(outgoing.values()) else []

    def _has(self, name: str, file: Found) -> bool:
        earlier = self._earlier(name, file) if isinstance(file, TensorFile) else None
        if not isinstance(file, TensorFile) or earlier is None:
            return False
        return file.layout.seal in (None, earlier.seal)

    def _earlier(self, name: str, file: TensorFile) -> TensorFile | None:
        current = self._store.versions.get(name)
        return current.file if current and current.file and file.continues(current.file) else None

    def _read(
        self, found: dict[str, Found], buffers: Buffers, indexes: Claim, starting: bool
    ) -> dict[str, _Outcome]:
        """Finds memory for all before it reads any, so that trying again costs next to nothing."""
        store, outcomes = self._store, dict[str, _Outcome]()
        count = len(store.versions) - sum(name in store.versions for name in found)
        free = store.free_bytes
        with ExitStack() as claims:
            for name in _in_order(found):
                file = found[name]
                if not isinstance(file, TensorFile):
                    outcomes[name] = file
                    continue
                # A name that no call has seen need not hold back the others.
                with _noting(outcomes, name, any_error=starting or name in store.unusable):
                    store.check_count(count + 1)
                    claim = claims.enter_context(Claim(store.budgets[0]))
                    outcomes[name], taken = self._allot(name, file, free, buffers, claim)
                    count, free = count + 1, free - taken
        for name, load in outcomes.items():
            if isinstance(load, _Load):
                with _noting(outcomes, name, any_error=starting):
                    _fill(load)
                    if store.indexer and store.is_indexed(name):
                        rows = FilePart(load.file, load.file.spec)
                        earlier = store.versions[name] if load.earlier else None
                        load.index = store.indexer.read(name, rows, earlier, indexes)
                        load.file.inode.close()
        return outcomes

    def _allot(
        self, name: str, file: TensorFile, free: int, buffers: Buffers, claim: Claim
    ) -> tuple[_Load, int]:
        """Also gives the bytes that it took."""
        spec, earlier = file.spec, self._earlier(name, file)
        if self._store.is_indexed(name):  # Its index will take about as much as its new rows.
            need = spec.nbytes - (earlier.spec.nbytes if earlier else 0)
            if earlier is None and name in self._store.versions:  # Calls still use the old one.
                claim.budget.check_possible(need + self._store.room.working)
            return _Load(file, earlier, None), need
        old = self._store.versions[name].part if earlier else None
        need = spec.nbytes
        if isinstance(old, Resident) and need <= reserve_bytes(old):
            need = max(need - old.buffer.nbytes, 0)
        if (old and not isinstance(old, Resident)) or self._store.stays_in_file(
            name, spec, need, free
        ):
            return _Load(file, earlier, None), 0
        claim.resize(need)
        if isinstance(old, Resident):
            return _Load(file, earlier, buffers.extend(old, spec.shape[0], claim)), need
        return _Load(file, None, buffers.adopt(mappings.empty(spec), claim)), need

    def _publish(self, outcomes: dict[str, _Outcome], buffers: Buffers) -> None:
        news: dict[str, Version | TensorwireError | None] = {}
        for name, outcome in outcomes.items():
            if isinstance(outcome, _Load):
                file = outcome.file
                part = outcome.resident or self._store.file_part(name, file)
                news[name] = Version(name, part, file, file.seal.version, outcome.index)
            elif outcome is None:
                news[name] = None
            else:
                news[name] = type(outcome)(f"{name!r} is not loaded: {outcome}", outcome.reason)
        buffers.keep_growth()
        self._store.publish(news)


def _in_order(found: dict[str, Found]) -> list[str]:
    """Matrices come last, since only they can do without memory."""

    def is_matrix(name: str) -> bool:
        file = found[name]
        return isinstance(file, TensorFile) and file.spec.ndim == 2

    return sorted(sorted(found), key=is_matrix)


def _fill(load: _Load) -> None:
    file, earlier = load.file, load.earlier
    try:
        file.load(load.resident.array if load.resident else None, earlier)
    except TensorwireError as error:
        if earlier is None or error.reason != Reason.DAMAGED_FILE:
            raise
        earlier.inode.changed = True  # An older copy may have been restored, and grown another way.
        raise UnavailableError("it has to be read again from its start") from None
    if load.resident:
        file.inode.close()


@contextmanager
def _noting(outcomes: dict[str, _Outcome], name: str, any_error: bool) -> Iterator[None]:
    """Damage sets the name aside, and so may ``any_error``. Else an error stops the others too."""
    try:
        try:
            yield
        except MemoryError as error:
            raise ResourceExhaustedError(str(error)) from None
    except TensorwireError as error:
        if not any_error and error.reason != Reason.DAMAGED_FILE:
            raise type(error)(f"{name!r}: {error}", error.reason) from None
        outcomes[name] = type(error)(str(error), error.reason)
