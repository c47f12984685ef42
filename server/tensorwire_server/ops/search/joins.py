"""Picks the quickest kind of `Join` for a search."""

from contextlib import ExitStack

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.join import Join
from tensorwire_server.ops.search.request import Search


@kernel(cuda=".cuda.joins")
def joined(ctx: Context, search: Search, queries: Array, held: ExitStack) -> Join:
    """For some of these queries, and of the rows that pass the filter. ``held`` gets its memory."""
    return Join(ctx, search)
