"""Shards cover the rows evenly, and few of them move."""

import numpy as np

from tensorwire_server.cluster.placement import MAX_SHARD_BYTES, Placement
from tensorwire_server.core.spec import Spec


def embeddings(rows):
    return Spec((rows, 384), np.dtype(np.float32))


def test_any_history_leaves_an_even_cover(rng):
    for _ in range(30):
        placement, rows = Placement(), int(10 ** rng.uniform(0, 8))
        for _ in range(15):
            workers = [f"w{number}" for number in rng.permutation(12)[: rng.integers(1, 13)]]
            rows += int(rng.choice([0, 1, rows // 9]))
            placement = placement.adapted(embeddings(rows), workers)
            held = placement.shards()
            shards = sorted((s for own in held.values() for s in own), key=lambda s: s.start)
            assert [s.start for s in shards] == [0, *(s.stop for s in shards[:-1])]
            assert shards[-1].start < rows <= shards[-1].stop
            assert embeddings(len(shards[0])).nbytes <= MAX_SHARD_BYTES + embeddings(1).nbytes
            assert set(held) <= set(workers)
            if rows > 1000:
                loads = [sum(min(s.stop, rows) - s.start for s in held[w]) for w in workers]
                assert max(loads) <= 1.26 * rows / len(workers)


def test_a_large_corpus_moves_only_what_it_must():
    workers = [f"w{number}" for number in range(20)]
    first = Placement().adapted(embeddings(10**9), workers)
    for changed, moved_share in ((workers[1:], 1 / 20), ([*workers, "new"], 1 / 21), (workers, 0)):
        second = first.adapted(embeddings(10**9 + 10**6), changed)
        moved = sum(a != b for a, b in zip(first.owners, second.owners, strict=False))
        assert second.shard_rows == first.shard_rows
        assert moved <= moved_share * len(second.owners) + 1


def test_growth_from_one_row_keeps_the_shards_few():
    placement, cuts = Placement(), set()
    for rows in range(1, 5000):
        placement = placement.adapted(embeddings(rows), ["a", "b"])
        cuts.add(placement.shard_rows)
        assert len(placement.owners) <= 4
    assert sum(cuts) <= 3 * 5000  # So reloading costs a few times the rows added.
