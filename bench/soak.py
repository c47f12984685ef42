"""A mixed soak of one server on loopback: ``python -m bench.soak``.

Each client makes a call, checks the answer against float64 NumPy, and rests. It exits with 1 if
an answer was wrong, an error was unexpected, or memory was left reserved.
"""

import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import click
import numpy as np
import psutil

import tensorwire
from bench import soak_writers
from tensorwire.v1 import compute_pb2
from tests.support.service import MIB, Upload, Watched, endless, operand, refusal

CLIENTS = 4
# The mean rest between a client's calls, which keeps the whole soak under half a core.
REST_SECONDS = 0.1
# The allocator and the thread pools fill up during this share of the run.
SETTLING = 0.2
# Afterwards one writer, and then many, each write for this share of that time.
WRITERS_SHARE = 1 / 6
CORPUS = np.random.default_rng(0).standard_normal((20_000, 64), np.float32)
MAX_TABLE_ROWS = 2000


def close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


class Visitor:
    """One client, with a stored table of its own and a copy of what that must hold."""

    def __init__(self, server, client, number):
        self.server, self.client = server, client
        self.rng = np.random.default_rng(number)
        self.name = f"table-{number}"
        self.replace()

    def rows(self, most, features=64):
        return self.rng.standard_normal((self.rng.integers(1, most), features), np.float32)

    def small_op(self):
        x, y = self.rows(40, 24), self.rows(40, 24)
        wide = x.astype(np.float64)
        match self.rng.integers(4):
            case 0:
                close(self.client.cdist(x, y, p=1), abs(wide[:, None] - y).sum(2))
            case 1:
                close(self.client.matmul(x, y, transpose_y=True), wide @ y.T)
            case 2:
                norms = np.linalg.norm(wide, axis=1) * np.linalg.norm(y[0])
                close(self.client.cos_sim(x, y[0]).similarity, wide @ y[0] / norms)
            case 3:
                close(self.client.cross(x[:, :3], x[:, 3:6], axis=1), np.cross(x[:, :3], x[:, 3:6]))

    def streamed_op(self):
        x = self.rng.integers(0, 256, (self.rng.integers(1100, 12_000), 1000), np.uint8)
        assert np.array_equal(self.client.transpose(x), x.T)

    def search(self, name="corpus", corpus=CORPUS):
        query, k = self.rng.standard_normal(64), int(self.rng.integers(1, 30))
        distances, indices = self.client.knn(query, name, k)
        exact = np.linalg.norm(corpus - query, axis=1)
        close(distances, np.sort(exact)[:k])
        close(distances, exact[indices])

    def replace(self):
        self.table = self.rows(200)
        self.client.put(self.name, self.table, persistent=False)

    def write(self):
        rows = self.rows(50)
        if len(self.table) > MAX_TABLE_ROWS:
            self.client.delete(self.name)
            self.replace()
        elif self.rng.random() < 0.5:
            self.client.append(self.name, rows)
            self.table = np.concatenate([self.table, rows])
        else:
            places = self.rng.permutation(len(self.table))[: len(rows)]
            self.table[places] = rows[: len(places)]
            self.client.set_rows(self.name, places, self.table[places])
        assert np.array_equal(self.client.get(self.name), self.table)
        self.search(self.name, self.table)

    def collection(self):
        collection, ids = (
            self.client.collection("soaked"),
            self.rng.integers(soak_writers.ROWS, size=40),
        )
        soak_writers.upsert(collection, ids, next(soak_writers.GENERATIONS))
        soak_writers.find(collection, int(ids[0]))

    def cancellation(self):
        if self.rng.random() < 0.7:
            upload = Upload(self.server.compute, 32, first=8).admitted()
            time.sleep(self.rng.random() / 50)
            assert upload.call.cancel()
        else:
            call = self.server.compute.Knn.future(endless(), timeout=0.05)
            assert call.code().name == "DEADLINE_EXCEEDED", call.details()

    def bad_request(self):
        cases = (
            (operand(shape=[MIB], data=bytes(MIB)), "INVALID_ARGUMENT", "MALFORMED_REQUEST"),
            ({"stored": "absent"}, "NOT_FOUND", "TENSOR_NOT_FOUND"),
            (operand(np.ones((30_000, 1))), "RESOURCE_EXHAUSTED", "MEMORY_LIMIT"),
            (operand(np.ones(3)), "INVALID_ARGUMENT", "INVALID_ARGUMENT"),
        )
        x, code, reason = cases[self.rng.integers(len(cases))]
        with refusal(code, reason):
            self.server.compute.Cdist(compute_pb2.CdistRequest(x=x, y=x))


# How often each kind of step comes.
MIX = {
    Visitor.small_op: 30,
    Visitor.search: 20,
    Visitor.write: 18,
    Visitor.collection: 15,
    Visitor.bad_request: 10,
    Visitor.cancellation: 4,
    Visitor.streamed_op: 3,
}


def visit(server, number, end):
    """Counts the steps by their kind, and by whether they went as they should."""
    steps, chance = Counter(), random.Random(number)
    with server.client(timeout=120) as client:
        visitor = Visitor(server, client, number)
        while time.monotonic() < end:
            (step,) = chance.choices(list(MIX), list(MIX.values()))
            try:
                step(visitor)
                steps[step.__name__, True] += 1
            except (AssertionError, tensorwire.TensorwireError) as error:
                steps[step.__name__, False] += 1
                print(f"{step.__name__}: {error!r:.500}", file=sys.stderr)
            time.sleep(chance.uniform(0, 2 * REST_SECONDS))
        client.delete(visitor.name)
    return steps


@click.command()
@click.option("--minutes", default=10.0, type=click.FloatRange(0.1, 60), show_default=True)
@click.option("--backend", default="auto", show_default=True)
def main(minutes, backend):
    """Soaks a private server, and reports its calls, errors and memory."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Watched(
            "--memory-limit=1GiB", "--data-dir", folder, "--purge-after=20", backend=backend
        ) as server,
        server.client() as client,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        client.put("corpus", CORPUS)
        collection = soak_writers.filled(client)
        # Compile first, so that the compiler's memory is not taken for growth.
        first = Visitor(server, client, CLIENTS)
        for step in [*MIX] * 20:
            step(first)
        client.delete(first.name)

        def cpu_seconds():
            return server.cpu_seconds() + sum(psutil.Process().cpu_times()[:2])

        def calls(**labels):
            return int(server.metric("calls_total", **labels))

        statuses = "OK", "CANCELLED", "DEADLINE_EXCEEDED", "INVALID_ARGUMENT", "NOT_FOUND"
        statuses += "RESOURCE_EXHAUSTED", "UNAVAILABLE", "INTERNAL"
        before = {status: calls(status=status) for status in statuses}
        end, spent, resident = time.monotonic() + 60 * minutes, cpu_seconds(), []
        visits = [pool.submit(visit, server, number, end) for number in range(CLIENTS)]
        while time.monotonic() < end:
            resident.append(server.resident_bytes() / MIB)
            time.sleep(0.5)
        steps = sum((each.result() for each in visits), Counter())
        counts = {status: calls(status=status) - before[status] for status in statuses}
        cores = (cpu_seconds() - spent) / (60 * minutes)
        soak_writers.report(collection, min(WRITERS_SHARE * 60 * minutes, 60))
        client.delete("corpus")
        client.delete_collection(collection.name)
        server.until("open_calls", 0)
        info = client.info()

    fifth = int(len(resident) * SETTLING)
    early, late = (
        statistics.median(part) for part in (resident[fifth:][:fifth], resident[-fifth:])
    )
    failed = sum(count for (_, well), count in steps.items() if not well)
    errors = sum(" error " in line for line in server.lines)
    print(f"{minutes:g} minutes on {info.backend} ({info.device}), using {cores:.2f} cores in all")
    print("steps:", ", ".join(f"{steps[s.__name__, True]:,} {s.__name__}" for s in MIX))
    print(f"calls: {sum(counts.values()):,};", ", ".join(f"{n:,} {s}" for s, n in counts.items()))
    print(f"wrong answers and unexpected errors: {failed}; errors in the log: {errors}")
    print(f"resident MiB: {early:.1f} early, {late:.1f} late, {max(resident):.1f} at most")
    print(f"memory_used at the end: {info.memory_used}")
    sys.exit(bool(failed or errors or info.memory_used))


if __name__ == "__main__":
    main()
