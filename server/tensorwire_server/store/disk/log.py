"""The commit log: a line when a commit is decided, and another once its files show it."""

import errno
import functools
import json
import logging
import os
import secrets
import stat
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum, auto
from pathlib import Path
from typing import Any

from tensorwire.errors import FailedPreconditionError
from tensorwire_server.store.disk import npy
from tensorwire_server.store.disk.checksums import crc32
from tensorwire_server.store.disk.drafts import draft_path
from tensorwire_server.store.disk.files import lineage
from tensorwire_server.store.disk.lock import WriterLock
from tensorwire_server.store.disk.modes import Permissions, created
from tensorwire_server.store.disk.npy import Layout
from tensorwire_server.store.disk.system import FULL, FormatError, opened, sync, sync_path, write
from tensorwire_server.store.names import STORED_NAME

log = logging.getLogger(__name__)

LOG_FILE = ".tensorwire.log"
SUFFIX = ".npy"
# Of the whole data folder. Every later format has to keep it in the log's first line.
FORMAT = 3
# A log that has grown by this much is started anew, which costs a follower a look at every header.
MAX_LOG_BYTES = 4 << 20
# Enough for the whole of one.
_FIRST_LINE_BYTES = 64
_TO_READ = os.O_RDONLY | os.O_NONBLOCK
_to_json = json.JSONEncoder(separators=(",", ":")).encode


class NewerFormatError(FailedPreconditionError):
    """A later release has written to the data folder."""


class Action(StrEnum):
    REPLACE = auto()
    EXTEND = auto()
    REMOVE = auto()


def fingerprint(path: Path) -> str | None:
    """Tells whether a name still has the same file, without reading its elements."""
    if not os.path.lexists(path):
        return None
    with suppress(OSError, FormatError), opened(path, _TO_READ) as fd:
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

    @functools.cached_property
    def header(self) -> bytes | None:
        return npy.header(self.after) if self.after else None

    def is_due(self) -> bool:
        """False once it is taken, and also if a user has put another file there."""
        if self.action is Action.EXTEND:
            with suppress(OSError, FormatError), opened(self.path, _TO_READ) as fd:
                return self._extends(fd)
            return False
        if fingerprint(self.path) != self.before:
            return False
        return self.action is Action.REMOVE or self.draft.exists()

    def _extends(self, fd: int) -> bool:
        """The header may be several appends behind, so the rows since then are what is checked."""
        now, after = npy.read_layout(fd), self.after
        assert after is not None
        assert after.seal is not None
        if now.seal is None or now.end >= after.end:
            return fingerprint(self.path) == self.before and os.fstat(fd).st_size >= after.end
        if lineage(now.seal.version) != lineage(after.seal.version):
            return False
        crc = now.seal.crc
        for at in range(now.end, after.end, npy.PIECE_BYTES):
            crc = crc32(os.pread(fd, min(npy.PIECE_BYTES, after.end - at), at), crc)
        return crc == after.seal.crc and os.fstat(fd).st_size >= after.end

    def take(self) -> None:
        if self.header is None:
            self.path.unlink(missing_ok=True)
        elif self.action is Action.REPLACE:
            self.draft.replace(self.path)
        else:
            with opened(self.path, os.O_WRONLY) as fd:
                write(fd, self.header, 0)

    def to_json(self) -> list[str | None]:
        header = self.header.decode("latin-1") if self.header else None
        return [self.action, self.name, self.before, header]

    @classmethod
    def from_json(cls, folder: Path, fields: Any) -> "Step":
        action, name, before, header = fields
        if not STORED_NAME.fullmatch(name) or (header is None) != (action == Action.REMOVE):
            raise ValueError(name)
        after = header and npy.parse_sealed(header.encode("latin-1"))
        return cls(Action(action), folder / (name + SUFFIX), before, after)


def _line(**fields: object) -> bytes:
    text = _to_json(fields).encode()
    return b"%08x %s\n" % (crc32(text), text)


def _commit_line(number: int, steps: Sequence[Step]) -> bytes:
    return _line(commit=number, steps=[step.to_json() for step in steps])


def _fields(line: bytes) -> Any:
    crc, text = line.split(b" ", 1)
    if int(crc, 16) != crc32(text):
        raise ValueError(crc)
    return json.loads(text)


def _new_first_line() -> bytes:
    """All have the same length, in format 2 as well."""
    return _line(format=FORMAT, log=secrets.token_hex(12))


def _first_line_of(path: Path) -> bytes | None:
    try:
        with opened(path) as fd:
            return b"".join(os.pread(fd, _FIRST_LINE_BYTES, 0).partition(b"\n")[:2])
    except FileNotFoundError:
        return None


def check_format(folder: Path) -> None:
    with suppress(FileNotFoundError), (folder / LOG_FILE).open("rb") as file:
        _check_format(file.readline())


def _check_format(first_line: bytes) -> None:
    with suppress(ValueError, TypeError, KeyError):  # Reading the line will report its damage.
        if (found := _fields(first_line.rstrip())["format"]) > FORMAT:
            raise NewerFormatError(
                f"the data folder has format {found}, and this release knows formats up to "
                f"{FORMAT}; upgrade Tensorwire"
            )


class LogWriter:
    """Any thread may use it. It holds its lock to write a line, but not to sync one.

    It never removes the log, whose first line tells the folder's format and who its writer is.
    """

    def __init__(self, folder: Path, writer_lock: WriterLock) -> None:
        self._path, self._writer_lock = folder / LOG_FILE, writer_lock
        self._first_line = _first_line_of(self._path)
        # Remembered, in case a user removes the log.
        self._permissions = Permissions.of(self._path)
        self._lock = threading.Lock()
        self._count = 0
        self._unfinished: dict[int, Sequence[Step]] = {}
        # Each file's last append, if only the log has its header durably.
        self._unsynced: dict[Path, Step] = {}
        # None until there is a log that ends with a whole line.
        self._end: int | None = None
        self._limit = 0

    def claim(self) -> None:
        """Stops an earlier writer that still runs. It needs no space, and keeps the other lines."""
        with self._lock, suppress(OSError):
            self._overwrite_first_line()

    def check_lock(self) -> None:
        """Raises `LockLostError` if another writer has the folder, or has had it meanwhile."""
        self._writer_lock.renew()
        self.check_owner()

    def check_owner(self) -> None:
        """Enough within a commit, since a new writer's first act is to `claim` the log."""
        with self._lock:
            self._check_owner()

    def begin(self, steps: Sequence[Step]) -> int:
        """Decides a commit, and gives its number. If it raises, nothing is decided."""
        with self._lock:
            self._count += 1
            self._append(_commit_line(self._count, steps))
            self._unfinished[self._count] = steps
            return self._count

    def finish(self, number: int, unsynced: Collection[Step] = ()) -> None:
        """All its steps are durable in the files, but for the appends that are ``unsynced``."""
        with self._lock:
            for step in self._unfinished.pop(number):
                self._unsynced.pop(step.path, None)
            self._unsynced.update((step.path, step) for step in unsynced)
            self._append(_line(done=number))

    def sync(self) -> None:
        try:
            sync_path(self._path)
        except OSError:
            with self._lock:
                self._end = None  # A later sync may succeed without writing what this one lost.
            raise

    def sync_headers(self) -> None:
        """So that the files are whole without the log."""
        for path in self._unsynced.copy():
            with suppress(FileNotFoundError):
                sync_path(path)

    def restart(self) -> None:
        """Replaces the log, so that followers look at every file. A failure puts it off."""
        with self._lock, suppress(OSError):
            self._check_owner()
            self._restart()

    def _check_owner(self) -> None:
        if (first_line := _first_line_of(self._path)) is None:
            self._writer_lock.renew()
            self._first_line = self._end = None
        elif first_line != self._first_line or self._writer_lock.is_lost:
            self._writer_lock.lose()

    def _append(self, line: bytes) -> None:
        self._check_owner()
        if self._end is None or self._end > self._limit:
            self._restart()
        end, self._end = self._end, None
        assert end is not None
        try:
            # Opened for each line, since on NFS it is closing that shows it to other machines.
            with opened(self._path, os.O_WRONLY) as fd:
                write(fd, line, end)
        except OSError:
            # NFS may report a failure only at closing, when the line may be whole.
            self._check_owner()
            with suppress(OSError), opened(self._path, os.O_WRONLY) as fd:
                os.ftruncate(fd, end)
            raise
        self._end = end + len(line)

    def _restart(self) -> None:
        self._end = None
        try:
            end = self._write_new()
        except OSError as error:
            if error.errno not in FULL or self._unfinished or not self._overwrite_first_line():
                raise
            end = self._empty()
        self._end, self._limit = end, end + MAX_LOG_BYTES

    def _write_new(self) -> int:
        lines = [_new_first_line()]
        if self._unsynced:
            lines += _commit_line(0, list(self._unsynced.values())), _line(done=0)
        text = b"".join([*lines, *(_commit_line(*commit) for commit in self._unfinished.items())])
        draft = draft_path(self._path, secrets.token_hex(12))
        kept = self._permissions = Permissions.of(self._path) or self._permissions
        try:
            with created(draft, kept and kept.changed(add=stat.S_IRUSR | stat.S_IWUSR)) as fd:
                write(fd, text, 0)
                sync(fd)
            self._check_owner()
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)
        self._first_line = lines[0]
        sync_path(self._path.parent)
        return len(text)

    def _empty(self) -> int:
        """Starts anew in the same file, whose first block then has room for lines on a full disk.

        The first line changes before and after, so no reader takes the short log for the long one.
        """
        assert self._first_line is not None
        self.sync_headers()
        self._unsynced.clear()
        sync_path(self._path.parent)  # A new log may have got as far as its name.
        self._check_owner()
        with opened(self._path, os.O_WRONLY) as fd:
            os.ftruncate(fd, len(self._first_line))
            self._overwrite_first_line()
            sync(fd)
        return len(self._first_line)

    def _overwrite_first_line(self) -> bool:
        self._check_owner()
        if len(line := _new_first_line()) != len(self._first_line or b""):
            return False
        with opened(self._path, os.O_WRONLY) as fd:
            write(fd, line, 0)
            self._first_line = line
        return True


class LogReader:
    """Reads on from where it last stopped."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._first_line: bytes | None = None
        self._position = 0
        # The last that there was, so that a newer format is refused also while there is no log.
        self._format_line = b""
        # Commits that are decided, and that the files may not show yet.
        self.unfinished: dict[int, list[Step]] = {}
        # Each name's last append. Power loss may have undone its header, even if it was done.
        self.appends: dict[str, Step] = {}

    def read(self) -> list[Step] | None:
        """The steps of the commits since the last call, or None if this is another log."""
        first_line, text = self._read_on()
        self._format_line = first_line or self._format_line
        _check_format(self._format_line)
        lines = text.split(b"\n")
        is_new = first_line != self._first_line
        if is_new:
            self._first_line, self._position, self.unfinished, self.appends = first_line, 0, {}, {}
        self._position += len(text) - len(lines.pop())  # The last may be under way, or cut off.
        steps = [step for line in lines for step in self._parse(line)]
        self.appends.update((step.name, step) for step in steps if step.action is Action.EXTEND)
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
            fields = _fields(line)
            self.unfinished.pop(fields.get("done"), None)
            steps = [Step.from_json(self._folder, step) for step in fields.get("steps", ())]
            if steps:
                self.unfinished[fields["commit"]] = steps
        except (ValueError, TypeError, KeyError, AttributeError):
            log.warning("%s has a damaged line, which is ignored: %.200r", LOG_FILE, line)
            return []
        return steps
