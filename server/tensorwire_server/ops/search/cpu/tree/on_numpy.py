"""The seam for a tree."""

from collections.abc import Callable
from typing import TypeAlias

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.ops.search.found import Found
from tensorwire_server.ops.search.request import Search

Scanner: TypeAlias = Callable[[Context, Search], Found]


@kernel(numba=".on_numba")
def by_tree_or(ctx: Context, scan: Scanner, search: Search) -> Found:
    """What ``scan`` would find, through a tree where that is quicker."""
    return scan(ctx, search)


@kernel(numba=".on_numba")
def tree_pays(ctx: Context, search: Search) -> bool:
    """Whether a tree that is built for this search alone would beat the scan."""
    return False


@kernel(numba=".on_numba")
def batch_by_trees(ctx: Context, search: Search) -> Found | None:
    """The answer for a batch, or None where a tree for each corpus would not pay."""
    return None
