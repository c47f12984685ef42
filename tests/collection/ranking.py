"""Rankings by brute force in float64, and clients on an engine that a test can look into."""

import math
import types
from collections import Counter
from contextlib import contextmanager

import numpy as np

from tensorwire.embedded_client import EmbeddedClient
from tensorwire_server.engine.engine import Engine


@contextmanager
def client_on(backend):
    engine = Engine(backend)
    transport = types.SimpleNamespace(run=lambda call, *_: engine.run(call), close=engine.close)
    with EmbeddedClient(transport) as client:
        client.engine = engine
        yield client


def sentences(rng, count, vocabulary=30, longest=8):
    """Words are as unevenly common as in real text. Some texts are empty."""
    shares = 1 / np.arange(1, vocabulary + 1)
    lengths = rng.integers(longest + 1, size=count)
    words = rng.choice(vocabulary, lengths.sum(), p=shares / shares.sum())
    return [" ".join(f"w{w}" for w in some) for some in np.split(words, lengths.cumsum()[:-1])]


def bm25(texts, query):
    counted = [None if text is None else Counter(text.split()) for text in texts]
    present = [counts for counts in counted if counts is not None]
    mean = sum(counts.total() for counts in present) / max(len(present), 1)
    scores = np.zeros(len(texts))
    for word in sorted(set(query.split())):
        having = [row for row, counts in enumerate(counted) if counts and word in counts]
        idf = math.log(1 + (len(present) - len(having) + 0.5) / (len(having) + 0.5))
        for row in having:
            count, length = counted[row][word], counted[row].total()
            scores[row] += idf * count / (count + 1.2 * (0.25 + 0.75 * length / mean))
    return scores


def matches(row, where):
    """For filters of one test."""
    ((field, test),) = where.items()
    ((operator, value),) = test.items()
    if row[field] is None:
        return False
    if operator == "$match":
        return set(value.split()) <= set(row[field].split())
    return row[field] >= value if operator == "$gte" else row[field] < value


def gains(rows, boost, query):
    if "where" in boost:
        return np.array([matches(row, boost["where"]) for row in rows], float)
    values = [row[boost["field"]] for row in rows]
    if (text := boost.get("match")) is not None:
        scores = bm25(values, text if isinstance(text, str) else text[query])
        return scores / (scores.max(initial=0) or 1)
    if "near" in boost:
        near, half_life = boost["near"], boost["half_life"]
        values = [None if v is None else 0.5 ** (abs(v - near) / half_life) for v in values]
    return np.array([0 if v is None or v != v else v for v in values], float)


class Mirror:
    """A collection of squared distances, and its rows in the order in which they were upserted."""

    def __init__(self, collection):
        self.collection, self.rows = collection, {}

    def upsert(self, ids, vectors, **fields):
        self.collection.upsert(ids, vectors, fields=fields)
        for place, key in enumerate(ids):
            self.rows.pop(key, None)
            values = {name: column[place] for name, column in fields.items()}
            self.rows[key] = {"id": key, "vector": vectors[place], **values}

    def update(self, ids, **fields):
        self.collection.update(ids, fields)
        for place, key in enumerate(ids):
            self.rows[key] |= {name: column[place] for name, column in fields.items()}

    def delete(self, ids):
        self.collection.delete(ids)
        for key in ids:
            del self.rows[key]

    def matching(self, where):
        return [row for row in self.rows.values() if where is None or matches(row, where)]

    def ranking(self, vector, number, own, k, *, where=None, offset=0, boost=(), **options):
        """The ids, distances and scores for the query with that number."""
        rows = self.matching(where)
        vectors = np.array([row["vector"] for row in rows], float).reshape(-1, len(vector))
        distances = ((vectors - vector) ** 2).sum(axis=1)
        scores = sum(each["weight"] * gains(rows, each, number) for each in boost) - distances
        found, seen, field = [], Counter(), options.get("group_by")
        for place in np.argsort(-scores, kind="stable"):
            row = rows[place]
            if row["id"] == own or distances[place] > options.get("max_distance", math.inf):
                continue
            if field and row[field] is not None:
                seen[group := "nan" if row[field] != row[field] else row[field]] += 1
                if seen[group] > options.get("per_group", 1):
                    continue
            found.append((row["id"], distances[place], scores[place]))
        return found[offset : offset + k]

    def check(self, k, queries=None, ids=None, **options):
        if ids is None:
            hits = self.collection.search(queries, k, **options)
        else:
            hits = self.collection.similar(ids, k, **options)
            assert hits.query_ids.tolist() == ids
            queries = [self.rows[key]["vector"] for key in ids]
        assert (hits.scores is None) == (not options.get("boost"))
        for number, (vector, got) in enumerate(zip(queries, hits.records(), strict=True)):
            expected = self.ranking(vector, number, ids and ids[number], k, **options)
            pairs = [(hit["id"], hit["distance"]) for hit in got]
            assert pairs == [each[:2] for each in expected], (k, options)
            scores = [hit.get("score", -hit["distance"]) for hit in got]
            np.testing.assert_allclose(scores, [each[2] for each in expected], 1e-13, 1e-12)
        return hits
