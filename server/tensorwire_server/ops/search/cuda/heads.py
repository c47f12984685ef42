"""Rows as the heads of their points: the first principal coordinates, and the tail's length.

Rotating keeps distances and products (axes.py). Putting the tail's length in place of the tail
keeps lengths, and can only shorten a distance and raise a product. So a pair whose heads are too
far apart is too far itself, and the screen on codes reads heads just as it reads whole points.
Nor can that step move two points apart, so a residual grows by no more than the rotation's error.
"""

from dataclasses import dataclass, field
from typing import cast

import numpy as np
from numpy.typing import NDArray

from tensorwire_server.backends.cuda.backend import CudaBackend
from tensorwire_server.backends.cuda.kernel import Kernel, blocks
from tensorwire_server.core.attachments import Source
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.distance.rows_on_cuda import THREADS, Kind, team_grid
from tensorwire_server.ops.rules import FLOAT32, FLOAT64
from tensorwire_server.ops.search import bounds
from tensorwire_server.ops.search.axes import Axes
from tensorwire_server.ops.search.cuda import stand_ins
from tensorwire_server.ops.search.cuda.queries import CODED_TOGETHER, PROBE_VALUES, Queries
from tensorwire_server.ops.search.cuda.source import CODE_DEPTH
from tensorwire_server.ops.search.cuda.stand_ins import INT8, CompactCopy, Frame, StandIns
from tensorwire_server.ops.search.cuda.strips import strip_rows
from tensorwire_server.ops.search.sizes import Sizes

CODE_HEADS = Kernel(stand_ins.SOURCE, "code_heads")
QUERY_POINTS = Kernel(stand_ins.SOURCE, "query_points")
CODE_QUERY_HEADS = Kernel(stand_ins.SOURCE, "code_query_heads")

# The rows on which the widths of a head are tried.
SAMPLE_ROWS = 2048
# The widths, in loads of codes. A head of more than two thirds of a row would save too little.
_DEPTHS = (1, 2, 3, 4, 6, 8, 12)


def widths(features: int) -> list[int]:
    whole = stand_ins.code_width(features, INT8)
    return [CODE_DEPTH * depth for depth in _DEPTHS if 3 * CODE_DEPTH * depth <= 2 * whole]


@dataclass(eq=False)
class DeviceAxes:
    """`Axes` on the device, with the frame of the points that they rotate."""

    frame: Frame
    matrix: Array
    error: float

    def rotated(self, ctx: Context, points: Array, count: int) -> Array:
        """The first ``count`` of some float32 codes."""
        features = len(self.matrix)
        rotated: Array = ctx.xp.empty((count, features), FLOAT32)
        cast(CudaBackend, ctx.backend).multiply(points[:count, :features], self.matrix, rotated)
        return rotated


class Heads(CompactCopy):
    """The int8 heads of up to ``capacity`` rows."""

    def __init__(self, ctx: Context, axes: DeviceAxes, width: int, capacity: int) -> None:
        super().__init__(ctx, axes.frame, INT8, capacity, width)
        self.axes = axes

    def write(self, ctx: Context, rows: Array, first: int = 0, places: Array | None = None) -> None:
        features = rows.shape[-1]
        # A row passes through two copies in float32.
        for cut in ctx.tiles(len(rows), strip_rows(Sizes(), 8 * features)):
            points = StandIns(ctx, self.frame, FLOAT32, count := cut.stop - cut.start)
            points.write(ctx, rows[cut])
            rotated = (self.axes.rotated(ctx, points.codes, count), count, features)
            where = (first + cut.start, None if places is None else places[cut])
            into = (*where, self.width, self.codes, self.terms)
            CODE_HEADS(
                ctx, team_grid(count), THREADS, *rotated, self.axes.error, points.terms, *into
            )


class QueryHeads:
    """Some queries, rotated once, for heads of any width."""

    def __init__(self, ctx: Context, queries: Queries, kind: Kind, axes: DeviceAxes) -> None:
        self._ctx, self._axes, count, features = ctx, axes, queries.count, len(axes.matrix)
        width = stand_ins.code_width(features, FLOAT32)
        points = ctx.xp.empty((count, width), FLOAT32)
        self._probes = ctx.xp.empty((count, PROBE_VALUES), FLOAT64)
        given = (queries.scored, count, features, kind, axes.frame.values)
        QUERY_POINTS(ctx, team_grid(count), THREADS, *given, width, points, self._probes)
        self._rotated = axes.rotated(ctx, points, count)

    def coded(self, width: int) -> tuple[Array, Array]:
        """Their codes and their probes."""
        ctx, (count, features) = self._ctx, self._rotated.shape
        codes = ctx.xp.empty((blocks(count, CODED_TOGETHER) * CODED_TOGETHER, width), INT8)
        probes = ctx.xp.empty((count, PROBE_VALUES), FLOAT64)
        given = (self._rotated, count, features, self._axes.error, self._probes)
        CODE_QUERY_HEADS(ctx, team_grid(count), THREADS, *given, width, codes, probes)
        return codes, probes


class Samples(list[Heads]):
    """The heads of the same few rows, at each of the `widths`. Empty if the rows have no head."""

    def fill(self, ctx: Context, part: Source, rows: slice | NDArray[np.int64]) -> None:
        """Any axes are right for any rows, and each search measures how well these prune."""


@dataclass(frozen=True)
class KeepSamples:
    normalise: bool

    def nbytes(self, spec: Spec, capacity: int) -> int:
        features = spec.shape[1]
        each = sum(width + stand_ins.TERMS_BYTES for width in widths(features))
        return 4 * (features + 2) ** 2 + SAMPLE_ROWS * each

    def allocate(self, ctx: Context, part: Source, capacity: int) -> Samples:
        frame, to_device = bounds.Frame.sampled(part, self.normalise), ctx.backend.to_device
        if (found := Axes.sampled(ctx, part, frame)) is None:
            return Samples()
        on_device = Frame(to_device(np.append(frame.centre, frame.unit)), self.normalise)
        axes = DeviceAxes(on_device, to_device(found.matrix), found.error)
        rows = to_device(part.read(np.arange(SAMPLE_ROWS) * part.shape[0] // SAMPLE_ROWS))
        samples = Samples(Heads(ctx, axes, each, SAMPLE_ROWS) for each in widths(part.shape[1]))
        for heads in samples:
            heads.write(ctx, rows)
        return samples


@dataclass(frozen=True)
class KeepHeads:
    normalise: bool
    width: int
    # For making them. Heads that are there already have their own.
    axes: DeviceAxes = field(compare=False)

    def nbytes(self, spec: Spec, capacity: int) -> int:
        rows = stand_ins.padded(capacity) * (self.width + stand_ins.TERMS_BYTES)
        return rows + 4 * (spec.shape[1] + 2) ** 2

    def allocate(self, ctx: Context, part: Source, capacity: int) -> Heads:
        return Heads(ctx, self.axes, self.width, capacity)
