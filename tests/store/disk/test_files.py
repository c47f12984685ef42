"""Checksums, versions, and reading some of a file's rows."""

import os
import shutil
from contextlib import closing

import numpy as np
import pytest

from tensorwire import FailedPreconditionError
from tensorwire_server.store.disk import npy
from tensorwire_server.store.disk.files import Role, TensorFile
from tensorwire_server.store.disk.folder import Folder
from tests.store.disk.harness import commit, loaded
from tests.store.harness import assert_same, refused

ROWS = np.arange(24, dtype=np.int16).reshape(12, 2)


@pytest.fixture
def folder(tmp_path):
    with closing(Folder(tmp_path)) as folder:
        yield folder


def read(path):
    return loaded(TensorFile.open(path, Role.WRITER))


@pytest.mark.parametrize("every_value", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("origin", ["put", "append", "append to format 1"])
def test_any_single_damaged_byte_is_reported(folder, origin, every_value):
    path = folder.path / "t.npy"
    if origin == "append to format 1":
        np.save(path, ROWS[:5])
    else:
        commit(folder, t=("put", ROWS if origin == "put" else ROWS[:5]))
    if origin != "put":
        commit(folder, t=("append", ROWS[5:]))
    assert_same(read(path), ROWS)
    with path.open("r+b", buffering=0) as file:
        for at, good in enumerate(file.read()):
            # Flipped bits, what means something in a header, and each length that ends inside one.
            likely = {*(good ^ 1 << bit for bit in range(8)), *b"\0\n #}1"}
            for bad in set(range(256) if every_value or at == 8 else likely) - {good}:
                os.pwrite(file.fileno(), bytes([bad]), at)
                with refused(FailedPreconditionError, r"t\.npy", "DAMAGED_FILE"):
                    read(path)
            os.pwrite(file.fileno(), bytes([good]), at)


def test_a_users_elements_are_not_taken_for_a_seal(folder):
    commit(folder, t=("put", ROWS))
    sealed = np.fromfile(folder.path / "t.npy", np.uint8)
    np.save(folder.path / "bytes.npy", sealed)
    assert_same(read(folder.path / "bytes.npy"), sealed)


@pytest.mark.parametrize("shape", [(), (0,), (5,), (0, 3), (3, 0), (1,) * 32, (0, *[10] * 17)])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16"])
def test_numpy_reads_what_the_store_writes(folder, shape, dtype):
    array = np.ones(shape, dtype)
    file = commit(folder, t=("put", array))["t"]
    assert file.layout.offset in range(64, 513, 64)
    assert_same(np.load(file.path), array)
    assert_same(read(file.path), array)


def test_a_file_with_no_seal_has_a_version_of_its_contents(tmp_path):
    def version(array):
        np.save(tmp_path / "t.npy", array)
        file = TensorFile.open(tmp_path / "t.npy", Role.READER)
        again = TensorFile.open(shutil.copy(file.path, tmp_path / "copy.npy"), Role.READER)
        file.load()
        loaded(again)
        assert file.seal == again.seal
        return file.seal.version

    alike = [ROWS, ROWS.view(np.uint16), ROWS.reshape(2, 12), ROWS.reshape(2, 12).T, ROWS[::-1]]
    assert len(set(map(version, alike))) == len(alike)


@pytest.mark.parametrize("layout", ["sealed", "big-endian", "fortran", "bool"])
@pytest.mark.parametrize("width", [0, 1, 300])
def test_any_rows_can_be_read(folder, rng, layout, width):
    array = rng.integers(0, 2 if layout == "bool" else 999, (3000, width))
    array = array.astype({"bool": bool, "big-endian": ">i4"}.get(layout, np.float32))
    if layout == "sealed":
        commit(folder, t=("put", array))
    else:
        np.save(folder.path / "t.npy", np.asfortranarray(array) if layout == "fortran" else array)
    file = TensorFile.open(folder.path / "t.npy", Role.WRITER)
    file.load()
    assert_same(file.read(range(7, 2999)), array[7:2999])
    assert_same(np.concatenate(list(file.blocks())), array)
    many = 10 if layout == "fortran" else 600
    for rows in ([], [2999, 0, 0], rng.integers(0, 3000, many), rng.integers(40, 60, many)):
        assert_same(file.take(np.int64(rows)), array[np.int64(rows)])


def test_close_rows_of_a_column_major_file_are_read_together(folder, rng, monkeypatch):
    """A join lists its queries by number, and a row by itself takes a read for each feature."""
    np.save(folder.path / "t.npy", array := np.asfortranarray(rng.random((500, 8))))
    file, reads, read_bytes = (
        TensorFile.open(folder.path / "t.npy", Role.WRITER),
        [],
        npy.read_bytes,
    )
    file.load()
    monkeypatch.setattr(npy, "read_bytes", lambda *given: reads.append(read_bytes(*given)))
    assert_same(file.take(np.arange(0, 500, 2)), array[::2])
    assert len(reads) == 8


def test_rows_that_are_not_cached_are_read_all_the_same(folder, rng):
    array, rows = rng.random((4000, 128)), rng.integers(0, 4000, 50)
    file = commit(folder, t=("put", array))["t"]
    with file.path.open("rb") as raw:
        os.posix_fadvise(raw.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert_same(file.take(rows), array[rows])


def test_damage_after_loading_is_found_by_whole_reads(folder):
    file = commit(folder, t=("put", np.zeros((3000, 300))))["t"]
    status = file.path.stat()
    with file.path.open("r+b") as raw:
        os.pwrite(raw.fileno(), b"\x55", file.layout.offset)
    os.utime(file.path, ns=(status.st_atime_ns, status.st_mtime_ns))  # As a failing disk would.
    for whole in (file.read, lambda: list(file.blocks())):
        with refused(FailedPreconditionError, "do not match their checksum", "DAMAGED_FILE"):
            whole()


def test_scattered_rows_are_read_by_a_python_that_lacks_rwf_nowait(tmp_path, monkeypatch):
    monkeypatch.delattr("os.RWF_NOWAIT", raising=False)
    table, rows = np.arange(100_000).reshape(-1, 10), np.arange(0, 10_000, 1000)
    np.save(tmp_path / "t.npy", table)
    taken = TensorFile.open(tmp_path / "t.npy", Role.READER).take(rows)
    np.testing.assert_array_equal(taken, table[rows])
