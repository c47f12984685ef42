"""The pieces of Numba kernels that read rows of a matrix: dot products and weighted sums."""

from typing import Any

from tensorwire_server.backends import simd
from tensorwire_server.backends.jit import inline
from tensorwire_server.backends.operand import Array

# Independent chains of multiply-adds, enough to hide their latency.
CHAINS = 4
REGISTERS_PER_LINE = 64 // simd.REGISTER_BYTES
# 512 bytes from any alignment. The CPU's own prefetcher picks up a longer row from there.
PREFETCHED_LINES = 9


@inline
def path_length(nodes: Array, sample: int) -> int:
    length: int = nodes.shape[1]
    while length and nodes[sample, length - 1] < 0:
        length -= 1
    return length


@inline
def prefetch_row(matrix: Array, row: int) -> None:
    features = matrix.shape[1]
    per_line = simd.lanes(matrix, REGISTERS_PER_LINE)
    for line in range(PREFETCHED_LINES):
        simd.prefetch(matrix, row * features + min(line * per_line, features - 1))


@inline
def dot(weight: Array, node: int, x: Array, sample: int) -> Any:
    """``<weight[node], x[sample]>`` in the type of ``x``."""
    features = x.shape[1]
    left, right = node * features, sample * features
    wide, narrow = simd.lanes(x, CHAINS), simd.lanes(x)
    whole = features - features % wide
    total = simd.zeros(x, wide)
    for at in range(0, whole, wide):
        row = simd.convert(simd.load(weight, left + at, wide), x)
        total = simd.fma(row, simd.load(x, right + at, wide), total)
    rest = simd.zeros(x)
    for at in range(whole, features, narrow):
        piece = simd.convert(simd.load_first(weight, left + at, features - at, narrow), x)
        rest = simd.fma(piece, simd.load_first(x, right + at, features - at), rest)
    if whole < features:
        return simd.sum_lanes(total) + simd.sum_lanes(rest)
    return simd.sum_lanes(total)


@inline
def weighted_sum(
    terms: tuple[Array, Array, int, int], matrix: Array, out: Array, row: int, keep: bool
) -> None:
    """``out[row] = Σ factors[t] * matrix[sources[t]]``, plus what it held if ``keep``.

    ``terms`` is ``(sources, factors, start, stop)``, with flat offsets into the two arrays.
    """
    at = _sum_columns(terms, matrix, out, row, keep, 0, simd.zeros(out, simd.lanes(out, CHAINS)))
    at = _sum_columns(terms, matrix, out, row, keep, at, simd.zeros(out))
    _sum_columns(terms, matrix, out, row, keep, at, simd.zeros(out, 1))


@inline
def _sum_columns(
    terms: tuple[Array, Array, int, int],
    matrix: Array,
    out: Array,
    row: int,
    keep: bool,
    column: int,
    zeros: Any,
) -> int:
    """Goes on from ``column`` in whole vectors like ``zeros``, and tells where they end."""
    sources, factors, start, stop = terms
    features, width = out.shape[1], simd.lanes(zeros)
    while column + width <= features:
        total = zeros
        for term in range(start, stop):
            source = simd.lane(simd.load(sources, term, 1), 0)
            values = simd.load(matrix, source * features + column, width)
            total = simd.fma(simd.broadcast(factors, term, width), values, total)
        if keep:
            total = total + simd.load(out, row * features + column, width)
        simd.store(out, row * features + column, total)
        column += width
    return column
