"""Small calls that between them reach every compiled search kernel."""

from collections.abc import Iterator

import numpy as np

from tensorwire.arguments import Fields
from tensorwire_server.core.attachments import A, Recipe, Source
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import HostPart, Location, RowReader
from tensorwire_server.core.spec import Array


class _InFile(HostPart):
    """Takes the path of rows in a file, though it has none to read there."""

    location = Location.FILE

    def gather(self, rows: Array, read_rows: RowReader) -> Array:
        read_rows(-1, np.empty(0, np.int64), np.empty((0, 0), np.uint8))
        return self.read(rows)


class Unkept:
    """Derives attachments for one call, so that an example takes the path of a stored corpus."""

    def get(self, ctx: Context, recipe: Recipe[A], part: Source) -> A:
        attachment = recipe.allocate(ctx, part, part.shape[0])
        attachment.fill(ctx, part, slice(0, part.shape[0]))
        return attachment

    def get_ready(self, ctx: Context, recipe: Recipe[A], part: Source, most: int) -> tuple[A, int]:
        return self.get(ctx, recipe, part), part.shape[0]

    def mark_stale(self, rows: Array) -> None:
        """Nothing is kept."""

    def close(self) -> None:
        """Nothing is kept."""


def examples() -> Iterator[tuple[str, Fields]]:
    rng = np.random.default_rng(0)
    for dtype in (np.float32, np.float64):
        corpus = rng.standard_normal((600, 24)).astype(dtype)
        stored = _InFile(corpus, 0, Unkept())
        long = HostPart(corpus.repeat(8, axis=0), attachments=Unkept())
        queries = rng.standard_normal((8, 24)).astype(dtype)
        for metric in ({}, {"metric": "cosine"}, {"metric": "neg_dot"}, {"p": 1.0}):
            yield "knn", {"queries": queries, "corpus": corpus, "k": 3, **metric}
        yield "knn", {"queries": queries, "corpus": stored, "k": 3}
        yield "knn", {"queries": queries, "corpus": long, "k": 3}
        yield "radius_search", {"queries": queries, "corpus": corpus, "radius": 5.0}
        yield "radius_search", {"queries": queries, "corpus": corpus, "radius": 20.0, "p": 1.0}
        yield "radius_search", {"queries": queries, "corpus": long, "radius": 5.0}
        yield "knn", {"corpus": corpus.reshape(3, -1, 24)[:, :9].copy(), "k": 2}
    bits = rng.integers(256, size=(600, 3), dtype=np.uint8)
    yield "knn", {"queries": bits[:8], "corpus": bits, "k": 3, "metric": "bit_hamming"}
    # Enough rows for a tree that is built in more than one piece.
    yield "knn", {"corpus": rng.standard_normal((17_000, 2)), "k": 1}
