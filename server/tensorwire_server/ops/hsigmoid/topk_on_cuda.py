"""Launches the walk to the likeliest classes, a warp for each sample."""

import functools

import numpy as np

from tensorwire_server.backends.cuda.kernel import FLOATS, WARP, Kernel
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.bit_code.on_cuda import launch
from tensorwire_server.ops.hsigmoid import topk_on_numpy
from tensorwire_server.ops.hsigmoid.on_cuda import SOURCE
from tensorwire_server.ops.hsigmoid.topk import (
    GPU_BATCH,
    VISIT_COST,
    Model,
    TopkSize,
    Walks,
    walk_in_rounds,
)
from tensorwire_server.ops.rules import FLOAT32, FLOAT64

ADVANCE = Kernel(SOURCE, "advance", (np.float16, *FLOATS))

# The elements of work that a warp does in one launch. The host waits for each, so it is enough
# for most walks to end in the first.
ROUND = 1 << 20


@overrides(topk_on_numpy.likeliest)
def likeliest(
    ctx: Context, size: TopkSize, model: Model, x: Array, log_probs: Array, labels: Array
) -> None:
    (root, nodes, children), weight, bias = model
    weight = weight if weight.dtype.kind == "f" else weight.astype(FLOAT64)
    bias = None if bias is None else bias.astype(FLOAT64, copy=False)
    parameters = (nodes, children if len(children) else None, weight, bias)
    rounds = max(1, ROUND // (GPU_BATCH * (size.features + VISIT_COST)))
    stack = size.stack(GPU_BATCH)
    settings = (log_probs.dtype == FLOAT32, rounds, stack, size.k)

    def advance(rows: Array, walks: Walks) -> None:
        arguments = (*parameters, rows, *rows.shape, *settings, *walks)
        launch(ctx, ADVANCE[weight.dtype], len(rows) * WARP, *arguments)

    for tile in ctx.tiles(len(x), size.gpu_tile):
        step = functools.partial(advance, x[tile].astype(FLOAT64, copy=False))
        walk_in_rounds(ctx, step, root, stack, log_probs[tile], labels[tile])
