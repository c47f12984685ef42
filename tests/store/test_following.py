"""Replicas that follow a writer, and backups taken beside one."""

import functools
import itertools
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from tensorwire import FailedPreconditionError, NotFoundError, UnavailableError
from tensorwire_server.store.disk.folder import Folder
from tensorwire_server.store_command import main as store_command
from tests.store.disk.harness import commit
from tests.store.harness import MIB, assert_same, contents, names, refused, serving
from tests.support.servers import eventually
from tests.support.service import refused_start

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
FOLLOW = "--read-only", "--follow"


@pytest.fixture
def replica(server):
    with serving("--data-dir", server.data, *FOLLOW, "--memory-limit=24MiB") as replica:
        yield replica


def catch_up(replica, writer):
    eventually(lambda: replica.list_tensors() == [t for t in writer.list_tensors() if t.persistent])


def bytes_read(client):
    return psutil.Process(client.server.process.pid).io_counters().read_chars


def test_follow_needs_a_folder_to_read(tmp_path):
    for flags in (["--data-dir", tmp_path], ["--read-only"]):
        assert "--follow needs --read-only and --data-dir" in refused_start("--follow", *flags)


def test_a_replica_shows_each_kind_of_write_at_the_writers_version(client, replica):
    for write in (
        lambda: client.put("t", TABLE, persistent=True),
        lambda: client.append("t", TABLE),
        lambda: client.append("t", TABLE[:0]),
        lambda: client.put("t", 0.5),
    ):
        write()
        catch_up(replica, client)
        assert_same(replica.get("t"), client.get("t"))
    with refused(FailedPreconditionError, "read-only", "READ_ONLY"):
        replica.delete("t")
    client.put("t", TABLE, persistent=False)
    catch_up(replica, client)
    with refused(NotFoundError, "'t'"):
        replica.get("t")
    assert replica.info().memory_used == 0


def test_a_replica_reads_only_what_changed_and_keeps_what_fits(client, replica, server, rng):
    # The second does not fit the replica's memory.
    tensors = {"small": rng.random((8192, 128)), "large": rng.random((26 * 1024, 128))}
    for name, tensor in tensors.items():
        client.put(name, tensor, persistent=True)
    catch_up(replica, client)
    before = bytes_read(replica)
    for name, tensor in tensors.items():
        client.append(name, tensor[:2])
    catch_up(replica, client)
    assert bytes_read(replica) - before < MIB
    for name, tensor in tensors.items():
        assert_same(replica.get(name, indices=[len(tensor) + 1, 5]), tensor[[1, 5]])

    last = replica.list_tensors()
    client.put("vector", np.zeros(17 * MIB, np.uint8), persistent=True)
    client.delete("large")
    eventually(lambda: "'vector'" in replica.server.log and "needs 17,8" in replica.server.log)
    assert replica.list_tensors() == last
    assert_same(replica.get("large", indices=[7]), tensors["large"][[7]])
    client.delete("vector")
    catch_up(replica, client)


@pytest.mark.parametrize("name", ["old", "new"])
def test_a_replica_that_skips_a_delete_makes_room_for_the_next_put(client, replica, name):
    """Each vector takes over half of the replica's memory."""
    vector = np.zeros(13 * MIB, np.uint8)
    client.put("old", vector, persistent=True)
    catch_up(replica, client)
    process = psutil.Process(replica.server.process.pid)
    process.suspend()
    try:
        client.delete("old")
        client.put(name, vector + 1, persistent=True)
    finally:
        process.resume()
    catch_up(replica, client)
    assert replica.get(name, indices=[5]) == 1
    assert replica.info().memory_used == vector.nbytes


def test_a_replica_that_lost_a_file_is_unavailable_until_it_catches_up(tmp_path, rng):
    corpus, path = rng.random((20 * 1024, 128)), tmp_path / "t.npy"
    with closing(Folder(tmp_path)) as folder:
        commit(folder, t=("put", corpus))
        with serving("--data-dir", tmp_path, *FOLLOW, "--memory-limit=16MiB") as replica:
            with path.open("r+b") as file:  # On NFS it is enough that the writer replaces it.
                file.truncate(MIB)
            with pytest.raises(UnavailableError, match="catch up"):
                replica.get("t", indices=[20_000])
            commit(folder, t=("put", -corpus))
            eventually(lambda: answers(replica))
            assert_same(replica.get("t", indices=[20_000]), -corpus[[20_000]])


def answers(replica):
    try:
        return replica.get("t", indices=[0]) is not None
    except UnavailableError:
        return False


def test_a_replica_with_few_descriptors_loads_many_files(tmp_path):
    for number in range(200):
        np.save(tmp_path / f"{number}.npy", [number])
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_NOFILE, (128, 128))
    with serving("--data-dir", tmp_path, *FOLLOW, preexec_fn=limit) as replica:
        assert len(names(replica)) == 200
        assert_same(replica.get("99"), [99])


def test_a_replica_follows_through_restarts_of_the_writer(tmp_path):
    np.save(tmp_path / "t.npy", TABLE)
    with serving("--data-dir", tmp_path, *FOLLOW) as replica:
        saved = replica.stat("t")
        with closing(Folder(tmp_path)) as folder:
            commit(folder, t=("append", TABLE), gone=("put", TABLE))
            older = (tmp_path / "t.npy").read_bytes()
            commit(folder, t=("append", TABLE))
        eventually(lambda: replica.stat("t").shape == (12, 3))
        assert replica.stat("t").version != saved.version
        # An older copy is restored, and then grows another way.
        (tmp_path / "t.npy").write_bytes(older)
        (tmp_path / "gone.npy").unlink()
        with closing(Folder(tmp_path)) as folder:
            commit(folder, t=("append", np.vstack([-TABLE, -TABLE])))
        eventually(lambda: replica.stat("t").shape == (16, 3))
        assert names(replica) == ["t"]
        assert_same(replica.get("t"), np.vstack([TABLE, TABLE, -TABLE, -TABLE]))


@contextmanager
def busy_writer(path):
    """Commit n adds n to "log", and replaces "count" with the same. A later one replaces "echo"."""
    stop = threading.Event()

    def write():
        for n in itertools.takewhile(lambda n: not stop.wait(0.001), itertools.count(1)):
            commit(folder, log=("append", np.int64([n])), count=("put", np.arange(n + 1)))
            commit(folder, echo=("put", np.arange(n + 1)))

    with closing(Folder(path)) as folder, ThreadPoolExecutor(1) as pool:
        commit(folder, **dict.fromkeys(["log", "count", "echo"], ("put", np.int64([0]))))
        writing = pool.submit(write)
        try:
            yield
        finally:
            stop.set()
            writing.result()


def assert_existed(log, count, echo):
    assert_same(log, count)
    assert count.shape[0] - echo.shape[0] in (0, 1)


def test_a_replica_under_a_busy_writer_never_shows_half_a_commit(tmp_path):
    with busy_writer(tmp_path), serving("--data-dir", tmp_path, *FOLLOW) as replica:
        counts = set()

        def look():
            pipeline = replica.pipeline()
            log, count, echo = pipeline.run(*map(pipeline.get, ["log", "count", "echo"]))
            assert_existed(log, count, echo)
            counts.add(len(count))
            return len(counts) > 6

        eventually(look)


def run(*arguments):
    result = CliRunner().invoke(store_command, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


def test_a_backup_beside_a_busy_writer_is_a_state_that_existed(tmp_path):
    counts = set()
    with busy_writer(tmp_path / "data"):
        for number in itertools.takewhile(lambda _: len(counts) < 15, itertools.count()):
            copy = tmp_path / str(number)
            assert run("backup", tmp_path / "data", copy)[0] == 0
            assert run("verify", tmp_path / "data")[0] == 0
            state = [np.load(copy / f"{name}.npy") for name in ("log", "count", "echo")]
            assert_existed(*state)
            counts.add(len(state[0]))


def test_a_backup_restores_with_the_same_versions_and_damage_is_reported(tmp_path):
    data, copy = tmp_path / "data", tmp_path / "copy"
    with closing(Folder(data)) as folder:
        commit(folder, t=("put", TABLE), scalar=("put", np.array(0.5)), bad=("put", TABLE))
    np.save(data / "mine.npy", np.asfortranarray(TABLE.astype(">f8")))
    (data / "twin.npy").write_bytes((data / "t.npy").read_bytes())
    listing = "bad: ok\nmine: readable, with no checksum\nscalar: ok\nt: ok\ntwin: ok\n"
    assert run("verify", data) == (0, listing)

    (data / "bad.npy").write_bytes((data / "bad.npy").read_bytes()[:-1] + b"?")
    files = contents(data)
    for command in (["verify", data], ["backup", data, copy]):
        status, output = run(*command)
        assert (status, "bad: bad.npy is damaged" in output) == (1, True)
    assert run("verify", copy) == (0, "mine: ok\nscalar: ok\nt: ok\ntwin: ok\n")
    for target in (copy, data):
        assert run("backup", data, target) == (1, f"Error: {target} is not empty\n")
    assert contents(data) == files

    with serving("--data-dir", data) as original, serving("--data-dir", copy) as restored:
        assert restored.list_tensors() == original.list_tensors()
        for name in names(original):
            assert_same(restored.get(name), original.get(name))
        with refused(FailedPreconditionError, r"bad\.npy is damaged", "DAMAGED_FILE"):
            original.get("bad")
    assert contents(data) == files
