"""The commit log: a line when a commit is decided, and another once its files show it."""

import errno
import json
import logging
import os
import secrets
import stat
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum, auto
from pathlib import Path
from typing import Any

from tensorwire_server.store.disk import npy
from tensorwire_server.store.disk.checksums import crc32
from tensorwire_server.store.disk.drafts import draft_path
from tensorwire_server.store.disk.modes import Permissions, created
from tensorwire_server.store.disk.npy import Layout
from tensorwire_server.store.disk.system import FormatError, opened, sync, sync_path, write
from tensorwire_server.store.names import STORED_NAME

log = logging.getLogger(__name__)

LOG_FILE = ".tensorwire.log"
SUFFIX = ".npy"
# A log that has grown by this much is started anew, which costs a follower a look at every header.
MAX_LOG_BYTES = 4 << 20


class Action(StrEnum):
    REPLACE = auto()
    EXTEND = auto()
    REMOVE = auto()


def fingerprint(path: Path) -> str | None:
    """Tells whether a name still has the same file, without reading its elements."""
    if not os.path.lexists(path):
        return None
    with suppress(OSError, FormatError), opened(path, os.O_RDONLY | os.O_NONBLOCK) as fd:
        if seal := npy.read_layout(fd).seal:
            return seal.version
    with suppress(FileNotFoundError):
        status = path.stat() if path.exists() else path.lstat()
        return unsealed(status.st_size, status.st_mtime_ns)
    return None


def unsealed(size: int, modified_ns: int) -> str:
    """The `fingerprint` of a file that has no version in its header."""
    return f"{size}@{modified_ns}"


@dataclass(frozen=True)
class Step:
    """What a commit does to one file. It is one system call, which happens whole or not at all."""

    action: Action
    path: Path
    # The `fingerprint` of the file that it was meant for.
    before: str | None
    after: Layout | None

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def draft(self) -> Path:
        assert self.after is not None
        assert self.after.seal is not None
        return draft_path(self.path, self.after.seal.version)

    def is_due(self) -> bool:
        """False once it is taken, and also if a user has put another file there."""
        if fingerprint(self.path) != self.before:
            return False
        if self.action is Action.REPLACE:
            return self.draft.exists()
        return self.after is None or self.path.stat().st_size >= self.after.end

    def take(self) -> None:
        if self.after is None:
            self.path.unlink(missing_ok=True)
        elif self.action is Action.REPLACE:
            self.draft.replace(self.path)
        else:
            with opened(self.path, os.O_WRONLY) as fd:
                write(fd, npy.header(self.after), 0)

    def to_json(self) -> list[str | None]:
        header = npy.header(self.after).decode("latin-1") if self.after else None
        return [self.action, self.name, self.before, header]

    @classmethod
    def from_json(cls, folder: Path, fields: Any) -> "Step":
        action, name, before, header = fields
        if not STORED_NAME.fullmatch(name) or (header is None) != (action == Action.REMOVE):
            raise ValueError(name)
        after = header and npy.parse_sealed(header.encode("latin-1"))
        return cls(Action(action), folder / (name + SUFFIX), before, after)


def _line(**fields: object) -> bytes:
    text = json.dumps(fields, separators=(",", ":")).encode()
    return b"%08x %s\n" % (crc32(text), text)


def _commit_line(number: int, steps: Sequence[Step]) -> bytes:
    return _line(commit=number, steps=[step.to_json() for step in steps])


class LogWriter:
    """Any thread may use it. It holds its lock to write a line, but not to sync one."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / LOG_FILE
        # Remembered, since recovery removes the log before there is a new one.
        self._permissions = Permissions.of(self._path)
        self._lock = threading.Lock()
        self._count = 0
        self._unfinished: dict[int, Sequence[Step]] = {}
        # None until there is a log that ends with a whole line.
        self._end: int | None = None

    def begin(self, steps: Sequence[Step]) -> int:
        """Decides a commit, and gives its number. If it raises, nothing is decided."""
        with self._lock:
            self._count += 1
            self._append(_commit_line(self._count, steps))
            self._unfinished[self._count] = steps
            return self._count

    def finish(self, number: int) -> None:
        with self._lock:
            del self._unfinished[number]
            self._append(_line(done=number))

    def sync(self) -> None:
        sync_path(self._path)

    def restart(self) -> None:
        """Replaces the log, so that followers look at every file. A full disk puts it off."""
        with self._lock, suppress(OSError):
            self._restart()

    def _append(self, line: bytes) -> None:
        if self._end is None or self._end > MAX_LOG_BYTES or not self._path.exists():
            self._restart()
        end, self._end = self._end, None
        assert end is not None
        try:
            # Opened for each line, since on NFS it is closing that shows it to other machines.
            with opened(self._path, os.O_WRONLY) as fd:
                write(fd, line, end)
        except OSError:
            # NFS may report a failure only at closing, when the line may be whole.
            with suppress(OSError), opened(self._path, os.O_WRONLY) as fd:
                os.ftruncate(fd, end)
            raise
        self._end = end + len(line)

    def _restart(self) -> None:
        self._end, identity = None, secrets.token_hex(12)
        lines = [_commit_line(*commit) for commit in self._unfinished.items()]
        text = b"".join([_line(format=2, log=identity), *lines])
        draft = draft_path(self._path, identity)
        kept = self._permissions = Permissions.of(self._path) or self._permissions
        try:
            with created(draft, kept and kept.changed(add=stat.S_IRUSR | stat.S_IWUSR)) as fd:
                write(fd, text, 0)
                sync(fd)
            draft.replace(self._path)
        except OSError:
            draft.unlink(missing_ok=True)
            raise
        sync_path(self._path.parent)
        self._end = len(text)


class LogReader:
    """Reads on from where it last stopped."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._first_line: bytes | None = None
        self._position = 0
        # Commits that are decided, and that the files may not show yet.
        self.unfinished: dict[int, list[Step]] = {}

    def read(self) -> list[Step] | None:
        """The steps of the commits since the last call, or None if this is another log."""
        first_line, text = self._read_on()
        lines = text.split(b"\n")
        is_new = first_line != self._first_line
        if is_new:
            self._first_line, self._position, self.unfinished = first_line, 0, {}
        self._position += len(text) - len(lines.pop())  # The last may be under way, or cut off.
        steps = [step for line in lines for step in self._parse(line)]
        return None if is_new else steps

    def _read_on(self) -> tuple[bytes, bytes]:
        """Opens it afresh, which makes an NFS client ask its server."""
        try:
            with (self._folder / LOG_FILE).open("rb") as file:
                first_line = file.readline()
                file.seek(self._position if first_line == self._first_line else 0)
                return first_line, file.read()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            return b"", b""

    def _parse(self, line: bytes) -> list[Step]:
        try:
            crc, text = line.split(b" ", 1)
            if int(crc, 16) != crc32(text):
                raise ValueError(crc)
            fields = json.loads(text)
            self.unfinished.pop(fields.get("done"), None)
            steps = [Step.from_json(self._folder, step) for step in fields.get("steps", ())]
            if steps:
                self.unfinished[fields["commit"]] = steps
        except (ValueError, TypeError, KeyError, AttributeError):
            log.warning("%s has a damaged line, which is ignored: %.200r", LOG_FILE, line)
            return []
        return steps
