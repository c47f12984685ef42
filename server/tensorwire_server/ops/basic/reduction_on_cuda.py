"""Launches the kernels that fold float32 and float64 values. CuPy folds the other types."""

from tensorwire_server.backends.cuda.kernel import FLOATS, WARP, Kernel, Source, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.basic import reduction
from tensorwire_server.ops.basic.reduction import Fold

THREADS = 256
# The loads that a thread has in flight.
ROUNDS = 8

SOURCE = Source(__file__, "reduction.cu", THREADS=THREADS, ROUNDS=ROUNDS)
FOLD = Kernel(
    SOURCE,
    "fold_segments",
    [
        *((source, target, True) for source in FLOATS for target in FLOATS),
        *((dtype, dtype, False) for dtype in FLOATS),
    ],
)


@overrides(reduction.fold_segments)
def fold_segments(
    ctx: Context, x: Array, fold: Fold, length: int, scale: float, divisor: float, out: Array
) -> None:
    if x.dtype not in FLOATS:
        reduction.fold_segments.default(ctx, x, fold, length, scale, divisor, out)
        return
    if fold == "min":
        scale = divisor = -1
    (_, count, inner), (_, segments, terms, _) = x.shape, out.shape
    # Where rows are short, several lanes share a result, so that a warp reads neighbouring values.
    lanes = 1 << max(min(WARP // inner, blocks(length, ROUNDS)), 1).bit_length() - 1
    results = out.size // terms
    FOLD[x.dtype, out.dtype, fold == "sum"](
        ctx, blocks(results * lanes, THREADS), THREADS,
        x, count, inner, length, segments, results, lanes, scale, divisor, terms, out,
    )  # fmt: skip
