"""A collection has the store's guarantees: on disk, on a replica, and beyond memory."""

import datetime
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import tensorwire
from tensorwire import FailedPreconditionError, ResourceExhaustedError, TensorwireError
from tensorwire_server.store_command import main as store_command
from tests.collection.model import Model, contents, created
from tests.store import harness
from tests.store.harness import MIB, OnFaultyDisk, nearest, refused, serving, whole_numbers
from tests.support.servers import eventually

FORMAT_2 = Path(__file__).with_name("format-2")


def test_a_collection_of_format_2_opens_whole(tmp_path):
    with serving("--data-dir", shutil.copytree(FORMAT_2, tmp_path / "data")) as client:
        docs = client.collection("docs")
        info = docs.info()
        assert (info.dim, info.metric, info.p, info.dtype) == (2, "minkowski", 1.0, "float16")
        assert contents(docs) == (
            ["a", "é"],
            [[7, 8], [3, 4]],
            {
                "flag": [None, False],
                "n": [5, 2**63 - 1],
                "x": [None, -0.5],
                "text": [None, "new"],
                "day": [None, datetime.datetime(2026, 1, 2, 3, 4, 5, 6)],
                "tags": [None, ["p", ""]],
                "none": [None, None],
            },
        )
        docs.upsert(["b"], [[5, 6]])
        assert docs.search([5, 6], 3).ids.tolist() == ["b", "é", "a"]


@pytest.mark.parametrize("read_only", [True, False])
def test_a_collection_of_format_3_opens_whole(tmp_path, read_only):
    """Its log has every kind of entry and of field."""
    folder = shutil.copytree(FORMAT_2.with_name("format-3"), tmp_path / "data")
    with tensorwire.embedded(data_dir=folder, read_only=read_only, backend="numpy") as client:
        (info,) = client.list_collections()
        assert (info.name, info.metric, info.dtype) == ("docs", "cosine", "float16")
        assert (info.commit, info.fields["n"], info.fields["text"]) == (
            1798734260315149,
            "float",
            "json",
        )
        docs = client.collection("docs")
        assert docs.get(vectors=True).records() == [
            {"id": 0, "vector": [0, 1], "n": 0},
            {"id": 1, "vector": [7, 8], "n": 2.5, "kept": 2**63 - 1, "flag": False}
            | {"meta": {"a": [1, None, "é"]}, "readers": [4, 9], "tags": ["p", ""]}
            | {"day": datetime.datetime(2026, 1, 2, 3, 4, 5, 6)},
            {"id": 99, "vector": [99, 1], "n": 99, "rare": 0.5, "text": [1]},
        ]
        if not read_only:
            with pytest.raises(tensorwire.InvalidArgumentError, match="'kept' is of type int"):
                docs.update([0], {"kept": [0.5]})


def test_a_backup_and_a_following_replica_give_the_writers_answers(tmp_path, rng):
    data, copy, model = tmp_path / "data", tmp_path / "copy", Model(rng, 256)
    with (
        serving("--data-dir", data, "--log-level=debug") as writer,
        serving("--data-dir", data, "--read-only", "--follow") as replica,
    ):
        collection = created(writer, model)
        created(writer, model, "fleeting", persistent=False)
        (info,) = eventually(replica.list_collections)
        assert (info.name, info.persistent) == ("c", True)
        followed = replica.collection("c")
        for _ in range(4):
            for _ in range(8):
                model.some_write()(collection)
            eventually(lambda: contents(followed) == model.contents())
            model.check(followed)
        eventually(lambda: "compacted 'c'" in writer.server.log)
        with refused(FailedPreconditionError, "read-only", "READ_ONLY"):
            followed.delete(model.ids)
        assert CliRunner().invoke(store_command, ["backup", str(data), str(copy)]).exit_code == 0
        writer.delete_collection("c")
        eventually(lambda: replica.list_collections() == [] and not replica.info().memory_used)
        assert not harness.contents(data)
    with serving("--data-dir", copy) as restored:
        model.check(restored.collection("c"))
        assert contents(restored.collection("c")) == model.contents()


def test_vectors_beyond_the_budget_give_the_same_answers(tmp_path, rng):
    vectors, ids = whole_numbers(rng, 40_000, 256), np.arange(40_000)
    flags = "--data-dir", tmp_path, "--memory-limit=32MiB", "--threads=2"

    def check(collection, live):
        for where, rows in ((None, live), ({"rest": 3}, live[live % 50 == 3])):
            hits = collection.search(vectors[:2], 5, where=where)
            distances, places = nearest(vectors[:2], vectors[rows], 5)
            assert (hits.distances.tolist(), hits.ids.tolist()) == (
                distances.tolist(),
                rows[places].tolist(),
            )
        np.testing.assert_array_equal(
            collection.get(live[::999], vectors=True).vectors, vectors[live[::999]]
        )
        assert collection.search(None, 1, where={"rest": 3}).query_ids.tolist() == rows.tolist()

    with serving(*flags) as client:
        collection = client.create_collection("c", 256, metric="sqeuclidean")
        for some in np.split(ids, 10):
            collection.upsert(some, vectors[some], fields={"rest": some % 50})
        eventually(lambda: "its rows stay in its file" in client.server.log)
        check(collection, ids)
        collection.delete(where={"rest": {"$gte": 35}})
        eventually(lambda: (tmp_path / "c@vectors.npy").stat().st_size < 0.71 * vectors.nbytes)
        check(collection, ids[ids % 50 < 35])
    with serving(*flags) as client:
        check(client.collection("c"), ids[ids % 50 < 35])


def test_fields_beyond_the_budget_are_refused_and_the_rest_stays_usable():
    with serving("--memory-limit=32MiB") as client:
        collection, kept = client.create_collection("c", 1), 0
        with pytest.raises(ResourceExhaustedError, match="the limit is 33,554,432 bytes"):  # noqa: PT012
            while kept < 40_000:
                ids = np.arange(kept, kept + 500)
                collection.upsert(ids, ids[:, None], fields={"text": ["x" * 1000] * 500})
                kept += 500
        assert 16_000 < collection.count() == kept
        assert client.info().memory_used <= 32 * MIB
        assert collection.search([7], 1).ids.tolist() == [7]
        assert collection.delete(where={"$id": {"$gte": 100}}) == kept - 100
        eventually(lambda: client.info().memory_used < MIB)


def test_a_disk_error_at_any_step_of_an_upsert_stores_none_of_it(tmp_path):
    with OnFaultyDisk(tmp_path) as server, server.client() as client:
        collection = client.create_collection("c", 1)
        collection.upsert([1], [[1]], fields={"n": [1]})
        server.cue()
        collection.upsert([1], [[1]], fields={"n": [1]})
        before = contents(collection)
        for step in [n for n, what in enumerate(server.steps) if what == "write rows"]:
            server.cue("EIO", step)
            with pytest.raises(TensorwireError, match="Input/output error"):
                collection.upsert([1, 2], [[5], [6]], fields={"other": ["a", "b"]})
            assert contents(collection) == before
        server.cue()
        collection.upsert([2], [[2]])
        assert contents(collection) == ([1, 2], [[1], [2]], {"n": [1, None]})
