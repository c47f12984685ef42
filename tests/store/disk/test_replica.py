"""A reader beside the writer sees only states that existed, however their steps interleave."""

import itertools
import os
from contextlib import closing

import numpy as np
import pytest

from tensorwire import UnavailableError
from tensorwire_server.store.disk import log, replica
from tensorwire_server.store.disk.folder import Folder
from tensorwire_server.store.disk.replica import Replica
from tests.store.disk.harness import applied, commit, described, loaded, replica_sees
from tests.store.disk.simulator import Disk, State

ROW = np.ones((1, 2))


class Follower:
    def __init__(self, path):
        self.replica, self.tensors = Replica(path), {}

    def look(self):
        for name, file in self.replica.changes(self.tensors).items():
            self.tensors.pop(name, None)
            self.tensors |= {name: loaded(file)} if file else {}
        self.replica.advance()
        return described(self.tensors)


class Writer:
    def __init__(self, folder, rng):
        self.folder, self.rng, self.states = folder, rng, [{"a": ROW, "b": ROW}]
        for name in self.states[0]:
            np.save(folder.path / f"{name}.npy", ROW)

    def write(self):
        tensors, writes = self.states[-1], {}
        for name in self.rng.choice(list("abcd"), self.rng.integers(1, 4), replace=False).tolist():
            kind = self.rng.choice(
                ["put", "append", "append", "delete"] if name in tensors else ["put"]
            )
            writes[name] = kind, ROW * len(self.states)
        self.states.append(applied(tensors, writes))
        commit(self.folder, **writes)


@pytest.fixture(params=[1 << 20, 2000], ids=["one log", "many logs"])
def log_size(request, monkeypatch):
    monkeypatch.setattr(log, "MAX_LOG_BYTES", request.param)


def test_a_look_at_any_step_of_the_writer_sees_whole_commits(tmp_path, rng, log_size):
    with closing(Folder(tmp_path)) as folder:
        writer, follower = Writer(folder, rng), Follower(tmp_path)

        def look(call):
            allowed = list(map(described, writer.states[-2:]))
            assert (follower.look() if rng.random() < 0.5 else replica_sees(tmp_path)) in allowed

        disk = Disk(tmp_path, State.of(tmp_path))
    with disk, closing(Folder(tmp_path)) as writer.folder:
        disk.before_call = look
        for _ in range(25):
            writer.write()
            assert follower.look() == described(writer.states[-1])


def test_commits_at_any_step_of_a_look_leave_it_a_state_that_existed(
    tmp_path, rng, log_size, monkeypatch
):
    with closing(Folder(tmp_path)) as folder:
        writer, follower, writing = Writer(folder, rng), Follower(tmp_path), []

        def interrupted(call):
            def wrapper(*arguments, **options):
                if not writing and rng.random() < 0.05:
                    writing.append(True)
                    writer.write()
                    writing.clear()
                return call(*arguments, **options)

            return wrapper

        for name in ("open", "pread", "stat", "lstat", "fstat"):
            monkeypatch.setattr(os, name, interrupted(getattr(os, name)))
        monkeypatch.setattr(os, "fsync", lambda fd: None)
        for fresh in itertools.islice(itertools.cycle([False, False, True]), 60):
            writing.append(True)
            writer.write()
            writing.clear()
            since = len(writer.states) - 1
            seen = replica_sees(tmp_path) if fresh else follower.look()
            assert seen in map(described, writer.states[since:])
        monkeypatch.undo()
    assert len(writer.states) > 90


def test_a_look_opens_only_what_changed(tmp_path):
    with closing(Folder(tmp_path)) as folder:
        commit(folder, a=("put", ROW), b=("put", ROW))
        follower = Follower(tmp_path)
        follower.look()
        assert follower.replica.changes() == {}
        commit(folder, b=("append", ROW))
        for _ in range(2):  # Until it is dealt with.
            assert list(follower.replica.changes()) == ["b"]


def test_a_stale_view_of_the_folder_is_waited_out(tmp_path):
    """As when an NFS client has the new log, and a file's old name in its cache."""
    with closing(Folder(tmp_path)) as folder:
        commit(folder, a=("put", ROW), b=("put", ROW))
        follower, old = Follower(tmp_path), (tmp_path / "b.npy").read_bytes()
        follower.look()
        commit(folder, a=("put", -ROW), b=("put", -ROW))
        new = (tmp_path / "b.npy").read_bytes()
        (tmp_path / "b.npy").write_bytes(old)
        with pytest.raises(UnavailableError, match=r"b\.npy does not show its last commit yet"):
            follower.look()
        (tmp_path / "b.npy").write_bytes(new)
        assert follower.look() == described({"a": -ROW, "b": -ROW})


def test_a_writer_that_always_wins_the_race_gives_an_error(tmp_path, monkeypatch):
    with closing(Folder(tmp_path)) as folder:
        commit(folder, a=("put", ROW))
        look_up = replica.look_up
        monkeypatch.setattr(replica, "MAX_ROUNDS", 5)
        monkeypatch.setattr(
            replica, "look_up", lambda *a: commit(folder, a=("put", ROW)) and look_up(*a)
        )
        with pytest.raises(UnavailableError, match="faster than they can be opened"):
            Replica(tmp_path).changes()
