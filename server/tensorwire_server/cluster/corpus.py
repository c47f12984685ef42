"""A sharded tensor as the corpus of a search: cuts the queries into rounds, and merges answers."""

from collections.abc import Iterator

import numpy as np

from tensorwire_server.cluster.dispatch import Dispatcher, Round
from tensorwire_server.cluster.errand import Errand, Filter, Source
from tensorwire_server.cluster.merging import MERGE_FACTOR, Found, merged
from tensorwire_server.cluster.worker import Equip
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import Location
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.rules import float_type
from tensorwire_server.ops.search.shards import Question
from tensorwire_server.store.files import TensorFile
from tensorwire_server.store.parts import FilePart

# Queries go out in rounds, so that the memory in flight is bounded and a lost worker costs one
# round. It has about this many bytes, in the copies of its queries or in its answers.
ROUND_BYTES = 4 << 20
# With more workers than that allows for, a round still has enough queries to keep them busy.
MIN_ROUND_QUERIES = 256
# A distance and an index.
ENTRY_BYTES = 16


class DaskCluster:
    """The store's `Cluster`."""

    def __init__(self, address: str, equip: Equip) -> None:
        self._dispatcher = Dispatcher(address, equip)

    def part(self, file: TensorFile, spec: Spec) -> "ShardedCorpus":
        return ShardedCorpus(self._dispatcher, file, spec)

    def forget(self, file: TensorFile) -> None:
        self._dispatcher.forget(file.identity)


class ShardedCorpus(FilePart):
    """One version of a tensor. The store keeps its file in place while a call uses it."""

    location = Location.CLUSTER

    def __init__(self, dispatcher: Dispatcher, file: TensorFile, spec: Spec) -> None:
        super().__init__(file, spec)
        self.dispatcher, self.spec = dispatcher, spec

    def nearest(self, ctx: Context, question: Question, k: int) -> tuple[Array, Array]:
        # A self-search finds one more row, in case the query's own is among them.
        search = _Search(self, ctx, question, k=k + (question.queries is None))
        shape = (search.count, k)
        distances, indices = np.empty(shape, float_type(self.spec)), np.empty(shape, np.int64)
        for block in search.blocks():
            found = search.answer(block).first(k)
            distances[block] = found.distances.reshape(-1, k)
            indices[block] = found.indices.reshape(-1, k)
        return distances, indices

    def within(self, ctx: Context, question: Question, radius: float) -> tuple[Array, Array, Array]:
        search = _Search(self, ctx, question, radius=radius)
        rounds = []
        for block in search.blocks():
            rounds.append(search.answer(block))
            ctx.reserve(2 * len(rounds[-1].indices) * ENTRY_BYTES)  # Here, and in the result.
        distances, indices, counts = map(np.concatenate, zip(*rounds, strict=True))
        return distances, indices, np.concatenate([[0], np.cumsum(counts)])


class _Search:
    """One call, for the best ``k`` rows or for all within ``radius``."""

    def __init__(
        self,
        corpus: ShardedCorpus,
        ctx: Context,
        question: Question,
        k: int | None = None,
        radius: float | None = None,
    ) -> None:
        self._corpus, self._ctx, self._question = corpus, ctx, question
        self._k, self._radius = k, radius
        queries = corpus.spec if question.queries is None else question.queries
        self.count = queries.shape[0]
        self._query_bytes = queries.nbytes // self.count
        self._workers = corpus.dispatcher.count_workers(ctx.check)
        self._reserved = 0

    def blocks(self) -> Iterator[slice]:
        fitting = ROUND_BYTES // max(self._query_bytes, ENTRY_BYTES * (self._k or 1))
        size = max(fitting // self._workers, min(fitting, MIN_ROUND_QUERIES), 1)
        return self._ctx.tiles(self.count, size)

    def answer(self, block: slice) -> Found:
        file, spec, question = self._corpus.file, self._corpus.spec, self._question
        rows, count = spec.shape[0], block.stop - block.start
        queries = (range(rows) if question.queries is None else question.queries)[block]

        def errand(shards: list[range]) -> Errand:
            return Errand(
                source=Source(file.path, file.layout, rows, file.modified_ns),
                shards={s: Filter.of(s, question.mask, question.exclude) for s in shards},
                queries=queries,
                metric=question.metric,
                k=self._k,
                radius=self._radius,
            )

        def admit(answer_bytes: int) -> None:
            """Rounds follow each other, so only the largest counts."""
            need = MERGE_FACTOR * answer_bytes + self._workers * count * self._query_bytes
            self._ctx.reserve(max(need - self._reserved, 0))
            self._reserved = max(need, self._reserved)

        bound = self._k and ENTRY_BYTES * count * min(self._workers * self._k, rows)
        round_ = Round(file.identity, spec, errand, self._ctx.check, admit, bound)
        try:
            found = merged(self._corpus.dispatcher.run(round_), self._k)
        finally:
            file.check_unchanged()  # Or a worker may have read some other file.
        if question.queries is None:
            return found.without(found.indices == found.queries() + block.start)
        return found
