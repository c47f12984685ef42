"""One tile of distances, from the register-blocked kernels.

Euclidean distances come from direct differences here. For large matrices, `centred_on_numba` is
quicker.
"""

import math

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array, Shape
from tensorwire_server.ops.distance import micro, steps, tile_on_numpy
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.distance.tile_on_numpy import (
    PACKED_FEATURES,
    SMALL_COSINE,
    rescaled_unit_rows,
)
from tensorwire_server.ops.distance.tiling import flat, stacked

_STEPS: dict[float, steps.Step] = {
    0: steps.Count(),
    1: steps.Absolute(),
    2: steps.Square(),
    **dict.fromkeys(range(3, 9), steps.Whole()),
    math.inf: steps.Largest(),
}
# Past these, p and 1 / p leave the range of float32, and a p-norm no longer changes.
_LEAST_P, _MOST_P = 1e-30, 1e30


def step_for(metric: Metric) -> tuple[steps.Step, float]:
    """The step, and the number that it takes as p."""
    if not metric.of_differences:
        return steps.Product(), float(metric.name == "cosine")
    if metric.name == "sqeuclidean":
        return steps.Square(), 1.0
    return _STEPS.get(metric.p, steps.Power()), min(max(metric.p, _LEAST_P), _MOST_P)


@overrides(tile_on_numpy.fill_tile)
def fill_tile(
    ctx: Context, metric: Metric, x: Array, y: Array, out: Array, whole: Shape | None = None
) -> None:
    if x.ndim != 3:
        x, y = stacked(x), stacked(y)
    height, width = (whole or out.shape)[-2:]
    packs = _worth_packing(metric, height, width, x)
    measure = micro.across_rows if packs else micro.along_rows
    step, p = step_for(metric)
    target = flat(out)
    if metric.name == "cosine":
        least, units = SMALL_COSINE[x.itemsize], (unit_rows(ctx, x)[0], unit_rows(ctx, y)[0])
        if measure(step, p, least, *units, *target):
            # Float32 unit rows have lost digits, and float64 rows might leave the range.
            micro.redo_products(True, least, *((x, y) if x.itemsize == 4 else units), *target)
    elif metric.name == "neg_dot":
        if measure(step, p, -math.inf, x, y, *target):
            micro.redo_products(False, -math.inf, x, y, *target)
    elif metric.p == 0 and not (np.isfinite(x).all() and np.isfinite(y).all()):
        measure(steps.Largest(), p, 0.0, x, y, *target)
        undefined = np.isnan(out)
        measure(step, p, 0.0, x, y, *target)
        out[undefined] = np.nan
    else:
        may_leave_range = metric.name == "minkowski" and metric.p not in (0, 1, math.inf)
        if measure(step, p, least_sum(x) if may_leave_range else 0.0, x, y, *target):
            micro.rescale_doubtful(steps.Largest(), steps.Power(), p, x, y, *target)


@overrides(tile_on_numpy.make_symmetric)
def make_symmetric(ctx: Context, x: Array, y: Array, out: Array) -> None:
    """It is already: every step is symmetric, and all tiles of a call take the same kernel."""


def least_sum(like: Array) -> float:
    """A term that underflows loses under tiny × eps, which is nothing beside a sum this large."""
    info = np.finfo(like.dtype)
    return float(info.tiny / info.eps)


def _worth_packing(metric: Metric, height: int, width: int, x: Array) -> bool:
    """Compares rough cycle counts of the two kernels."""
    features = x.shape[-1]
    registers, lanes = step_for(metric)[0].REGISTERS, simd.REGISTER_BYTES // x.itemsize
    n, depth = registers * lanes, micro.PAIR_REGISTERS * lanes
    tiles = -(-height // micro.TILE_ROWS) * -(-width // n)
    tile = registers * (2.5 * (features + 1) * metric.cost + 15)
    across = tiles * tile + -(-width // n) * n * features / 2
    along = height * width * (2 * (-(-features // depth) + 1) * metric.cost + 16)
    return bool(across < along and features <= PACKED_FEATURES)


@overrides(tile_on_numpy.unit_rows)
def unit_rows(ctx: Context, rows: Array) -> tuple[Array, Array]:
    units, lengths = np.empty_like(rows), np.empty((*rows.shape[:-1], 1))
    block = rows.reshape(1, -1, rows.shape[-1])
    if _normalise(steps.Product(), least_sum(rows), block, units.reshape(-1), lengths.reshape(-1)):
        doubtful = lengths[..., 0] == steps.DOUBTFUL
        units[doubtful], lengths[doubtful] = rescaled_unit_rows(rows[doubtful])
    return units, lengths


@jit
def _normalise(
    product: steps.Product, least: float, rows: Array, units: Array, lengths: Array
) -> bool:
    """Leaves out the rows whose squares may have left the range, and says if there were any."""
    features, n = rows.shape[2], simd.lanes(rows)
    doubt = False
    for row in range(len(lengths)):
        squares = simd.lane(micro.pair_total(product, 0.0, rows, row, rows, row, None), 0)
        if not least <= squares < np.inf:
            lengths[row], doubt = steps.DOUBTFUL, True
            continue
        lengths[row] = math.sqrt(np.float64(squares))
        scale, end = 1 / lengths[row], (row + 1) * features
        for at in range(row * features, end, n):
            # What spills over into the next row is overwritten in its turn.
            micro.put(units, at, units.size - at, micro.get(rows, at, units.size - at) * scale)
    return doubt
