"""Unites sets one pair at a time."""

from tensorwire_server.backends.cpu.jit import inline_without_refcounts, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.pairs import union


@overrides(union.unite)
def unite(ctx: Context, parents: Array, a: Array, b: Array) -> None:
    _unite(parents, a, b)


@inline_without_refcounts
def _root(parents: Array, row: int) -> int:
    """On its way it halves the path."""
    while parents[row] != row:
        parents[row] = parents[parents[row]]
        row = parents[row]
    return row


@jit
def _unite(parents: Array, a: Array, b: Array) -> None:
    for pair in range(a.size):
        first, second = _root(parents, a[pair]), _root(parents, b[pair])
        parents[max(first, second)] = min(first, second)
