"""`cos_sim` and its gradient, for shapes that have to be broadcast."""

import math

from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, Shape, Spec
from tensorwire_server.ops import broadcasting, rules
from tensorwire_server.ops.broadcasting import at_rank, part_of, rows_of, tile_shape
from tensorwire_server.ops.cosine import on_numpy
from tensorwire_server.ops.exact_integers import check_exact
from tensorwire_server.ops.plan import Outputs, Plan
from tensorwire_server.ops.streaming import Tile, stream


def similarity_plan(x: Operand, y: Operand, shape: Shape, floor: float) -> Plan:
    dtype = rules.float_type(x, y)
    shapes = {"similarity": shape, "x_norm": x.shape, "y_norm": y.shape}
    outputs = {name: Spec(own[:-1], dtype) for name, own in shapes.items()}
    rank = len(shape) + 1  # Tiles need an axis besides that of the features.

    def run(ctx: Context) -> Outputs:
        check_exact(ctx, dtype, x=x, y=y)
        results = {name: ctx.empty(spec) for name, spec in outputs.items()}
        similarity, x_norm, y_norm = (_ranked(out, rank - 1) for out in results.values())
        xs, ys = _ranked(x.load(ctx), rank), _ranked(y.load(ctx), rank)
        if similarity.size:
            _measure(ctx, xs, ys, shape[-1], floor, [similarity, x_norm, y_norm])
        else:  # With no row to pair it with, a row still has a norm.
            for rows, norms in ((xs, x_norm), (ys, y_norm)):
                _measure(ctx, rows, rows, shape[-1], floor, [None, norms, None])
        return results

    rows = max(spec.size for spec in outputs.values())
    width = max(shape[-1], 1)
    copies = 2 * dtype.itemsize + -(-3 * dtype.itemsize // width)  # Two rows, and three results.
    return Plan(outputs, run, **on_numpy.scratch(rows * width, width, gpu_bytes=copies))


def _measure(
    ctx: Context, x: Array, y: Array, width: int, floor: float, outputs: list[Array | None]
) -> None:
    """Fills those that are given of the similarities, the norms of x and the norms of y."""
    shape = (*rules.broadcast_batch(x.shape[:-1], y.shape[:-1], "shapes"), width)
    dtype = next(out.dtype for out in outputs if out is not None)

    def work(tile: Tile) -> None:
        a, b = (rows_of(ctx, rows, shape, tile, dtype) for rows in (x, y))
        found = [ctx.xp.empty(len(a), dtype) for _ in outputs]
        on_numpy.cosines(ctx, a, b, floor, found[0], found[1], found[2])
        for out, values in zip(outputs, found, strict=True):
            # A row that is in many pairs takes its norm from the first.
            if out is not None and not any(
                part.start for part, extent in zip(tile, out.shape, strict=True) if extent == 1
            ):
                target = part_of(out, tile)
                block = values.reshape(tile_shape(shape, tile)[:-1])
                target[...] = block[tuple(map(slice, target.shape))]

    stream(ctx, shape[:-1], width, work, converts=True)


def gradient_plan(
    x: Operand, y: Operand, grad: Operand, outputs: dict[str, Spec], floor: float
) -> Plan:
    dtype = rules.float_type(x, y)
    shape = (1, *rules.broadcast_batch(x.shape, y.shape, "shapes"))

    def run(ctx: Context) -> Outputs:
        check_exact(ctx, dtype, x=x, y=y, grad=grad)
        if 0 in shape:
            return {name: ctx.xp.zeros(spec.shape, dtype) for name, spec in outputs.items()}
        results = {name: ctx.empty(spec) for name, spec in outputs.items()}
        xs, ys = _ranked(x.load(ctx), len(shape)), _ranked(y.load(ctx), len(shape))
        grads = grad.load(ctx).reshape(shape[:-1])

        def gradients(tile: Tile) -> dict[str, Array]:
            a, b = (rows_of(ctx, rows, shape, tile, dtype) for rows in (xs, ys))
            weights = grads[tile].astype(dtype, copy=False).reshape(-1)
            found = {name: ctx.xp.empty(a.shape, dtype) for name in outputs}
            on_numpy.gradients(ctx, a, b, weights, floor, found.get("dx"), found.get("dy"))
            return found

        targets = {name: _ranked(result, len(shape)) for name, result in results.items()}
        broadcasting.gather(ctx, shape, targets, gradients)
        return results

    copies = 5 * dtype.itemsize + 8  # Two rows, `grad` and two gradients, and their partial sums.
    held = broadcasting.HELD_TILES + 2
    tiles = on_numpy.scratch(math.prod(shape), shape[-1], gpu_bytes=copies, held=held)
    return Plan(outputs, run, scratch=broadcasting.sums_scratch(shape, outputs), **tiles)


def _ranked(array: Array, rank: int) -> Array:
    return array.reshape(at_rank(array.shape, rank))
