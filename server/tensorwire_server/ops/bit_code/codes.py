"""The three kinds of code: their shape rules, and their expansion into range-checked `Steps`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.indices import check_integers
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Spec
from tensorwire_server.ops.bit_code import on_numpy
from tensorwire_server.ops.bit_code.steps import STEP_COST, Steps, spread, tile_size
from tensorwire_server.ops.rules import checked_indices

# The count of nodes for an op that has no row per node: all that an int64 can name.
ANY_NODE = 1 << 63


class Code(ABC):
    """A path of at most ``width`` steps for each of ``samples``."""

    def __init__(self, samples: int, width: int) -> None:
        self.samples = samples
        self.width = width

    @property
    def size(self) -> int:
        return self.samples * self.width

    @property
    def scratch(self) -> int:
        """A node and a bit for each step, and a label for each sample."""
        return 9 * self.size + 8 * min(self.samples, self.size)

    def most_touched(self, nodes: int) -> int:
        """A bound on the distinct nodes of all paths."""
        return min(self.size, nodes)

    def check_nodes(self, name: str, nodes: int) -> None:  # noqa: B027
        """Refuses, where shapes can tell, an operand with too few nodes for this code."""

    @abstractmethod
    def steps(self, ctx: Context, nodes: int = ANY_NODE) -> Steps:
        """Every sample's path. Refuses a label out of range, or a node not below ``nodes``."""

    def _blank(self, ctx: Context, bound: int) -> Steps:
        shape = (self.samples, self.width) if self.size else (0, 0)
        nodes, bits = (ctx.empty(Spec(shape, np.dtype(dtype))) for dtype in (np.int64, np.uint8))
        return Steps(nodes, bits, bound)


class Simple(Code):
    """Labels in the complete binary tree of ``classes`` leaves."""

    def __init__(self, labels: Operand, classes: int) -> None:
        super().__init__(_count_labels(labels), simple_width(classes))
        self.labels = labels
        self.classes = classes

    def most_touched(self, nodes: int) -> int:
        # Paths share the nodes near the root, where a level has fewer nodes than there are paths.
        by_level = sum(min(1 << level, self.samples) for level in range(self.width))
        return min(by_level, nodes, self.classes - 1)

    def check_nodes(self, name: str, nodes: int) -> None:
        check_simple_nodes(name, nodes, self.classes)

    def steps(self, ctx: Context, nodes: int = ANY_NODE) -> Steps:
        labels = checked_indices(ctx, "labels", self.labels, self.classes).ravel()
        steps = self._blank(ctx, self.classes - 1)

        def expand(tile: slice) -> None:
            on_numpy.simple_steps(ctx, labels[tile], self.classes, steps.of(tile))

        spread(ctx, self.samples, self.width * STEP_COST, expand)
        return steps


class Tabled(Code):
    """Paths written out: a row per class that ``labels`` pick from, or else a row per sample."""

    def __init__(self, table: Operand, bits: Operand, labels: Operand | None) -> None:
        super().__init__(
            table.shape[0] if labels is None else _count_labels(labels), table.shape[1]
        )
        self.table = table
        self.bits = bits
        self.labels = labels

    def most_touched(self, nodes: int) -> int:
        return super().most_touched(min(nodes, self.table.size))

    def steps(self, ctx: Context, nodes: int = ANY_NODE) -> Steps:
        labels = None
        if self.labels is not None:
            labels = checked_indices(ctx, "labels", self.labels, self.table.shape[0]).ravel()
        steps = self._blank(ctx, 0)
        if not self.size:
            return steps
        tables = self.table.load(ctx), self.bits.load(ctx)

        def expand(tile: slice) -> None:
            table, bits = (t[tile] if labels is None else t.take(labels[tile], 0) for t in tables)
            if table.dtype == np.uint64:  # In int64 its upper half would read as padding.
                check_largest_node(int(table.max()), nodes)
            steps.nodes[tile], steps.bits[tile] = table, bits != 0
            on_numpy.end_paths(ctx, steps.of(tile))

        spread(ctx, self.samples, self.width * STEP_COST, expand, copies=True)
        tiles = ctx.tiles(self.samples, tile_size(ctx, self.width, copies=False))
        largest = max(on_numpy.largest_node(ctx, steps.nodes[tile]) for tile in tiles)
        check_largest_node(largest, nodes)
        return steps._replace(bound=largest + 1)


def parse_code(code: Mapping[str, Any]) -> Code:
    """The ``code`` field of a request."""
    match [*code.items()]:
        case [("simple", fields)]:
            # Zero is the one number that a request cannot tell from an unset field.
            return Simple(_field("code.simple", fields, "labels"), fields.get("num_classes", 0))
        case [("custom", fields)]:
            return Tabled(*parse_paths("code.custom", fields), None)
        case [("by_class", fields)]:
            labels, paths = (_field("code.by_class", fields, name) for name in ("labels", "paths"))
            return Tabled(*parse_paths("code.by_class.paths", paths), labels)
    raise InvalidArgumentError(
        f"code must be one of simple, custom, by_class, got {', '.join(code) or 'none'}"
    )


def parse_paths(name: str, paths: Mapping[str, Any]) -> tuple[Operand, Operand]:
    """The nodes and the bits of a ``Paths`` message."""
    table, bits = (_field(name, paths, field) for field in ("path_table", "path_code"))
    if table.ndim != 2 or table.shape != bits.shape:
        raise InvalidArgumentError(
            "path_table and path_code must be matrices of one shape, "
            f"got {table.shape} and {bits.shape}"
        )
    check_integers("path_table", table)
    if bits.dtype != np.bool_:
        check_integers("path_code", bits)
    return table, bits


def simple_width(classes: int) -> int:
    """The longest path in the complete binary tree of ``classes`` leaves."""
    if not 2 <= classes < ANY_NODE:
        raise InvalidArgumentError(f"num_classes must be in [2, 2**63), got {classes}")
    return (classes - 1).bit_length()


def check_simple_nodes(name: str, nodes: int, classes: int) -> None:
    if nodes < classes - 1:
        raise InvalidArgumentError(
            f"{name} must cover the {classes - 1} nodes of {classes} classes, got {nodes}"
        )


def check_largest_node(largest: int, nodes: int) -> None:
    if largest >= nodes:
        raise InvalidArgumentError(f"path_table must hold nodes in [0, {nodes}), got {largest}")


def vector_length(name: str, vector: Spec) -> int:
    """The length of a vector, which may also come as one row or one column."""
    if vector.ndim != 1 and not (vector.ndim == 2 and 1 in vector.shape):
        raise InvalidArgumentError(
            f"{name} must have shape (nodes,), (nodes, 1) or (1, nodes), got {vector.shape}"
        )
    return vector.size


def _count_labels(labels: Spec) -> int:
    if labels.ndim == 0 or labels.shape[1:] not in ((), (1,)):
        raise InvalidArgumentError(f"labels must have shape (N,) or (N, 1), got {labels.shape}")
    check_integers("labels", labels)
    return labels.shape[0]


def _field(message: str, fields: Mapping[str, Any], name: str) -> Any:
    if name not in fields:
        raise InvalidArgumentError(f"{message}.{name} is required")
    return fields[name]
