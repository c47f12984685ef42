"""A write that is killed, or meets a failing disk, at any of its steps."""

import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from tensorwire import (
    FailedPreconditionError,
    ResourceExhaustedError,
    TensorwireError,
    UnavailableError,
)
from tests.store.disk.harness import described, numpy_sees, replica_sees
from tests.store.harness import MIB, OnFaultyDisk, assert_same, contents, names, refused, serving
from tests.support.servers import eventually

START = np.arange(600.0).reshape(200, 3)
MORE = -START[:150]
# Each write, and what it makes of START.
WRITES = {
    "put": (lambda client: client.put("t", MORE), MORE),
    "append": (lambda client: client.append("t", MORE), np.vstack([START, MORE])),
    "delete": (lambda client: client.delete("t"), None),
}


def held(client, name):
    return client.get(name).tobytes() if name in names(client) else None


def random_write(rng, kind, state):
    """A write to a name that holds ``state``, and the bytes that it leaves there."""
    values = rng.random((rng.integers(1, 3000), 128))  # Up to three pieces.
    if kind == "put":
        return lambda client, name: client.put(name, values, persistent=True), values.tobytes()
    if kind == "append":
        return lambda client, name: client.append(name, values), state + values.tobytes()
    return lambda client, name: client.delete(name), None


@pytest.mark.parametrize("points", [4, pytest.param(50, marks=pytest.mark.slow)])
def test_kill_9_loses_and_tears_nothing(tmp_path, points):
    rng = np.random.default_rng(9)
    allowed = {name: [None] for name in ("a", "b", "twin")}
    struck, outcomes = set(), set()
    for point in range(points + 1):
        with OnFaultyDisk(tmp_path) as server, server.client(timeout=60) as client:
            state = {name: held(client, name) for name in allowed}
            for name in allowed:
                assert state[name] in allowed[name], f"{name} after point {point - 1}"
                outcomes.add((len(allowed[name]), allowed[name].index(state[name])))
            files = {path.stem: np.load(path).tobytes() for path in server.data.glob("*.npy")}
            assert files == {name: data for name, data in state.items() if data is not None}
            assert not list(server.data.glob("*.tmp"))
            if point == points:
                break

            name = rng.choice(["a", "b"])
            write, state[name] = random_write(rng, "append" if state[name] else "put", state[name])
            write(client, name)
            kind = ("append", "put", "append", "delete")[point % 4]
            write, after = random_write(rng, kind, state[name])
            # The same write to a twin tells how many steps there are to choose from.
            client.put("twin", name, persistent=True)
            server.cue()
            write(client, "twin")
            state["twin"], steps = after, server.steps
            server.cue("kill", rng.integers(len(steps)))
            with pytest.raises(UnavailableError):
                write(client, name)
            assert server.process.wait() == -signal.SIGKILL
            struck.add(server.steps[-1])
            allowed = {each: [data] for each, data in state.items()} | {name: [state[name], after]}
    if points == 50:
        assert {"in the middle", "write header", "sync file", "sync folder"} <= struck
        assert {(2, 0), (2, 1)} <= outcomes  # Writes were both undone and completed.


def commit_number(client, prefix, number):
    """One transaction with a step of each kind. Every name then tells ``number``."""
    pipeline = client.pipeline()
    pipeline.append(f"{prefix}.vectors", np.full((3, 200), number, np.float32), persistent=True)
    pipeline.append(f"{prefix}.ids", [number], persistent=True)
    pipeline.put(f"{prefix}.{number}", [number], persistent=True)
    pipeline.delete(f"{prefix}.{number - 1}")
    pipeline.run()


def commits_in(tensors, prefix):
    """How many `commit_number` has made, all of them whole."""
    own = {name.partition(".")[2]: t for name, t in tensors.items() if name[0] == prefix}
    count = len(own.get("ids", ()))
    if own:
        assert own.keys() == {"vectors", "ids", str(count - 1)}
        assert_same(own["ids"], np.arange(count))
        assert_same(own["vectors"].ravel(), np.arange(count, dtype=np.float32).repeat(600))
    return count


@pytest.mark.parametrize("kills", [1, pytest.param(10, marks=pytest.mark.slow)])
def test_kill_9_under_load_leaves_each_transaction_whole(tmp_path, rng, kills):
    acknowledged, recovered = dict.fromkeys("abc", 0), 0

    def keep_writing(client, prefix):
        with suppress(UnavailableError):
            while True:
                commit_number(client, prefix, acknowledged[prefix])
                acknowledged[prefix] += 1

    for kill in range(kills + 1):
        read_only = replica_sees(tmp_path)
        with ThreadPoolExecutor(3) as pool, serving("--data-dir", tmp_path) as client:
            tensors = {name: client.get(name) for name in names(client)}
            assert described(tensors) == read_only == numpy_sees(tmp_path)
            recovered += "finishing a commit" in client.server.log
            for prefix, count in acknowledged.items():
                acknowledged[prefix] = commits_in(tensors, prefix)
                assert acknowledged[prefix] - count in (0, 1)
            if kill < kills:
                enough = sum(acknowledged.values()) + rng.integers(5, 20)
                writers = [pool.submit(keep_writing, client, prefix) for prefix in acknowledged]
                eventually(lambda enough=enough: sum(acknowledged.values()) >= enough)
                # At once, if a commit is under way, since then there is most to lose.
                eventually(lambda: is_committing(tmp_path, kill_if_so=client.server))
                for writer in writers:
                    writer.result()
    assert recovered or kills == 1


def is_committing(folder, kill_if_so):
    log = (folder / ".tensorwire.log").read_bytes()
    if found := log.count(b'{"commit":') > log.count(b'{"done":'):
        kill_if_so.kill()
    return found


def test_a_full_disk_refuses_a_whole_transaction(client, server):
    commit_number(client, "a", 0)
    server.cue()
    commit_number(client, "a", 1)
    steps, before, files = server.steps, client.list_tensors(), contents(server.data)
    for number in (n for n in range(steps.index("write log") + 1) if steps[n] != "done"):
        server.cue("ENOSPC", number)
        with refused(ResourceExhaustedError, "No space left", "DISK_FULL"):
            commit_number(client, "a", 2)
        assert (client.list_tensors(), contents(server.data)) == (before, files)
    server.cue()
    commit_number(client, "a", 2)
    assert commits_in({name: client.get(name) for name in names(client)}, "a") == 3


@pytest.mark.parametrize("kind", WRITES)
def test_a_disk_that_fails_at_any_step_tears_nothing(client, server, kind):
    write, after = WRITES[kind]
    client.put("t", START, persistent=True)
    server.cue()
    write(client)
    steps = server.steps
    # The write is decided by its first line in the log, and durable before the second.
    decided, durable = (number for number, step in enumerate(steps) if step == "write log")
    for number in (n for n, step in enumerate(steps[:durable]) if step != "done"):
        if (kind, number) == ("delete", decided):
            continue  # It goes ahead without the log.
        server.cue()
        before, files = client.put("t", START, persistent=True), contents(server.data)
        server.cue("ENOSPC", number)
        with pytest.raises(TensorwireError, match=r"t\.npy.*No space left") as caught:
            write(client)
        server.cue()
        if number <= decided:
            assert (caught.type, caught.value.reason) == (ResourceExhaustedError, "DISK_FULL")
            assert (client.list_tensors(), contents(server.data)) == ([before], files)
            assert_same(client.get("t"), START)
            write(client)
            assert held(client, "t") == (None if after is None else after.tobytes())
        else:
            with refused(FailedPreconditionError, "may or may not", "DAMAGED_FILE"):
                client.append("t", MORE)
            for path in server.data.glob("t.npy"):
                assert any(np.array_equal(np.load(path), whole) for whole in (START, after))
            client.delete("t")
            assert not contents(server.data)


def test_other_disk_errors_are_named(client, server):
    server.cue("EIO", 0)
    with refused(FailedPreconditionError, r"put: cannot use t\.npy: Input/output error"):
        client.put("t", START, persistent=True)
    assert names(client) == []


@pytest.mark.skipif(sys.platform != "linux", reason="prlimit is Linux's")
def test_a_disk_that_the_kernel_calls_full_harms_nothing(tmp_path):
    with serving("--data-dir", tmp_path) as client:
        resource.prlimit(client.server.process.pid, resource.RLIMIT_FSIZE, (MIB, MIB))
        before, files = client.put("t", START, persistent=True), contents(tmp_path)
        for write in (client.put, client.append):
            with refused(ResourceExhaustedError, r"no room for t\.npy", "DISK_FULL"):
                write("t", np.ones((50_000, 3)))
        assert (client.list_tensors(), contents(tmp_path)) == ([before], files)
        client.append("t", MORE)
        assert_same(np.load(tmp_path / "t.npy"), np.vstack([START, MORE]))
