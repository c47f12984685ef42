"""Takes a search to its corpus, wherever that lies, and merges the answers of its parts.

The parts of a file take turns, so that each starts from the limits that the earlier ones reached.
The workers of a cluster all search at the same time.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Protocol, TypeAlias, cast

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import HostPart, Location
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search import kernels
from tensorwire_server.ops.search.cpu.searches import reads_few_rows
from tensorwire_server.ops.search.found import Found, chained, merged
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import MERGING_BYTES

# A distance and an index.
ENTRY_BYTES = 16
# However many workers share a round's memory, it has enough queries to keep them busy.
MIN_ROUND_QUERIES = 256


# Is told the bytes of some answers before they are fetched, and raises if they do not fit.
Admit: TypeAlias = Callable[[int], None]


class RemotePart(Protocol):
    """A part whose location is the cluster."""

    def count_workers(self, ctx: Context) -> int: ...

    def ask(self, ctx: Context, search: Search, admit: Admit | None) -> list[Found]:
        """What `in_turn` gives on each worker."""


def nearest(ctx: Context, search: Search) -> Found:
    """`kernels.nearest`, for a corpus anywhere."""
    assert search.k is not None
    if search.corpus.in_memory:
        return kernels.nearest(ctx, search.checked(ctx))
    found = Found.unfilled((search.count, search.k), search.dtype)
    for block, answer in _rounds(ctx, search):
        found.distances[block], found.indices[block] = answer[:2]
    return found.to_device(ctx)


def within(ctx: Context, search: Search) -> Found:
    """`kernels.within`, for a corpus anywhere. With a ``k``, only each query's nearest."""
    assert search.limits is not None
    if search.corpus.in_memory and (search.k is None or ctx.backend.device_memory is not None):
        return kernels.within(ctx, search.checked(ctx))
    answers = []
    for block, answer in _rounds(ctx, search):
        matches = answer if search.k is None else inside(answer, search.limits[block])
        if search.k is not None or search.corpus.location is Location.CLUSTER:
            ctx.reserve(2 * len(matches.indices) * ENTRY_BYTES)  # Here, and in the result.
        answers.append(matches)
    return chained(ctx, answers).to_device(ctx)


def _rounds(ctx: Context, search: Search) -> Iterator[tuple[slice, Found]]:
    """The merged answers for one block of queries after another, on the host."""
    size = search.sizes.round_queries(search.features, search.k or 1, search.candidate_count)
    if search.corpus.location is not Location.CLUSTER:
        for block in ctx.tiles(search.count, size, reports=True):
            yield block, in_turn(ctx, [search.of_queries(block)])[0]
        return
    remote = cast(RemotePart, search.corpus)
    if workers := remote.count_workers(ctx):
        size = max(size // workers, min(size, MIN_ROUND_QUERIES))
    size, reserved = min(size, search.count), 0

    def admit(nbytes: int) -> None:
        """Rounds follow each other, so only the largest counts."""
        nonlocal reserved
        sent = workers * size * 8 * (search.features + search.candidate_count)
        need = sent + nbytes * MERGING_BYTES // ENTRY_BYTES
        ctx.reserve(max(need - reserved, 0))
        reserved = max(need, reserved)

    if search.k is not None:
        admit(size * workers * search.k * ENTRY_BYTES)
    for block in ctx.tiles(search.count, size, reports=True):
        answers = remote.ask(ctx, search.of_queries(block), None if search.k else admit)
        yield block, merged(ctx, answers, search.k)


def inside(table: Found, radii: Array) -> Found:
    near = table.distances <= radii[:, None]
    offsets = np.append(0, near.sum(axis=1).cumsum())
    return Found(table.distances[near], table.indices[near], offsets)


def in_turn(ctx: Context, searches: Iterable[Search]) -> list[Found]:
    """Runs one search in several parts. Gives their merged answer, or none if no row is eligible.

    It is on the host, with the row numbers of the whole tensor.
    """
    answers: list[Found] = []
    k = limits = None
    unmerged = 0
    for search in in_memory(ctx, searches):
        k = search.checked(ctx).k
        if k is None:
            answers.append(kernels.within(ctx, search).to_host(ctx))
        else:
            limits = search.limits if limits is None else limits
            own = replace(search, k=min(k, search.filter.count), limits=limits)
            answers.append(kernels.nearest(ctx, own).to_host(ctx))
            unmerged += answers[-1].indices.shape[1]
            del own
        answers[-1].shift(ctx, search.corpus.start)
        # A merge costs about k for each query, so it waits until as many places have arrived.
        if k is not None and unmerged >= k:
            answers, unmerged = [merged(ctx, answers, k)], 0
            kth = answers[0].distances[:, -1].astype(np.float64)
            limits = kth if limits is None else np.fmin(limits, kth)
        del search  # Frees its rows, before the next part's are read.
    return answers and [merged(ctx, answers, k)]


def in_memory(ctx: Context, searches: Iterable[Search]) -> Iterator[Search]:
    """Those with eligible rows. A file that must be read whole is streamed, as smaller parts."""
    for search in searches:
        file = search.corpus
        if not search.filter.count:
            continue
        if file.location is not Location.FILE or reads_few_rows(ctx, search):
            yield search
            continue
        size = search.sizes.part_rows(file.nbytes // search.rows)
        for rows in ctx.tiles(search.rows, size, reports=True):
            if search.filter.cut(rows).count:
                yield search.of_part(HostPart(file.read(rows), file.start + rows.start))
