"""What filters and sparse fields cost, in values tested and bytes held, since no test is timed."""

import itertools
import time

import numpy as np
import pytest

import tensorwire
from tensorwire import DeadlineExceededError
from tensorwire_server.collection import comparisons, paths, where

ROWS = 4000


@pytest.fixture
def rows(embedded_client):
    collection, numbers = embedded_client.create_collection("c", 1), range(ROWS)
    fields = [{"rest": n % 100, "text": f"text {n} " * 9, "meta": {"n": n}} for n in numbers]
    collection.upsert(numbers, np.zeros((ROWS, 1)), fields=fields)
    yield collection
    embedded_client.delete_collection("c")


def watch(monkeypatch, module, name):
    """Gives a list that gets the first argument of each call."""
    seen, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: seen.append(given[0]) or function(*given))
    return seen


def test_a_costly_test_sees_only_the_rows_that_a_cheap_one_leaves(rows, monkeypatch):
    searched = watch(monkeypatch, comparisons.pc, "match_substring")
    parsed = watch(monkeypatch, paths, "_parse")
    assert rows.count(where={"text": {"$contains": "t 107 "}, "rest": 7}) == 1
    assert rows.count(where={"$not": {"$or": [{"meta.n": 108}, {"rest": {"$ne": 8}}]}}) == 39
    assert sum(map(len, searched)) == len(parsed) == ROWS // 100


def test_scattered_strings_are_those_of_the_latest_writes(embedded_client, rng):
    """In many pieces with gaps, under updates that set and clear them, and past one join's size."""
    rows, count = embedded_client.create_collection("scattered", 1), 1500
    choices = None, "", "é", "needle", "x" * 30_000, "x" * 30_000 + "needle"
    texts = [choices[n] for n in rng.integers(len(choices), size=count)]
    chosen = rng.random(count) < 0.15
    rows.upsert(range(count), np.zeros((count, 1)), fields={"text": texts, "chosen": chosen})
    for _ in range(3):
        for test, holds in (
            ({"$contains": "needle"}, lambda text: "needle" in text),
            ({"$ne": ""}, bool),
            ({"$gt": "x"}, lambda text: text > "x"),
        ):
            known = [n for n in np.flatnonzero(chosen) if texts[n] is not None]
            for where_, outcome in (({"text": test}, True), ({"$not": {"text": test}}, False)):
                found = rows.get(where={"chosen": True} | where_).ids
                assert sorted(found) == [n for n in known if holds(texts[n]) == outcome]
        changed = rng.choice(count, 100, replace=False)
        for n in changed:
            texts[n] = choices[rng.integers(4)]
        rows.update(changed, {"text": [texts[n] for n in changed]})
    embedded_client.delete_collection("scattered")


def test_a_path_is_extracted_once_and_then_only_from_what_is_written(rows, monkeypatch):
    parsed = watch(monkeypatch, paths, "_parse")
    for bound in range(20):
        assert rows.count(where={"meta.n": {"$lt": bound}}) == bound
    assert len(parsed) == ROWS
    rows.upsert([-1], [[0]], fields=[{"meta": {"n": "x"}}])
    rows.update([3], [{"meta": {"n": "x"}}])
    assert rows.get(where={"meta.n": "x"}).ids.tolist() == [-1, 3]
    assert rows.count(where={"meta.n": 3}) == 0
    assert len(parsed) == ROWS + 2


@pytest.mark.parametrize("updates", [False, True])
def test_a_slow_call_sees_its_own_state_in_a_path_that_a_later_one_extracted(
    rows, monkeypatch, updates
):
    states, mask = [], where.Where.mask
    with monkeypatch.context() as patch:
        patch.setattr(where.Where, "mask", lambda *given: states.append(given[2]) or mask(*given))
        rows.count(where={"rest": 0})
    rows.upsert([0, -1], [[0], [0]], fields={"meta": [{"n": 9}, {"n": 1}]})
    if updates:
        rows.update([1], {"meta": [{"n": 9}]})
    assert rows.count(where={"meta.n": 9}) == 2 + updates
    monkeypatch.setattr(where.Where, "mask", lambda self, ctx, _: mask(self, ctx, states[0]))
    assert rows.count(where={"meta.n": {"$lt": 3}}) == 3
    assert rows.count(where={"meta.n": {"$in": [9]}}) == 1


@pytest.mark.parametrize(
    ("module", "name", "test"),
    [
        (comparisons.pc, "match_substring", lambda n: {"text": {"$contains": f"absent {n}"}}),
        (paths.Path, "values", lambda n: {f"meta.absent{n}": 1}),
    ],
)
def test_a_long_filter_stops_at_its_deadline(rows, monkeypatch, module, name, test):
    """The deadline passes during the third scan."""
    contexts, scans, scan = watch(monkeypatch, where, "Paths"), [], getattr(module, name)

    def scanning(*given):
        scans.append(None)
        if len(scans) == 3:
            contexts[0].gate.cancellation.deadline = time.monotonic()
        return scan(*given)

    monkeypatch.setattr(module, name, scanning)
    with pytest.raises(DeadlineExceededError):
        rows.count(where={"$or": list(map(test, range(200)))}, timeout=500)
    assert len(scans) == 3


def test_sparse_fields_take_about_their_values_memory_also_after_a_compaction():
    count, names = 40_000, [f"f{n}" for n in range(200)]

    def used(fields):
        with tensorwire.embedded() as client:
            collection = client.create_collection("c", 1)
            for ids, name in zip(np.arange(count).reshape(200, -1), fields, strict=False):
                collection.upsert(ids, np.zeros((len(ids), 1)), fields={name: ids})
            collection.delete(range(0, count, 3))
            collection.compact()
            assert collection.get([1, count - 2]).records() == [
                {"id": 1, "f0": 1},
                {"id": count - 2, name: count - 2},
            ]
            return client.info().memory_used

    # A number for every row in each field would be 41 MiB more.
    assert used(names) - used(itertools.repeat("f0")) < 2 << 20
