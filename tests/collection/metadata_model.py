"""Rows of mixed metadata as plain dictionaries, and random writes and filters on them."""

import datetime
import operator

EPOCH = datetime.datetime(2026, 1, 1)
NUMBERS = [-1, 0, -0.0, 1, 1.0, 1.5, 2, 2**53, 2**53 + 1, 2.0**53, 2**63 - 1, 2.0**63, 2**64 + 1]
WORDS = ["", "a", "ab", "é", "1", "null", '"', "2026-01-01", "2026-01-01T02:00+01:00"]
KEYS = ["a", "b", "a.b", "\\"]
ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
UNKNOWN = 0.5


def family(value):
    return "number" if type(value) in (int, float) else type(value)


def time_of(value):
    if not (isinstance(value, str) and value.startswith("2026")):
        return value
    time = datetime.datetime.fromisoformat(value)
    return time.astimezone(datetime.UTC).replace(tzinfo=None) if time.tzinfo else time


def holds(name, value, given):
    """0, 1 or `UNKNOWN`."""
    if name == "$exists":
        return (value is not None) == given
    if name in ("$ne", "$nin"):
        return 1 - holds({"$ne": "$eq", "$nin": "$in"}[name], value, given)
    listed = given if name == "$in" else [given]
    if not listed:
        return 0
    if isinstance(value, datetime.datetime):
        listed = list(map(time_of, listed))
    elif isinstance(listed[0], datetime.datetime):
        value = list(map(time_of, value)) if isinstance(value, list) else time_of(value)
    if isinstance(value, list) and name in ("$in", "$contains"):
        return any(family(item) == family(g) and item == g for item in value for g in listed)
    if not (alike := [each for each in listed if family(each) == family(value)]):
        return UNKNOWN
    if name == "$contains":
        return alike[0] in value if isinstance(value, str) else UNKNOWN
    return ORDERS[name](value, alike[0]) if name in ORDERS else value in alike


class MetadataModel:
    """``rng`` is a `random.Random`. A row has only its values that are not null."""

    def __init__(self, rng, collection):
        self.rng, self.collection = rng, collection
        self.rows, self.paths = {}, {}
        # The fields that the collection knows, and whether "price" is of floats by now.
        self.fields, self.price = set(), None
        self.declare_meta()

    def declare_meta(self):
        self.collection.declare_fields({"meta": "json"})
        self.fields.add("meta")

    def some_json(self, depth=2):
        rng = self.rng
        kind = rng.choice(["scalar"] * 3 + ["list", "dict", "dict"] * bool(depth))
        if kind == "list":
            return [self.some_json(depth - 1) for _ in range(rng.randrange(4))]
        if kind == "dict":
            return {key: self.some_json(depth - 1) for key in rng.sample(KEYS, rng.randrange(5))}
        return rng.choice(rng.choice([NUMBERS, NUMBERS, WORDS, WORDS, [True, False, None]]))

    def makers(self):
        """For one write. Its values of "meta" are often alike, and so go as a typed column."""
        rng = self.rng
        prices = rng.choice([[1, 20], [1, 20], [3.0, 20], [3.0], [19.99, 20]])
        most_readers = rng.choice([1, 4])
        alike = rng.choice(
            [NUMBERS, WORDS, [1, 2], [0.5, 2.0], [True], [["a"], []], [[1, 2], []], *[None] * 9]
        )
        return {
            "price": lambda: rng.choice(prices),
            "word": lambda: rng.choice(WORDS),
            "readers": lambda: rng.sample(range(5), rng.randrange(most_readers)),
            "day": lambda: EPOCH + datetime.timedelta(hours=rng.randrange(3)),
            "meta": lambda: rng.choice(alike) if alike else self.some_json(),
            "doc": lambda: {key: self.some_json() for key in rng.sample(KEYS, 3)},
        }

    def some_test(self, kind):
        rng, hours = self.rng, [EPOCH + datetime.timedelta(hours=n) for n in range(3)]
        pool = {
            "price": [*NUMBERS, 3, 19.99, 20, 20.0],
            "word": WORDS,
            "readers": [0, 1, 2.0, 2.5],
            "day": rng.choice([hours, WORDS[-2:]]),
            "path": rng.choice([NUMBERS, WORDS, [*NUMBERS, *WORDS, True], [True, False], hours]),
        }[kind]
        names = ["$in", "$nin", "$exists", *["$contains"] * (kind in ("word", "readers", "path"))]
        name = rng.choice(names + ["$eq", "$ne", *ORDERS] * (kind != "readers"))
        if name == "$exists":
            return {name: rng.random() < 0.5}
        is_list = name in ("$in", "$nin")
        return {name: rng.choices(pool, k=rng.randrange(4)) if is_list else rng.choice(pool)}

    def some_filter(self, depth=2):
        rng = self.rng
        if depth and (kind := rng.choice(["$and", "$and", "$or", "$not", "", ""])):
            parts = [self.some_filter(depth - 1) for _ in range(rng.randint(1, 3))]
            return {kind: parts[0] if kind == "$not" else parts}
        if (field := rng.choice(sorted(self.fields))) not in ("meta", "doc"):
            return {field: self.some_test(field)}
        keys = rng.choices(KEYS, k=rng.choice([0, 1, 1, 1, 2]))
        path = ".".join([field, *(k.replace("\\", "\\\\").replace(".", "\\.") for k in keys)])
        self.paths[path] = [field, *keys]
        return {path: self.some_test("path")}

    def truth(self, where, row):
        ((key, test),) = where.items()
        if key == "$not":
            return 1 - self.truth(test, row)
        if key in ("$and", "$or"):
            return (min if key == "$and" else max)(self.truth(each, row) for each in test)
        for each in self.paths.get(key, [key]):
            row = row.get(each) if isinstance(row, dict) else None
        ((name, given),) = test.items()
        return holds(name, row, given)

    def matching(self, where):
        return sorted(key for key, row in self.rows.items() if self.truth(where, row) == 1)

    def write(self):
        kinds = self.upsert, self.update, self.update_where, self.delete, self.drop, self.compact
        self.rng.choices(kinds, [10, 3, 3, 1, 1, 1])[0]()

    def some_rows(self, count, nulls):
        makers = dict(self.rng.sample(sorted(self.makers().items()), self.rng.randint(1, 6)))
        return [
            {name: None if self.rng.random() < nulls else make() for name, make in makers.items()}
            for _ in range(count)
        ]

    def store(self, ids, rows, whole):
        prices = [row["price"] for row in rows if row.get("price") is not None]
        if any(price % 1 if self.price else type(price) is float for price in prices):
            self.price = float
        self.price = self.price or (int if prices else None)
        for key, row in zip(ids, rows, strict=True):
            merged = ({} if whole else self.rows[key]) | row
            self.rows[key] = {name: value for name, value in merged.items() if value is not None}
            self.fields |= row.keys()

    def upsert(self):
        rng = self.rng
        ids = rng.choices(range(150), k=rng.choice([0, 1, 3, 60]))
        rows = self.some_rows(len(ids), rng.choice([0, 0.3]))
        where = self.some_filter() if rng.random() < 0.15 else None
        for key in self.matching(where) if where else ():
            del self.rows[key]
        self.store(ids, rows, whole=True)
        sent = [
            {
                name: v if v is not None or name != "word" else float("nan")
                for name, v in row.items()
            }
            for row in rows
        ]
        if rows and rng.random() < 0.5:
            sent = {name: [row[name] for row in sent] for name in rows[0]}
        self.collection.upsert(ids, [[key] for key in ids], fields=sent, replace_where=where)

    def update(self):
        ids = self.rng.sample(sorted(self.rows), min(len(self.rows), 8))
        self.store(ids, rows := self.some_rows(len(ids), 0.3), whole=False)
        assert self.collection.update(ids, rows) == len(ids)

    def update_where(self):
        ids, (row,) = self.matching(where := self.some_filter()), self.some_rows(1, 0.3)
        self.store(ids, [row] * len(ids), whole=False)
        assert self.collection.update(fields=row, where=where) == len(ids), where

    def delete(self):
        ids = self.matching(where := self.some_filter())
        self.rows = {key: row for key, row in self.rows.items() if key not in ids}
        assert self.collection.delete(where=where) == len(ids), where

    def drop(self):
        self.collection.drop_field(name := self.rng.choice(sorted(self.fields)))
        self.fields.remove(name)
        self.price = None if name == "price" else self.price
        for row in self.rows.values():
            row.pop(name, None)
        self.declare_meta()

    def compact(self):
        self.collection.compact()

    def check_rows(self):
        """By `repr`, which tells 1 from 1.0 and True."""

        def shown(row):
            return {name: repr(value) for name, value in row.items()}

        def expected(key, row):
            price = {"price": self.price(row["price"])} if "price" in row else {}
            return shown({"id": key} | row | price)

        got = self.collection.get().records()
        assert list(map(shown, got)) == [expected(*each) for each in sorted(self.rows.items())]
        assert self.collection.info().fields.keys() == self.fields

    def check_filter(self, where):
        got = self.collection.get(where=where, fields=()).ids.tolist()
        assert got == self.matching(where), where
        return got
