"""The likeliest classes by a depth-first search that skips what cannot win."""

import numpy as np

from tensorwire_server.backends import simd
from tensorwire_server.backends.context import Context
from tensorwire_server.backends.jit import inline, jit
from tensorwire_server.backends.operand import Array
from tensorwire_server.ops.bit_code.rows import dot, prefetch_row
from tensorwire_server.ops.hsigmoid.logistic import decay, softplus
from tensorwire_server.ops.hsigmoid.on_numba import or_empty
from tensorwire_server.ops.hsigmoid.search import (
    CPU_BATCH,
    NO_CLASS,
    VISIT_COST,
    Model,
    Searches,
    SearchSize,
    search_in_rounds,
)
from tensorwire_server.ops.hsigmoid.topk_on_numpy import search_by_levels
from tensorwire_server.ops.hsigmoid.tree import ABSENT
from tensorwire_server.ops.rules import FLOAT32, FLOAT64

# The elements of work between two looks at whether the call was cancelled: some milliseconds.
ROUND = 1 << 26


def search(
    ctx: Context, size: SearchSize, model: Model, x: Array, log_probs: Array, labels: Array
) -> None:
    (root, nodes, children), weight, bias = model
    bias = or_empty(bias, 1, weight.dtype)
    if not {weight.dtype, bias.dtype} <= {FLOAT32, FLOAT64}:
        # Converting all the parameters for the kernel would cost more than the search.
        search_by_levels(ctx, model, x, log_probs, labels)
        return
    single = log_probs.dtype == FLOAT32
    visits = max(1, ROUND // (len(x) * (size.features + VISIT_COST)))

    def advance(searches: Searches) -> None:
        _advance(nodes, children, weight, bias, x, single, visits, *searches)

    search_in_rounds(ctx, advance, root, size.stack(CPU_BATCH), log_probs, labels)


@jit
def _advance(
    node_count: int,
    children: Array,
    weight: Array,
    bias: Array,
    x: Array,
    single: bool,
    visits: int,
    heights: Array,
    nodes: Array,
    scores: Array,
    best: Array,
    labels: Array,
) -> None:
    """Takes each search on by about ``visits`` nodes."""
    parents = np.zeros(CPU_BATCH, np.int64)
    logits, reached = np.zeros(CPU_BATCH), np.zeros((2, CPU_BATCH))
    for i in range(len(x)):
        height, visited = heights[i], 0
        while height and visited < visits:
            # Until k classes are known nothing can be skipped, so it heads straight for them.
            wanted, count = 1 if labels[i, 0] == NO_CLASS else CPU_BATCH, 0
            while height and count < wanted:
                height -= 1
                parents[count], reached[0, count] = nodes[i, height], scores[i, height]
                count += not _ranks_below(_rounded(reached[0, count], single), best[i, 0])
            for at in range(count - 1, -1, -1):  # Those prefetched longest ago first.
                node = parents[at]
                logits[at] = dot(weight, node, x, i) + (bias[node] if len(bias) else 0.0)
            visited += count

            u, start = simd.load(logits, 0, CPU_BATCH), simd.load(reached, 0, CPU_BATCH)
            decayed = decay(u)
            simd.store(reached, 0, start - softplus(u, decayed))
            simd.store(reached, CPU_BATCH, start - softplus(-u, decayed))

            # In the order that they left the stack, and each node's likelier child on top.
            for turn in range(2 * count - 1, -1, -1):
                at = turn >> 1
                node, bit = parents[at], (turn & 1) ^ np.int64(logits[at] > 0)
                rounded = _rounded(reached[bit, at], single)
                if _ranks_below(rounded, best[i, 0]):
                    continue
                child = (
                    children[2 * node + bit]
                    if len(children)
                    else node - node_count + node + 1 + bit
                )
                if child >= 0:
                    _offer(best, labels, i, rounded, child)
                elif child != ABSENT:
                    nodes[i, height], scores[i, height] = child + node_count, reached[bit, at]
                    height += 1
                    prefetch_row(weight, child + node_count)
        heights[i] = height


@inline
def _rounded(score: float, single: bool) -> float:
    return np.float64(np.float32(score)) if single else score


@inline
def _ranks_below(score: float, other: float) -> bool:
    return (other == other) & (not score >= other)


@inline
def _loses(score: float, label: int, other: float, other_label: int) -> bool:
    return _ranks_below(score, other) or (label > other_label and not _ranks_below(other, score))


@inline
def _offer(best: Array, labels: Array, i: int, score: float, label: int) -> None:
    """Puts a class in place of the worst of heap ``i``, unless it loses to that one."""
    if _loses(score, label, best[i, 0], labels[i, 0]):
        return
    hole, k = 0, best.shape[1]
    while 2 * hole + 1 < k:
        left, right = 2 * hole + 1, min(2 * hole + 2, k - 1)
        swap = _loses(best[i, right], labels[i, right], best[i, left], labels[i, left])
        worse = right if swap else left
        if _loses(score, label, best[i, worse], labels[i, worse]):
            break
        best[i, hole], labels[i, hole] = best[i, worse], labels[i, worse]
        hole = worse
    best[i, hole], labels[i, hole] = score, label
