"""Rows as the points of bounds.py, in int8 or float32, and the compact copy of a corpus."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tensorwire_server.backends.cuda.kernel import WARP, Kernel, blocks
from tensorwire_server.core.attachments import A, Recipe, Source
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import DevicePart, Part
from tensorwire_server.core.spec import Array, DType, Spec
from tensorwire_server.ops.distance.rows_on_cuda import THREADS, team_grid, type_code
from tensorwire_server.ops.rules import FLOAT32, FLOAT64
from tensorwire_server.ops.search.cuda.source import CODE_DEPTH, source
from tensorwire_server.ops.search.cuda.strips import strip_rows
from tensorwire_server.ops.search.sizes import Sizes

INT8 = np.dtype(np.int8)
# The size of ``Terms`` in stage.cuh.
TERMS_BYTES = 16

SOURCE = source("stand_ins.cu")
FIND_FRAME = Kernel(SOURCE, "find_frame")
CODE_ROWS = Kernel(SOURCE, "code_rows", (INT8, FLOAT32))


def code_width(features: int, dtype: DType) -> int:
    """A row of codes is padded to whole loads."""
    unit = CODE_DEPTH if dtype == INT8 else 4
    return blocks(features, unit) * unit


def row_bytes(features: int, dtype: DType) -> int:
    return code_width(features, dtype) * dtype.itemsize + TERMS_BYTES


class Frame(NamedTuple):
    """The map from rows to points. ``values`` is on the device: the centre, and then the unit."""

    values: Array
    normalise: bool

    @classmethod
    def sampled(cls, ctx: Context, part: Source, loaded: Array | None, normalise: bool) -> "Frame":
        """From a few rows, which are uploaded unless all are ``loaded``."""
        if loaded is None:
            count = min(WARP, strip_rows(Sizes(), part.nbytes // part.shape[0]))
            loaded = ctx.backend.to_device(part.read(np.arange(count) * part.shape[0] // count))
        features = loaded.shape[-1]
        values = ctx.xp.empty(features + 1, FLOAT64)
        rows = (loaded, type_code(loaded), loaded.size // features, features)
        FIND_FRAME(ctx, 1, THREADS, *rows, normalise, values)
        return cls(values, normalise)


class StandIns:
    """The codes and terms of up to ``capacity`` rows."""

    def __init__(
        self, ctx: Context, frame: Frame, dtype: DType, capacity: int, width: int = 0
    ) -> None:
        self.frame = frame
        self.width = width or code_width(len(frame.values) - 1, dtype)
        self.codes = ctx.xp.empty((padded(capacity), self.width), dtype)
        self.terms = ctx.xp.empty((padded(capacity), TERMS_BYTES // 4), FLOAT32)

    def write(self, ctx: Context, rows: Array, first: int = 0, places: Array | None = None) -> None:
        """Codes device ``rows`` as those from ``first`` on, or as those at ``places``."""
        features = rows.shape[-1]
        count = rows.size // features
        CODE_ROWS[self.codes.dtype](
            ctx,
            team_grid(count),
            THREADS,
            *(rows, type_code(rows), count, features, self.frame.normalise, self.frame.values),
            *(first, places, self.width, self.codes, self.terms),
        )


def padded(rows: int) -> int:
    """A warp loads the codes of 32 rows, whether or not they all exist."""
    return blocks(rows, WARP) * WARP


class CompactCopy(StandIns):
    """A whole corpus in int8. It is made from the rows on the device, if they are there."""

    def fill(self, ctx: Context, part: Source, rows: slice | NDArray[np.int64]) -> None:
        size, to_device = strip_rows(Sizes(), part.nbytes // part.shape[0]), ctx.backend.to_device
        if not isinstance(rows, slice):
            for cut in ctx.tiles(len(rows), size):
                self.write(ctx, to_device(part.read(rows[cut])), places=to_device(rows[cut]))
        elif (resident := cast(Part, part).resident(ctx)) is not None:
            self.write(ctx, resident[rows], rows.start)
        else:
            for cut in ctx.tiles(rows.stop - rows.start, size):
                first, stop = rows.start + cut.start, rows.start + cut.stop
                self.write(ctx, to_device(part.read(slice(first, stop))), first)


@dataclass(frozen=True)
class KeepCompactCopy:
    normalise: bool

    def nbytes(self, spec: Spec, capacity: int) -> int:
        return padded(capacity) * row_bytes(spec.shape[1], INT8) + 8 * (spec.shape[1] + 1)

    def allocate(self, ctx: Context, part: Source, capacity: int) -> CompactCopy:
        frame = Frame.sampled(ctx, part, cast(Part, part).resident(ctx), self.normalise)
        return CompactCopy(ctx, frame, INT8, capacity)


def for_one_call(ctx: Context, loaded: Array, recipe: Recipe[A], held: ExitStack) -> A | None:
    """An attachment for rows that keep none, if there is free memory, which ``held`` then has."""
    part = DevicePart(loaded, ctx.backend)
    if not held.enter_context(ctx.borrowed(recipe.nbytes(part, len(loaded)))):
        return None
    made = recipe.allocate(ctx, part, len(loaded))
    made.fill(ctx, part, slice(0, len(loaded)))
    return made
