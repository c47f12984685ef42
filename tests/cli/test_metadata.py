"""Nested values, declared types, and the commands that change a collection as a whole."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

ROWS = [
    {"id": "a", "v": [0.0, 0.0], "readers": [4, 9, 1], "meta": {"by": {"name": "Ada"}, "n": [0.5]}},
    {"id": "b", "v": [3.0, 4.0], "readers": [], "meta": {"by": {"name": "Bo"}, "n": []}},
    {"id": "c", "v": [6.0, 8.0], "readers": None, "meta": None},
]


def save(rows, name="x.jsonl"):
    table = None if name.endswith("jsonl") else pa.Table.from_pylist(rows)
    if table is None:
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif name.endswith("parquet"):
        pq.write_table(table, name)
    else:
        with (pa.ipc.new_stream if name.endswith("s") else pa.ipc.new_file)(
            name, table.schema
        ) as f:
            f.write_table(table)
    return name


def with_values(values):
    return save([{"id": f"r{row}", "v": [0, 0], "y": each} for row, each in enumerate(values)])


@pytest.mark.parametrize("name", ["x.jsonl", "x.parquet", "x.arrow", "x.arrows"])
def test_nested_values_go_in_are_filtered_on_and_come_out(run, docs, name):
    run(f"upsert docs {save(ROWS, name)}")
    assert docs.info().fields == {"readers": "int_list", "meta": "json"}
    where = '{"meta.by.name": "Ada", "readers": {"$in": [9, 12]}}'
    assert run(f"get docs --where '{where}'") == (
        'id,readers,meta\na,"[4, 9, 1]","{""by"":{""name"":""Ada""},""n"":[0.5]}"\n'
    )
    run("get docs -o out.jsonl")
    assert list(map(json.loads, Path("out.jsonl").read_text().splitlines())) == [
        {n: v for n, v in row.items() if n != "v"} | {"$types": {"meta": "json"}} for row in ROWS
    ]


def test_lists_that_could_both_be_the_vectors_are_asked_about(run, refusal, docs):
    save([{"id": 1, "v": [0.5, 0], "readers": [4, 9], "pair": ["x", 1]}])
    assert "pick one with --vector" in refusal("upsert docs x.jsonl")
    run("upsert docs x.jsonl --field-type readers=int_list")
    assert docs.get(vectors=True).records() == [
        {"id": 1, "vector": [0.5, 0], "readers": [4, 9], "pair": ["x", 1]}
    ]


def test_parquet_maps_are_objects_and_a_float32_keeps_its_shortest_decimal(run, docs):
    maps = pa.array([[("a", [4.7])], []], pa.map_(pa.string(), pa.list_(pa.float32())))
    pq.write_table(pa.table({"id": [1, 2], "v": [[0, 0]] * 2, "y": maps}), "x.parquet")
    run("upsert docs x.parquet")
    assert docs.get().fields["y"].tolist() == [{"a": [4.7]}, {}]


def test_a_table_that_the_client_exported_is_read(run, served, docs):
    docs.upsert([1], [[0, 0]], fields={"y": [{"a": 1}]})
    pq.write_table(docs.get(vectors=True).to_arrow(), "x.parquet")
    copy = served.create_collection("copy", 2)
    run("upsert copy x.parquet --field-type y=json")
    assert copy.get().records() == docs.get().records()


@pytest.mark.parametrize("values", [[["a"], 3, {"a": 1}], [None, [1], [1, None]], [[1], ["a"]]])
def test_a_columns_type_does_not_depend_on_its_first_batch(run, docs, values):
    run(f"upsert docs {with_values(values)}")
    assert (docs.info().fields, docs.get().fields["y"].tolist()) == ({"y": "json"}, values)


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (r'"\ud83d"', "valid Unicode"),
        (r'{"a": "\ud83d"}', "valid Unicode"),
        (nested(65), "at most 64 deep"),
        (nested(50_000), "more than 64 deep"),
        (json.dumps({"a": "x" * 2**20}), "1,048,576 bytes"),
        (json.dumps("é" * 2**19 + "x"), "1,048,576 bytes"),
        (str(2**64), "64-bit"),
    ],
    ids=["text", "nested text", "deep", "very deep", "large", "long", "wide"],
)
def test_a_value_that_no_field_holds_is_refused_by_id_and_field(refusal, docs, text, problem):
    lines = '{"id": "a", "v": [0, 0]}', f'{{"v": [0, 0], "odd": {text}, "id": "b"}}'
    Path("x.jsonl").write_text("\n".join(lines))
    message = refusal("upsert docs x.jsonl")
    assert all(part in message for part in ("'odd'", "(id 'b')", problem)), message
    assert (docs.count(), docs.info().fields) == (0, {})


def test_parquet_text_that_is_not_utf8_is_refused_by_id_and_field(refusal, docs):
    texts = pa.array([b"a", b"caf\xe9"]).view(pa.string())
    pq.write_table(pa.table({"y": texts, "id": ["a", "b"], "v": [[0, 0]] * 2}), "x.parquet")
    message = refusal("upsert docs x.parquet")
    assert message == "x.parquet: column 'y', row 1 (id 'b'): its text is not UTF-8"


def test_declared_types_settle_a_file_and_do_not_change(run, refusal, served, docs):
    assert run("create c --dim 2 --field-type y=int").endswith(",y:int\n")
    assert "'y' is of type int" in refusal(f"upsert c {with_values([2.5])}")
    assert "pass --field-type y=json" in refusal(f"upsert docs {with_values([3, 'iv'])}")
    assert run("declare docs y=json z=float").endswith(",y:json z:float\n")
    run("upsert docs x.jsonl")
    assert run("get docs --fields y") == 'id,y\nr0,3\nr1,"""iv"""\n'
    assert "it must be NAME=TYPE" in refusal("declare docs y")


def test_replace_where_is_one_commit_or_none(run, refusal, docs, monkeypatch):
    docs.upsert(["r0", "old", "other"], np.zeros((3, 2)), fields={"y": ["a", "a", "b"]})
    line = f"""upsert docs {with_values("aaa")} --replace-where '{{"y": "a"}}'"""
    before = docs.info()
    assert "a condition" in refusal("upsert docs x.jsonl --replace-where {}")
    with monkeypatch.context() as patch:
        patch.setattr("tensorwire.collection.tables.MAX_ROWS_BYTES", 30)
        assert "needs the whole file in one commit" in refusal(line)
    assert docs.info() == before
    run(line)  # Under `docs`, a plain upsert has a batch for each row.
    assert docs.get().ids.tolist() == ["other", "r0", "r1", "r2"]


def test_rename_and_drop_field(run, refusal, served, docs):
    served.create_collection("new", 2).upsert([1], [[0, 0]], fields={"y": [1], "z": [2]})
    assert "'docs'" in refusal("rename new docs")
    run("rename new docs --replace")
    assert [info.name for info in served.list_collections()] == ["docs"]
    assert run("drop-field docs y").endswith(",z:int\n")
    assert run("get docs") == "id,z\n1,2\n"
    assert "no field 'y'" in refusal("drop-field docs y")


def test_compact_leaves_no_deleted_text_on_disk(cli):
    def is_on_disk():
        return any(b"a secret" in file.read_bytes() for file in Path("data").iterdir())

    for line in ("create c --dim 2", f"upsert c {with_values(['a secret', 'b'])}", "delete c r0"):
        cli.ok(f"collection {line} --data-dir data")
    assert is_on_disk()
    cli.ok("collection compact c --data-dir data")
    assert not is_on_disk()
