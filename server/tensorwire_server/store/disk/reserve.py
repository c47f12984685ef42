"""Disk space that only the commits which free space may use."""

import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorwire.errors import Reason, ResourceExhaustedError
from tensorwire_server.store.disk.system import opened, sync, write

RESERVE_FILE = ".tensorwire.reserve"
# The file holds this much, which no other program can take. Ordinary writes leave as much again
# free, so the file is needed only once another program has filled the disk.
RESERVE_BYTES = 1 << 20
# What a commit takes beyond its rows: its lines in the log, and the rest of its files' last blocks.
OVERHEAD_BYTES = 32 << 10


class Reserve:
    """Any thread may use it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / RESERVE_FILE
        self._lock = threading.Lock()
        # To the ordinary commits that are under way.
        self._promised = 0

    @property
    def free_bytes(self) -> int:
        return shutil.disk_usage(self._folder).free

    @property
    def missing_bytes(self) -> int:
        return RESERVE_BYTES - self._held()

    def check(self, need: int, spare: int) -> None:
        """Refuses an ordinary write that would not leave the reserve and ``spare`` bytes free."""
        kept = spare + RESERVE_BYTES + self.missing_bytes
        if need + kept > (free := max(self.free_bytes - self._promised, 0)):
            raise _no_room(need, free, f", of which {kept:,} are kept for deleting and compacting")

    @contextmanager
    def promising(self, need: int, spare: int) -> Iterator[None]:
        """`check`, so that commits which run together do not count on the same bytes."""
        with self._lock:
            self.check(need, spare)
            self._promised += need
        try:
            yield
        finally:
            with self._lock:
                self._promised -= need

    def check_whole(self, need: int) -> int:
        """For a write that frees space. Gives the bytes that it needs of the file, or refuses."""
        free = self.free_bytes
        if need > free + self._held():
            raise _no_room(need, free)
        return max(need - free, 0)

    def give_up(self, need: int, to_remove: bool = False) -> bool:
        """Shortens the file, and tells whether it could. Its last part is for removing files."""
        with self._lock:
            held = self._held()
            left = max(held - need - OVERHEAD_BYTES, 0 if to_remove else 2 * OVERHEAD_BYTES)
            if left < held:
                with opened(self._path, os.O_WRONLY | os.O_NOFOLLOW) as fd:
                    os.ftruncate(fd, left)
            return left < held

    def refill(self) -> None:
        """If there is room. The bytes are random, since a disk may compress zeros to nothing."""
        with self._lock, suppress(OSError):
            missing = self.missing_bytes
            if missing > 0 and self.free_bytes >= missing + RESERVE_BYTES:
                with opened(self._path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW) as fd:
                    write(fd, os.urandom(missing), RESERVE_BYTES - missing)
                    sync(fd)

    def _held(self) -> int:
        try:
            return self._path.lstat().st_size
        except FileNotFoundError:
            return 0


def _no_room(need: int, free: int, detail: str = "") -> ResourceExhaustedError:
    return ResourceExhaustedError(
        f"needs {need:,} bytes in the data folder, and {free:,} are free{detail}", Reason.DISK_FULL
    )
