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
from tensorwire_server.core.parts import Location
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.bit_code import codes

# In place of a child, where no class takes that bit.
ABSENT = -(1 << 63)
# In place of the edge above the root.
_TOP = -1
# The steps that are checked at a time, and a bound on the temporaries of each.
_TILE_STEPS = 1 << 14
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
        # The tree is kept as an attachment of the table of nodes. The table of bits gets an empty
        # one, only so that a write to it is noticed too.
        of_nodes = self.table.part(ctx).attachment(ctx, _KeepTree(self.nodes))
        of_bits = self.bits.part(ctx).attachment(ctx, _KeepTree(0))
        if of_nodes is None or of_bits is None:
            return _derive(ctx, self.table, self.bits, self.nodes)
        key, kept = (of_nodes.stamp, of_bits.stamp, self.classes), of_nodes.tree
        if kept is None or kept[0] != key:
            kept = of_nodes.tree = key, _derive(ctx, self.table, self.bits, self.nodes)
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
        # It is replaced whenever the tensor's rows change.
        self.stamp = object()
        # With the stamps and the number of classes that it was derived from.
        self.tree: tuple[tuple[object, object, int], Tree] | None = None

    def fill(self, ctx: Context, part: Source, rows: slice | NDArray[np.int64]) -> None:
        self.stamp, self.tree = object(), None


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
    # Tables that an earlier step left on a GPU are checked there, and all others on the host.
    on_device = Location.DEVICE in (table.location, bits.location)
    xp = ctx.xp if on_device else np
    all_nodes, all_bits = (
        each.load(ctx) if on_device else each.host(ctx) for each in (table, bits)
    )
    children = xp.full(2 * nodes, ABSENT, np.int64)
    # Labels count from the front, and the negative vertices of nodes from the back.
    above = xp.full(classes + nodes, ABSENT, np.int64)
    root = None
    for tile in ctx.tiles(classes, max(1, _TILE_STEPS // width)):
        live = xp.cumsum(all_nodes[tile] < 0, axis=1) == 0
        if not live[:, 0].all():
            empty = tile.start + int(live[:, 0].argmin())
            raise _not_a_tree(f"class {empty} has an empty path")
        path = all_nodes[tile][live]
        codes.check_largest_node(int(path.max()), nodes)
        path, lengths = path.astype(np.int64), live.sum(axis=1)
        ends = xp.cumsum(lengths)
        if root is None:
            root = int(path[ends[0] - 1])
            above[root - nodes] = _TOP
        if (strays := xp.flatnonzero(path[ends - 1] != root)).size:
            raise _not_a_tree(
                f"class 0 ends at node {root} and class {tile.start + int(strays[0])} at node "
                f"{int(path[ends[strays[0]] - 1])}, but paths run from their leaves to one root"
            )

        edges = 2 * path + (all_bits[tile][live] != 0)
        below = xp.roll(path, 1) - nodes
        below[ends - lengths] = xp.arange(tile.start, tile.stop)
        if clash := _assign(above, below, edges):
            vertex, *places = clash
            first, second = (_name_edge(edge) for edge in places)
            raise _not_a_tree(f"{_name_vertex(vertex, nodes)} is both {first} and {second}")
        if clash := _assign(children, edges, below):
            edge, *vertices = clash
            first, second = (_name_vertex(vertex, nodes) for vertex in vertices)
            raise _not_a_tree(f"both {first} and {second} are {_name_edge(edge)}")
    assert root is not None
    tree = Tree(root, nodes, children if on_device else ctx.backend.to_device(children))
    ctx.backend.synchronize()  # Other calls may use a kept tree at once.
    return tree


def _assign(mapping: Array, keys: Array, values: Array) -> tuple[int, int, int] | None:
    """Sets ``mapping[keys]`` where it is unset. Gives a key that has two values, and the two."""
    unset = mapping[keys] == ABSENT
    mapping[keys[unset]] = values[unset]
    if not (clashes := mapping[keys] != values).any():
        return None
    at = int(clashes.argmax())
    low, high = sorted([int(mapping[int(keys[at])]), int(values[at])])
    return int(keys[at]), low, high


def _name_vertex(vertex: int, nodes: int) -> str:
    return f"class {vertex}" if vertex >= 0 else f"node {vertex + nodes}"


def _name_edge(edge: int) -> str:
    return "the root" if edge == _TOP else f"at bit {edge % 2} of node {edge // 2}"


def _not_a_tree(fault: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"paths must form a tree: {fault}")
