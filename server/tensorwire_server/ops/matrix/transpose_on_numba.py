"""Any transpose in one kernel: read a box's runs into a buffer, and gather the output's from it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array, Shape
from tensorwire_server.ops.matrix import transpose
from tensorwire_server.ops.matrix.permutation import Boxes, strides
from tensorwire_server.ops.matrix.transpose import BOX
from tensorwire_server.ops.streaming import Tile, stream

CACHE_LINE = 64
# A quarter of a small second-level cache.
BOX_BYTES = 1 << 17
# NumPy copies this many elements before the tables for them are made.
SMALL = 1 << 14
# The side of the squares that are transposed in registers, and the lanes of every vector.
SQUARE = 4
# Runs are too short for the CPU to find, so each is asked for this many runs ahead.
RUNS_AHEAD = 8


class _Tables(NamedTuple):
    """Where a box's elements are, counted from its corner or from the buffer's start."""

    # For each run of the input: its place there. In the buffer, runs are ``pitch`` apart.
    source_runs: Array
    length: int
    pitch: int
    # For each run of the output: its place there, and that of its first element in the buffer.
    target_runs: Array
    buffer_runs: Array
    # For each element of such a run: its distance from the first, in the buffer.
    gather: Array
    # How many runs in a row, or else elements of a run, are neighbours in the buffer.
    adjacent_runs: int
    adjacent_elements: int


@overrides(transpose.permute)
def permute(ctx: Context, x: Array, axes: Shape, out: Array) -> None:
    if x.size <= SMALL:
        out[...] = x.transpose(axes)
        return
    boxes = Boxes.of(x.shape, axes, min(BOX, BOX_BYTES // x.itemsize))
    grid, tables = boxes.table(), _tables(boxes, x.itemsize)

    def work(tile: Tile) -> None:
        first, last, _ = tile[0].indices(len(boxes))
        _move(x.reshape(-1), out.reshape(-1), grid, first, last, tables)

    stream(ctx, (len(boxes),), boxes.volume, work, converts=False)


def _tables(boxes: Boxes, itemsize: int) -> _Tables:
    sides, source_order = boxes.sides, boxes.source_order

    def split(order: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
        """An array's axes as those that count a box's runs, and those within a run."""
        cut = max(
            (i for i, axis in enumerate(order) if sides[axis] < boxes.extents[axis]), default=0
        )
        return order[:cut], order[cut:]

    source_runs, source_run = split(source_order)
    target_runs, target_run = split(range(len(sides)))
    target_runs = sorted(target_runs, key=source_order.index)

    # Runs lie an odd number of cache lines apart in the buffer, so a column uses every cache set.
    length, line = math.prod(sides[axis] for axis in source_run), CACHE_LINE // itemsize
    pitch = (-(-length // line) | 1) * line
    buffer_strides = list(boxes.source_strides)
    for axis, stride in zip(source_runs, strides([sides[a] for a in source_runs]), strict=True):
        buffer_strides[axis] = stride * pitch

    buffer_runs = boxes.offsets(target_runs, buffer_strides)
    gather = boxes.offsets(target_run, buffer_strides)
    return _Tables(
        boxes.offsets(source_runs, boxes.source_strides),
        length,
        pitch,
        boxes.offsets(target_runs, boxes.target_strides),
        buffer_runs,
        gather.astype(np.uint32),
        _adjacent(buffer_runs),
        _adjacent(gather),
    )


def _adjacent(offsets: Array) -> int:
    """How many of the first offsets count up by 1. The rest repeat that in groups of this size."""
    breaks = offsets != np.arange(len(offsets))
    return int(breaks.argmax()) or len(offsets)


@inline
def _corner(grid: Array, number: int) -> tuple[int, int]:
    """Where a box starts in the input and in the output."""
    source = target = 0
    for count, extent, side, source_stride, target_stride in grid[::-1]:
        number, index = divmod(number, count)
        start = min(index * side, extent - side)
        source, target = source + start * source_stride, target + start * target_stride
    return source, target


@inline
def _copy(source: Array, at: int, target: Array, to: int, count: int) -> None:
    lanes = simd.lanes(source)
    if count < lanes:
        for j in range(count):
            target[np.uint64(to + j)] = source[np.uint64(at + j)]
        return
    for j in range(0, count - lanes, lanes):
        simd.store(target, to + j, simd.load(source, at + j))
    simd.store(target, to + count - lanes, simd.load(source, at + count - lanes))


@inline
def _prefetch(array: Array, corner: int, runs: Array, run: int, length: int) -> None:
    if run + RUNS_AHEAD < len(runs):
        at = corner + runs[run + RUNS_AHEAD]
        for j in range(0, length, CACHE_LINE // array.itemsize):
            simd.prefetch(array, at + j)


@inline
def _write_squares(buffer: Array, out: Array, corner: int, tables: _Tables, run: int) -> None:
    """Writes `SQUARE` runs that are neighbours in the buffer.

    With fewer neighbours than that, the spare lanes go to the last run, just before its own do.
    """
    gather, at, to = tables.gather, tables.buffer_runs[run], tables.target_runs
    last = run + min(tables.adjacent_runs, SQUARE) - 1
    to0, to1, to2, to3 = to[run], to[run + 1], to[min(run + 2, last)], to[last]
    for start in range(0, len(gather), SQUARE):
        j = min(start, len(gather) - SQUARE)
        a = simd.load(buffer, at + gather[np.uint64(j)], SQUARE)
        b = simd.load(buffer, at + gather[np.uint64(j + 1)], SQUARE)
        c = simd.load(buffer, at + gather[np.uint64(j + 2)], SQUARE)
        d = simd.load(buffer, at + gather[np.uint64(j + 3)], SQUARE)
        a, b = simd.shuffle(a, b, (0, 4, 1, 5)), simd.shuffle(a, b, (2, 6, 3, 7))
        c, d = simd.shuffle(c, d, (0, 4, 1, 5)), simd.shuffle(c, d, (2, 6, 3, 7))
        simd.store(out, corner + to3 + j, simd.shuffle(b, d, (2, 3, 6, 7)))
        simd.store(out, corner + to2 + j, simd.shuffle(b, d, (0, 1, 4, 5)))
        simd.store(out, corner + to1 + j, simd.shuffle(a, c, (2, 3, 6, 7)))
        simd.store(out, corner + to0 + j, simd.shuffle(a, c, (0, 1, 4, 5)))


@inline
def _write_run(buffer: Array, out: Array, corner: int, tables: _Tables, run: int) -> None:
    gather, at, to = tables.gather, tables.buffer_runs[run], corner + tables.target_runs[run]
    piece = tables.adjacent_elements
    if piece >= simd.lanes(out):
        for j in range(0, len(gather), piece):
            _copy(buffer, at + gather[j], out, to + j, piece)
    else:
        for j in range(len(gather)):
            out[np.uint64(to + j)] = buffer[np.uint64(at + gather[j])]


@jit
def _move(x: Array, out: Array, grid: Array, first: int, last: int, tables: _Tables) -> None:
    buffer = np.empty(len(tables.source_runs) * tables.pitch + 2 * CACHE_LINE, x.dtype)
    buffer = buffer[simd.until_aligned(buffer, 0) :]
    runs, group = len(tables.target_runs), tables.adjacent_runs
    for number in range(first, last):
        source, target = _corner(grid, number)
        for run in range(len(tables.source_runs)):
            _prefetch(x, source, tables.source_runs, run, tables.length)
            _copy(x, source + tables.source_runs[run], buffer, run * tables.pitch, tables.length)
        if group == 1 or len(tables.gather) < SQUARE:
            for run in range(runs):
                _write_run(buffer, out, target, tables, run)
            continue
        for start in range(0, runs, group):
            for run in range(0, group, SQUARE):
                for ahead in range(start + run, start + run + SQUARE):
                    _prefetch(out, target, tables.target_runs, ahead, len(tables.gather))
                _write_squares(
                    buffer, out, target, tables, start + max(min(run, group - SQUARE), 0)
                )
