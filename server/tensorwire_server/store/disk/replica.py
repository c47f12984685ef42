"""Reading the data folder beside its writer, with no lock: whole commits, and only what changed."""

import logging
import math
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from tensorwire.errors import TensorwireError, UnavailableError
from tensorwire.names import NAME_RULE
from tensorwire_server.store.disk.files import Role, TensorFile, lineage
from tensorwire_server.store.disk.log import SUFFIX, Action, LogReader, Step, fingerprint, unsealed
from tensorwire_server.store.disk.npy import Layout
from tensorwire_server.store.disk.system import opened, reporting
from tensorwire_server.store.names import STORED_NAME

log = logging.getLogger(__name__)

# A name's open file, why its file cannot be used, or None if it has no file.
Found: TypeAlias = TensorFile | TensorwireError | None

# A round is lost only if a file is replaced between reading the log and opening it.
MAX_ROUNDS = 1000


def names_in(folder: Path, warn: bool = False) -> Iterator[str]:
    for path in sorted(folder.iterdir()):
        if path.suffix == SUFFIX and STORED_NAME.fullmatch(path.stem):
            yield path.stem
        elif warn and not path.name.startswith(".") and not path.is_dir():
            log.warning("ignoring %r: expected NAME.npy, where NAME %s", path.name, NAME_RULE)


def look_up(folder: Path, name: str, role: Role) -> Found:
    path = folder / (name + SUFFIX)
    try:
        return TensorFile.open(path, role)
    except TensorwireError as error:
        return error.with_traceback(None) if os.path.lexists(path) else None


def _fingerprint(path: Path, lost: Layout | None) -> str | None:
    return lost.seal.version if lost and lost.seal else fingerprint(path)


class Replica:
    """Gives the folder's files as they all were at one point of the commit log.

    A commit is in the log before any file shows it. So a file that was opened between two reads of
    the log, of which the second does not name it, is as it was at the second.
    """

    def __init__(self, folder: Path, role: Role = Role.READER) -> None:
        self.path = folder.absolute()
        self._role = role
        self._log = LogReader(self.path)
        # What changed since the last `advance`: each name's last step, or perhaps everything.
        self._steps: dict[str, Step] = {}
        self._all_may_differ = True
        self._warn = True
        # When `changes` last began and succeeded, by `time.monotonic`, and the names that it gave.
        self.last_look: tuple[float, frozenset[str]] = -math.inf, frozenset()

    def changes(self, known: Iterable[str] = (), stale: Iterable[str] = ()) -> dict[str, Found]:
        """The names that may have changed since `advance`, and those that are ``stale``.

        If the log does not say what changed, that is all in the folder, and the ``known`` ones.
        """
        began = time.monotonic()
        with reporting(self.path):
            self._read_log()
            found: dict[str, Found] = {}
            names, scan = {*self._steps, *stale}, self._all_may_differ
            for _ in range(MAX_ROUNDS):
                if scan:
                    names |= {*known, *found, *self._steps, *names_in(self.path, self._warn)}
                    self._warn = False
                unsure = self._open(names, found, scan)
                if not unsure and not scan:
                    self.last_look = began, frozenset(found)
                    return found
                newer = self._read_log()
                names, scan = newer or set(), newer is None
                if not scan:
                    self._check_seen(unsure - names)
        raise UnavailableError("the writer replaces files faster than they can be opened")

    def advance(self) -> None:
        """Says that the last `changes` are dealt with."""
        self._steps, self._all_may_differ = {}, False

    def _read_log(self) -> set[str] | None:
        """The names in the commits since the last read, or None if it may have missed some."""
        steps = self._log.read()
        if steps is None:
            # Finished commits say nothing here: a user may have changed the files since.
            self._steps = {s.name: s for commit in self._log.unfinished.values() for s in commit}
            self._all_may_differ = True
            return None
        self._steps.update((step.name, step) for step in steps)
        return {step.name for step in steps}

    def _open(self, names: set[str], found: dict[str, Found], scan: bool) -> set[str]:
        """Adds ``names`` to ``found``. Gives those for which the log does not vouch."""
        unsure = set()
        with opened(self.path):  # This makes an NFS client check the names that it has cached.
            for name in sorted(names):
                found[name], is_sure = self._after(name, self._steps.get(name), scan)
                if not is_sure:
                    unsure.add(name)
        return unsure

    def _after(self, name: str, step: Step | None, scan: bool) -> tuple[Found, bool]:
        """The file as ``step`` leaves it, even if it is yet to be taken, or else as it is."""
        # Before the file is opened, since a writer that recovers may be redoing the header.
        append = self._log.appends.get(name)
        lost = append.after if append and append.is_due() else None
        if step is None:
            return self._look_up(name, lost), False
        if step.after is None:
            if _fingerprint(step.path, lost) in (None, step.before):
                return None, True
            return self._look_up(name, lost), False
        if step.action is Action.REPLACE and step.draft.exists():
            with suppress(TensorwireError):  # It has just been renamed.
                draft = TensorFile.open(step.path, self._role, step.draft)
                if _fingerprint(step.path, lost) == step.before:
                    return draft, True
        file = self._look_up(name, lost)
        if not isinstance(file, TensorFile):
            return file, False
        assert step.after.seal is not None
        assert file.inode.stamp is not None
        _, size, modified_ns = file.inode.stamp
        if file.lineage is not None:
            is_same = file.lineage == lineage(step.after.seal.version)
            has_rows = file.seal.version in (step.before, step.after.seal.version)
            # It may be later by appends that are yet to be read. In a log that is new to this
            # reader, power loss may instead have taken their lines, and then the file is right.
            has_rows |= not scan and file.layout.end >= step.after.end
        else:
            is_same = step.action is Action.EXTEND and step.before == unsealed(size, modified_ns)
            has_rows = True
        if is_same and has_rows and size >= step.after.end:
            return TensorFile(file.inode, step.after, modified_ns), True
        return file, False

    def _look_up(self, name: str, lost: Layout | None) -> Found:
        """With the header that the log has for it, if that was ``lost``."""
        file = look_up(self.path, name, self._role)
        if not (lost and lost.seal and isinstance(file, TensorFile)):
            return file
        if file.lineage == lineage(lost.seal.version):
            return TensorFile(file.inode, lost, file.modified_ns)
        return file

    def _check_seen(self, names: set[str]) -> None:
        """A file that differs from the log was changed by hand, unless NFS shows an old one."""
        for name in sorted(names):
            step = self._steps.get(name)
            if step and self._is_finished(step) and fingerprint(step.path) == step.before:
                raise UnavailableError(f"{step.path.name} does not show its last commit yet")

    def _is_finished(self, step: Step) -> bool:
        return not any(step in commit for commit in self._log.unfinished.values())
