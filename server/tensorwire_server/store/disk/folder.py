"""The writer's side of the data folder: commits, and finishing those that a crash cut short."""

import logging
import os
import shutil
import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from tensorwire.errors import FailedPreconditionError, Reason, ResourceExhaustedError
from tensorwire_server.core.spec import Spec
from tensorwire_server.settings import StartupError
from tensorwire_server.store.disk.changes import Change, Extend, Replace
from tensorwire_server.store.disk.drafts import DRAFT_PATTERN, Draft, Tail
from tensorwire_server.store.disk.files import TensorFile
from tensorwire_server.store.disk.lock import LOCK_FILE, WriterLock
from tensorwire_server.store.disk.log import (
    LOG_FILE,
    SUFFIX,
    Action,
    LogReader,
    LogWriter,
    Step,
    fingerprint,
)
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
        self._log = LogWriter(self.path)
        # Commits that the disk failed in, by their numbers.
        self._in_doubt: dict[int, Sequence[Step]] = {}
        self._settling = threading.Lock()
        try:
            made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
            self.path.mkdir(NEW_FOLDER_MODE, parents=True, exist_ok=True)
            for folder in made:
                sync_path(folder.parent)
            self._lock = WriterLock(self.path)
            with ExitStack() as on_failure:
                on_failure.callback(self.close)
                self._recover()
                on_failure.pop_all()
        except BlockingIOError:
            raise StartupError(
                f"another server writes to the data folder {path}; add --read-only to share it"
            ) from None
        except OSError as error:
            raise StartupError(
                f"cannot write to the data folder {path}: {error.strerror}"
            ) from None

    def close(self) -> None:
        self._lock.release()

    def check_room(self, name: str, spec: Spec) -> None:
        """Spares the client an upload that the disk cannot take."""
        with reporting(self._file(name)):
            free = shutil.disk_usage(self.path).free
        if spec.nbytes > free:
            raise ResourceExhaustedError(
                f"needs {spec.nbytes:,} bytes in the data folder, and {free:,} are free",
                Reason.DISK_FULL,
            )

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
        self, name: str, spec: Spec, version: str | None = None, like: Path | None = None
    ) -> Draft:
        return Draft(self._file(name), spec, version, like)

    def commit(self, changes: Sequence[Change]) -> dict[str, TensorFile | None]:
        """Makes all the changes or none, durably, and gives each name's file afterwards.

        If it raises anything but `InDoubtError`, nothing has changed.
        """
        if not changes:
            return {}
        paths = [self._file(change.name) for change in changes]
        with reporting(*paths), ExitStack() as tails:
            self._check_lock()
            self._settle(paths)
            prepared = [self._prepare(change, tails) for change in changes]
            steps = [step for step, _ in prepared]
            if len(steps) > 1 and any(step.action is Action.REPLACE for step in steps):
                sync_path(self.path)  # Recovery will need the drafts' names.
            number = self._decide(steps)
            for _, written in prepared:
                if written:
                    written.committed = True
            try:
                self._complete(number, steps)
            except OSError as error:
                if number is not None:
                    self._in_doubt[number] = steps
                raise InDoubtError(paths, error) from None
        return {step.name: written.file if written else None for step, written in prepared}

    def _prepare(self, change: Change, tails: ExitStack) -> tuple[Step, Draft | Tail | None]:
        """Does all that takes time and space, and nothing that shows."""
        path = self._file(change.name)
        if isinstance(change, Extend):
            tail = tails.enter_context(closing(Tail(change.file)))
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

    def _decide(self, steps: Sequence[Step]) -> int | None:
        try:
            return self._log.begin(steps)
        except OSError as error:
            # Deleting is how a user makes room, and one removal is atomic with no help.
            if error.errno in FULL and [step.action for step in steps] == [Action.REMOVE]:
                return None
            raise

    def _complete(self, number: int | None, steps: Sequence[Step]) -> None:
        if len(steps) > 1:
            self._log.sync()
        self._take(steps, steps)
        if number is None:
            self._log.restart()
            return
        # The commit is durable. Without this line, recovery would find it so.
        with suppress(OSError):
            self._log.finish(number)
            if len(steps) > 1 or steps[0].action is Action.REMOVE:
                self._log.sync()  # Or recovery might remove a file that a user has put back.

    def _take(self, due: Iterable[Step], steps: Sequence[Step]) -> None:
        """Takes the steps that are ``due``, and makes all ``steps`` durable."""
        for step in due:
            step.take()
        for step in steps:
            if step.action is Action.EXTEND and step.path.is_file():
                sync_path(step.path)
        if any(step.action is not Action.EXTEND for step in steps):
            sync_path(self.path)

    def _redo(self, steps: Sequence[Step]) -> None:
        self._log.sync()
        self._take(filter(Step.is_due, steps), steps)

    def _recover(self) -> None:
        # The last writer may have died before it synced a rename that new writes will build on.
        sync_path(self.path)
        commits = LogReader(self.path)
        commits.read()
        for steps in commits.unfinished.values():
            log.info("finishing a commit of %s", listed(*(step.path for step in steps)))
            self._redo(steps)
        # Removing comes first since it needs no space, so a server starts on a full disk too.
        for path in (self.path / LOG_FILE, *self.path.glob(DRAFT_PATTERN)):
            path.unlink(missing_ok=True)
        sync_path(self.path)
        self._log.restart()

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

    def _check_lock(self) -> None:
        try:
            self._lock.renew()
        except BlockingIOError:
            raise FailedPreconditionError(
                "the data folder's lock file was removed, and another server now writes there"
            ) from None

    def _file(self, name: str) -> Path:
        return self.path / (name + SUFFIX)
