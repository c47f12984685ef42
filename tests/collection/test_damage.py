"""Damage to a collection is named, and never gets into an answer, a backup or a new file."""

import os
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import tensorwire
from tensorwire import FailedPreconditionError
from tensorwire_server.collection.batch import Batch
from tensorwire_server.store_command import main as store_command
from tests.store import harness
from tests.store.harness import MIB, refused

LOG, VECTORS = "docs@log.npy", "docs@vectors.npy"


def opened(folder, **settings):
    return tensorwire.embedded(data_dir=folder, backend="numpy", **settings)


@pytest.fixture(scope="module")
def moments(tmp_path_factory):
    """Two copies of one folder, whose collections have as many slots and other rows."""
    root = tmp_path_factory.mktemp("moments")
    with opened(root / "later") as client:
        docs = client.create_collection("docs", 1)
        docs.upsert(["a", "b"], [[1], [2]], fields={"text": ["first", "second"]})
        client.put("other", [1])
    shutil.copytree(root / "later", root / "earlier")
    with opened(root / "later") as client:
        (docs := client.collection("docs")).upsert(["a"], [[3]], fields={"text": ["third"]})
        docs.compact()
    return root


def flip_a_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def rot(path):
    """As a disk would do it, which leaves the file's time alone."""
    status = path.stat()
    flip_a_bit(path, -4)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def offsets_out_of_order(folder):
    """`numpy.save` writes no checksum, so only the offsets themselves can tell."""
    good, bad = np.int32([0, 6, 11]).tobytes(), np.int32([0, 1 << 30, 11]).tobytes()
    data = np.load(folder / LOG).tobytes()
    assert good in data
    np.save(folder / LOG, np.frombuffer(data.replace(good, bad), np.uint8))


def earlier(name):
    return lambda folder: shutil.copy(folder.with_name("earlier") / name, folder / name)


DAMAGE = [
    ("do not match their checksum", lambda folder: flip_a_bit(folder / LOG, -40)),
    ("do not match their checksum", lambda folder: flip_a_bit(folder / VECTORS, -1)),
    (f"has lost its file {LOG}", lambda folder: (folder / LOG).unlink()),
    (f"has lost its file {VECTORS}", lambda folder: (folder / VECTORS).unlink()),
    ("not from the same moment", earlier(LOG)),
    ("not from the same moment", earlier(VECTORS)),
    ("not from the same moment", lambda folder: np.save(folder / VECTORS, np.ones((9, 1)))),
    ("is not the log of a collection", lambda folder: np.save(folder / LOG, np.ones(99, "u1"))),
    ("is not the log of a collection", lambda f: np.save(f / LOG, np.load(f / LOG)[:-30])),
    ("is not the log of a collection.*offset", offsets_out_of_order),
]


@pytest.mark.parametrize(("message", "damage"), DAMAGE)
def test_it_is_named_and_left_as_it_is_until_the_delete(moments, tmp_path, message, damage):
    folder, backup = shutil.copytree(moments, tmp_path / "all") / "later", tmp_path / "backup"
    damage(folder)
    before = harness.contents(folder)
    for arguments in (["verify", folder], ["backup", folder, backup]):
        result = CliRunner().invoke(store_command, list(map(str, arguments)))
        assert result.exit_code == 1
        assert message.partition(".*")[0] in result.output
    assert [*harness.contents(backup)] == ["other.npy"]
    with opened(folder) as client:
        for call in (client.collection, lambda n: client.create_collection(n, 1, exist_ok=True)):
            with refused(FailedPreconditionError, message, "DAMAGED_FILE"):
                call("docs")
        assert (client.list_collections(), harness.contents(folder)) == ([], before)
        client.delete_collection("docs")
        assert client.create_collection("docs", 3).count() == 0


def test_vectors_that_rot_in_their_file_get_no_new_checksum(tmp_path):
    with opened(tmp_path, memory_limit=16 * MIB) as client:
        docs = client.create_collection("docs", 1024)
        for ids in np.arange(4000).reshape(-1, 250):
            docs.upsert(ids, np.ones((250, 1024), np.float32))
        docs.delete([0])
        rot(tmp_path / VECTORS)
        before = harness.contents(tmp_path)
        for call in (docs.compact, lambda: docs.search(np.ones(1024), 1)):
            with refused(FailedPreconditionError, "do not match their checksum", "DAMAGED_FILE"):
                call()
        assert harness.contents(tmp_path) == before


def test_a_write_that_is_under_way_does_not_replace_a_file_found_damaged(tmp_path, monkeypatch):
    stage = Batch.stage

    def after_the_finding(batch, ctx, transaction):
        store = transaction.store
        damage = FailedPreconditionError("it has rotted", "DAMAGED_FILE")
        store.set_aside(store.versions["docs@vectors"], damage)
        stage(batch, ctx, transaction)

    with opened(tmp_path) as client:
        (docs := client.create_collection("docs", 1)).upsert([1, 2], [[1], [2]])
        before = harness.contents(tmp_path)
        monkeypatch.setattr(Batch, "stage", after_the_finding)
        with refused(FailedPreconditionError, "it has rotted", "DAMAGED_FILE"):
            docs.upsert([3], [[3]])
        assert harness.contents(tmp_path) == before


@pytest.mark.parametrize(
    ("dtype", "dim", "metric"), [("float32", 1024, "cosine"), ("int8", 4096, "bit_hamming")]
)
def test_a_tensor_that_rots_in_its_file_is_not_upserted(tmp_path, dtype, dim, metric):
    with opened(tmp_path, memory_limit=16 * MIB) as client:
        client.put("source", np.ones((4000, dim), dtype))
        docs = client.create_collection("docs", dim, metric=metric)
        rot(tmp_path / "source.npy")
        with refused(FailedPreconditionError, "do not match their checksum", "DAMAGED_FILE"):
            docs.upsert(np.arange(4000), "source")
        assert docs.count() == 0
