"""A model of what a disk may hold after a crash, made by watching the system calls of this process.

A file's writes are durable once the file is synced, and a change of names once the folder is. Of
the others, any may be there or not, sector by sector, and so in any order.
"""

import errno
import itertools
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path

import pytest

SECTOR = 512
FOLDER = "folder"
_numbers = itertools.count()


@dataclass(frozen=True)
class State:
    # What is durable: each name's inode, and each inode's bytes and time of change.
    names: dict = field(default_factory=dict)
    inodes: dict = field(default_factory=dict)
    # What is not: (an inode or FOLDER, the operation, its arguments).
    unsynced: tuple = ()

    @classmethod
    def of(cls, folder):
        paths = {next(_numbers): path for path in folder.iterdir()}
        inodes = {n: (path.read_bytes(), path.stat().st_mtime_ns) for n, path in paths.items()}
        return cls({path.name: number for number, path in paths.items()}, inodes)

    def applied(self, operations, unsynced=()):
        names, inodes = dict(self.names), dict(self.inodes)
        for target, kind, *arguments in operations:
            if target == FOLDER:
                old, new, inode = arguments
                names.pop(old, None)
                names |= {new: inode} if new else {}
                continue
            (at, new, modified), (data, _) = arguments, inodes.get(target, (b"", 0))
            rest = data[at + len(new) :] if kind == "write" else b""
            inodes[target] = data[:at].ljust(at, b"\0") + new + rest, modified
        return State(names, inodes, tuple(unsynced))

    def synced(self, target):
        mine = [operation for operation in self.unsynced if operation[0] == target]
        return self.applied(mine, (each for each in self.unsynced if each[0] != target))

    def after_power_loss(self, rng, samples):
        """Every outcome if they are few. Else the extremes, each operation alone, and a sample."""
        count = len(self.unsynced)
        if 2**count <= 2 * count + samples + 2:
            choices = list(itertools.product([0, 1], repeat=count))
        else:
            choices = [[kept] * count for kept in (0, 1)]
            choices += [[(i == j) == k for j in range(count)] for i in range(count) for k in (0, 1)]
            choices += rng.integers(0, 2, (samples, count)).tolist()
        return [self.applied(itertools.compress(self.unsynced, kept)) for kept in choices]

    def files(self):
        state = self.applied(self.unsynced)
        return {name: state.inodes.get(inode, (b"", 0)) for name, inode in state.names.items()}


class Disk:
    """Lays ``state`` out in ``folder``, and notes the state after each operation on it.

    From operation number ``fail_from`` on, the next ``failures`` that ``may_fail`` give ENOSPC.
    """

    def __init__(self, folder, state):
        self.folder, self.state, self.history, self.calls = folder, state, [state], []
        self.fail_from, self.failures, self.may_fail = 0, 0, lambda call: True
        self.before_call = lambda call: None
        files = state.files()
        # Most are as they were in the last state, and making them anew is what takes the time.
        for path in folder.iterdir():
            if path.stat().st_nlink > 1 or path.read_bytes() != files.get(path.name, [None])[0]:
                path.unlink()
        self._inodes, names, first = {}, state.applied(state.unsynced).names, {}
        for name, (data, modified) in files.items():
            if first.setdefault(names[name], name) != name:
                (folder / name).unlink(missing_ok=True)
                (folder / name).hardlink_to(folder / first[names[name]])
                continue
            if not (folder / name).exists():
                (folder / name).write_bytes(data)
            os.utime(folder / name, ns=(modified, modified))
            self._inodes[(folder / name).stat().st_ino] = names[name]

    def __enter__(self):
        self._patch = pytest.MonkeyPatch()
        self._real = {}
        for name in ("open", "pwrite", "ftruncate", "fsync", "replace", "link", "unlink"):
            self._real[name] = getattr(os, name)
            self._patch.setattr(os, name, getattr(self, f"_{name}"))
        return self

    def __exit__(self, *exception):
        self._patch.undo()

    def _begin(self, call):
        self.before_call(call)
        self.calls.append(call)
        if len(self.calls) > self.fail_from and self.failures and self.may_fail(call):
            self.failures -= 1
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _note(self, *operations):
        self.state = self.state.applied((), (*self.state.unsynced, *operations))
        self.history.append(self.state)

    def _open(self, path, flags, *rest, **options):
        if not flags & os.O_CREAT or os.path.lexists(path):
            return self._real["open"](path, flags, *rest, **options)
        self._begin("create")
        fd = self._real["open"](path, flags, *rest, **options)
        inode = self._inodes[os.fstat(fd).st_ino] = next(_numbers)
        self._note((FOLDER, "link", None, Path(path).name, inode))
        return fd

    def _pwrite(self, fd, data, at):
        data, size = bytes(data), os.fstat(fd).st_size
        try:
            self._begin("overwrite" if at + len(data) <= size else "write")
        except OSError:
            if at >= size:  # It fills the disk first.
                self._write(fd, data[: len(data) // 2], at)
            raise
        return self._write(fd, data, at)

    def _write(self, fd, data, at):
        count, status = self._real["pwrite"](fd, data, at), os.fstat(fd)
        edges = [at, *range(at - at % SECTOR + SECTOR, at + count, SECTOR), at + count]
        for start, stop in itertools.pairwise(edges):
            piece = data[start - at : stop - at]
            self._note((self._inodes[status.st_ino], "write", start, piece, status.st_mtime_ns))
        return count

    def _ftruncate(self, fd, size):
        self.calls.append("truncate")
        self._real["ftruncate"](fd, size)
        status = os.fstat(fd)
        self._note((self._inodes[status.st_ino], "truncate", size, b"", status.st_mtime_ns))

    def _fsync(self, fd):
        status = os.fstat(fd)
        target = FOLDER if stat.S_ISDIR(status.st_mode) else self._inodes[status.st_ino]
        self._begin("sync folder" if target == FOLDER else "sync")
        self.state = self.state.synced(target)
        self._note()

    def _replace(self, old, new):
        self._begin("rename")
        inode = self._inodes[Path(old).stat().st_ino]
        self._real["replace"](old, new)
        self._note((FOLDER, "link", Path(old).name, Path(new).name, inode))

    def _link(self, old, new):
        self._begin("link")
        self._real["link"](old, new)
        self._note((FOLDER, "link", None, Path(new).name, self._inodes[Path(old).stat().st_ino]))

    def _unlink(self, path):
        Path(path).lstat()
        self._begin("remove")
        self._real["unlink"](path)
        self._note((FOLDER, "link", Path(path).name, None, None))
