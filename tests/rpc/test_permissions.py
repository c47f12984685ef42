"""What a token's role and prefix allow, for every RPC in the protos."""

import asyncio
import re

import grpc
import numpy as np
import pytest

import tensorwire
from tensorwire import PermissionDeniedError
from tests.rpc.name_slots import rpcs, slots
from tests.support.servers import eventually
from tests.support.service import PATIENCE, Watched, verdict
from tests.support.tokens import entry, token_of

# The messages whose names are only read. Any other must refuse the role `read`.
READING = {
    *("Operand", "GetHeader", "StatRequest", "DescribeCollectionRequest", "GetRowsRequest"),
    *("FacetRowsRequest", "KeywordSearchRowsRequest"),
    *("CountRowsRequest", "SearchRowsRequest", "RadiusSearchRowsRequest"),
    "FindDuplicateRowsRequest",
}
# The RPCs that take no name. Each has a test of its own below.
NAMELESS = {"GetServerInfo", "ListTensors", "ListCollections"}
DENIED = "PERMISSION_DENIED", "PERMISSION_DENIED"
ROWS = np.arange(12, dtype=np.float32).reshape(4, 3)
STORED = ["other.here", "team.here", "teammate"]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    file = tmp_path_factory.mktemp("tokens") / "tokens.toml"
    file.write_text(
        entry("reader", "read")
        + entry("writer", "write")
        + entry("team-reader", "read", "team.")
        + entry("team-writer", "write", "team.")
    )
    env = {"TENSORWIRE_TOKEN": token_of("owner")}
    with Watched("--tokens", file, "--log-level=debug", env=env) as server:
        with as_(server, "owner") as owner:
            for name in STORED:
                owner.put(name, ROWS)
                owner.create_collection(name, 3).upsert(range(4), ROWS)
        yield server
    assert token_of("") not in server.log


@pytest.fixture(autouse=True)
def nothing_changes(guarded):
    with as_(guarded, "owner") as owner:
        before = owner.list_tensors(), owner.list_collections()
        yield
        assert (owner.list_tensors(), owner.list_collections()) == before


def as_(server, label):
    return server.client(token=token_of(label), timeout=PATIENCE)


def outcome(server, label, slot, name):
    """The status, the reason and the text."""
    path = f"/{slot.rpc.containing_service.full_name}/{slot.rpc.name}"
    request = slot.request(name, others="team.absent").SerializeToString()
    metadata = [("authorization", f"Bearer {token_of(label)}")]
    try:
        list(server.raw.unary_stream(path)(request, PATIENCE, metadata))
    except grpc.RpcError as error:
        return *verdict(error), error.details()
    return "OK", None, ""


def test_the_walk_finds_names_at_every_depth():
    assert {rpc.name for rpc in rpcs() if not slots(rpc)} == NAMELESS
    assert {
        "Delete.name",
        "Put.header.tensor.stored",
        "HsigmoidLoss.code.custom.path_table.stored",
        "Run.pipeline.steps.op.hsigmoid_loss.code.custom.path_table.stored",
        "Pipeline.steps.add_to_rows.name",
        "StreamRows.update_rows.collection",
        "SearchRows.queries.stored",
        "RenameCollection.new_name",
    } <= {str(slot) for rpc in rpcs() for slot in slots(rpc)}


named_rpcs = pytest.mark.parametrize(
    "rpc",
    [
        # Run has the names of every op and of Pipeline again.
        pytest.param(rpc, id=rpc.name, marks=[pytest.mark.slow] * (rpc.name == "Run"))
        for rpc in rpcs()
        if slots(rpc)
    ],
)


@named_rpcs
def test_a_name_past_the_prefix_is_refused_alike_whether_or_not_it_exists(guarded, rpc):
    for slot in slots(rpc):
        here, gone = (outcome(guarded, "team-writer", slot, f"other.{n}") for n in ("here", "gone"))
        assert here[:2] == gone[:2] == DENIED, f"{slot}: {here}"
        assert here[2].endswith("start with 'team.', got 'other.here'"), f"{slot}: {here}"
        assert here[2].replace("other.here", "other.gone") == gone[2]


@named_rpcs
def test_the_role_read_is_refused_the_writes_and_nothing_else(guarded, rpc):
    for slot in slots(rpc):
        if slot.holders <= READING:
            found = outcome(guarded, "team-reader", slot, "team.absent")
            assert found[0] in ("NOT_FOUND", "INVALID_ARGUMENT"), f"{slot}: {found}"
            continue
        here, gone = (outcome(guarded, "reader", slot, f"team.{n}") for n in ("here", "gone"))
        assert here[:2] == DENIED, f"{slot}: {here}"
        assert here == gone


@pytest.mark.parametrize(
    ("label", "visible"),
    [("reader", STORED), ("team-reader", ["team.here"]), ("team-writer", ["team.here"])],
)
def test_a_list_has_only_the_names_under_the_prefix(guarded, label, visible):
    with as_(guarded, label) as client:
        assert [tensor.name for tensor in client.list_tensors()] == visible
        assert [each.name for each in client.list_collections()] == visible
        assert client.info().backend == "numpy"


def test_a_reader_computes_searches_and_downloads(guarded):
    with as_(guarded, "team-reader") as client:
        assert client.max_abs(np.arange(400_000.0)) == 399_999
        assert client.knn(ROWS[2], "team.here", 1).indices == [2]
        np.testing.assert_array_equal(client.get("team.here"), ROWS)
        collection = client.collection("team.here")
        assert collection.search("team.here", 1).ids.ravel().tolist() == [0, 1, 2, 3]
        assert collection.radius_search(ROWS[1], 0).ids == [1]
        assert collection.count() == len(collection.get().ids) == 4


@pytest.mark.parametrize(("label", "name"), [("writer", "any"), ("team-writer", "team.new")])
def test_a_writer_writes_and_its_deletes_are_logged(guarded, label, name):
    with as_(guarded, label) as client:
        client.put(name, ROWS)
        client.append(name, ROWS)
        client.set_rows(name, [0], 7)
        client.add_to_rows(name, [0], 1)
        assert client.get(name, indices=[0, 7]).tolist() == [[8, 8, 8], [9, 10, 11]]
        client.delete(name)
        p = client.pipeline()
        p.put(f"{name}2", ROWS)
        p.delete(f"{name}2")
        p.run()
    eventually(lambda: f"token '{label}' deletes: pipeline: '{name}2'" in guarded.log)
    assert f"token '{label}' deletes: delete: '{name}'" in guarded.log
    assert guarded.log.count(f"token '{label}' deletes") == 2


def test_deletes_of_a_collection_and_its_rows_are_logged_by_its_name(guarded):
    with as_(guarded, "owner") as client:
        docs = client.create_collection("docs", 3)
        docs.upsert(range(4), ROWS)
        docs.update([0], {"n": [1]})
        assert docs.delete([0]) == 1
        assert docs.delete(range(1_000_000)) == 3  # So many go as a stream.
        docs.upsert([], [], replace_where={"n": 1})
        docs.drop_field("n")
        client.rename_collection("docs", "other")
        client.rename_collection("other", "docs", replace=True)
        client.delete_collection("docs")
    eventually(lambda: "deletes: delete_collection" in guarded.log)
    assert re.findall(r"token '\(unrestricted\)' deletes: (.*)", guarded.log) == [
        *["delete_rows: 'docs'"] * 2,
        *(f"{op}: 'docs'" for op in ("upsert_rows", "drop_field", "rename_collection")),
        "delete_collection: 'docs'",
    ]


def test_no_step_of_a_refused_pipeline_runs(guarded):
    with as_(guarded, "team-writer") as client:
        p = client.pipeline()
        p.delete("team.here")
        p.put("team.copy", p.transpose("teammate"))
        with pytest.raises(PermissionDeniedError, match=r"step 1 \(transpose\).*'teammate'"):
            p.run()
    eventually(lambda: "'team-writer' is refused: pipeline: step 1 (transpose)" in guarded.log)
    assert "deletes: pipeline: 'team.here'" not in guarded.log


def test_a_large_upload_is_refused_through_both_clients(guarded):
    large = np.zeros(8 << 20, np.uint8)

    async def put():
        async with tensorwire.AsyncClient(guarded.address, token=token_of("reader")) as client:
            await client.put("team.large", large)

    with pytest.raises(PermissionDeniedError, match="role 'read'") as caught:
        asyncio.run(put())
    assert caught.value.reason == tensorwire.Reason.PERMISSION_DENIED
    assert not isinstance(caught.value, tensorwire.UnauthenticatedError)
    with as_(guarded, "team-writer") as client, pytest.raises(PermissionDeniedError):
        client.put("other.large", large)
    eventually(lambda: guarded.metric("calls_total", op="put", status="PERMISSION_DENIED") >= 2)
