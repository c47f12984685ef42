"""A *join* finds the pairs of a query and a row that are within a radius, and keeps none of them.

It hands them over a few thousand at a time, so whatever is made of them can take less memory than
they would. A distance has the same bits both ways, so among one set of rows each pair is compared
once, which is a *triangle* of the whole square.
"""

import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tensorwire.errors import ResourceExhaustedError
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import HostPart, Location
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search import corpus, kernels
from tensorwire_server.ops.search.cpu.searches import tree_pays
from tensorwire_server.ops.search.filter import Filter
from tensorwire_server.ops.search.request import Search, Take
from tensorwire_server.ops.search.sorting import Scored

# Each block of a triangle searches the rows up to its own last. With so many blocks that is 6% more
# than the triangle, and with so many queries each they still run at full speed.
TRIANGLE_BLOCKS, MIN_TRIANGLE_QUERIES = 16, 1024
# Where matches come as lists, the first block has this many queries.
FIRST_LISTED_QUERIES = 256


class _TooManyMatchesError(Exception):
    """The lists of a block of queries have outgrown their memory."""


class Join:
    """By radius searches, which serve every metric, back end and location of the rows.

    Its methods take sorted int64 numbers of the queries and rows of ``search``, and heed its limits
    and groups. They call ``take`` on one thread at a time, with the pairs in no order, on the host.
    A back end that has a quicker way overrides `pairs`.
    """

    def __init__(self, ctx: Context, search: Search) -> None:
        self.ctx, self.search = ctx, search
        self._lock = threading.Lock()
        self._lister: _Lister | None = None

    def among(self, rows: Array, take: Take) -> None:
        """In a self-search with one limit for all: each pair once, with the later row as query."""
        if len(rows) > 1:
            self.pairs(rows, rows, True, self._sifting(np.greater, take))

    def across(self, queries: Array, rows: Array, take: Take) -> None:
        """Each query with each row, other than itself."""
        own_rows = self.search.first_query is not None
        if len(queries) and len(rows):
            self.pairs(
                queries, rows, False, self._sifting(np.not_equal if own_rows else None, take)
            )

    def matches(self, take: Take) -> None:
        """All that `radius_search` would list."""
        search, ctx, rows = self.search, self.ctx, self.search.filter.numbers()
        if not search.symmetric:
            self.across(np.arange(search.count), rows, take)
            return

        def both_ways(pairs: Scored) -> None:
            take(pairs)
            take(Scored(pairs.rows, pairs.queries, pairs.distances))

        half = len(rows) / 2
        with ctx.progress_between(0, half, search.rows - half):
            self.among(rows, both_ways)
        with ctx.progress_between(half, search.rows - half, search.rows - half):
            self.across(np.delete(np.arange(search.rows), rows), rows, take)

    def _sifting(self, keeps: Callable[[Array, Array], Array] | None, take: Take) -> Take:
        groups, query_groups = self.search.groups, self.search.query_groups

        def sift(pairs: Scored) -> None:
            if keeps and not (kept := keeps(pairs.queries, pairs.rows)).all():
                pairs = pairs.at(kept)
            if groups is not None and query_groups is not None:
                pairs = pairs.at(groups[pairs.rows] != query_groups[pairs.queries])
            if len(pairs.rows):
                with self._lock:
                    take(pairs)

        return sift

    def pairs(self, queries: Array, rows: Array, triangle: bool, take: Take) -> None:
        """Any thread may call ``take``. In a ``triangle``, a query needs only earlier rows."""
        ctx, search, count = self.ctx, self.search, len(queries)
        size = search.sizes.part_rows(search.features * search.queries.dtype.itemsize + 32)
        if triangle and not tree_pays(ctx, search):
            size = min(size, max(count // TRIANGLE_BLOCKS + 1, MIN_TRIANGLE_QUERIES))
        for block in ctx.tiles(count, size):
            with ctx.progress_between(
                *(n ** (1 + triangle) for n in (block.start, block.stop, count))
            ):
                self._search(queries[block], rows[: block.stop] if triangle else rows, take)

    def _search(self, queries: Array, rows: Array, take: Take) -> None:
        ctx, whole = self.ctx, self.search
        assert whole.limits is not None
        asking, eligible = HostPart(whole.queries.read(queries)), Filter.of_sorted(whole.rows, rows)
        limits = whole.limits[queries]
        search = Search(
            whole.corpus, asking, whole.metric, eligible, None, limits, sizes=whole.sizes
        )

        def numbered(first_query: int, first_row: int) -> Take:
            own = queries[first_query:]
            return lambda p: take(Scored(own[p.queries], p.rows + first_row, p.distances))

        if ctx.backend.device_memory is None and whole.corpus.location is not Location.CLUSTER:
            for part in corpus.in_memory(ctx, [search]):
                kernels.within(ctx, replace(part, take=numbered(0, part.corpus.start)))
                del part  # Frees its rows, before the next part's are read.
        else:
            self._lister = self._lister or _Lister(ctx, whole)
            self._lister.run(search, numbered)


class _Lister:
    """A GPU and a cluster give whole lists. So they get only as many queries as have short ones."""

    def __init__(self, ctx: Context, search: Search) -> None:
        self._outer, self._ctx = ctx, ctx.without_progress()
        self._ctx.reserve = self._reserve  # type: ignore[method-assign]
        self._most, self._size = search.sizes.all_blocks_bytes, FIRST_LISTED_QUERIES
        # The bytes that the present block has asked for, and the most that any was given.
        self._needed = self._reserved = 0
        # Rows that were sent stay on a GPU for as long as their array is held.
        sent = search.corpus.in_memory and search.corpus.attachments is None
        self._uploaded = search.corpus.load(self._ctx) if sent else None

    def _reserve(self, nbytes: int) -> None:
        self._needed += nbytes
        if self._needed > self._most and self._size > 1:
            raise _TooManyMatchesError
        self._outer.reserve(max(self._needed - self._reserved, 0))
        self._reserved = max(self._needed, self._reserved)

    def run(self, search: Search, taker: Callable[[int, int], Take]) -> None:
        start = 0
        while start < search.count:
            block, self._needed = slice(start, min(start + self._size, search.count)), 0
            try:
                found = corpus.within(self._ctx, search.of_queries(block)).to_host(self._ctx)
            except (_TooManyMatchesError, ResourceExhaustedError):
                if self._size == 1:
                    raise
                self._size = max((block.stop - start) // 4, 1)
                self._most = min(self._most, self._needed) or self._most
                continue
            for piece in found.pieces():
                self._outer.check()
                taker(start, 0)(piece)
            if 4 * self._needed < self._most and block.stop - start == self._size:
                self._size *= 2
            start = block.stop
            self._outer.progress(start, search.count)
