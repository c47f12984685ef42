"""A collection as a plain dictionary, and random calls to hold a real one against it."""

import copy
import datetime
import operator

import numpy as np

from tests.store.harness import whole_numbers

EPOCH = datetime.datetime(2026, 1, 1)
WORDS = ["", "a", "ab", "b", "é", "日本", "z\0z", "😀", "\uffff"]
VALUES = {
    "flag": lambda rng: bool(rng.integers(2)),
    "number": lambda rng: int(rng.integers(-2, 3)) + 2**62 * int(rng.integers(2)),
    "score": lambda rng: [-0.0, 0.0, 0.5, 2.0, np.inf][rng.integers(5)],
    "word": lambda rng: WORDS[rng.integers(len(WORDS))],
    "day": lambda rng: EPOCH + datetime.timedelta(microseconds=int(rng.integers(-2, 3))),
    "tags": lambda rng: [VALUES["word"](rng) for _ in range(rng.integers(4))],
}
COMPARISONS = {
    **{f"${name}": getattr(operator, name) for name in ("eq", "ne", "gt", "lt")},
    "$gte": operator.ge,
    "$lte": operator.le,
    "$in": lambda value, listed: value in listed,
    "$nin": lambda value, listed: value not in listed,
    "$contains": operator.contains,
}


def truth(where, row):
    """SQL's logic, with unknown as a half: AND is then the least, and OR the greatest."""
    truths = []
    for key, test in where.items():
        if key == "$not":
            truths.append(1 - truth(test, row))
        elif key in ("$and", "$or"):
            parts = [truth(each, row) for each in test]
            truths.append(min(parts, default=1) if key == "$and" else max(parts, default=0))
        else:
            value = row.get(key)
            for name, given in (test if isinstance(test, dict) else {"$eq": test}).items():
                if name == "$exists":
                    truths.append((value is not None) == given)
                elif value is None and given != []:
                    truths.append(0.5)
                else:
                    truths.append(COMPARISONS[name](value, given))
    return min(truths, default=1)


def listed(columns, place=()):
    """Fields as lists, with None for a null."""
    return {name: values[place].tolist() for name, values in columns.items()}


class Model:
    """Its rows are in the order in which they were upserted."""

    def __init__(self, rng, dim, ids=120, id_type=str):
        self.rng, self.dim = rng, dim
        self.ids = [
            n * 7919 - 2**61 if id_type is int else f"{WORDS[n % 9]}{n}" for n in range(ids)
        ]
        self.rows, self.vectors, self.fields = {}, {}, []

    def copy(self):
        twin = copy.copy(self)
        twin.rows, twin.vectors, twin.fields = dict(self.rows), dict(self.vectors), [*self.fields]
        return twin

    def some(self, items, most):
        """With repeats."""
        count = self.rng.integers(most + 1) if items else 0
        return [items[i] for i in self.rng.integers(max(len(items), 1), size=count)]

    def some_fields(self, count):
        rng, nulls = self.rng, self.rng.choice([0, 0.3, 1], p=[0.45, 0.45, 0.1])
        return {
            name: [None if rng.random() < nulls else VALUES[name](rng) for _ in range(count)]
            for name in self.some(list(VALUES), 8)
        }

    def some_filter(self, depth=3):
        rng = self.rng
        if depth and (kind := rng.choice(["$and", "$or", "$not", "", ""])):
            parts = [self.some_filter(depth - 1) for _ in range(1 + rng.integers(3))]
            return {str(kind): parts[0] if kind == "$not" else parts}
        name = ["$id", *self.fields][rng.integers(len(self.fields) + 1)]
        value = VALUES.get("word" if name == "tags" else name, self._some_id)
        names = ["$exists", *(["$contains"] if name == "tags" else COMPARISONS)]
        tests = {}
        for test in self.some(names, 2):
            if test == "$exists":
                tests[test] = bool(rng.integers(2))
            elif test in ("$in", "$nin"):
                tests[test] = [value(rng) for _ in range(rng.integers(4))]
            elif test != "$contains" or isinstance(value(rng), str):
                tests[test] = value(rng)
        return {name: tests or ({"$exists": True} if name == "tags" else value(rng))}

    def _some_id(self, rng):
        return self.ids[rng.integers(len(self.ids))]

    def matching(self, where):
        return [key for key, row in self.rows.items() if truth(where or {}, row) == 1]

    def some_write(self, most=60):
        """Makes a write here, and gives a function that makes it on a collection."""
        kind = self.rng.choice(["upsert", "update", "delete", "where"], p=[0.55, 0.25, 0.15, 0.05])
        ids = self.some(list(self.rows) if kind == "update" else self.ids, most)
        if kind in ("delete", "where"):
            where = self.some_filter() if kind == "where" or self.rng.random() < 0.5 else None
            ids = None if kind == "where" else ids
            gone = [key for key in self.matching(where) if ids is None or key in ids]
            for key in gone:
                del self.rows[key], self.vectors[key]

            def delete(collection):
                assert collection.delete(ids, where=where) == len(gone)

            return delete
        fields, vectors = self.some_fields(len(ids)), whole_numbers(self.rng, len(ids), self.dim)
        vectors[:, 2:] = vectors[:, :1] > 0  # So that many distances tie.
        self.fields += [name for name in fields if ids and name not in self.fields]
        for row, key in enumerate(ids):
            given = {name: values[row] for name, values in fields.items()}
            if kind == "update":
                self.rows[key] = self.rows[key] | given
            else:
                self.rows.pop(key, None)
                self.rows[key], self.vectors[key] = {"$id": key, **given}, vectors[row]
        if kind == "update":
            return lambda collection: collection.update(ids, fields)
        return lambda collection: collection.upsert(ids, vectors, fields=fields)

    def columns(self, ids):
        return {name: [self.rows[key].get(name) for key in ids] for name in self.fields}

    def contents(self, ids=None):
        ids = sorted(self.rows) if ids is None else ids
        return ids, [self.vectors[key].tolist() for key in ids], self.columns(ids)

    def ranked(self, query, ids):
        """Pairs of a squared distance and an id, nearest first. Python's sort keeps ties."""
        pairs = [(float(((self.vectors[key] - query) ** 2).sum()), key) for key in ids]
        return sorted(pairs, key=lambda pair: pair[0])

    def check(self, collection):
        """Holds each kind of read against the dictionary, under a random filter."""
        rng = self.rng
        where = None if rng.random() < 0.2 else self.some_filter()
        self.check_reads(collection, where)
        self.check_searches(collection, where, self_search=rng.random() < 0.15)

    def check_reads(self, collection, where):
        matching = self.matching(where)
        assert collection.count(where=where) == len(matching), where
        assert contents(collection, where=where) == self.contents(sorted(matching))
        asked = self.some(self.ids, 50)
        expected = self.contents([key for key in asked if key in matching])
        assert contents(collection, asked, where=where) == expected
        after, limit = self._some_id(self.rng), int(self.rng.integers(20))
        for ids in (None, asked):
            page = sorted(k for k in matching if k > after and (ids is None or k in ids))[:limit]
            assert collection.get(ids, where=where, after=after, limit=limit).ids.tolist() == page

    def check_searches(self, collection, where, self_search=False):
        matching, k = self.matching(where), int(self.rng.choice([1, 5, 40]))
        queries = None if self_search else whole_numbers(self.rng, 3, self.dim)
        if self_search:
            others = {key: [other for other in matching if other != key] for key in matching}
            ranks = [self.ranked(self.vectors[key], others[key]) for key in matching]
        else:
            ranks = [self.ranked(query, matching) for query in queries]
        radius = ranks[0][len(ranks[0]) // 4][0] if ranks and ranks[0] else 1
        hits = collection.search(queries, k, where=where, fields=None)
        near = collection.radius_search(queries, radius, where=where, fields=self.fields)
        assert len(hits.ids) == len(near.offsets) - 1 == len(ranks)
        for number, rank in enumerate(ranks):
            within = [pair for pair in rank if pair[0] <= radius]
            own = slice(*near.offsets[number : number + 2])
            for found, place, expected in ((hits, number, rank[:k]), (near, own, within)):
                assert list(zip(found.distances[place], found.ids[place], strict=True)) == expected
                assert listed(found.fields, place) == self.columns([key for _, key in expected])
        if self_search:
            assert hits.query_ids.tolist() == near.query_ids.tolist() == matching


def contents(collection, ids=None, where=None):
    rows = collection.get(ids, where=where, vectors=True)
    return rows.ids.tolist(), rows.vectors.tolist(), listed(rows.fields)


def created(client, model, name="c", **options):
    return client.create_collection(name, model.dim, metric="sqeuclidean", **options)
