"""Picks the quickest kind of `Join`, and takes a search with many queries through one."""

from contextlib import ExitStack

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.parts import Location
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search import corpus
from tensorwire_server.ops.search.cpu.searches import tree_pays
from tensorwire_server.ops.search.cpu.select_on_numpy import Matches
from tensorwire_server.ops.search.found import Found
from tensorwire_server.ops.search.join import MIN_TRIANGLE_QUERIES, Join
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sketch.graph import graph
from tensorwire_server.ops.search.sketch.join import SketchJoin
from tensorwire_server.ops.search.sketch.trial import may_pay, sketched


@kernel(cuda=".cuda.joins")
def joined(ctx: Context, search: Search, queries: Array, held: ExitStack) -> Join:
    """For some of these queries, and of the rows that pass the filter. ``held`` gets its memory."""
    limits = search.limits
    assert limits is not None
    pays = may_pay(ctx, search, len(queries))
    sketch = sketched(ctx, search, queries, limits.__getitem__, held) if pays else None
    return SketchJoin(ctx, sketch) if sketch else Join(ctx, search)


def nearest(ctx: Context, search: Search) -> Found:
    """`corpus.nearest`, by the quickest way."""
    return (search.first_query is not None and graph(ctx, search)) or corpus.nearest(ctx, search)


def within(ctx: Context, search: Search) -> Found:
    """`corpus.within`, by the quickest way."""
    assert search.limits is not None
    found = None
    if search.k is None:
        joining = _has_triangle(ctx, search) or may_pay(ctx, search, search.count)
        found = _by_join(ctx, search) if joining else None
    elif search.symmetric and may_pay(ctx, search, search.count):
        with ctx.borrowed(2 * corpus.ENTRY_BYTES * search.count * search.k) as granted:
            if granted and (table := graph(ctx, search)):
                ctx.reserve(corpus.ENTRY_BYTES * table.indices.size)
                found = corpus.inside(table, search.limits)
    return found or corpus.within(ctx, search)


def _by_join(ctx: Context, search: Search) -> Found | None:
    """None without memory for the numbers of the queries and rows, and for a block of queries."""
    with ExitStack() as held:
        nbytes = 24 * (search.count + search.rows) + search.sizes.part_bytes
        if not held.enter_context(ctx.borrowed(nbytes)):
            return None
        matches, queries = Matches(ctx, search, slice(0, search.count)), np.arange(search.count)
        joined(ctx, search.checked(ctx), queries, held).matches(matches.keep)
    return matches.found()


def _has_triangle(ctx: Context, search: Search) -> bool:
    """Whether a join would save a scan on the CPU a good part of its pairs."""
    on_cpu = ctx.backend.device_memory is None and search.corpus.location is not Location.CLUSTER
    large = search.filter.count > 2 * MIN_TRIANGLE_QUERIES
    return on_cpu and large and search.symmetric and not tree_pays(ctx, search)
