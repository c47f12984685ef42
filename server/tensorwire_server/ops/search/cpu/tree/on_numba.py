"""Chooses the cheapest of a stored corpus's tree, a tree built for one call, and the scan."""

from dataclasses import replace

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.parts import HostPart, Location, Part
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.search import bounds
from tensorwire_server.ops.search.cpu import searches
from tensorwire_server.ops.search.cpu.screens.codes_on_numba import RECIPES
from tensorwire_server.ops.search.cpu.searches import Scanner
from tensorwire_server.ops.search.cpu.tree import costs
from tensorwire_server.ops.search.cpu.tree.build_on_numba import build, building_bytes, restricted
from tensorwire_server.ops.search.cpu.tree.kept import Built, KeepTree
from tensorwire_server.ops.search.cpu.tree.layout import tree_bytes
from tensorwire_server.ops.search.cpu.tree.queries import Queries
from tensorwire_server.ops.search.filter import Filter
from tensorwire_server.ops.search.found import Found, merged
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import MERGING_BYTES

# Shrinking the boxes to the eligible rows costs as much as passing over each row this many times.
RESTRICTING_PASSES = 2
# What an entry of two answers costs to merge, in nanoseconds.
MERGING_COST = 50


@overrides(searches.by_tree_or_scan)
def by_tree_or_scan(ctx: Context, scan: Scanner, search: Search) -> Found:
    if not costs.suits(search) or search.corpus.location is not Location.HOST:
        return scan(ctx, search)
    built = _kept_tree(ctx, search)
    found = None if built is None else _by_kept_tree(ctx, scan, search, built)
    return found or _by_own_tree_or_scan(ctx, scan, search)


@overrides(searches.tree_pays)
def tree_pays(ctx: Context, search: Search) -> bool:
    rows = search.filter.count
    return costs.suits(search) and costs.of_own_tree(search, rows) < costs.of_scan(search, rows)


@overrides(searches.prepare)
def prepare(ctx: Context, corpus: Part, metric: Metric) -> None:
    features = corpus.shape[1]
    if features <= costs.MAX_FEATURES and metric.of_differences and metric.p >= 1:
        if corpus.in_memory and (kept := corpus.attachment(ctx, KeepTree())) and not kept.tried:
            _rebuild(ctx, corpus)
    elif bounds.region(metric) is not None and features <= bounds.MAX_FEATURES:
        corpus.ready_attachment(ctx, RECIPES[metric.name == "cosine"], 0)


def _by_own_tree_or_scan(ctx: Context, scan: Scanner, search: Search) -> Found:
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
    built, gain = kept.built, 0.0
    if built is None:
        gain = without - walk
    elif loose := built.count_loose(rows):
        merging = MERGING_COST * search.count * (search.k or costs.MATCHES)
        gain = costs.without_kept_tree(search, loose) + merging + rows / 4
    if gain:
        kept.debt += gain
        cost = costs.of_build(rows, search.features)
        if gain >= cost or (ctx.defer is None and kept.debt >= cost):
            _rebuild(ctx, search.corpus)
        elif ctx.defer and (kept.debt >= cost or not kept.tried):
            ctx.defer(search.corpus.attachments, KeepTree(), _rebuild)
    return kept.built


def _rebuild(ctx: Context, corpus: Part) -> None:
    kept = corpus.attachment(ctx, KeepTree())
    if kept is None or not kept.building.acquire(blocking=False):
        return
    try:
        # If this call's deadline is too short for it, the next calls do not fail as well.
        kept.debt, kept.tried = 0.0, True
        rows, features = corpus.shape
        nbytes = building_bytes(rows, features, ctx.threads)
        if kept.built is not None:  # The recipe has room for one tree.
            nbytes += tree_bytes(rows, features)
        with ctx.borrowed(nbytes) as granted:
            if granted:
                tree = build(ctx, corpus.read(), Filter(rows))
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
        return merged(ctx, [found, _by_own_tree_or_scan(ctx, scan, rest)], search.k)


def _flags(search: Search, built: Built) -> Array:
    """For each row of the tree: whether it is eligible, unchanged, and in this call's corpus."""
    flags, eligible = np.zeros(built.rows, bool), search.filter.flags()
    shared = min(built.rows, search.rows)
    flags[:shared] = True if eligible is None else eligible[:shared]
    flags[built.changed] = False
    return flags
