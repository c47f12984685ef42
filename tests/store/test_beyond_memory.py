"""Persistent matrices whose rows stay in their files."""

import os
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import tensorwire
from tensorwire import FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError
from tensorwire.v1 import store_pb2, store_pb2_grpc
from tensorwire_server.store.disk.folder import Folder
from tests.ops.search import test_bits
from tests.store.disk.harness import commit, described, numpy_sees
from tests.store.harness import MIB, assert_same, contents, names, refused, serving
from tests.support.servers import eventually

LIMIT = 20 * MIB
FLAG = f"--memory-limit={LIMIT}"
# Rows of 1 KiB, and three times the budget.
LARGE = np.arange(3 * LIMIT // 4, dtype=np.int32).reshape(-1, 256)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("beyond")
    np.save(folder / "a-fits-alone.npy", LARGE[: 11 * 1024])
    np.save(folder / "b-vector.npy", LARGE[: 2 * 1024].ravel())
    np.save(folder / "fortran.npy", np.asfortranarray(LARGE[: 21 * 1024]))
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with serving("--data-dir", folder, FLAG) as client:
        client.idle = client.server.resident_bytes()
        yield client


def test_matrices_make_way_at_start(client):
    assert client.info().memory_used == 2 * MIB
    assert "'a-fits-alone' does not fit in memory" in client.server.log
    assert_same(client.get("a-fits-alone"), LARGE[: 11 * 1024])
    client.append("fortran", LARGE[21 * 1024 : 22 * 1024])
    assert_same(client.get("fortran"), LARGE[: 22 * 1024])


def test_put_append_and_get_pass_through_memory(client, folder):
    used = client.info().memory_used
    client.put("t", LARGE[:-5], persistent=True)
    client.append("t", LARGE[-5:].astype(np.float64))
    assert_same(client.get("t"), LARGE)
    indices = np.int64([[len(LARGE) - 1, 0], [7, 7]])
    assert_same(client.get("t", indices=indices), LARGE[indices])
    assert_same(client.take("t", indices), LARGE[indices])
    client.put("copy", "t", persistent=True)
    client.append("copy", "t")
    stored = client.append("copy", LARGE[: 12 * 1024].astype(np.int64))  # Too large an upload.
    assert client.info().memory_used == used
    # What the allocator may keep, and the chunks in flight. One of these tensors is 60 MiB.
    assert client.server.peak_resident_bytes() < client.idle + (32 + 8) * MIB
    assert_same(np.load(folder / "copy.npy"), np.vstack([LARGE, LARGE, LARGE[: 12 * 1024]]))
    with serving("--data-dir", folder, "--read-only", FLAG) as replica:
        assert replica.stat("copy") == stored
        assert_same(replica.get("copy", indices=[len(LARGE) + 3]), LARGE[[3]])
    client.delete("copy")


def test_an_append_that_outgrows_memory_moves_the_rows_out(client):
    used, step = client.info().memory_used, 1024
    for start in range(0, 22 * step, step):
        client.append("grows", LARGE[start : start + step], persistent=True)
        if start == 3 * step:
            assert client.info().memory_used > used + 3 * MIB
    assert client.info().memory_used == used
    assert_same(client.get("grows"), LARGE[: 22 * step])


def test_a_value_that_does_not_fit_the_files_type_names_its_step(client, folder):
    modified = (folder / "a-fits-alone.npy").stat().st_mtime_ns
    p = client.pipeline()
    p.stat("b-vector")
    p.append("a-fits-alone", np.full((1, 256), 0.5))
    with pytest.raises(InvalidArgumentError, match=r"step 1 \(append\): values must"):
        p.run()
    assert (folder / "a-fits-alone.npy").stat().st_mtime_ns == modified


def test_what_needs_the_rows_in_memory_is_refused(client, folder):
    before = client.put("t", LARGE, persistent=True)
    for call in (
        lambda: client.transpose("t"),
        lambda: client.put("t", "t", persistent=False),
        lambda: client.put("cube", LARGE[None], persistent=True),
    ):
        with refused(ResourceExhaustedError, "limit is 20,971,520"):
            call()
    with refused(InvalidArgumentError, "0.5"):
        client.append("t", np.vstack([LARGE[:3000], np.full((1, 256), 0.5)]))
    assert client.stat("t") == before
    assert (folder / "t.npy").stat().st_size == 192 + LARGE.nbytes
    assert not list(folder.glob("*.tmp"))


def test_a_download_outlives_its_file_and_holds_up_no_write(client):
    client.put("t", LARGE, persistent=True)
    with client.server.channel() as channel:
        request = store_pb2.GetRequest(header={"name": "t"})
        download = store_pb2_grpc.StoreServiceStub(channel).Get(iter([request]))
        next(download)
        client.delete("t")
        assert b"".join(message.chunk.data for message in download) == LARGE.tobytes()
    eventually(lambda: not [path for path in open_files(client) if "t.npy" in path])


def open_files(client):
    """Also those that are deleted, whose disk space they keep."""
    fds = Path(f"/proc/{client.server.process.pid}/fd")
    return [os.path.realpath(fd) for fd in fds.iterdir()]


@pytest.mark.parametrize("change", ["truncated", "saved over"])
def test_no_change_to_a_file_harms_the_server(client, folder, change):
    client.put("t", LARGE[: 21 * 1024], persistent=True)
    if change == "truncated":
        os.truncate(folder / "t.npy", 1000)
    else:
        np.save(folder / "t.npy", -LARGE[: 22 * 1024])
    for call in (
        lambda: client.get("t"),
        lambda: client.get("t", indices=[20_000, 5]),
        lambda: client.append("t", LARGE[:1]),
    ):
        with refused(FailedPreconditionError, r"t\.npy", "DAMAGED_FILE"):
            call()
    client.delete("t")


def test_damage_is_found_at_start_though_the_rows_stay_in_the_file(tmp_path):
    with closing(Folder(tmp_path)) as folder:
        commit(folder, t=("put", LARGE[: 21 * 1024]))
    with (tmp_path / "t.npy").open("r+b") as file:
        os.pwrite(file.fileno(), b"\xff", 13 * MIB)
    files = contents(tmp_path)
    with serving("--data-dir", tmp_path, FLAG) as client:
        with refused(FailedPreconditionError, "do not match their checksum", "DAMAGED_FILE"):
            client.stat("t")
        assert contents(tmp_path) == files


@pytest.mark.slow
def test_a_checkpoint_of_several_tables_keeps_in_files_what_does_not_fit(tmp_path):
    """Memory has room for any one copy, and not for all three."""
    table = LARGE[: 12 * 1024]
    with serving("--data-dir", tmp_path, "--memory-limit=64MiB") as client:
        p = client.pipeline()
        for name in "abc":
            client.put(name, table, persistent=False)
            p.put(f"saved-{name}", name, persistent=True)
        p.run()
        assert client.info().memory_used == 4 * table.nbytes
        for name in "abc":
            assert_same(client.get(f"saved-{name}"), table)


def test_random_transactions_in_and_out_of_memory_agree_everywhere(tmp_path, rng):
    """With a model of them, on the writer, on a replica that follows it, and in the files."""
    model, refusals, flags = {}, 0, ("--data-dir", tmp_path, "--memory-limit=28MiB")
    with (
        serving(*flags) as writer,
        serving(*flags, "--read-only", "--follow") as replica,
    ):
        for number in range(60):
            pipeline, after = writer.pipeline(), dict(model)
            for name in rng.choice(list("abc"), rng.integers(1, 4)).tolist():
                start, kind = rng.integers(1000), rng.choice(["put", "delete", *["append"] * 4])
                values = source = LARGE[start : start + int(2 ** rng.uniform(0, 12))]
                if small := [other for other in model if len(model[other]) < 15_000]:
                    source = str(rng.choice(small)) if rng.random() < 0.4 else values
                    values = model[source] if isinstance(source, str) else values
                old = after.pop(name, LARGE[:0])
                if kind == "delete":
                    pipeline.delete(name)
                else:
                    getattr(pipeline, kind)(name, source, persistent=True)
                    after[name] = np.vstack([old, values]) if kind == "append" else values
            try:
                pipeline.run()
                model = after
            except ResourceExhaustedError:
                refusals += 1
            if number % 6 == 5:
                eventually(lambda: replica.list_tensors() == writer.list_tensors())
                assert numpy_sees(tmp_path) == described(model)
                for client in (writer, replica):
                    assert described({n: client.get(n) for n in names(client)}) == described(model)
        assert refusals < 15
        for client in (writer, replica):
            assert "stay in its file" in client.server.log
            assert "Traceback" not in client.server.log
        for name in model:
            writer.delete(name)
        eventually(lambda: writer.info().memory_used == replica.info().memory_used == 0)


def test_packed_bits_are_searched_in_their_file(client, rng):
    few = test_bits.random_bits(rng, "u8", 40, 32)
    copies, used = rng.integers(40, size=LIMIT // 200), client.info().memory_used
    client.put("bits", few[copies], persistent=True)
    assert client.info().memory_used == used
    true = test_bits.differing(few[:2], few)[:, copies]
    for rows in (np.arange(len(copies)), np.arange(0, len(copies), 5000)):
        found, indices = client.knn(few[:2], "bits", 9, include=rows, **test_bits.BITS)
        assert_same(indices, rows[true[:, rows].argsort(kind="stable")[:, :9]])
        assert_same(found, np.take_along_axis(true, indices, 1))
    matches = client.radius_search(few[0], "bits", 0, **test_bits.BITS)
    assert_same(matches.indices, np.flatnonzero(copies == 0))
    client.delete("bits")


@pytest.mark.parametrize("write", ["put", "append"])
def test_an_embedded_client_stores_a_matrix_that_fits_in_memory_only_once(tmp_path, rng, write):
    matrix = rng.integers(0, 256, (4096, 4096), np.uint8)
    with tensorwire.embedded(backend="numpy", data_dir=tmp_path, memory_limit=32 * MIB) as client:
        getattr(client, write)("t", matrix)
        assert_same(client.get("t"), matrix)
