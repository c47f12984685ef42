"""The ledger against lists, with pieces so small that every way to cut and join them comes up."""

import numpy as np
import pyarrow as pa
import pytest

from tensorwire_server.collection.ledger import column, entries
from tensorwire_server.collection.ledger import ids as index
from tensorwire_server.collection.ledger.ledger import Ledger
from tensorwire_server.collection.thinning import thinning_steps
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Budget
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import HostPart

DISTANCE = entries.Distance("cosine", None)
TYPES = {"$id": pa.string(), "n": pa.int64(), "text": pa.string(), "tags": pa.list_(pa.string())}
VALUES = {"n": lambda n: n, "text": lambda n: "é" * n, "tags": lambda n: ["t" * n] * (n % 3)}
CTX = Context(Backend("numpy", threads=1), 1)


def started(types=TYPES):
    log = [entries.header(DISTANCE), entries.fields(types, ())]
    return Ledger(DISTANCE, Budget(1 << 30)).applied(log), log


def some_values(rng, name, count):
    share = rng.choice([0, 0.02, 0.6, 1])
    return [
        VALUES[name](int(n)) if rng.random() < share else None for n in rng.integers(0, 40, count)
    ]


def some_entries(rng, rows, serial):
    """``rows`` has a dictionary for each slot, or None once that is dead, and is changed too."""
    live = np.flatnonzero([row is not None for row in rows])
    count = int(rng.choice([1, 3, 200]))
    if (action := rng.integers(3)) == 0 or not len(live):
        columns = {name: some_values(rng, name, count) for name in VALUES}
        columns["$id"] = [f"{rng.integers(999)}-{serial}-{n}" for n in range(count)]
        new = entries.rows(len(rows), [(n, pa.array(v, TYPES[n])) for n, v in columns.items()])
        rows += [
            dict(zip(columns, each, strict=True)) for each in zip(*columns.values(), strict=True)
        ]
        return new
    slots = rng.choice(live, min(count, len(live)))
    if action == 1:
        values = some_values(rng, name := rng.choice([*VALUES]).item(), len(slots))
        for slot, value in zip(slots, values, strict=True):
            rows[slot] = rows[slot] | {name: value}
        return [entries.updates(slots, {name: pa.array(values, TYPES[name])})]
    for slot in slots:
        rows[slot] = None
    return entries.dead(np.unique(slots))


def assert_holds(ledger, rows, rng):
    assert ledger.live.tolist() == [row is not None for row in rows]
    live = np.flatnonzero(ledger.live)
    assert ledger.count == len(live)
    for slots in (live, rng.choice(live, 5), rng.choice(live, 50)) if len(live) else ():
        for name in TYPES:
            assert ledger.take(name, slots).to_pylist() == [rows[slot][name] for slot in slots]
        assert index.find(CTX, ledger, ledger.take("$id", slots)).tolist() == slots.tolist()
        last = ledger.take("$id", slots[:1])[0]
        later = sorted((rows[s]["$id"], s) for s in live if rows[s]["$id"] > last.as_py())
        assert index.page(CTX, ledger, ledger.live, last, 9).tolist() == [s for _, s in later[:9]]


@pytest.mark.parametrize("seed", range(3))
def test_every_state_stays_what_its_entries_made_it(monkeypatch, seed):
    monkeypatch.setattr(column, "PIECE_BYTES", 3000)
    rng, (ledger, log), rows, states = np.random.default_rng(seed), started(), [], []
    for serial in range(40):
        log += (new := some_entries(rng, rows, serial))
        ledger = ledger.applied(new)
        for pieces, stale in thinning_steps(ledger) if serial % 7 == 6 else ():
            ledger = ledger.thinned(pieces, stale)
        assert_holds(ledger, rows, rng)
        states.append((ledger, rows.copy()))
    for earlier, held in states[::8]:
        assert_holds(earlier, held, rng)
    decoded = [entry for entry, _ in entries.decode(HostPart(entries.encode(log)), 0)]
    assert_holds(Ledger(DISTANCE, Budget(0)).applied(decoded), rows, rng)
    assert_holds(ledger.renumbered(ledger.live), [row for row in rows if row is not None], rng)


def test_a_small_write_copies_few_bytes_and_leaves_few_pieces():
    (ledger, _), copied = started({"$id": pa.int64()}), 0
    for n in range(2000):
        before = set(ledger.columns["$id"].pieces)
        ledger = ledger.applied(
            entries.rows(n, [("$id", pa.array(np.arange(n * 50, n * 50 + 50)))])
        )
        copied += sum(piece.values.nbytes for piece in set(ledger.columns["$id"].pieces) - before)
    assert len(ledger.columns["$id"].pieces) < 16
    assert copied < 10 * 8 * ledger.slots


@pytest.mark.slow
def test_pages_of_more_than_2_gib_of_ids():
    (ledger, _), step, count = started({"$id": pa.string()}), 1 << 15, 129 << 15
    text, offsets = np.full((step, 512), ord("x"), np.uint8), np.arange(step + 1, dtype="i4") * 512
    for first in range(0, count, step):
        text[:, :7] = (
            ord("0") + np.arange(first, first + step)[:, None] // 10 ** np.arange(6, -1, -1) % 10
        )
        ids = pa.StringArray.from_buffers(step, pa.py_buffer(offsets), pa.py_buffer(text))
        ledger = ledger.applied(entries.rows(first, [("$id", ids)]))
    assert ledger.nbytes > 2 << 30
    page = index.page(CTX, ledger, ledger.live, pa.scalar(f"{count - 3}y"), 5)
    assert page.tolist() == [count - 2, count - 1]
