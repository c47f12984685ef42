"""Random rows go from a file into a collection, out again, and into another. Nothing changes."""

import io
import json
import random
import re
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tensorwire.cli import upsert
from tensorwire.cli.formats import spool

PIECES = [*"'\"=+-@#,;|\t\n\r \\_0a\x00\x1b\x85\xa0\ufeffé😀", "\r\n", "_x001B_", "x005F", "# H"]
LOOKALIKES = ["007", "1.10", "1.1", "1e5", "true", "NA", "3/5/2024", "2024-03-05", "[1, 2]", "{a}"]
# Some names are those of a result's own columns, and some need care in a header.
TYPES = {
    **{"text": "string", "rank": "int", "field.id": "float", "=new": "bool", "a, b": "timestamp"},
    **{"tags": "string_list", "code": "string", "day": "string", "2024": "float"},
    **{"readers": "int_list", "meta": "json", "score": "json", "none": "null"},
}


def random_rows(rng):
    def text():
        return "".join(rng.choices(PIECES, k=rng.randrange(5)))

    def scalar():
        return rng.choice([text(), rng.choice(LOOKALIKES), -3, 2**70, 20.0, False])

    code = rng.choice(LOOKALIKES)
    makers = [
        text,
        lambda: rng.choice([0, -(2**63), 2**63 - 1, rng.getrandbits(60)]),
        lambda: rng.choice([1e300, -np.inf, 5e-324, rng.uniform(-9, 9)]),
        lambda: rng.random() < 0.5,
        lambda: datetime(1970, 1, 1) + timedelta(microseconds=rng.randint(-(10**16), 10**16)),
        lambda: [text() for _ in range(rng.randrange(3))],
        lambda: code,
        lambda: "2024-03-05",
        lambda: float(rng.randrange(3)),
        lambda: [rng.randint(-(2**63), 2**63 - 1) for _ in range(rng.randrange(4))],
        lambda: rng.choice([{text(): [scalar(), None, {}]}, [scalar()], scalar()]),
        scalar,
        lambda: None,
    ]
    ids = {"sum", *(text() + rng.choice(["", *LOOKALIKES]) for _ in range(30))} - {""}
    if rng.random() < 0.25:
        ids = {rng.randint(-(2**63), 2**63 - 1) for _ in range(30)}
    return [
        {"id": each, "v": [rng.gauss(), rng.gauss()]}
        | {n: None if rng.random() < 0.2 else make() for n, make in zip(TYPES, makers, strict=True)}
        for each in sorted(ids)
    ]


def csv_cell(value):
    """Written apart from the product, from what the manual says."""
    if value is None:
        return ""
    if not isinstance(value, str | list):
        return str(value)
    text = json.dumps(value) if isinstance(value, list) else value
    guard = "'" * bool(re.match(r"'+\s*[-=+@]", text))
    return '"' + guard + text.replace("_x00", "_x005F_x00").replace('"', '""') + '"'


def write(rows, name):
    rows = [{"field." * (n == "field.id") + n: v for n, v in row.items()} for row in rows]
    if not name.endswith("jsonl"):
        for row in rows:
            row |= {n: json.dumps(row[n]) for n in ("meta", "score") if row[n] is not None}
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name)
        return
    lines = [json.dumps(row, default=str) for row in rows]
    if name.endswith("csv"):
        lines = [",".join(map(csv_cell, cells)) for cells in [rows[0], *map(dict.values, rows)]]
    Path(name).write_bytes("\n".join(lines).encode())


def held(collection):
    rows = collection.get(vectors=True)
    columns = {"id": rows.ids, "v": rows.vectors, **rows.fields}
    values = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in values], collection.info().fields


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("extension", ["csv", "jsonl", "parquet"])
def test_nothing_changes(cli, served, docs, monkeypatch, extension, seed):
    monkeypatch.setattr(upsert, "BATCH_BYTES", 2000)
    monkeypatch.setattr(spool, "BLOCK_VALUES", 100)
    rows = random_rows(random.Random(seed))
    write(rows, f"in.{extension}")
    typed = [f"--field-type={'field.' * (n == 'field.id')}{n}={t}" for n, t in TYPES.items()][:-1]
    cli.ok(["collection", "upsert", "docs", f"in.{extension}", "--vector=v", *typed])
    assert held(docs) == (rows, TYPES)

    for exported in ("out.csv", "out.tsv", "out.jsonl", "out.parquet"):
        cli.ok(f"collection get docs --vectors -o {exported}")
        copy = served.create_collection(exported, 2)
        # Only CSV needs to be told the types.
        told = [
            re.sub("=(rank|score)=", r"=field.\1=", flag) for flag in typed
        ] * exported.endswith("sv")
        cli.ok(["collection", "upsert", exported, exported, "--vector=vector", *told])
        assert held(copy) == (rows, TYPES), exported

    piped = cli.ok("collection get docs --vectors").encode()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
    cli.ok("collection upsert docs -")
    assert held(docs) == (rows, TYPES)
