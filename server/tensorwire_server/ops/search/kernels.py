"""The searches of one part. They run on the CPU, unless a GPU overrides them.

Each gets at least one query and one row that passes the filter, and returns arrays of its back end.
"""

import copy
from dataclasses import replace

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.parts import DevicePart, HostPart, Part
from tensorwire_server.ops.search.cpu import searches
from tensorwire_server.ops.search.filter import Filter
from tensorwire_server.ops.search.found import NO_ROW, Found
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import query_bytes

# Padding looks at this many places between two checks.
PADDING_STEP = 1 << 20


@kernel(cuda=".cuda.searches")
def nearest(ctx: Context, search: Search) -> Found:
    """A (Q, k) table. Rows past a query's limit may be left out, and places stay empty."""
    return searches.by_tree_or_scan(ctx, searches.nearest, search)


@kernel(cuda=".cuda.searches")
def within(ctx: Context, search: Search) -> Found:
    """All rows whose rounded distance is at most the query's limit, which is not rounded.

    Their memory is claimed through ``ctx.reserve``, as they are found. Only a GPU takes a ``k``.
    """
    return searches.by_tree_or_scan(ctx, searches.within, search)


@kernel(cuda=".cuda.searches")
def nearest_in_batch(ctx: Context, search: Search) -> Found:
    """A (B, Q, k) table: `nearest` for each corpus of a batch. Some may have no rows."""
    assert search.k is not None
    assert search.lengths is not None
    if found := searches.small_batch(ctx, search):
        return found
    lengths = search.lengths.tolist()
    shape = (len(lengths), search.count, search.k)
    table = Found(ctx.xp.empty(shape, search.dtype), ctx.xp.empty(shape, np.int64))
    # With enough corpora, each thread takes its own. Their scratch is planned for only one.
    each = query_bytes(search.features, search.k) * search.count + 3 * search.rows
    outer, inner = copy.copy(ctx), ctx.without_progress()

    def answer(member: slice) -> None:
        number, rows = member.start, lengths[member.start]
        corpus = _member(ctx, search.corpus, number, rows)
        queries = _member(ctx, search.queries, number, search.count)
        one = replace(search, corpus=corpus, queries=queries, filter=Filter(rows), lengths=None)
        distances, indices = nearest(inner, one)[:2] if rows else (np.nan, NO_ROW)
        table.distances[number], table.indices[number] = distances, indices

    apart = ctx.backend.device_memory is None and len(lengths) >= ctx.threads
    with ctx.borrowed(apart * (ctx.threads - 1) * each) as granted:
        (inner if apart and granted else outer).threads = 1
        outer.parallel(len(lengths), 1, answer, reports=True)
    return table


@kernel(cuda=".cuda.searches")
def pad(ctx: Context, table: Found, rows: int) -> Found:
    """As wide as the longest answer, with infinity and the index ``rows`` in the empty places."""
    k, width = table.indices.shape[-1], 0
    distances, indices = table.distances.reshape(-1, k), table.indices.reshape(-1, k)
    for lines in ctx.tiles(len(indices), PADDING_STEP // k + 1):
        empty = indices[lines] == NO_ROW
        width = max(width, k - int(np.count_nonzero(empty.all(axis=0))))
        distances[lines][empty], indices[lines][empty] = np.inf, rows
    return Found(*(np.ascontiguousarray(each[:, :width]) for each in (distances, indices)))


def _member(ctx: Context, batch: Part, number: int, rows: int) -> Part:
    if isinstance(batch, DevicePart):
        return DevicePart(batch.array[number, :rows], ctx.backend)
    return HostPart(batch.read(slice(number, number + 1))[0, :rows])
