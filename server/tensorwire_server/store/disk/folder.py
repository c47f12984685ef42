"""The writer's side of the data folder: commits, and finishing those that a crash cut short."""

import logging
import os
import threading
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from tensorwire.errors import FailedPreconditionError, Reason
from tensorwire_server.core.spec import Spec
from tensorwire_server.settings import StartupError
from tensorwire_server.store.disk.changes import Change, Extend, Remove, Replace
from tensorwire_server.store.disk.drafts import DRAFT_PATTERN, Draft, Link, Tail
from tensorwire_server.store.disk.files import TensorFile
from tensorwire_server.store.disk.lock import LOCK_FILE, LockLostError, WriterLock
from tensorwire_server.store.disk.log import (
    SUFFIX,
    Action,
    LogReader,
    LogWriter,
    NewerFormatError,
    Step,
    check_format,
    fingerprint,
)
from tensorwire_server.store.disk.reserve import RESERVE_BYTES, Reserve
from tensorwire_server.store.disk.system import FULL, NEW_FOLDER_MODE, listed, reporting, sync_path

log = logging.getLogger(__name__)


class InDoubtError(FailedPreconditionError):
    """The disk failed after a commit was decided. All of it will be there, or none."""

    def __init__(self, paths: Sequence[Path], cause: OSError) -> None:
        super().__init__(
            f"{listed(*paths)} may or may not hold the last write ({cause.strerror}); restart the "
            "server to read it, or put or delete the name",
            Reason.DAMAGED_FILE,
        )


class Folder:
    """Its methods wait for the disk. Commits that share a name must take turns."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.reserve = Reserve(self.path)
        # How many it has made.
        self.commits = 0
        # Commits that the disk failed in, by their numbers.
        self._in_doubt: dict[int, Sequence[Step]] = {}
        self._settling = threading.Lock()
        try:
            made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
            self.path.mkdir(NEW_FOLDER_MODE, parents=True, exist_ok=True)
            for folder in made:
                sync_path(folder.parent)
            check_format(self.path)  # Before it makes even a lock file.
            self.lock = WriterLock(self.path)
            with ExitStack() as on_failure:
                on_failure.callback(self.lock.release)
                check_format(self.path)  # Another writer may have come and gone.
                self._log = LogWriter(self.path, self.lock)
                self._recover()
                on_failure.pop_all()
        except NewerFormatError as error:
            raise StartupError(f"cannot use {path}: {error}") from None
        except (BlockingIOError, LockLostError):
            raise StartupError(
                f"another server writes to the data folder {path}; add --read-only to share it"
            ) from None
        except OSError as error:
            raise StartupError(
                f"cannot write to the data folder {path}: {error.strerror}"
            ) from None

    def close(self) -> None:
        self.sync_headers()
        self.lock.release()

    def sync_headers(self) -> None:
        """At the end, so that other programs find whole files even after power loss."""
        with suppress(OSError):
            self._log.sync_headers()

    def maintain(self) -> None:
        """For an idle writer: raises `LockLostError`, or takes back what the reserve gave up."""
        with suppress(OSError):
            self._log.check_lock()
            self.reserve.refill()

    def check_room(self, name: str, spec: Spec, spare: int = 0, frees_space: bool = False) -> None:
        """Spares the caller a draft that the disk cannot take. See `commit` for the rest."""
        with reporting(self._file(name)):
            self._log.check_lock()
            if frees_space:
                self.reserve.check_whole(spec.nbytes)
            else:
                self.reserve.check(spec.nbytes, spare)

    def check_new(self, name: str, beside: Iterable[str] = ()) -> None:
        """Refuses a name that this disk would confuse with a file, or with a name ``beside`` it."""
        path = self._file(name)
        if any(other != name and other.lower() == name.lower() for other in beside):
            is_taken = os.path.lexists(self.path / LOCK_FILE.upper())  # Only if case is ignored.
        else:
            is_taken = os.path.lexists(path) and path not in self.path.iterdir()
        if is_taken:
            raise FailedPreconditionError(
                f"the data folder's disk ignores case, and another file's name differs from "
                f"{path.name} only in case"
            )

    def draft(
        self,
        name: str,
        spec: Spec,
        version: str | None = None,
        like: Path | None = None,
        frees_space: bool = False,
    ) -> Draft:
        if frees_space:
            return Draft(self._file(name), spec, version, like, self._give_up_reserve)
        return Draft(self._file(name), spec, version, like)

    def link(self, name: str, file: TensorFile) -> Draft | Link:
        """A finished draft that has ``file``'s rows and version. It is a copy only if it must be.

        A commit that also removes the old name is a rename, and the file's readers go on.
        """
        target = self._file(name)
        with reporting(target):
            self._log.check_lock()
        file.check_unchanged()
        file.hold()
        if file.layout.seal and not file.path.is_symlink():
            with suppress(OSError):  # Some disks have no hard links.
                return Link(target, file, self._log.check_lock)
        with ExitStack() as on_failure:
            draft = Draft(target, file.spec, file.seal.version, like=file.path)
            on_failure.enter_context(closing(draft)).fill(file.blocks())
            on_failure.pop_all()
        return draft

    def commit(
        self, changes: Sequence[Change], spare: int = 0, frees_space: bool = False
    ) -> dict[str, TensorFile | None]:
        """Makes all the changes or none, durably, and gives each name's file afterwards.

        It must leave the disk's reserve and ``spare`` bytes free, unless it ``frees_space`` or
        only removes files. If it raises anything but `InDoubtError` or `LockLostError`, nothing
        has changed.
        """
        if not changes:
            return {}
        paths = [self._file(change.name) for change in changes]
        need = sum(c.spec.nbytes - c.file.spec.nbytes for c in changes if isinstance(c, Extend))
        with reporting(*paths):
            self._log.check_lock()
            self._settle(paths)
            self.reserve.refill()
            if frees_space or all(isinstance(change, Remove) for change in changes):
                return self._commit_from_reserve(changes, paths, need)
            with self.reserve.promising(need, spare):
                return self._commit(changes, paths)

    def _commit_from_reserve(
        self, changes: Sequence[Change], paths: Sequence[Path], need: int
    ) -> dict[str, TensorFile | None]:
        if need > RESERVE_BYTES:  # Its rows are too many to keep for another try.
            if short := self.reserve.check_whole(need):
                self.reserve.give_up(short)
            return self._commit(changes, paths)
        changes = [
            replace(c, blocks=list(c.blocks)) if isinstance(c, Extend) else c for c in changes
        ]
        only_removes = all(isinstance(change, Remove) for change in changes)
        # Even with no reserve a second try may work, since it starts by emptying the log.
        may_try_again = True
        while True:
            try:
                return self._commit(changes, paths)
            except OSError as error:
                if error.errno not in FULL:
                    raise
                if self._give_up_reserve(need, only_removes):
                    continue
                if not may_try_again:
                    if only_removes and len(changes) == 1:  # That is atomic with no help.
                        return self._commit(changes, paths, logged=False)
                    raise
                may_try_again = False

    def _give_up_reserve(self, need: int, to_remove: bool = False) -> bool:
        self._log.check_lock()
        return self.reserve.give_up(need, to_remove)

    def _commit(
        self, changes: Sequence[Change], paths: Sequence[Path], logged: bool = True
    ) -> dict[str, TensorFile | None]:
        with ExitStack() as tails:
            prepared = [self._prepare(*each, tails) for each in zip(changes, paths, strict=True)]
            steps = [step for step, _ in prepared]
            if len(steps) > 1 and any(step.action is Action.REPLACE for step in steps):
                sync_path(self.path)  # Recovery will need the drafts' names.
            number = self._log.begin(steps) if logged else None
            for _, written in prepared:
                if written:
                    written.committed = True
            # With several steps the log is synced, and can redo these headers.
            redoable = [s for s, tail in prepared if isinstance(tail, Tail) and tail.follows_a_seal]
            try:
                self._complete(number, steps, redoable if len(steps) > 1 else ())
            except OSError as error:
                if number is not None:
                    self._in_doubt[number] = steps
                raise InDoubtError(paths, error) from None
        for _, written in prepared:
            if isinstance(written, Link) and written.source.inode.path in paths:
                written.take_over()
            elif written:
                written.file.inode.draft = None
        self.commits += 1
        return {step.name: written.file if written else None for step, written in prepared}

    def _prepare(
        self, change: Change, path: Path, tails: ExitStack
    ) -> tuple[Step, Draft | Link | Tail | None]:
        """Does all that takes time and space, and nothing that shows."""
        if isinstance(change, Extend):
            tail = Tail(change.file, self._log.check_owner)
            tails.callback(tail.close)
            tail.fill(change.spec, change.version, change.blocks)
            seal = change.file.layout.seal
            before = seal.version if seal else fingerprint(path)
            return Step(Action.EXTEND, path, before, tail.file.layout), tail
        if path.is_dir() and not path.is_symlink():
            raise FailedPreconditionError(f"cannot use {path.name}: it is a folder")
        if isinstance(change, Replace):
            draft = change.draft
            return Step(Action.REPLACE, path, fingerprint(path), draft.file.layout), draft
        return Step(Action.REMOVE, path, fingerprint(path), None), None

    def _complete(
        self, number: int | None, steps: Sequence[Step], unsynced: Collection[Step]
    ) -> None:
        if len(steps) > 1:
            self._log.sync()
        self._take(steps, [s for s in steps if not any(s is each for each in unsynced)])
        if number is None:
            self._log.restart()
            return
        # The commit is durable. Without this line, recovery would find it so.
        with suppress(OSError):
            self._log.finish(number, unsynced)
            if any(step.action is Action.REMOVE for step in steps):
                self._log.sync()  # Or recovery might remove a file that a user has put back.

    def _take(self, due: Iterable[Step], steps: Sequence[Step]) -> None:
        """Takes the steps that are ``due``, and makes all ``steps`` durable."""
        self._log.check_owner()  # A sync may have waited for as long as NFS was away.
        for step in due:
            step.take()
        for step in steps:
            if step.action is Action.EXTEND and step.path.is_file():
                with suppress(PermissionError):  # A user's, since the writer could not append.
                    sync_path(step.path)
        if any(step.action is not Action.EXTEND for step in steps):
            sync_path(self.path)

    def _redo(self, steps: Sequence[Step]) -> None:
        self._log.sync()
        self._take([step for step in steps if step.is_due()], steps)

    def _recover(self) -> None:
        self._log.claim()
        # The last writer may have died before it synced a rename that new writes will build on.
        sync_path(self.path)
        commits = LogReader(self.path)
        commits.read()
        if commits.appends:  # First, since a later step knows its file by the header.
            self._redo(list(commits.appends.values()))
        for steps in commits.unfinished.values():
            log.info("finishing a commit of %s", listed(*(step.path for step in steps)))
            self._redo(steps)
        self._log.check_lock()
        for path in self.path.glob(DRAFT_PATTERN):
            path.unlink(missing_ok=True)
        self._log.restart()
        self.reserve.refill()

    def _settle(self, paths: Sequence[Path]) -> None:
        """Finishes the commits in doubt that a new one would otherwise overtake."""
        for number, steps in self._in_doubt.copy().items():
            if any(step.path in paths for step in steps):
                with self._settling:
                    if number in self._in_doubt:
                        self._redo(steps)
                        del self._in_doubt[number]
                        with suppress(OSError):
                            self._log.finish(number)

    def _file(self, name: str) -> Path:
        return self.path / (name + SUFFIX)
