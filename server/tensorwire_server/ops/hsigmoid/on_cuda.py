"""Launches the loss and the gradients of single samples."""

from tensorwire_server.backends.cuda.kernel import FLOATS, WARP, Kernel, Source
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.bit_code.on_cuda import SPAN, THREADS, launch
from tensorwire_server.ops.bit_code.steps import Steps
from tensorwire_server.ops.hsigmoid import on_numpy
from tensorwire_server.ops.hsigmoid.on_numpy import conventions

SOURCE = Source(__file__, "../bit_code/rows.cuh", "hsigmoid.cu", THREADS=THREADS, SPAN=SPAN)
FOLLOW_PATHS = Kernel(SOURCE, "follow_paths", FLOATS)


@overrides(on_numpy.follow_paths)
def follow_paths(
    ctx: Context,
    steps: Steps,
    weight: Array,
    bias: Array | None,
    x: Array,
    loss: Array,
    grad: Array | None = None,
    slopes: Array | None = None,
    dx: Array | None = None,
    *,
    paddle_compat: bool = False,
) -> None:
    paths = (steps.nodes, steps.bits, *steps.nodes.shape)
    inputs = (weight, x.shape[1], bias, x, *conventions(paddle_compat))
    launch(ctx, FOLLOW_PATHS[x.dtype], len(x) * WARP, *paths, *inputs, loss, grad, slopes, dx)
