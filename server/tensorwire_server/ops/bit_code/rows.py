"""The pieces of Numba kernels that read rows of a matrix: dot products and weighted sums."""

from typing import Any, TypeAlias

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline
from tensorwire_server.core.spec import Array

# Independent chains of multiply-adds, enough to hide their latency.
CHAINS = 4
REGISTERS_PER_LINE = 64 // simd.REGISTER_BYTES
# 512 bytes from any alignment. The CPU's own prefetcher picks up a longer row from there.
PREFETCHED_LINES = 9

# ``(sources, factors, start, stop)``, with flat offsets into the two arrays.
Summands: TypeAlias = tuple[Array, Array, int, int]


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
    terms: Summands, matrix: Array, out: Array, row: int, keep: bool, ahead: int | None = None
) -> None:
    """``out[row] = Σ factors[t] * matrix[sources[t]]``, plus what it held if ``keep``.

    Each term prefetches the row of the one that is ``ahead`` of it, a piece at a time. Fetching
    many rows in one go would fill the CPU's queue of misses, and stall the arithmetic.
    """
    wide = simd.zeros(out, simd.lanes(out, CHAINS))
    at = _sum_columns(terms, matrix, out, row, keep, ahead, 0, wide)
    at = _sum_columns(terms, matrix, out, row, keep, ahead, at, simd.zeros(out))
    _sum_columns(terms, matrix, out, row, keep, ahead, at, simd.zeros(out, 1))


@inline
def _sum_columns(
    terms: Summands,
    matrix: Array,
    out: Array,
    row: int,
    keep: bool,
    ahead: int | None,
    column: int,
    zeros: Any,
) -> int:
    """Goes on from ``column`` in whole vectors like ``zeros``, and tells where they end."""
    sources, factors, start, stop = terms
    features, width = out.shape[1], simd.lanes(zeros)
    per_line = simd.lanes(matrix, REGISTERS_PER_LINE)
    while column + width <= features:
        total = zeros
        for term in range(start, stop):
            if ahead is not None:
                later = _entry(sources, min(term + ahead, sources.size - 1)) * features + column
                for offset in range(0, width + 1, per_line):
                    simd.prefetch(matrix, later + offset)
            values = simd.load(matrix, _entry(sources, term) * features + column, width)
            total = simd.fma(simd.broadcast(factors, term, width), values, total)
        if keep:
            total = total + simd.load(out, row * features + column, width)
        simd.store(out, row * features + column, total)
        column += width
    return column


@inline
def _entry(array: Array, offset: int) -> Any:
    return simd.lane(simd.load(array, offset, 1), 0)
