"""Chooses the cheapest of a stored corpus's tree, a tree built for one call, and the scan."""

import copy
from dataclasses import replace

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.parts import HostPart, Location
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.cpu.tree import costs, on_numpy
from tensorwire_server.ops.search.cpu.tree.build_on_numba import build, building_bytes, restricted
from tensorwire_server.ops.search.cpu.tree.kept import Built, KeepTree, KeptTree
from tensorwire_server.ops.search.cpu.tree.layout import tree_bytes
from tensorwire_server.ops.search.cpu.tree.on_numpy import Scanner
from tensorwire_server.ops.search.cpu.tree.queries import Queries
from tensorwire_server.ops.search.filter import Filter
from tensorwire_server.ops.search.found import NO_ROW, Found, merged
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import MERGING_BYTES

# Shrinking the boxes to the eligible rows costs as much as passing over each row this many times.
RESTRICTING_PASSES = 2
# What an entry of two answers costs to merge, in nanoseconds.
MERGING_COST = 50


@overrides(on_numpy.by_tree_or)
def by_tree_or(ctx: Context, scan: Scanner, search: Search) -> Found:
    if not costs.suits(search) or search.corpus.location is not Location.HOST:
        return scan(ctx, search)
    built = _kept_tree(ctx, search)
    found = None if built is None else _by_kept_tree(ctx, scan, search, built)
    return found or _by_own_tree_or(ctx, scan, search)


@overrides(on_numpy.tree_pays)
def tree_pays(ctx: Context, search: Search) -> bool:
    rows = search.filter.count
    return costs.suits(search) and costs.of_own_tree(search, rows) < costs.of_scan(search, rows)


@overrides(on_numpy.batch_by_trees)
def batch_by_trees(ctx: Context, search: Search) -> Found | None:
    assert search.k is not None
    assert search.lengths is not None
    lengths, rows = search.lengths.tolist(), search.rows
    if not (rows and costs.suits(search) and search.corpus.location is Location.HOST):
        return None
    if costs.of_own_tree(search, rows) > costs.of_scan(search, rows) - costs.SCAN_OVERHEAD:
        return None
    # With enough corpora, each thread takes its own.
    outer, inner = copy.copy(ctx), copy.copy(ctx)
    (inner if len(lengths) >= ctx.threads else outer).threads = 1

    def answer(member: slice) -> None:
        length, table = lengths[member.start], found.at(member.start)
        if not length:
            table.distances[:], table.indices[:] = np.nan, NO_ROW
            return
        matrix, queries = search.corpus.read(member)[0, :length], search.queries.read(member)[0]
        one = replace(search, corpus=HostPart(matrix), queries=HostPart(queries))
        Queries(one, build(inner, matrix, Filter(length))).fill(inner, table)

    with ctx.borrowed(outer.threads * _bytes_to_build(inner, search, rows)) as granted:
        if not granted:
            return None
        found = Found.unfilled((len(lengths), search.count, search.k), search.dtype)
        outer.parallel(len(lengths), 1, answer)
        return found


def _by_own_tree_or(ctx: Context, scan: Scanner, search: Search) -> Found:
    if tree_pays(ctx, search):
        with ctx.borrowed(_bytes_to_build(ctx, search, search.filter.count)) as granted:
            if granted:
                return Queries(search, build(ctx, search.corpus.read(), search.filter)).answer(ctx)
    return scan(ctx, search)


def _bytes_to_build(ctx: Context, search: Search, rows: int) -> int:
    return tree_bytes(rows, search.features) + building_bytes(rows, search.features, ctx.threads)


def _kept_tree(ctx: Context, search: Search) -> Built | None:
    """The corpus's own tree, if it is stored and this search gains by it. Builds it when due."""
    rows, eligible = search.rows, search.filter.count
    walk = costs.of_walk(search, rows, eligible)
    without = costs.of_scan(search, eligible)
    if 2 * eligible < rows:  # Or else a tree for this call is nearly the same build, and is lost.
        without = min(without, costs.of_own_tree(search, eligible))
    if walk >= without or (kept := search.corpus.attachment(ctx, KeepTree())) is None:
        return None
    built = kept.built
    if built is None:
        kept.debt += without - walk
    elif loose := built.count_loose(rows):
        merging = MERGING_COST * search.count * (search.k or costs.MATCHES)
        kept.debt += costs.without_kept_tree(search, loose) + merging + rows / 4
    if kept.debt >= costs.of_build(rows, search.features):
        _rebuild(ctx, search, kept)
    return kept.built


def _rebuild(ctx: Context, search: Search, kept: KeptTree) -> None:
    if not kept.building.acquire(blocking=False):
        return
    try:
        # If this call's deadline is too short for it, the next calls do not fail as well.
        kept.debt = 0.0
        rows, nbytes = search.rows, building_bytes(search.rows, search.features, ctx.threads)
        if kept.built is not None:  # The recipe has room for one tree.
            nbytes += tree_bytes(rows, search.features)
        with ctx.borrowed(nbytes) as granted:
            if granted:
                tree = build(ctx, search.corpus.read(), Filter(rows))
                kept.built, kept.debt = Built(tree, rows, np.empty(0, np.int64)), 0.0
    finally:
        kept.building.release()


def _by_kept_tree(ctx: Context, scan: Scanner, search: Search, built: Built) -> Found | None:
    """None if there is no memory for what it takes beside the tree."""
    if search.filter.absent and built.rows == search.rows and not len(built.changed):
        return Queries(search, built.tree).answer(ctx)
    loose = built.count_loose(search.rows)
    # Ineligible rows may all lie around the queries, so that each would pass over them.
    passed = search.count * (built.rows + loose - search.filter.count)
    restrict = passed > RESTRICTING_PASSES * built.rows
    nbytes = built.rows + search.rows + 32 * loose
    nbytes += built.rows * (10 + 2 * search.features) * restrict
    nbytes += 2 * MERGING_BYTES * search.count * (search.k or 0) * bool(loose)
    with ctx.borrowed(nbytes) as granted:
        if not granted:
            return None
        flags = _flags(search, built)
        tree = restricted(ctx, built.tree, flags) if restrict else built.tree
        found = Queries(search, tree, flags).answer(ctx)
        rows = built.loose(search.rows)
        rows = rows[search.filter.admits(rows)]
        if not len(rows):
            return found
        rest = replace(
            search,
            corpus=HostPart(search.corpus.read(), search.corpus.start),
            filter=Filter(search.rows, include=rows),
        )
        if search.k is not None:
            limits = np.fmin(search.limits_of(slice(0, search.count)), found.distances[:, -1])
            rest = replace(rest, k=min(search.k, len(rows)), limits=limits)
        return merged(ctx, [found, _by_own_tree_or(ctx, scan, rest)], search.k)


def _flags(search: Search, built: Built) -> Array:
    """For each row of the tree: whether it is eligible, unchanged, and in this call's corpus."""
    flags, eligible = np.zeros(built.rows, bool), search.filter.flags()
    shared = min(built.rows, search.rows)
    flags[:shared] = True if eligible is None else eligible[:shared]
    flags[built.changed] = False
    return flags
