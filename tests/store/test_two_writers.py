"""A writer whose lock has vanished, as on NFS, leaves the next writer's files alone."""

import fcntl
import itertools
import os
from contextlib import closing

import numpy as np
import psutil
import pytest

import tensorwire
from tensorwire import FailedPreconditionError, TensorwireError
from tensorwire_server.settings import StartupError
from tensorwire_server.store.disk.folder import Folder
from tests.store.disk.harness import commit, extension
from tests.store.harness import ROOT, assert_same, refused
from tests.support.servers import Server

ROWS = np.arange(12.0).reshape(4, 3)
PUT, APPEND, DELETE = ("put", ROWS), ("append", ROWS), ("delete", None)


def drop_locks(folder):
    for fd in (folder.lock._file, folder.lock._folder):
        fcntl.flock(fd, fcntl.LOCK_UN)


def everything(path):
    """But for drafts, which only their own writer would use."""
    return {file.name: file.read_bytes() for file in path.iterdir() if file.suffix != ".tmp"}


def take_over(old):
    """Another writer comes, writes and goes. Gives the files as it left them."""
    drop_locks(old)
    with closing(Folder(old.path)) as new:
        for name in "ab":
            kind = "append" if (old.path / f"{name}.npy").exists() else "put"
            commit(new, **{name: (kind, -np.vstack([ROWS, ROWS]))})
    return everything(old.path)


@pytest.mark.parametrize(
    "writes",
    [{"a": APPEND}, {"a": APPEND, "b": APPEND}, {"a": PUT, "b": DELETE}, {"a": DELETE}],
    ids=["append", "appends", "put and delete", "delete"],
)
def test_a_takeover_during_any_wait_for_the_disk_stops_the_commit(tmp_path, monkeypatch, writes):
    for number in itertools.count():
        waits, left = itertools.count(), []

        def wait(fd, waits=waits, left=left, number=number):
            if next(waits) == number:
                left.append(take_over(old))

        monkeypatch.setattr(os, "fsync", lambda fd: None)
        with closing(Folder(tmp_path / str(number))) as old:
            commit(old, a=PUT, b=PUT)
            monkeypatch.setattr(os, "fsync", wait)
            try:
                commit(old, **writes)
            except TensorwireError:
                assert left
            if not left:
                break
            with refused(FailedPreconditionError, "lost its lock", "LOCK_LOST"):
                commit(old, a=DELETE, b=DELETE)
        assert everything(old.path) == left[0]
    assert number >= 2


def test_a_takeover_between_the_blocks_of_an_append_keeps_the_new_rows(tmp_path):
    left = []

    def blocks():
        yield ROWS
        left.append(take_over(old))
        yield ROWS

    with closing(Folder(tmp_path)) as old:
        file = commit(old, a=PUT)["a"]
        with refused(FailedPreconditionError, "lost its lock", "LOCK_LOST"):
            old.commit([extension("a", file, 8, blocks())])
    assert everything(tmp_path) == left[0]


def test_a_lock_that_nobody_took_is_taken_again(tmp_path):
    with closing(Folder(tmp_path)) as folder:
        drop_locks(folder)
        commit(folder, a=PUT)
        with pytest.raises(StartupError, match="another server writes"):
            Folder(tmp_path)


class Lockless(Server):
    module = "tests.store.lockless"


def test_a_server_that_lost_its_lock_exits_with_an_error(tmp_path):
    with Lockless("--data-dir", tmp_path, cwd=ROOT) as old, old.client(timeout=60) as client:
        client.create_collection("c", 3).upsert(range(4), ROWS)
        (process := psutil.Process(old.process.pid)).suspend()
        with tensorwire.embedded(data_dir=tmp_path, backend="numpy") as new:
            new.collection("c").upsert(range(4, 8), -ROWS)
        left = everything(tmp_path)
        process.resume()
        with pytest.raises(TensorwireError) as caught:
            client.delete_collection("c")
        assert caught.value.reason in ("LOCK_LOST", "UNAVAILABLE")  # If it has gone already.
        assert old.process.wait(60) == 1
    assert "error this writer lost its lock" in old.log
    assert everything(tmp_path) == left


def test_an_embedded_client_that_lost_its_lock_raises(tmp_path):
    with tensorwire.embedded(data_dir=tmp_path, backend="numpy") as old:
        old.put("t", ROWS)
        with Lockless("--data-dir", tmp_path, cwd=ROOT) as server, server.client() as new:
            new.put("t", -ROWS)
        for write in (lambda: old.put("t", ROWS), lambda: old.delete("t")):
            with refused(FailedPreconditionError, "lost its lock", "LOCK_LOST"):
                write()
    assert_same(np.load(tmp_path / "t.npy"), -ROWS)
