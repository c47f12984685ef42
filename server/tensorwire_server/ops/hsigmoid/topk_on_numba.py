"""The likeliest classes by depth-first walks that skip what cannot win.

Each sample walks alone, likelier branch first, which prunes the most. Walks that prune little
spend their time waiting for rows, so those go through the tree once more together, and read each
row once for all. Both ways compute a score with the same operations, and so give the same answer.
"""

from typing import TypeAlias

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.bit_code.rows import dot, prefetch_row
from tensorwire_server.ops.hsigmoid import topk_on_numpy
from tensorwire_server.ops.hsigmoid.logistic import decay, softplus
from tensorwire_server.ops.hsigmoid.topk import (
    CPU_BATCH,
    MIN_GROUP,
    NO_CLASS,
    VISIT_COST,
    Model,
    TopkSize,
    Walks,
    walk_in_rounds,
)
from tensorwire_server.ops.hsigmoid.topk_on_numpy import walk_by_levels
from tensorwire_server.ops.hsigmoid.tree import ABSENT
from tensorwire_server.ops.rules import FLOAT32, FLOAT64

# The elements of work between two looks at whether the call was cancelled: some milliseconds.
ROUND = 1 << 26
# Walks join up after each has visited this share of the tree, which bounds the work repeated.
LONE_SHARE = 1 / 32

# In float32 and in float64, and empty in the type that it lacks. That halves the kernels compiled.
Bias: TypeAlias = tuple[Array, ...]
# A tree's count of nodes, its children, the weight, the bias, and whether the result is float32.
Parameters: TypeAlias = tuple[int, Array, Array, Bias, bool]


@overrides(topk_on_numpy.walk)
def walk(
    ctx: Context, size: TopkSize, model: Model, x: Array, log_probs: Array, labels: Array
) -> None:
    (root, nodes, children), weight, bias = model
    floats = (FLOAT32, FLOAT64)
    if weight.dtype not in floats or (bias is not None and bias.dtype not in floats):
        # Converting all the parameters for the kernel would cost more than the walk.
        walk_by_levels(ctx, model, x, log_probs, labels)
        return
    biases = tuple(bias if bias is not None and bias.dtype == t else np.empty(0, t) for t in floats)
    parameters = (nodes, children, weight, biases, log_probs.dtype == FLOAT32)
    patience = LONE_SHARE * size.classes
    round_visits = max(1, ROUND // (size.features + VISIT_COST))
    visits = max(1, int(min(round_visits // len(x), patience + 1)))
    visited = 0

    def advance(walks: Walks) -> None:
        nonlocal visited
        group = np.flatnonzero(walks.heights)
        if visited < patience or len(group) < MIN_GROUP:
            _advance(parameters, x, visits, *walks)
            visited += visits
            return
        # All that is kept of a lone walk is the score that k classes are known to reach.
        _, _, _, best, found = walks
        floors = best[:, 0].copy()
        walks.heights[group], best[group], found[group] = 0, np.nan, NO_CLASS
        # Besides the next subtree, at most one waits at each depth, and each holds a class.
        frames = (min(size.depth, size.classes) + 1, len(group) + CPU_BATCH)
        tops, members = np.zeros((frames[0], 2), np.int64), np.zeros(frames, np.int64)
        tops[0], members[0, : len(group)] = (root, len(group)), group
        stack, height = (tops, members, np.zeros(frames)), 1
        while height:
            ctx.check()
            height = _advance_together(
                parameters, x, round_visits, height, *stack, floors, best, found
            )

    walk_in_rounds(ctx, advance, root, size.stack(CPU_BATCH), log_probs, labels)


@jit
def _advance(
    parameters: Parameters,
    x: Array,
    visits: int,
    heights: Array,
    nodes: Array,
    scores: Array,
    best: Array,
    labels: Array,
) -> None:
    """Takes each lone walk on by about ``visits`` nodes."""
    node_count, children, weight, (narrow, wide), single = parameters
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
            for at in range(count):
                node = parents[at]
                logits[at] = dot(weight, node, x, i) + (_entry(narrow, node) + _entry(wide, node))
            _branch(logits, reached, count)
            visited += count

            # In the order that they left the stack, and each node's likelier child on top.
            for turn in range(2 * count - 1, -1, -1):
                at = turn >> 1
                bit = (turn & 1) ^ (logits[at] > 0)
                rounded = _rounded(reached[bit, at], single)
                if _ranks_below(rounded, best[i, 0]):
                    continue
                child = _child(node_count, children, parents[at], bit)
                if child >= 0:
                    _offer(best, labels, i, rounded, child)
                elif child != ABSENT:
                    nodes[i, height], scores[i, height] = child + node_count, reached[bit, at]
                    height += 1
                    prefetch_row(weight, child + node_count)
        heights[i] = height


@jit
def _advance_together(
    parameters: Parameters,
    x: Array,
    visits: int,
    height: int,
    tops: Array,
    members: Array,
    scores: Array,
    floors: Array,
    best: Array,
    labels: Array,
) -> int:
    """Takes a joint walk on by about ``visits`` dot products, and gives its stack's height.

    A frame has a node and a count in ``tops``, and that many samples with their scores there.
    """
    node_count, children, weight, (narrow, wide), single = parameters
    group = np.zeros(members.shape[1], np.int64)
    logits, reached = np.zeros(len(group)), np.zeros((2, len(group)))
    while height and visits > 0:
        height -= 1
        node, count = tops[height, 0], tops[height, 1]
        bias = _entry(narrow, node) + _entry(wide, node)
        for at in range(count):
            group[at], reached[0, at] = members[height, at], scores[height, at]
            logits[at] = dot(weight, node, x, group[at]) + bias
        _branch(logits, reached, count)
        visits -= count

        for bit in range(2):
            child, kept = _child(node_count, children, node, bit), 0
            for at in range(count):
                members[height, kept], scores[height, kept] = group[at], reached[bit, at]
                kept += not _ranks_below(_rounded(reached[bit, at], single), floors[group[at]])
            if child >= 0:
                for at in range(kept):
                    i = members[height, at]
                    _offer(best, labels, i, _rounded(scores[height, at], single), child)
                    if _ranks_below(floors[i], best[i, 0]):
                        floors[i] = best[i, 0]
            elif kept and child != ABSENT:
                tops[height, 0], tops[height, 1] = child + node_count, kept
                height += 1
                prefetch_row(weight, child + node_count)
    return height


@inline
def _entry(vector: Array, at: int) -> float:
    """0 for an empty vector. It has no branch, which would make Numba count references."""
    return np.float64(simd.lane(simd.load_first(vector, at, len(vector), 1), 0))


@inline
def _branch(logits: Array, reached: Array, count: int) -> None:
    """Turns the scores of nodes, in ``reached[0]``, into their children's, in ``reached[bit]``."""
    for at in range(0, count, CPU_BATCH):
        u, start = simd.load(logits, at, CPU_BATCH), simd.load(reached, at, CPU_BATCH)
        decayed = decay(u)
        simd.store(reached, at, start - softplus(u, decayed))
        simd.store(reached, reached.shape[1] + at, start - softplus(-u, decayed))


@inline
def _child(node_count: int, children: Array, node: int, bit: int) -> int:
    return children[2 * node + bit] if len(children) else node - node_count + node + 1 + bit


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
