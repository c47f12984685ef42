"""A real server on the GPU, whose answers must be those of the NumPy back end.

It saves each part's figures as it goes, and a part that fails stops no other.
"""

import argparse
import json
import math
import statistics
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import tensorwire

CLIENTS, K, WORDS = 16, 10, 500
# More than any call here asks for, so that only the device's limit refuses one.
HOST_LIMIT = 1 << 42


def assert_same(found, expected):
    """Two results of one kind. Back ends may round a distance apart, but not rank differently."""
    names = ("ids", "indices", "offsets", "rows", "originals", "distances", "scores")
    for name in (name for name in names if getattr(expected, name, None) is not None):
        ours, right = np.asarray(getattr(found, name)), np.asarray(getattr(expected, name))
        if right.dtype.kind == "f":
            np.testing.assert_allclose(ours, right, rtol=1e-6, atol=1e-6, err_msg=name)
        else:
            np.testing.assert_array_equal(ours, right, err_msg=name)


def raises(kind, call):
    """The message of the error that ``call`` must raise."""
    try:
        call()
    except kind as error:
        return str(error)
    raise AssertionError(f"the call did not raise {kind.__name__}")


class Parts:
    """Each public method is a part, and gives its figures."""

    def __init__(self, options, server, reference):
        self._options, self._server, self._reference = options, server, reference
        rng, count, features = np.random.default_rng(0), options.rows, options.features
        spreads = np.exp(-4 * np.arange(features) / features, dtype=np.float32)
        drawn = rng.standard_normal((count + 64, features), np.float32) * spreads
        self._rows, self._queries = drawn[:count], drawn[count:]
        self._rows[1::50] = self._rows[:-1:50] + 0.1 * self._rows[1::50]  # Near copies.
        self._fields = {
            "shard": np.arange(count) % 100,
            "votes": rng.random(count),
            "text": [f"w{a} w{b} w{c}" for a, b, c in rng.integers(WORDS, size=(count, 3))],
        }
        for client in (server, reference):
            client.put("rows", self._rows)
            docs = client.create_collection("docs", features, metric="cosine", dtype="float32")
            docs.upsert(np.arange(count), self._rows, fields=self._fields)

    def collections(self):
        query, queries = self._queries[0], self._queries
        searches = {
            "1 query": lambda docs: docs.search(query, K),
            "1 query, 50% match": lambda docs: docs.search(query, K, where={"shard": {"$lt": 50}}),
            "1 query, 1% match": lambda docs: docs.search(query, K, where={"shard": 7}),
            "64 queries": lambda docs: docs.search(queries, K),
            "radius_search": lambda docs: docs.radius_search(self._rows[100:108], 0.05),
            "find_duplicates, 2% match": lambda docs: docs.find_duplicates(
                0.05, where={"shard": {"$lt": 2}}
            ),
        }
        figures = self._of_collection(searches)
        for client in (self._server, self._reference):
            docs = client.collection("docs")
            docs.delete(where={"shard": {"$gte": 60}})
            docs.upsert(np.arange(32), queries[:32], fields={"shard": np.full(32, 7)})
            docs.compact()
        after = {f"{name}, after writes": search for name, search in searches.items()}
        return figures | self._of_collection(after)

    def ranking(self):
        query, words = self._queries[1], "w1 w2 w3"
        votes, match = {"field": "votes", "weight": 0.1}, {"field": "text", "match": words}
        return self._of_collection(
            {
                "boost": lambda docs: docs.search(query, K, boost=votes),
                "group_by": lambda docs: docs.search(query, K, group_by="shard"),
                "keyword_search": lambda docs: docs.keyword_search("text", words, K),
                "hybrid": lambda docs: docs.search(query, K, boost=match | {"weight": 0.3}),
            }
        )

    def pipelines(self):
        def centres(client):
            """Of each query's neighbours. They are stored, and searched for in turn."""
            p = client.pipeline()
            near = p.take("rows", p.knn(self._queries[:4], "rows", K).indices)
            p.put("centres", mean := p.reduce(near, "mean", axis=1))
            return p.run(p.knn(mean, "rows", 1))

        found, expected = centres(self._server), centres(self._reference)
        np.testing.assert_array_equal(found.indices, expected.indices)
        stored = (client.get("centres") for client in (self._server, self._reference))
        np.testing.assert_allclose(*stored, atol=1e-6)
        return {"search, take, mean, put, search": self._milliseconds(centres, self._server)}

    def clients(self):
        """Each has a connection of its own, and sends single queries."""
        expected, calls = self._reference.knn(self._queries, "rows", K), self._options.calls

        def ask(first):
            with tensorwire.Client(self._server.address) as client:
                picks = [(first + 7 * turn) % len(self._queries) for turn in range(calls)]
                return [(pick, client.knn(self._queries[pick], "rows", K)) for pick in picks]

        self._server.knn(self._queries[0], "rows", K)
        start = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            answers = [answer for own in pool.map(ask, range(CLIENTS)) for answer in own]
        seconds = time.perf_counter() - start
        for pick, found in answers:
            assert_same(found, tensorwire.Neighbors(*(each[pick] for each in expected)))
        return {f"queries a second from {CLIENTS} clients": len(answers) / seconds}

    def cancellation(self):
        """A search that would take many seconds ends soon after its deadline, and frees all."""
        server = self._server
        server.knn(self._queries[0], "rows", K, p=3)
        idle = server.info().memory_used
        raises(
            tensorwire.DeadlineExceededError, lambda: server.knn(None, "rows", K, p=3, timeout=0.1)
        )
        start = time.perf_counter()
        while server.info().memory_used > idle:
            assert time.perf_counter() - start < self._options.stop_seconds, "it has not stopped"
            time.sleep(0.002)
        stopped = 1000 * (time.perf_counter() - start)
        self._check_serves(server)
        return {"ms from the deadline until its memory is free": stopped}

    def out_of_memory(self):
        """First the budget refuses a call. Then a server that counts on too much meets the card."""
        card = self._server.info().memory_limit - HOST_LIMIT
        side = math.isqrt(card)  # The distances are four times the card.

        def too_large(client):
            p, points = client.pipeline(), np.zeros((side, 1), np.float32)
            return p.run(p.reduce(p.cdist(points, points), "max"))

        said = {
            "budget": raises(tensorwire.ResourceExhaustedError, lambda: too_large(self._server))
        }
        assert "device memory" in said["budget"], said["budget"]
        self._check_serves(self._server)
        with tensorwire.local(
            backend="cuda", memory_limit=HOST_LIMIT, device_memory_limit=HOST_LIMIT
        ) as misled:
            misled.put("rows", self._rows)
            said["card"] = raises(tensorwire.ResourceExhaustedError, lambda: too_large(misled))
            assert "the GPU is out of memory" in said["card"], said["card"]
            self._check_serves(misled)
        return said

    def _check_serves(self, client):
        assert_same(*(each.knn(self._queries[2], "rows", K) for each in (client, self._reference)))

    def _of_collection(self, searches):
        ours, theirs = (client.collection("docs") for client in (self._server, self._reference))
        figures = {}
        for name, search in searches.items():
            assert_same(search(ours), expected := search(theirs))
            assert len(expected.scores if expected.distances is None else expected.distances), name
            figures[name] = self._milliseconds(search, ours)
        return figures

    def _milliseconds(self, call, target):
        times = []
        for _ in range(self._options.calls):
            start = time.perf_counter()
            call(target)
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times)


PARTS = [name for name in vars(Parts) if not name.startswith("_")]


def main(arguments=None):
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"{', '.join(PARTS)}; or all")
    parser.add_argument("--results", type=Path, default=Path("build/gpu-check/server.json"))
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--features", type=int, default=384)
    parser.add_argument("--calls", type=int, default=100, help="for each figure")
    parser.add_argument("--stop-seconds", type=float, default=1, help="for a cancelled call")
    parser.add_argument("--backend", default="cuda", help="another serves to try the stage itself")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as opened:
        server = tensorwire.local(backend=options.backend, memory_limit=HOST_LIMIT)
        opened.enter_context(server)
        parts = Parts(options, server, opened.enter_context(tensorwire.embedded(backend="numpy")))
        results = {"card": server.info().device, "rows": [options.rows, options.features]}
        for name in options.parts or PARTS:
            try:
                results[name] = getattr(parts, name)()
            except Exception:
                results[name] = {"failure": traceback.format_exc()}
            print(f"{name}: {results[name].get('failure') or results[name]}", flush=True)
            options.results.write_text(json.dumps(results, indent=1), encoding="utf-8")
    failed = [name for name in PARTS if "failure" in results.get(name, ())]
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
