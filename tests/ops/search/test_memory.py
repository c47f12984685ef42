"""Searches on real servers whose memory is short."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

# The GPU tests are collected without the packages that this needs.
pytest.importorskip("tensorwire_server.backends.cpu.jit")

import psutil

from tensorwire import FailedPreconditionError
from tests.conftest import in_process
from tests.ops.search.reference import assert_same
from tests.store.harness import MIB, refused, serving


def test_tiles_and_threads_shrink_to_the_budget(rng):
    corpus, one = rng.standard_normal((5000, 128), np.float32), in_process("numba")
    with serving("--backend=numba", "--memory-limit=64MiB", "--threads=16") as client:
        found = [each[::500] for each in client.knn(None, corpus, 5)]
        assert_same(found, [each[:, 1:] for each in one.knn(corpus[::500], corpus, 6)])
        corpus = np.tile(corpus, (20, 1))
        client.put("t", corpus)
        assert_same(client.knn(corpus[0], "t", 30), one.knn(corpus[0], corpus, 30))


@pytest.mark.slow
@pytest.mark.parametrize("megabytes", [74, 80, 90, 110])
def test_more_memory_never_turns_matches_into_a_refusal(rng, megabytes):
    corpus = rng.standard_normal((100_000, 128), np.float32)
    with serving("--backend=numba", f"--memory-limit={megabytes}MB", "--threads=2") as client:
        client.put("t", corpus)
        client.knn(corpus[0], "t", 1)
        assert len(client.radius_search(corpus[0], "t", np.inf, timeout=20).indices) == 100_000


@pytest.mark.slow
def test_a_file_of_three_times_the_budget(rng, tmp_path):
    corpus, one = rng.standard_normal((32_000, 384), np.float32), in_process("numba")
    queries = rng.standard_normal((40, 384), np.float32)
    flags = "--backend=numba", f"--memory-limit={corpus.nbytes // 3}", "--threads=2"
    with serving(*flags, "--data-dir", tmp_path) as client:
        process = psutil.Process(client.server.process.pid)

        def share_read(*calls):
            before = process.io_counters().read_chars
            with ThreadPoolExecutor(8) as pool:
                answers = list(pool.map(lambda asking: client.knn(asking, "t", 3), calls))
            for asking, answer in zip(calls, answers, strict=True):
                assert_same(answer, one.knn(asking, corpus, 3))
            return (process.io_counters().read_chars - before) / corpus.nbytes

        client.put("t", corpus, persistent=True)
        assert share_read(queries[0]) > 1
        # The copy is built in the background, and until then each search reads the whole file.
        assert any(share_read(queries[0]) < 0.1 for _ in range(500))
        assert client.info().memory_used >= len(corpus) * (384 + 32)
        # Neither a larger call nor a crowd of them pushes the compact copy out.
        assert share_read(queries) < 0.5
        assert share_read(*queries[:16]) < 0.5

        client.append("t", queries)
        corpus = np.vstack([corpus, queries])
        assert_same(client.knn(queries, "t", 3), one.knn(queries, corpus, 3))
        assert_same(client.knn(queries[:2], "t", 3, p=1), one.knn(queries[:2], corpus, 3, p=1))
        assert_same(
            client.radius_search(queries[:3], "t", 24), one.radius_search(queries[:3], corpus, 24)
        )

        with (tmp_path / "t.npy").open("r+b") as file:
            file.truncate(MIB)
        with refused(FailedPreconditionError, r"t\.npy", "DAMAGED_FILE"):
            client.knn(queries[0], "t", 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "layout"),
    [
        ("numba", "as written"),
        ("numba", "big-endian"),
        ("numba", "Fortran"),
        ("numpy", "as written"),
    ],
)
def test_a_self_search_of_a_file(rng, tmp_path, backend, layout):
    corpus = rng.standard_normal((5000, 256))
    saved = {"big-endian": corpus.astype(">f8"), "Fortran": np.asfortranarray(corpus)}
    np.save(tmp_path / "t.npy", saved.get(layout, corpus))
    flags = f"--backend={backend}", "--memory-limit=10MB", "--data-dir", tmp_path
    options = {"include": range(0, 5000, 8 if layout == "as written" else 50)}
    with serving(*flags) as client:
        expected = in_process(backend).knn(None, corpus, 2, **options)
        assert_same(client.knn(None, "t", 2, **options), expected)
