"""Who may use the data folder's files: never others, unless a user has said so with ``chmod``."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tensorwire_server.store.disk.system import NEW_FILE_MODE, opened


@dataclass(frozen=True)
class Permissions:
    """A mode, and the group that it was meant for."""

    mode: int
    group: int

    @classmethod
    def of(cls, path: Path) -> Self | None:
        try:
            status = path.stat()
        except OSError:
            return None
        return cls(stat.S_IMODE(status.st_mode), status.st_gid)

    def changed(self, *, add: int = 0, remove: int = 0) -> Self:
        return type(self)(self.mode & ~remove | add, self.group)

    def give_to(self, file: int | Path) -> None:
        mode = self.mode
        try:
            if os.stat(file).st_gid != self.group:  # noqa: PTH116
                os.chown(file, -1, self.group)
        except OSError:  # This user is not in that group, and its rights must not go to another.
            mode &= ~stat.S_IRWXG
        with suppress(OSError):  # Some disks have no modes.
            os.chmod(file, mode)  # noqa: PTH101


@contextmanager
def created(path: Path, permissions: Permissions | None) -> Iterator[int]:
    """A new file, open for writing, that is at no moment open to more than ``permissions``."""
    mode = stat.S_IRUSR | stat.S_IWUSR if permissions else NEW_FILE_MODE
    with opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode) as fd:
        if permissions:
            permissions.give_to(fd)
        yield fd
