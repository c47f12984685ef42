"""Huffman trees, which give frequent classes short paths."""

import numpy as np
from numpy.typing import ArrayLike

from tensorwire.arguments import as_array
from tensorwire.codes import Paths
from tensorwire.errors import InvalidArgumentError
from tensorwire.results import Array, Indices

# Classes whose paths are traced together, few enough for their rows to stay in the cache.
_BLOCK = 2048


def huffman_paths(counts: ArrayLike) -> Paths[Indices]:
    """Each class's path in the Huffman tree of ``counts``: leaf to root, padded with -1 and 0.

    Saved weights depend on the tree, so it is the same in every version. Each merge takes the
    two lowest counts, and the first of them gets bit 0. On a tie, classes come before merged
    nodes, and lower labels or earlier merges come first. The last merge makes node 0, the one
    before it node 1, and so on. Integer counts are summed exactly, and others in float64.
    """
    return _trace(*_merge(_checked(counts)))


def _checked(counts: ArrayLike) -> Array:
    array = as_array("huffman_paths", "counts", counts)
    if array.ndim != 1 or len(array) < 2:
        raise InvalidArgumentError(
            f"huffman_paths: counts must be a vector of at least 2 classes, got shape {array.shape}"
        )
    bad = np.flatnonzero(~np.isfinite(array) | (array < 0))
    if bad.size:
        raise InvalidArgumentError(
            "huffman_paths: counts must be finite and not negative, "
            f"got {array[bad[0]]} for class {bad[0]}"
        )
    # Half of each type's range, so that rounding in this sum cannot hide an overflow.
    dtype, limit = (np.float64, 2.0**1023) if array.dtype.kind == "f" else (np.uint64, 2.0**63)
    with np.errstate(over="ignore"):
        total = array.sum(dtype=np.float64)
    if total > limit:
        raise InvalidArgumentError(
            f"huffman_paths: counts must sum to at most {limit:.3g}, got {total:.3g}"
        )
    return array.astype(dtype)


def _merge(counts: Array) -> tuple[Indices, Indices]:
    """The edge above each class and above each node, as ``2 * parent + bit``; -2 for the root.

    Merged counts never decrease, so they queue in order beside the sorted classes. All that
    waits with a count up to that of the next merge is taken before that merge's own node, so a
    round pairs it off at once. The lowest count doubles every two rounds, which keeps them few.
    """
    classes = len(counts)
    labels = np.argsort(counts, kind="stable")
    leaves, merged = counts[labels], np.empty(classes - 1, counts.dtype)
    # For the sorted classes, and then for the merges in their order.
    edges = np.full(2 * classes - 1, -2, np.int64)
    leaves_taken = merged_taken = merges = 0
    while merges < classes - 1:
        waiting = merged[merged_taken:merges]
        lowest = np.sort(np.concatenate([leaves[leaves_taken : leaves_taken + 2], waiting[:2]]))
        end = int(np.searchsorted(leaves, lowest[0] + lowest[1], side="right"))
        values = np.concatenate([leaves[leaves_taken:end], waiting])
        places = np.r_[leaves_taken:end, classes + merged_taken : classes + merges]
        pairs = len(values) // 2
        order = np.argsort(values, kind="stable")[: 2 * pairs]
        merged[merges : merges + pairs] = values[order[0::2]] + values[order[1::2]]
        turn = np.arange(2 * merges, 2 * (merges + pairs))
        edges[places[order]] = 2 * (classes - 2 - turn // 2) + turn % 2
        new_leaves = int(np.count_nonzero(places[order] < classes))
        leaves_taken += new_leaves
        merged_taken += 2 * pairs - new_leaves
        merges += pairs
    above_class = np.empty(classes, np.int64)
    above_class[labels] = edges[:classes]
    return above_class, edges[classes:][::-1]


def _trace(above_class: Indices, above_node: Indices) -> Paths[Indices]:
    # The edge -2 reads as node -1 and bit 0, and the entry added here leads from it to itself.
    above_node = np.append(above_node, -2)
    # The first merge is the deepest.
    width, node = 0, len(above_class) - 2
    while node >= 0:
        width, node = width + 1, above_node[node] >> 1
    table, code = (np.empty((len(above_class), width), np.int64) for _ in range(2))
    for start in range(0, len(above_class), _BLOCK):
        block = slice(start, start + _BLOCK)
        steps = [above_class[block]]
        while len(steps) < width:
            steps.append(above_node[steps[-1] >> 1])
        edges = np.stack(steps, axis=1)
        np.right_shift(edges, 1, out=table[block])
        np.bitwise_and(edges, 1, out=code[block])
    return Paths(table, code)
