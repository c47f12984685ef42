"""Files that people put in the folder: in every layout, unsupported, damaged and too large."""

import io
import os
import pickle
import struct

import numpy as np
import pytest

from tensorwire import FailedPreconditionError, NotFoundError, ResourceExhaustedError
from tests.store.harness import MIB, assert_same, names, refused, serving

CUBE = np.arange(9 * 4 * 5, dtype=np.float32).reshape(9, 4, 5)
# More than one piece of reading, in an order that is not the result's.
LARGE = np.asfortranarray(np.arange(700 * 401, dtype=">i4").reshape(700, 401))


def saved(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def by_hand(text, length=None, data=b""):
    header = text.ljust((length or len(text) + 1) - 1).encode() + b"\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + data


def described(shape, descr="<f4"):
    return f"{{'descr':{descr!r},'fortran_order':False,'shape':{shape}}}"


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


# Each file, and the tensor that it holds.
GOOD = {
    "plain": (saved(CUBE), CUBE),
    "fortran": (saved(np.asfortranarray(CUBE)), CUBE),
    "big-endian": (saved(CUBE.astype(">f8")), CUBE.astype(np.float64)),
    "large": (saved(LARGE), LARGE),
    "version-2": (saved(CUBE, (2, 0)), CUBE),
    "version-3": (saved(CUBE, (3, 0)), CUBE),
    "unpadded": (by_hand(described((9, 4, 5)), data=CUBE.tobytes()), CUBE),
    "page-padded": (by_hand(described((9, 4, 5)), 16384 - 10, CUBE.tobytes()), CUBE),
    "python-2": (by_hand(described("(9L, 4L, 5L)"), 70, CUBE.tobytes()), CUBE),
    "trailing": (saved(CUBE) + b"\xff" * 999, CUBE),
    "odd-bools": (by_hand(described((3,), "|b1"), 118, b"\x00\x02\xff"), np.bool_([0, 1, 1])),
    "no-rows": (saved(CUBE[:0]), CUBE[:0]),
    "dotted.name.npy": (saved(CUBE), CUBE),
}
# Each file, and what is said of it.
BAD = {
    "empty": (b"", "no valid .npy header"),
    "text": (b"1,2,3\n" * 40, "no valid .npy header"),
    "half-header": (saved(CUBE)[:40], "no valid .npy header"),
    "version-9": (b"\x93NUMPY\x09\x00" + saved(CUBE)[8:], "no valid .npy header"),
    "endless-header": (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{", "no valid .npy header"),
    "nested": (by_hand("(" * 9000), "no valid .npy header"),
    "overflowing": (by_hand(described((0, 2**62, 2**62))), "no valid .npy header"),
    "short": (saved(CUBE)[:-1], "cut short: it has 847 bytes, and needs 848"),
    "boastful": (by_hand(described((2**50,))), "cut short"),
    "negative": (by_hand(described((-1, 2))), r"unsupported shape \(-1, 2\)"),
    "deep": (by_hand(described((1,) * 33), data=b"1234"), "unsupported shape"),
    "complex": (saved(CUBE.astype(np.complex64)), "unsupported type complex64"),
    "words": (saved(np.array(["a"])), "unsupported type <U1"),
    "records": (saved(np.zeros(2, [("a", "f4")])), "unsupported type"),
}
IGNORED = ["my file.npy", "_x.npy", "upper.NPY", "bundle.npz", "two\nlines.npy"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dropped") / "data"
    folder.mkdir()
    for name, (data, _) in (GOOD | BAD).items():
        (folder / f"{name}.npy").write_bytes(data)
    for name in IGNORED:
        (folder / name).write_bytes(saved(CUBE))
    for name in ("replaced", "removed", "demoted"):
        (folder / f"{name}.npy").write_bytes(b"damaged")
    trap = Trap(folder.parent / "unpickled")
    np.save(folder / "objects.npy", np.array([trap]))
    (folder / "pickle.npy").write_bytes(pickle.dumps(trap))
    np.save(folder / "huge.npy", np.zeros(17 * MIB, np.uint8))
    for name, link in (("symbolic", os.symlink), ("hard", os.link)):
        np.save(folder.parent / f"{name}.npy", CUBE)
        link(folder.parent / f"{name}.npy", folder / f"{name}.npy")
    (folder / "dangling.npy").symlink_to("nowhere")
    (folder / "folder.npy").mkdir()
    os.mkfifo(folder / "pipe.npy")
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with serving("--data-dir", folder, "--memory-limit=16MiB") as client:
        yield client


@pytest.mark.parametrize("name", GOOD)
def test_any_layout_loads_and_grows(client, folder, name):
    path, (data, array) = folder / f"{name}.npy", GOOD[name]
    assert_same(client.get(name), array)
    assert path.read_bytes() == data
    inodes = []
    for _ in range(2):
        more = np.ones((1, *array.shape[1:]), array.dtype)
        client.append(name, more)
        array = np.concatenate([array, more])
        np.testing.assert_array_equal(np.load(path), array, strict=True)
        assert len(path.read_bytes().partition(b" \n")[2]) == array.nbytes
        inodes.append(path.stat().st_ino)
    assert inodes[0] == inodes[1]  # It is written anew at most once.


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_reported_and_left_alone(client, folder, name):
    data, text = BAD[name]
    assert f"'{name}' is not loaded" in client.server.log
    assert name not in names(client)
    for call in (
        lambda: client.get(name),
        lambda: client.knn([1.0], name, 1),
        lambda: client.append(name, CUBE),
        lambda: client.set_rows(name, [0], [1]),
        lambda: client.put(name, CUBE, if_version=""),
    ):
        with refused(FailedPreconditionError, rf"{name}\.npy .*{text}", "DAMAGED_FILE"):
            call()
    assert (folder / f"{name}.npy").read_bytes() == data


def test_nothing_is_unpickled(client, folder):
    for name, text in (("objects", "unsupported type object"), ("pickle", "no valid")):
        with refused(FailedPreconditionError, text, "DAMAGED_FILE"):
            client.get(name)
    assert not (folder.parent / "unpickled").exists()


@pytest.mark.parametrize("name", ["dangling", "folder", "pipe"])
def test_only_regular_files_are_read(client, name):
    with refused(FailedPreconditionError, "not a regular file", "DAMAGED_FILE"):
        client.get(name)


def test_other_file_names_are_reported(client, folder):
    for name in IGNORED:
        assert f"ignoring {name!r}" in client.server.log
        assert (folder / name).read_bytes() == saved(CUBE)


def test_a_file_past_the_budget_is_reported_and_left_alone(client, folder):
    assert "'huge' is not loaded" in client.server.log
    for call in (lambda: client.get("huge"), lambda: client.append("huge", [1])):
        with refused(ResourceExhaustedError, "needs 17,825,792 bytes.*limit is 16,777,216"):
            call()
    assert np.load(folder / "huge.npy").shape == (17 * MIB,)


def test_put_and_delete_settle_a_damaged_file(client, folder):
    assert client.put("replaced", CUBE).persistent
    assert_same(np.load(folder / "replaced.npy"), CUBE)
    client.put("demoted", CUBE, persistent=False)
    client.delete("removed")
    assert not (folder / "demoted.npy").exists()
    assert not (folder / "removed.npy").exists()
    with refused(NotFoundError, "'removed'"):
        client.get("removed")


@pytest.mark.parametrize("name", ["symbolic", "hard"])
def test_an_append_leaves_a_linked_file_alone(client, folder, name):
    client.append(name, CUBE)
    assert_same(np.load(folder / f"{name}.npy"), np.vstack([CUBE, CUBE]))
    assert_same(np.load(folder.parent / f"{name}.npy"), CUBE)


def test_an_append_leaves_a_file_that_was_saved_over_alone(client, folder):
    client.put("t", CUBE, persistent=True)
    np.save(folder / "t.npy", CUBE[:2])
    with refused(FailedPreconditionError, "changed by another program", "DAMAGED_FILE"):
        client.append("t", CUBE)
    assert_same(np.load(folder / "t.npy"), CUBE[:2])
    assert_same(client.get("t"), CUBE)
