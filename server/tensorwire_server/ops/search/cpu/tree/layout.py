"""The arrays of a tree.

Rows are put in the order of a k-d tree whose cuts all fall between leaves. Each `PANEL` rows then
make a leaf, each `PANEL` leaves a node, and so on up to the root, so that a vector holds all the
children of a node and nothing needs a pointer. A node has the least box around each child's rows.
Boxes come from the rows themselves, so a poor order could cost time, but never an answer.

A child's *tag* has, from the top: the lowest row number in it, four bits for how many of its
siblings have a lower one (0 in a leaf), and four bits for its lane.
"""

from typing import NamedTuple

import numpy as np

from tensorwire_server.core.attachments import mapped
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.rules import FLOAT64, INT64
from tensorwire_server.ops.search.sizes import PANEL

LANE_BITS = 4
ROW_SHIFT = 8
ROW_MASK = (1 << 48) - (1 << ROW_SHIFT)
# The tag of a lane that has no row.
VACANT = (1 << 63) - 1


class Tree(NamedTuple):
    # (leaves, M, PANEL): the rows in float64. One with a NaN is NaN throughout.
    points: Array
    # (leaves, PANEL)
    row_tags: Array
    # (nodes, M, 2 PANEL): the children's least values, then their greatest. NaN is left out.
    boxes: Array
    # (nodes, PANEL)
    box_tags: Array
    # The first node of each level, from the parents of leaves up to the root.
    levels: Array
    # (leaves,): the feature and the value of the cut before each leaf, for sorting queries.
    axes: Array
    cuts: Array

    @classmethod
    def unfilled(cls, rows: int, features: int) -> "Tree":
        tree = cls(*map(mapped, _specs(rows, features)))
        tree.levels[:] = np.cumsum([0, *_nodes_by_level(rows)[:-1]])
        return tree


def tree_bytes(rows: int, features: int) -> int:
    return sum(spec.nbytes for spec in _specs(rows, features))


def _nodes_by_level(rows: int) -> list[int]:
    counts = [-(-rows // PANEL**2)]
    while counts[-1] > 1:
        counts.append(-(-counts[-1] // PANEL))
    return counts


def _specs(rows: int, features: int) -> list[Spec]:
    leaves, levels = -(-rows // PANEL), _nodes_by_level(rows)
    return [
        Spec((leaves, features, PANEL), FLOAT64),
        Spec((leaves, PANEL), INT64),
        Spec((sum(levels), features, 2 * PANEL), FLOAT64),
        Spec((sum(levels), PANEL), INT64),
        Spec((len(levels),), INT64),
        Spec((leaves,), INT64),
        Spec((leaves,), FLOAT64),
    ]
