"""The tree that top-k walks from its root: complete and implicit, or derived from paths."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorwire.arguments import Fields
from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.attachments import Source
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.bit_code import codes
from tensorwire_server.ops.bit_code.on_numpy import past_the_end

# In place of a child, where no class takes that bit.
ABSENT = -(1 << 63)
# In place of the edge above the root.
_TOP = -1
# The steps that are checked at a time, and a bound on the temporaries of each.
_TILE_STEPS = 1 << 16
_BYTES_PER_STEP = 96


class Tree(NamedTuple):
    """A vertex is a class's label, or else a node less ``nodes``, which is negative.

    ``children[2 * node + bit]`` is a vertex or `ABSENT`. The complete tree leaves it empty: in
    heap order that child is ``2 * node + 1 + bit``, and the classes follow the nodes.
    """

    root: int
    nodes: int
    children: Array


class CompleteTree:
    """The tree of a simple code."""

    scratch = 0

    def __init__(self, classes: int, nodes: int) -> None:
        self.classes = classes
        self.depth = codes.simple_width(classes)
        codes.check_simple_nodes("weight", nodes, classes)

    def load(self, ctx: Context) -> Tree:
        return Tree(0, self.classes - 1, ctx.xp.empty(0, np.int64))


class TabledTree:
    """The tree of a path per class. Stored tables are read once, until either is written to."""

    def __init__(self, paths: Fields, nodes: int) -> None:
        self.table, self.bits = codes.parse_paths("paths", paths)
        self.classes, self.depth = self.table.shape
        if not self.table.size:
            raise InvalidArgumentError(
                f"paths must have a path for at least one class, got shape {self.table.shape}"
            )
        self.nodes = nodes
        tile = min(self.table.size, max(_TILE_STEPS, self.depth))
        # Children on the host and on a device, the edge above each vertex, and one tile.
        self.scratch = 8 * (5 * nodes + self.classes) + tile * _BYTES_PER_STEP

    def load(self, ctx: Context) -> Tree:
        # The tree hangs on the table of nodes. The other attachment only tells of writes.
        holder = self.table.attachment(ctx, _KeepTree(self.nodes))
        witness = self.bits.attachment(ctx, _KeepTree(0))
        if holder is None or witness is None:
            return _derive(ctx, self.table, self.bits, self.nodes)
        key, kept = (holder.edition, witness.edition, self.classes), holder.tree
        if kept is None or kept[0] != key:
            kept = holder.tree = key, _derive(ctx, self.table, self.bits, self.nodes)
        return kept[1]


def parse_tree(classes: int | None, paths: Fields | None, nodes: int) -> CompleteTree | TabledTree:
    """The tree of a request, for a weight of ``nodes`` rows."""
    if classes is not None and paths is None:
        return CompleteTree(classes, nodes)
    if paths is not None and classes is None:
        return TabledTree(paths, nodes)
    raise InvalidArgumentError("the tree is required, as either num_classes or paths")


class _KeptTree:
    def __init__(self) -> None:
        # Replaced whenever the tensor's rows change.
        self.edition = object()
        # With the editions and the number of classes that it was derived from.
        self.tree: tuple[tuple[object, object, int], Tree] | None = None

    def fill(self, ctx: Context, part: Source, rows: slice | NDArray[np.int64]) -> None:
        self.edition, self.tree = object(), None


@dataclass(frozen=True)
class _KeepTree:
    nodes: int

    def nbytes(self, spec: Spec, capacity: int) -> int:
        return 2 * 8 * self.nodes

    def allocate(self, ctx: Context, part: Source, capacity: int) -> _KeptTree:
        return _KeptTree()


def _derive(ctx: Context, table: Operand, bits: Operand, nodes: int) -> Tree:
    """Refuses paths unless they share a root, and each edge and vertex has one place in them.

    That rules out cycles too. A path goes on from a node in one way only, so one that repeats a
    node would never reach the root, where it must end.
    """
    classes, width = table.shape
    children = np.full(2 * nodes, ABSENT, np.int64)
    # Labels count from the front, and the negative vertices of nodes from the back.
    above = np.full(classes + nodes, ABSENT, np.int64)
    root = None
    for tile in ctx.tiles(classes, max(1, _TILE_STEPS // width)):
        live = ~past_the_end(table.host[tile])
        if not live[:, 0].all():
            raise _not_a_tree(f"class {tile.start + live[:, 0].argmin()} has an empty path")
        path = table.host[tile][live]
        codes.check_largest_node(path, nodes)
        path, lengths = path.astype(np.int64), live.sum(axis=1)
        ends = np.cumsum(lengths)
        if root is None:
            root = int(path[ends[0] - 1])
            above[root - nodes] = _TOP
        if (strays := np.flatnonzero(path[ends - 1] != root)).size:
            raise _not_a_tree(
                f"class 0 ends at node {root} and class {tile.start + strays[0]} at node "
                f"{path[ends[strays[0]] - 1]}, but paths run from their leaves to one root"
            )

        edges = 2 * path + (bits.host[tile][live] != 0)
        below = np.roll(path, 1) - nodes
        below[ends - lengths] = np.arange(tile.start, tile.stop)
        if clash := _assign(above, below, edges):
            vertex, *places = clash
            first, second = (_name_edge(edge) for edge in places)
            raise _not_a_tree(f"{_name_vertex(vertex, nodes)} is both {first} and {second}")
        if clash := _assign(children, edges, below):
            edge, *vertices = clash
            first, second = (_name_vertex(vertex, nodes) for vertex in vertices)
            raise _not_a_tree(f"both {first} and {second} are {_name_edge(edge)}")
    assert root is not None
    tree = Tree(root, nodes, ctx.backend.to_device(children))
    ctx.backend.synchronize()  # Other calls may use a kept tree at once.
    return tree


def _assign(mapping: Array, keys: Array, values: Array) -> tuple[int, int, int] | None:
    """Sets ``mapping[keys]`` where it is unset. Gives a key that has two values, and the two."""
    unset = mapping[keys] == ABSENT
    mapping[keys[unset]] = values[unset]
    for at in np.flatnonzero(mapping[keys] != values)[:1]:
        low, high = sorted([int(mapping[keys[at]]), int(values[at])])
        return int(keys[at]), low, high
    return None


def _name_vertex(vertex: int, nodes: int) -> str:
    return f"class {vertex}" if vertex >= 0 else f"node {vertex + nodes}"


def _name_edge(edge: int) -> str:
    return "the root" if edge == _TOP else f"at bit {edge % 2} of node {edge // 2}"


def _not_a_tree(fault: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"paths must form a tree: {fault}")
