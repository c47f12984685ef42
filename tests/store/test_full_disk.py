"""A real disk that is full, by the store's own writes or by another program's."""

import itertools
import os
from contextlib import closing

import numpy as np
import pytest

from tensorwire import ResourceExhaustedError
from tensorwire_server.core.spec import Spec
from tensorwire_server.store.disk.folder import Folder
from tensorwire_server.store.disk.reserve import RESERVE_BYTES, RESERVE_FILE
from tests.store.disk.harness import commit, extension, numpy_sees, replica_sees
from tests.store.harness import MIB, assert_same, contents, refused, serving
from tests.support.service import Watched
from tests.support.small_disk import fill, small_disk

PAGE = np.ones((1, 4096), np.uint8)


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path, 6 * MIB) as path:
        yield path


def grow(folder, file, pages=1, **options):
    blocks = (PAGE for _ in range(pages))  # They can be read only once.
    return folder.commit([extension("log", file, pages, blocks)], **options)["log"]


def test_an_ordinary_write_leaves_the_reserve_and_the_spare_bytes(disk):
    with closing(Folder(disk)) as folder:
        file = commit(folder, log=("put", PAGE))["log"]
        pages = (folder.reserve.free_bytes - RESERVE_BYTES - MIB) // PAGE.nbytes
        files = contents(disk)
        with refused(ResourceExhaustedError, "kept for deleting", "DISK_FULL"):
            grow(folder, file, pages + 1, spare=MIB)
        with refused(ResourceExhaustedError, "kept for deleting", "DISK_FULL"):
            folder.check_room("new", Spec((pages + 1, 4096), PAGE.dtype), spare=MIB)
        assert contents(disk) == files
        file = grow(folder, file, pages, spare=MIB)
        file = grow(folder, file, 300, spare=MIB, frees_space=True)
        with refused(ResourceExhaustedError, "are free", "DISK_FULL"):
            grow(folder, file, 600, frees_space=True)
        assert folder.reserve.missing_bytes == 0


def test_freeing_space_uses_up_the_reserve_and_removing_works_even_then(disk):
    pairs = [(f"{n}@a", f"{n}@b") for n in range(40)]
    with closing(Folder(disk)) as folder:
        file = commit(folder, log=("put", PAGE))["log"]
        commit(folder, **dict.fromkeys(itertools.chain(*pairs), ("put", PAGE)))
        try:
            while True:
                fill(disk)
                file = grow(folder, file, 8, frees_space=True)
        except ResourceExhaustedError:
            assert file.spec.shape[0] > 100
        for pair in pairs[:20]:
            fill(disk)
            commit(folder, **dict.fromkeys(pair, ("delete", None)))
    (disk / RESERVE_FILE).unlink()
    filler = fill(disk)
    with closing(Folder(disk)) as folder:
        for pair in pairs[20:]:
            fill(disk)
            commit(folder, **dict.fromkeys(pair, ("delete", None)))
        assert replica_sees(disk) == numpy_sees(disk)
        assert numpy_sees(disk)["log"][1] == file.spec.shape
        assert list(numpy_sees(disk)) == ["log"]
        filler.unlink()
        commit(folder, log=("append", PAGE))
    assert (disk / RESERVE_FILE).stat().st_blocks * 512 == RESERVE_BYTES


def test_a_server_deletes_on_a_full_disk_and_tells_its_operator(disk):
    (disk / "damaged@log.npy").write_bytes(b"?")
    with Watched("--data-dir", disk) as server, server.client(timeout=60) as client:
        rows = client.create_collection("c", 2)
        rows.upsert(range(20_000), np.ones((20_000, 2)))
        before = server.metric("commits_total"), server.metric("syncs_total")
        rows.upsert([-1], [[0, 0]])
        after = server.metric("commits_total"), server.metric("syncs_total")
        assert np.subtract(after, before).tolist() == [1, 3]
        assert server.metric("disk_free_bytes") == os.statvfs(disk).f_bavail * 4096
        assert (server.metric("damaged_names"), server.metric("unloaded_names")) == (1, 0)
        assert server.metric("unusable_collections") == 1
        assert server.metric("disk_kept_bytes") > 20_000 * 16
        assert 0 < server.metric("memory_spare_bytes") < server.metric("memory_limit_bytes")
        assert server.metric("stale_bytes") == server.metric("oldest_deleted_seconds") == 0

        filler = fill(disk)
        with refused(ResourceExhaustedError, "0 are free", "DISK_FULL"):
            rows.upsert([-2], [[0, 0]])
        assert server.metric("refusals_total", reason="DISK_FULL") == 1
        assert server.metric("refusals_total") == 1
        for start in range(0, 2000, 100):
            fill(disk)
            assert rows.delete(range(start, start + 100)) == 100
        assert server.metric("stale_bytes") > 2000 * 16
        assert 0 < server.metric("oldest_deleted_seconds") < 3600
        assert server.metric("disk_reserve_missing_bytes") > 0
        fill(disk)
        rows.compact()
        assert server.metric("stale_bytes") == server.metric("compaction_failures_total") == 0
        assert server.metric("compactions_total") == 1
        fill(disk)
        client.delete_collection("c")
        assert list(contents(disk).keys() - {"filler"}) == ["damaged@log.npy"]

        assert server.metric("disk_reserve_missing_bytes") > 0
        filler.unlink()
        server.until("disk_reserve_missing_bytes", 0)  # With no write to prompt it.


@pytest.mark.parametrize(
    ("write", "flags"),
    [("put", []), ("append", []), ("put", ["--memory-limit=24MiB"])],
    ids=["put", "append", "spooled"],
)
def test_a_tensor_gets_the_disk_space_that_a_compaction_frees(tmp_path, write, flags):
    tensor = np.ones((11 * 256, 4096), np.uint8)
    with small_disk(tmp_path, 32 * MIB) as disk, serving("--data-dir", disk, *flags) as client:
        client.put("t", tensor[:0])
        rows = client.create_collection("c", 1024)
        for ids in np.arange(2560).reshape(10, -1):
            rows.upsert(ids, np.ones((256, 1024), np.float32))
        rows.delete(range(512))  # Too few for a compaction in the background.
        getattr(client, write)("t", tensor)
        assert_same(client.get("t"), tensor)
        files = contents(disk).keys()
        with refused(ResourceExhaustedError, "kept for deleting", "DISK_FULL"):
            getattr(client, write)("u", tensor[:1024])
        assert contents(disk).keys() == files
