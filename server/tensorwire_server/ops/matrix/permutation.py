"""Cuts any permutation of axes into boxes that are read, and also written, in long runs."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorwire_server.core.spec import Array, Shape


@functools.lru_cache(maxsize=256)  # It takes longer than moving a small tensor.
def simplified(shape: Shape, axes: Shape) -> tuple[Shape, Shape]:
    """The same movement without axes of length 1, and with those that stay neighbours merged."""
    kept = [axis for axis in range(len(shape)) if shape[axis] > 1]
    groups: list[list[int]] = []
    for axis in (kept.index(axis) for axis in axes if axis in kept):
        if groups and groups[-1][-1] == axis - 1:
            groups[-1].append(axis)
        else:
            groups.append([axis])
    in_order = sorted(groups)
    merged = tuple(math.prod(shape[kept[axis]] for axis in group) for group in in_order)
    return merged or (1,), tuple(map(in_order.index, groups)) or (0,)


def strides(shape: Sequence[int]) -> Shape:
    """Those of a row-major array, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Boxes:
    """Equal boxes that cover an array. Every field has an entry for each axis of the output.

    The last box along an axis is moved back to fit, so no box is partial. Where it overlaps its
    neighbour, both write the same values.
    """

    extents: Shape
    sides: Shape
    source_strides: Shape
    target_strides: Shape

    @classmethod
    def of(cls, shape: Shape, axes: Shape, volume: int) -> "Boxes":
        """Boxes of at most ``volume`` elements, for permuting an input of ``shape``."""
        extents = tuple(shape[axis] for axis in axes)
        source, target = tuple(map(strides(shape).__getitem__, axes)), strides(extents)
        sides = list(extents)

        def reach(axis: int) -> int:
            """Halving the axis that reaches farthest in both arrays keeps their runs longest."""
            return (sides[axis] > 1) * sides[axis] * min(source[axis], target[axis])

        while math.prod(sides) > volume:
            axis = max(range(len(sides)), key=reach)
            sides[axis] = -(-sides[axis] // 2)
        return cls(extents, tuple(sides), source, target)

    @property
    def volume(self) -> int:
        return math.prod(self.sides)

    @property
    def counts(self) -> Shape:
        return tuple(-(-n // side) for n, side in zip(self.extents, self.sides, strict=True))

    @property
    def source_order(self) -> list[int]:
        """The axes as the input has them."""
        return sorted(range(len(self.sides)), key=self.source_strides.__getitem__, reverse=True)

    def __len__(self) -> int:
        return math.prod(self.counts)

    def table(self) -> Array:
        """For kernels: a row per axis of its count, extent, side, and two strides."""
        fields = self.counts, self.extents, self.sides, self.source_strides, self.target_strides
        return np.array(fields, np.int64).T.copy()

    def offsets(self, axes: Sequence[int], steps: Sequence[int]) -> Array:
        """Of each index into some axes of a box, in row-major order, with a step for each axis."""
        offsets = np.zeros(1, np.int64)
        for axis in axes:
            offsets = np.add.outer(offsets, np.arange(self.sides[axis]) * steps[axis]).ravel()
        return offsets
