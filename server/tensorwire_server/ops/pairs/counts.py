"""Counts each query's matches."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.pairs.rows import first_copies, has_copies, without_zeros
from tensorwire_server.ops.search.filter import Filter
from tensorwire_server.ops.search.joins import joined
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sorting import Scored


def count(ctx: Context, search: Search) -> Array:
    counts, queries = np.zeros(search.count, np.int64), np.arange(search.count)
    with ExitStack() as held:
        if not has_copies(ctx, search):
            join = joined(ctx, search, queries, held)
            join.matches(lambda pairs: np.add.at(counts, pairs.queries, 1))
            return counts
        search = without_zeros(ctx, search)
        firsts = first_copies(ctx, search)
        weights = np.bincount(firsts[search.filter.numbers()], minlength=search.rows)

        def add(pairs: Scored) -> None:
            own = search.first_query is not None and firsts[pairs.queries] == pairs.rows
            np.add.at(counts, pairs.queries, weights[pairs.rows] - own)

        distinct = replace(search, filter=Filter(search.rows, weights > 0))
        if not search.symmetric:
            distinct = replace(distinct, first_query=None)
        joined(ctx, distinct, queries, held).matches(add)
    if search.symmetric:  # In the triangle a first copy does not meet itself, as the others do.
        copies = np.flatnonzero(firsts != queries)
        counts[firsts[copies]] = counts[copies]
    return counts
