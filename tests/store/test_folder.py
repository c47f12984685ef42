"""The data folder: restarts, the lock, replicas, and the formats."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tensorwire import FailedPreconditionError, NotFoundError
from tensorwire.v1 import store_pb2, store_pb2_grpc, tensor_pb2
from tensorwire_server.store.disk.folder import Folder
from tensorwire_server.store.disk.replica import Replica
from tests.store.harness import assert_same, contents, names, refused, serving
from tests.support.servers import eventually
from tests.support.service import refused_start

FORMAT_1 = Path(__file__).with_name("format-1")
FORMAT_2 = Path(__file__).with_name("format-2")
FORMAT_2_VERSIONS = [
    "e52bf352d74d4605c9f5a980",
    "f0ea61a684d0ddf77afbe68c",
    "e21b701e3d080c827b6c3f02",
    "364453669e08cfbd7f8c5401",
]
TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)


def test_persistence_follows_each_put(client, server):
    for persistent, expected in [(None, 1), (None, 1), (False, 0), (None, 0), (True, 1)]:
        assert client.put("t", TABLE, persistent=persistent).persistent == expected
        assert (server.data / "t.npy").exists() == expected
    client.put("t", TABLE, persistent=False)
    assert client.put("copy", "t").persistent
    client.delete("t")
    assert client.put("t", TABLE).persistent


def test_a_new_name_outlasts_the_server_by_default(tmp_path):
    one = tensor_pb2.Tensor(dtype=tensor_pb2.DATA_TYPE_UINT8, shape=[1], data=b"\1")
    with serving("--data-dir", tmp_path) as client, client.server.channel() as channel:
        client.put("put", [1])
        client.append("appended", [1])
        client.put("passing", [1], persistent=False)
        p = client.pipeline()
        p.run(p.put("piped", [1]), p.append("piped-rows", [1]), p.put("passing", [2]))
        stub, operand = store_pb2_grpc.StoreServiceStub(channel), {"tensor": one}
        stub.Put(iter([store_pb2.PutRequest(header={"name": "stub", "tensor": operand})]))
        rows = store_pb2.AppendRequest(header={"name": "stub-rows", "values": operand})
        stub.Append(iter([rows]))
    with serving("--data-dir", tmp_path) as client:
        assert names(client) == ["appended", "piped", "piped-rows", "put", "stub", "stub-rows"]
        assert [client.get(name).tolist() for name in names(client)] == [[1]] * 6


def test_persistence_needs_a_folder():
    with serving() as client:
        assert not client.put("t", TABLE).persistent
        with refused(FailedPreconditionError, "needs a server with --data-dir"):
            client.put("t", TABLE, persistent=True)


def test_one_writer_and_a_replica_share_a_folder(tmp_path):
    folder = tmp_path / "new" / "data"
    with serving("--data-dir", folder) as writer:
        writer.put("kept", TABLE, persistent=True)
        writer.put("passing", TABLE, persistent=False)
        old = writer.append("kept", TABLE)
        (folder / ".tensorwire.lock").unlink()
        assert "another server writes to the data folder" in refused_start("--data-dir", folder)
        eventually((folder / ".tensorwire.lock").exists)  # The writer makes it again.
        (folder / ".tensorwire-0.tmp").write_bytes(b"an upload in progress")
        files, changed = contents(folder), folder.stat().st_mtime_ns

        with serving("--data-dir", folder, "--read-only") as replica:
            for write in (
                lambda: replica.put("new", TABLE),
                lambda: replica.append("kept", TABLE),
                lambda: replica.set_rows("kept", [0], TABLE[:1]),
                lambda: replica.add_to_rows("kept", [0], TABLE[:1]),
                lambda: replica.delete("kept"),
            ):
                with refused(FailedPreconditionError, "read-only", "READ_ONLY"):
                    write()
            assert (contents(folder), folder.stat().st_mtime_ns) == (files, changed)
            assert replica.stat("kept") == old
            last = writer.put("kept", -TABLE)
            assert_same(replica.get("kept"), np.vstack([TABLE, TABLE]))

    with serving("--data-dir", folder) as writer:
        assert list(contents(folder)) == ["kept.npy"]
        assert_same(writer.get("kept"), -TABLE)
        assert writer.stat("kept") == last
        with refused(NotFoundError, "'passing'"):
            writer.get("passing")
        with refused(FailedPreconditionError, "if_version", "VERSION_MISMATCH"):
            writer.delete("kept", if_version=old.version)


def test_a_replica_makes_no_folder_and_no_lock(tmp_path):
    message = refused_start("--data-dir", tmp_path / "missing", "--read-only")
    assert "cannot read the data folder" in message
    assert Replica(tmp_path).changes() == {}
    assert list(tmp_path.iterdir()) == []


def test_a_folder_of_format_1_opens_and_grows_in_place(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "data")
    inode = (folder / "docs.npy").stat().st_ino
    with serving("--data-dir", folder) as client:
        assert names(client) == ["deleted", "docs", "empty", "scale"]
        assert all(tensor.persistent for tensor in client.list_tensors())
        assert_same(client.get("deleted"), np.int64([2]))
        assert_same(client.get("empty"), np.zeros((0, 2), bool))
        assert_same(client.get("scale"), np.float16(0.5))
        assert_same(client.get("docs"), TABLE)  # An append to it was cut off after 40 bytes.
        client.append("docs", TABLE[:1])
    assert_same(np.load(folder / "docs.npy"), TABLE[[0, 1, 2, 3, 0]])
    assert ((folder / "docs.npy").stat().st_ino, (folder / "docs.npy").stat().st_size) == (
        inode,
        188,
    )
    assert b"#tw2:" in (folder / "docs.npy").read_bytes()  # It has gained a checksum.


def test_a_folder_of_format_2_opens_and_its_last_commit_is_finished(tmp_path):
    """Its writer stopped after the first step of a commit that changes four names."""
    folder = shutil.copytree(FORMAT_2, tmp_path / "data")
    files, expected = (
        contents(folder),
        {
            "docs": np.vstack([TABLE, -TABLE]),
            "empty": np.zeros((0, 2), bool),
            "ids": np.arange(8),
            "scale": np.float16(0.25),
        },
    )
    for flags in (["--read-only"], []):
        assert contents(folder) == files
        with serving("--data-dir", folder, *flags) as client:
            assert [tensor.version for tensor in client.list_tensors()] == FORMAT_2_VERSIONS
            for name, tensor in expected.items():
                assert_same(client.get(name), tensor)
    assert sorted(contents(folder)) == [f"{name}.npy" for name in expected]
    for name, tensor in expected.items():
        assert_same(np.load(folder / f"{name}.npy"), tensor)


def test_names_may_differ_only_in_case_where_the_disk_allows(client, server):
    client.put("docs", [1], persistent=True)
    if (server.data / "DOCS.npy").exists():
        with refused(FailedPreconditionError, "only in case"):
            client.put("DOCS", [2], persistent=True)
    else:
        client.put("DOCS", [2], persistent=True)
    client.put("Docs", [3], persistent=False)
    client.delete("Docs")
    assert_same(np.load(server.data / "docs.npy"), [1])


def test_a_disk_that_ignores_case_keeps_names_apart(tmp_path, monkeypatch):
    (tmp_path / "docs.npy").touch()
    folder = Folder(tmp_path)
    with monkeypatch.context() as disk:
        disk.setattr(os.path, "lexists", lambda path: path.with_name(path.name.lower()).exists())
        folder.check_new("docs")
        folder.check_new("Other")
        with pytest.raises(FailedPreconditionError, match=r"from Docs\.npy only in case"):
            folder.check_new("Docs")
        with pytest.raises(FailedPreconditionError, match=r"from New\.npy only in case"):
            folder.check_new("New", beside=["new"])
    folder.check_new("New", beside=["new"])
