"""The data folder: a NAME.npy for each persistent tensor, and the writer's lock."""

import fcntl
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from tensorwire.errors import FailedPreconditionError, Reason, ResourceExhaustedError
from tensorwire_server.core.spec import Spec
from tensorwire_server.settings import StartupError
from tensorwire_server.store import files
from tensorwire_server.store.changes import Change, Extend, Replace
from tensorwire_server.store.files import Draft, InDoubtError, TensorFile
from tensorwire_server.store.names import NAME, NAME_RULE

log = logging.getLogger(__name__)

LOCK_FILE = ".tensorwire.lock"
SUFFIX = ".npy"


class Folder:
    """Its methods wait for the disk. Writes to one name must take turns."""

    def __init__(self, path: Path, read_only: bool, sharded: bool = False) -> None:
        self._path = path.absolute()
        self._sharded = sharded
        try:
            if not read_only:
                self._take_over()
            self._found = sorted(self._path.iterdir())
        except BlockingIOError:
            raise StartupError(
                f"another server writes to the data folder {path}; add --read-only to share it"
            ) from None
        except OSError as error:
            need = "read" if read_only else "write to"
            raise StartupError(f"cannot {need} the data folder {path}: {error.strerror}") from None

    def _take_over(self) -> None:
        made = [path for path in (self._path, *self._path.parents) if not path.exists()]
        self._path.mkdir(parents=True, exist_ok=True)
        # It stays open, and the lock ends with the process however that ends.
        lock = os.open(self._path / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        for draft in self._path.glob(files.DRAFT_PATTERN):
            draft.unlink()
        # The last writer may have died before it synced a rename that new writes will build on.
        for folder in (self._path, *(path.parent for path in made)):
            _sync_folder(folder)

    def found(self) -> Iterator[tuple[str, Path]]:
        """Each name that had a file at the start, unless the writer has deleted it since."""
        for path in filter(os.path.lexists, self._found):
            if path.suffix == SUFFIX and NAME.fullmatch(path.stem):
                yield path.stem, path
            elif not path.name.startswith(".") and not path.is_dir():
                log.warning("ignoring %r: expected NAME.npy, where NAME %s", path.name, NAME_RULE)

    def is_sharded(self, spec: Spec) -> bool:
        """Whether such a tensor is for a cluster to search, and so stays out of memory."""
        return self._sharded and spec.ndim == 2

    def check_room(self, name: str, spec: Spec) -> None:
        """Spares the client an upload that the disk cannot take."""
        with files.reporting(self._file(name)):
            free = shutil.disk_usage(self._path).free
        if spec.nbytes > free:
            raise ResourceExhaustedError(
                f"needs {spec.nbytes:,} bytes in the data folder, and {free:,} are free",
                Reason.DISK_FULL,
            )

    def check_new(self, name: str) -> None:
        """Refuses a name that this disk would take for another one."""
        path = self._file(name)
        if os.path.lexists(path) and path.name not in (p.name for p in self._path.iterdir()):
            raise FailedPreconditionError(
                f"the data folder's disk ignores case, and another file's name differs from "
                f"{path.name} only in case"
            )

    def draft(self, name: str, spec: Spec) -> Draft:
        return Draft(self._file(name), spec)

    def commit(self, changes: Sequence[Change]) -> dict[str, TensorFile | None]:
        """Makes each change in turn, and gives each name's file."""
        return {change.name: self._make(change) for change in changes}

    def _make(self, change: Change) -> TensorFile | None:
        if isinstance(change, Extend):
            change.file.grow(change.spec, change.blocks)
            return change.file
        path, file = self._file(change.name), None
        if isinstance(change, Replace):
            file = change.draft.rename()
        else:
            with files.reporting(path):
                path.unlink(missing_ok=True)
        self._settle(path)
        return file

    def _file(self, name: str) -> Path:
        return self._path / (name + SUFFIX)

    def _settle(self, path: Path) -> None:
        try:
            _sync_folder(self._path)
        except OSError as error:
            raise InDoubtError(path, error) from None


def _sync_folder(path: Path) -> None:
    with files.opened(path) as fd:
        files.sync(fd)
