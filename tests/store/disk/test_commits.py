"""A commit leaves all of itself or none, wherever the process, the power or the disk fails."""

import fcntl
import functools
import math
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from tensorwire import FailedPreconditionError, ResourceExhaustedError
from tensorwire_server.settings import StartupError
from tensorwire_server.store.disk import log
from tensorwire_server.store.disk.folder import Folder, InDoubtError
from tests.store.disk.harness import applied, commit, described, extension, numpy_sees, replica_sees
from tests.store.disk.simulator import Disk, State

ROWS = np.arange(150.0).reshape(50, 3)
MORE = -ROWS[:25]
# The store writes the first three. The others have no seal, as in format 1.
START = dict.fromkeys(["a", "b", "c", "plain", "saved"], ROWS)
PUT, APPEND, DELETE = ("put", MORE), ("append", MORE), ("delete", None)
COMMITS = {
    "create": {"new": PUT},
    "put": {"a": PUT},
    "append": {"a": APPEND},
    "first append": {"plain": APPEND},
    "delete": {"a": DELETE},
    "two appends": {"a": APPEND, "plain": APPEND},
    "rename": {"a": ("link", "b"), "b": DELETE, "c": APPEND},
    "two deletes": {"a": DELETE, "saved": DELETE},
    "mixed": {"a": APPEND, "b": PUT, "c": DELETE, "new": PUT, "saved": PUT},
}


@pytest.fixture
def start(tmp_path):
    with closing(Folder(tmp_path)) as folder:
        commit(folder, **dict.fromkeys("abc", ("put", ROWS)))
    for name in ("plain", "saved"):
        np.save(tmp_path / f"{name}.npy", ROWS)
    return State.of(tmp_path)


def history_of(path, start, writes):
    """The disk's state after each operation of a commit."""
    with Disk(path, start) as disk, closing(Folder(path)) as folder:
        del disk.history[:-1]
        commit(folder, **writes)
        return disk.history.copy()


def crashes(history, rng, samples, seen):
    """After each operation: the process alone dies, or the power goes."""
    for state in history:
        for crashed in (state, *state.after_power_loss(rng, samples)):
            # Drafts that no line of the log names are alike to recovery, and so are new logs.
            files = crashed.files()
            lines = files.get(log.LOG_FILE, (b"", 0))[0].partition(b"\n")[2]
            named = (n for n in files if n.endswith(".npy") or n[12:36].encode() in lines)
            key = lines, frozenset((n, files[n][0]) for n in named), crashed.unsynced
            if key not in seen:
                seen.add(key)
                yield crashed


def recover(path, state):
    """What a writer finds, which is what a read-only server found before, and its history."""
    with Disk(path, state) as disk:
        whole, in_memory = numpy_sees(path), replica_sees(path)
        assert not disk.calls
        Folder(path).close()
    found = numpy_sees(path)
    assert found == in_memory
    if found != whole:  # Or the reader has just checked these very files.
        assert replica_sees(path) == found
    assert (path / log.LOG_FILE).read_bytes().count(b"\n") == 1
    assert not list(path.glob("*.tmp"))
    return found, whole, disk.history


@pytest.mark.parametrize("samples", [0, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", COMMITS)
def test_a_crash_at_any_operation_leaves_all_or_none(tmp_path, start, rng, kind, samples):
    before, after = described(START), described(applied(START, COMMITS[kind]))
    history, outcomes, seen = history_of(tmp_path, start, COMMITS[kind]), set(), set()
    for crashed in crashes(history, rng, samples, set()):
        found, whole, recovery = recover(tmp_path, crashed)
        assert found in (before, after)
        assert all(whole.get(n) in (before.get(n), after.get(n)) for n in before | after)
        outcomes.add((found == after, whole in (before, after)))
        if samples or whole != found:
            for again in crashes(recovery, rng, samples // 10, seen):
                # Only a commit that was never durable can still be lost.
                allowed = (before, after) if crashed.unsynced else (found,)
                assert recover(tmp_path, again)[0] in allowed
    half_applied = {(True, False)} if len(COMMITS[kind]) > 1 else set()
    assert outcomes == {(False, True), (True, True)} | half_applied

    for acknowledged in history[-1].after_power_loss(rng, samples):
        found, whole, _ = recover(tmp_path, acknowledged)
        assert found == after
        # Of several names, one that grew may have its new header only in the log.
        grew = [n for n, write in COMMITS[kind].items() if write is APPEND and n != "plain"]
        late = {n: after[n] for n in grew if len(COMMITS[kind]) > 1 and whole[n] == before[n]}
        assert whole | late == after


BOTH, NOTHING = {"a": APPEND, "b": APPEND}, ("append", MORE[:0])


@pytest.mark.parametrize("log_bytes", [0, 1 << 20], ids=["many logs", "one log"])
@pytest.mark.parametrize(
    "last",
    [
        BOTH,
        {"a": APPEND},
        {"a": NOTHING, "b": NOTHING},
        {"a": PUT},
        {"a": DELETE, "b": PUT},
        {"new": ("link", "a"), "a": DELETE},
    ],
    ids=["appends", "append", "no rows", "put", "delete and put", "rename"],
)
def test_headers_that_are_several_commits_behind_are_redone(
    tmp_path, start, rng, monkeypatch, last, log_bytes
):
    monkeypatch.setattr(log, "MAX_LOG_BYTES", log_bytes)
    before = applied(applied(START, BOTH), {"a": APPEND, "c": APPEND})
    with Disk(tmp_path, start) as disk, closing(Folder(tmp_path)) as folder:
        commit(folder, **BOTH)
        commit(folder, a=APPEND, c=APPEND)
        del disk.history[:-1]
        files = commit(folder, **last)
        history = disk.history.copy()
    allowed = described(before), described(applied(before, last))
    for state in history:  # Each loses all that is not synced, or only what is not the log's.
        own = state.applied(state.unsynced).names[log.LOG_FILE]
        for kept in {(), tuple(each for each in state.unsynced if each[0] == own)}:
            assert recover(tmp_path, state.applied(kept))[0] in allowed
    assert recover(tmp_path, history[-1].applied(()))[0] == allowed[1]
    for name, file in files.items():
        assert log.fingerprint(tmp_path / f"{name}.npy") == (file and file.seal.version)


def test_two_appends_take_three_syncs_and_closing_leaves_whole_files(tmp_path, start):
    with Disk(tmp_path, start) as disk, closing(Folder(tmp_path)) as folder:
        disk.calls.clear()
        commit(folder, **BOTH)
        assert sum("sync" in call for call in disk.calls) == 3
        assert MORE[1].tobytes() not in (tmp_path / log.LOG_FILE).read_bytes()
    assert recover(tmp_path, disk.state.applied(()))[1] == described(applied(START, BOTH))


@pytest.mark.parametrize(("writes", "count"), [({"a": APPEND, "b": PUT}, 5), (BOTH, 3)])
def test_the_simulator_notices_each_sync_that_a_commit_leaves_out(
    tmp_path, start, rng, writes, count
):
    before, after = described(START), described(applied(START, writes))

    def is_safe_without(skipped):
        with Disk(tmp_path, start) as disk, closing(Folder(tmp_path)) as folder:
            del disk.history[:-1]
            syncs = iter(range(99))
            disk._patch.setattr("os.fsync", lambda fd: next(syncs) == skipped or disk._fsync(fd))
            commit(folder, **writes)
            history = disk.history.copy()
        try:
            lost = history[-1].after_power_loss(rng, 0)
            return all(recover(tmp_path, state)[0] == after for state in lost) and all(
                recover(tmp_path, state)[0] in (before, after)
                for state in crashes(history, rng, 0, set())
            )
        except (ValueError, EOFError, FailedPreconditionError):
            return False

    assert not any(map(is_safe_without, range(count)))


def test_a_log_that_starts_anew_keeps_a_commit_under_way(tmp_path, start, rng, monkeypatch):
    monkeypatch.setattr(log, "MAX_LOG_BYTES", 0)
    writes, other = {"a": DELETE, "b": DELETE}, {"c": DELETE}
    with Disk(tmp_path, start) as disk, closing(Folder(tmp_path)) as folder:

        def between_the_steps(call):
            if call == "remove" and not (tmp_path / "a.npy").exists():
                disk.before_call = lambda call: None
                commit(folder, **other)

        disk.before_call = between_the_steps
        commit(folder, **writes)
    allowed = [described(applied(START, done)) for done in ({}, writes, writes | other)]
    for crashed in crashes(disk.history, rng, 0, set()):
        assert recover(tmp_path, crashed)[0] in allowed


def decided(path, start, writes):
    """Lays out the folder as it is when a commit is in the log, and in no file."""
    for state in history_of(path, start, writes):
        if state.files()[log.LOG_FILE][0].count(b"\n") == 2:
            return Disk(path, state)
    raise AssertionError


@pytest.mark.parametrize("name", COMMITS["mixed"])
def test_recovery_leaves_alone_a_file_that_a_user_replaced(tmp_path, start, name):
    decided(tmp_path, start, COMMITS["mixed"])
    mine = np.ones((500, 3))
    np.save(tmp_path / f"{name}.npy", mine)
    expected = described(applied(START, COMMITS["mixed"]) | {name: mine})
    assert recover(tmp_path, State.of(tmp_path))[0] == expected


def test_recovery_leaves_alone_a_file_that_a_user_put_back(tmp_path, start, rng):
    for writes in ({"a": DELETE}, {"a": APPEND}, {"a": PUT}, COMMITS["mixed"]):
        for state in history_of(tmp_path, start, writes)[-1].after_power_loss(rng, 0):
            Disk(tmp_path, state)
            (tmp_path / "a.npy").write_bytes(start.files()["a.npy"][0])
            assert recover(tmp_path, State.of(tmp_path))[0]["a"] == described(START)["a"]


def test_recovery_takes_no_other_bytes_for_the_rows_of_an_append(tmp_path, start):
    history_of(tmp_path, start, BOTH)
    (tmp_path / "a.npy").write_bytes(start.files()["a.npy"][0] + bytes(MORE.nbytes))
    assert recover(tmp_path, State.of(tmp_path))[0]["a"] == described(START)["a"]


def test_a_copy_of_a_crashed_folder_recovers(tmp_path, start, tmp_path_factory):
    decided(tmp_path, start, COMMITS["mixed"])
    copy = shutil.copytree(tmp_path, tmp_path_factory.mktemp("copy") / "data")
    Folder(copy).close()
    assert numpy_sees(copy) == described(applied(START, COMMITS["mixed"]))


def test_a_damaged_byte_in_the_log_is_reported_or_changes_nothing(tmp_path, start, caplog):
    files = history_of(tmp_path, start, COMMITS["two appends"])[-1].files()
    expected, text = numpy_sees(tmp_path), files[log.LOG_FILE][0]
    for at in range(len(text)):
        (tmp_path / log.LOG_FILE).write_bytes(text[:at] + bytes([text[at] ^ 1]) + text[at + 1 :])
        caplog.clear()
        assert replica_sees(tmp_path) == expected
        assert "damaged line" in caplog.text or at == len(text) - 1


@pytest.mark.parametrize("failures", [1, math.inf])
@pytest.mark.parametrize("kind", COMMITS)
def test_a_full_disk_at_any_operation_leaves_all_or_none(tmp_path, start, kind, failures):
    before, after = described(START), described(applied(START, COMMITS[kind]))
    outcomes = set()
    for number in range(99):
        with Disk(tmp_path, start) as disk, closing(Folder(tmp_path)) as folder:
            disk.fail_from, disk.failures = len(disk.calls) + number, failures
            try:
                commit(folder, **COMMITS[kind])
                outcome, allowed = "done", [after]
            except InDoubtError:
                outcome, allowed = "in doubt", [before, after]
            except ResourceExhaustedError as error:
                outcome, allowed = error.reason, [before]
                assert numpy_sees(tmp_path) == replica_sees(tmp_path) == before
            if len(disk.calls) <= disk.fail_from:
                disk.failures = 0
                break
            outcomes.add(outcome)
            failed, disk.failures = disk.state, 0
            # With room again, the folder goes on from one or the other.
            name = next(iter(COMMITS[kind]))
            commit(folder, **{name: DELETE})
        rest = [{n: tensor for n, tensor in each.items() if n != name} for each in allowed]
        assert recover(tmp_path, disk.state.applied(()))[0] in rest
        for state in (failed, failed.applied(())):
            assert recover(tmp_path, state)[0] in allowed
    assert {"in doubt", "done"} <= outcomes
    # A removal tries again, and a lone one needs no log.
    assert "DISK_FULL" in outcomes or kind == "delete" or (kind, failures) == ("two deletes", 1)


def test_a_server_starts_and_deletes_on_a_full_disk(tmp_path, start):
    with Disk(tmp_path, start) as disk:
        disk.failures, disk.may_fail = math.inf, lambda call: call in ("create", "write")
        with closing(Folder(tmp_path)) as folder:
            commit(folder, a=DELETE)
            with pytest.raises(ResourceExhaustedError, match=r"no room for b\.npy"):
                commit(folder, b=APPEND)
            disk.failures = 0
            commit(folder, b=APPEND)
    assert numpy_sees(tmp_path) == described(applied(START, {"a": DELETE, "b": APPEND}))


def test_a_removal_that_has_to_empty_the_log_leaves_all_or_none(tmp_path, start, rng, monkeypatch):
    monkeypatch.setattr(log, "MAX_LOG_BYTES", 600)  # Past one commit, but within the next.
    before, writes = applied(START, BOTH), {"a": DELETE, "c": DELETE}
    with Disk(tmp_path, start) as disk, closing(Folder(tmp_path)) as folder:
        commit(folder, **BOTH)
        del disk.history[:-1]
        disk.failures, disk.may_fail = math.inf, lambda call: call == "create"
        commit(folder, **writes)
    assert "truncate" in disk.calls
    allowed = described(before), described(applied(before, writes))
    for crashed in crashes(disk.history, rng, 0, set()):
        assert recover(tmp_path, crashed)[0] in allowed
    assert recover(tmp_path, disk.state.applied(()))[0] == allowed[1]


def test_a_slow_commit_holds_up_no_other(tmp_path, start):
    begun, go_on = threading.Event(), threading.Event()

    def slow_rows():
        begun.set()
        assert go_on.wait(60)
        yield MORE

    with closing(Folder(tmp_path)) as folder, ThreadPoolExecutor(1) as pool:
        file = commit(folder, a=("put", ROWS))["a"]
        slow = pool.submit(folder.commit, [extension("a", file, len(MORE), slow_rows())])
        assert begun.wait(60)
        commit(folder, b=APPEND, c=PUT)
        go_on.set()
        slow.result()
    assert numpy_sees(tmp_path) == described(applied(START, {"a": APPEND, "b": APPEND, "c": PUT}))


def test_an_append_writes_and_reads_only_its_own_rows(tmp_path, monkeypatch):
    with closing(Folder(tmp_path)) as folder:
        file = commit(folder, a=("put", np.zeros((100_000, 3))))["a"]
        sizes = []

        def counted(call, *arguments):
            result = call(*arguments)
            sizes.append(result if isinstance(result, int) else len(result))
            return result

        for name in ("pwrite", "pread", "preadv"):
            monkeypatch.setattr(os, name, functools.partial(counted, getattr(os, name)))
        folder.commit([extension("a", file, len(MORE), [MORE])])
    assert MORE.nbytes < sum(sizes) < MORE.nbytes + 2048
    monkeypatch.undo()
    assert replica_sees(tmp_path)["a"][1] == (100_025, 3)


def test_removing_the_lock_file_starts_no_second_writer(tmp_path):
    with closing(Folder(tmp_path)):
        (tmp_path / ".tensorwire.lock").unlink()
        with pytest.raises(StartupError, match="another server writes"):
            Folder(tmp_path)
    Folder(tmp_path).close()


def test_a_writer_on_another_nfs_client_and_this_one_keep_each_other_out(tmp_path):
    """Of its two locks, only that of the file reaches this machine."""

    def lock_as_it_does():
        file = (tmp_path / ".tensorwire.lock").open("a")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise
        return file

    with lock_as_it_does(), pytest.raises(StartupError, match="another server writes"):
        Folder(tmp_path)
    with closing(Folder(tmp_path)) as folder:
        with pytest.raises(BlockingIOError):
            lock_as_it_does()
        (tmp_path / ".tensorwire.lock").unlink()
        commit(folder, a=PUT)
        with pytest.raises(BlockingIOError):
            lock_as_it_does()
        (tmp_path / ".tensorwire.lock").unlink()
        with lock_as_it_does(), pytest.raises(FailedPreconditionError, match="lost its lock"):
            commit(folder, a=PUT)
        with pytest.raises(FailedPreconditionError, match="lost its lock"):
            commit(folder, a=PUT)
