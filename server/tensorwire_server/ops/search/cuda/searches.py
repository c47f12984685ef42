"""The searches on a GPU, and the memory that they take."""

import math
from contextlib import ExitStack

from tensorwire_server.backends.cuda.kernel import WARP, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Shape
from tensorwire_server.ops.rules import INT64
from tensorwire_server.ops.search import kernels
from tensorwire_server.ops.search.cuda import lists, points, screens, select, strips
from tensorwire_server.ops.search.cuda.queries import CODED_TOGETHER, Queries, query_bytes
from tensorwire_server.ops.search.cuda.scan import (
    Scan,
    marked,
    most_row_bytes,
    own_screen,
    stage_pairs,
)
from tensorwire_server.ops.search.cuda.source import TILE_ROWS
from tensorwire_server.ops.search.cuda.strips import Strip
from tensorwire_server.ops.search.found import Found
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import MATCH_BYTES, Sizes

# A block of queries reads the corpus once. A small corpus takes up to this many, to save launches.
LARGEST_BLOCK = 1 << 15


def _bytes_each(rows: int, features: int, k: int, picks: int) -> int:
    return query_bytes(features) + lists.selecting_bytes(k, picks or rows) + 8 * picks


def _block_size(sizes: Sizes, rows: int, features: int, k: int, picks: int) -> int:
    wanted = min(max(stage_pairs(sizes) // max(rows, 1), sizes.block_queries), LARGEST_BLOCK)
    return max(min(wanted, sizes.all_blocks_bytes // _bytes_each(rows, features, k, picks)), 1)


def block_size_of(search: Search) -> int:
    shape = (search.rows, search.features, search.k or 0, search.candidate_count)
    size = _block_size(search.sizes, *shape)
    if points.suit(search):  # More queries take the place of the marks.
        room = stage_pairs(search.sizes) // 8 // _bytes_each(*shape)
        return max(size, min(room, LARGEST_BLOCK))
    return size


def search_scratch(sizes: Sizes, corpus: Shape, queries: int, k: int, picks: int) -> int:
    """The bytes that a search takes, less its matches and its filters."""
    *batch, rows, features = corpus
    block = min(queries, _block_size(sizes, rows, features, k, picks))
    on_queries = block * _bytes_each(rows, features, k, picks) + CODED_TOGETHER * (features + 64)
    row_bytes, stacked = most_row_bytes(features), math.prod(batch) * rows
    in_strip = min(stacked, strips.strip_rows(sizes, row_bytes)) + WARP

    def marks(rows: int) -> int:
        return min(block * (rows + TILE_ROWS), max(stage_pairs(sizes), block * TILE_ROWS)) // 8

    # A strip is still there while the next is made.
    two_strips = 2 * (in_strip * row_bytes + marks(min(in_strip, rows)))
    sharing = min(block * blocks(picks or rows, 64), select.SCORING_BLOCKS)
    pool = 16 * k * sharing if k <= select.BLOCK_K else 0
    listed = MATCH_BYTES * lists.listed_at_first(sizes, queries * rows)
    return on_queries + marks(rows) + two_strips + pool + listed + rows // 4


def _table(ctx: Context, search: Search, *queries: int) -> Found:
    shape = (*queries, search.k)
    return Found(ctx.xp.empty(shape, search.dtype), ctx.xp.empty(shape, INT64))


@overrides(kernels.nearest)
def nearest(ctx: Context, search: Search) -> Found:
    table = _table(ctx, search, search.count)
    with ExitStack() as held:
        scan = Scan(_best(ctx, search, search.count), held)
        for block in ctx.tiles(search.count, block_size_of(search), reports=True):
            whole = block.stop - block.start == search.count
            scan.answer(block, scan.given(block), table if whole else table.at(block))
    return table


@overrides(kernels.within)
def within(ctx: Context, search: Search) -> Found:
    """With a ``k``, a block's matches are what it leaves in its table."""
    matches, count = lists.Matches(ctx, search), search.count
    matches.mirrored = search.symmetric and search.filter.absent and not search.k
    with ExitStack() as held:
        scan = Scan(_best(ctx, search, count) if search.k else matches, held)
        for block in ctx.tiles(count, block_size_of(search), reports=True):
            if search.k:
                table = _table(ctx, search, block.stop - block.start)
                matches.take_table(scan.answer(block, scan.given(block), table))
            elif matches.mirrored:
                # The last queries go first, as they have the most rows to try the screen on.
                last = slice(count - block.stop, count - block.start)
                scan.answer(last, scan.given(last), None, slice(0, last.stop))
            else:
                scan.answer(block, scan.given(block), None)
    return matches.found()


@overrides(kernels.nearest_in_batch)
def nearest_in_batch(ctx: Context, search: Search) -> Found:
    """Many small corpora share each launch. One that fills the card is searched on its own."""
    assert search.lengths is not None
    rows, lengths = search.rows, search.lengths
    in_a_strip = strips.strip_rows(search.sizes, most_row_bytes(search.features)) // max(rows, 1)
    together = min(block_size_of(search) // search.count, in_a_strip)
    if not together or screens.codes_apply(search):
        return kernels.nearest_in_batch.default(ctx, search)
    corpora = search.corpus.load(ctx)
    given = search.queries.load(ctx)
    table, block = _table(ctx, search, len(lengths), search.count), slice(0, search.count)
    best = _best(ctx, search, len(lengths) * search.count)
    screen, ragged = own_screen(best) or screens.finest(ctx, search, corpora), lengths.min() < rows
    for members in ctx.tiles(len(lengths), together, reports=True):
        own, asking, lines = corpora, given, table
        if together < len(lengths):
            own, asking, lines = corpora[members], given[members], table.at(members)
        strip = Strip(own, lengths=ctx.backend.to_device(lengths[members]) if ragged else None)
        while True:
            queries = Queries(ctx, search, block, asking, lines, screen.form, screen.frame)
            best.enter(strip, queries)
            for stage, marks in marked(best, screen, screen.over(strip, queries), queries, rows):
                best.take(stage, marks)
            if best.finish():
                break
    return table


@overrides(kernels.pad)
def pad(ctx: Context, table: Found, rows: int) -> Found:
    return select.padded(ctx, table, rows)


def _best(ctx: Context, search: Search, queries: int) -> select.Scorer:
    if points.suit(search):
        return points.NearestPoints(ctx, search)
    if (search.k or 0) <= select.BLOCK_K:
        return select.Best(ctx, search)
    return lists.SelectedBest(ctx, search, min(queries, block_size_of(search)))
