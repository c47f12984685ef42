"""What keeps a second writer out of the data folder."""

import fcntl
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from tensorwire.errors import FailedPreconditionError, Reason
from tensorwire_server.store.disk.system import NEW_FILE_MODE

LOCK_FILE = ".tensorwire.lock"

_held: "set[WriterLock]" = set()


class LockLostError(FailedPreconditionError):
    def __init__(self, message: str, reason: str | None = Reason.LOCK_LOST) -> None:
        super().__init__(message, reason)


def _locked(path: Path, flags: int) -> int:
    """A descriptor whose lock ends with the process, however that ends."""
    fd = os.open(path, flags, NEW_FILE_MODE)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        raise
    return fd


class WriterLock:
    """Locks the folder itself, which nobody can remove from under it, and a file in it.

    Only the file's lock reaches other NFS clients. Taking either raises `BlockingIOError` if
    another writer has it.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / LOCK_FILE
        self._renewing = threading.Lock()
        self.is_lost = False
        self._folder = _locked(folder, os.O_RDONLY)
        try:
            self._file = _locked(self._path, os.O_RDWR | os.O_CREAT)
        except OSError:
            os.close(self._folder)
            raise
        _held.add(self)

    def renew(self) -> None:
        """Locks the file again, since NFS may have dropped the lock, or a user removed the file."""
        with self._renewing:
            if self.is_lost:
                self.lose()
            try:
                with suppress(FileNotFoundError):
                    if os.path.samestat(self._path.stat(), os.fstat(self._file)):
                        fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        return
                removed, self._file = self._file, _locked(self._path, os.O_RDWR | os.O_CREAT)
                os.close(removed)
            except BlockingIOError:
                self.lose()

    def lose(self) -> NoReturn:
        """For good, since what this writer knows of the files may be out of date."""
        self.is_lost = True
        raise LockLostError(
            "this writer lost its lock, and another has taken over the data folder; it writes no "
            "more until it is started again"
        ) from None

    def release(self) -> None:
        """A child that was just forked may still have the descriptors, so closing is not enough."""
        if self in _held:
            for fd in (self._file, self._folder):
                fcntl.flock(fd, fcntl.LOCK_UN)
            self.disown()

    def disown(self) -> None:
        _held.discard(self)
        os.close(self._file)
        os.close(self._folder)


def _disown_all() -> None:
    """Or a forked child would keep the folder locked after its parent has ended."""
    for lock in list(_held):
        lock.disown()


os.register_at_fork(after_in_child=_disown_all)
