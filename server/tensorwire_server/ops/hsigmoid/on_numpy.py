"""The loss of one tile of samples, and the gradients that belong to single samples."""

import math

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.bit_code import on_numpy as bit_code
from tensorwire_server.ops.bit_code.steps import Steps

# Paddle clips logits to this, and takes a padded step for one with a logit of 0.
PADDLE_CLIP = 40.0
PADDLE_PADDING = math.log(2)


def conventions(paddle_compat: bool) -> tuple[float, float]:
    """The largest magnitude of a logit, and the loss of a padded step."""
    return (PADDLE_CLIP, PADDLE_PADDING) if paddle_compat else (math.inf, 0.0)


def softplus(z: Array) -> Array:
    """``log(1 + exp(z))``, which neither overflows nor loses a small result."""
    result: Array = np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z)))
    return result


@kernel(numba=".on_numba", cuda=".on_cuda")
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
    """Fills ``loss``, and if given ``dx`` and ``slopes``: ``grad * (sigmoid(u) - bit)`` by step.

    With ``z = -u`` for bit 1 and ``u`` for bit 0, a step's loss is softplus(z) and its slope is
    ±sigmoid(z). Neither form subtracts, so a confident step keeps its digits.
    """
    clip, padding = conventions(paddle_compat)
    logits = np.zeros(steps.nodes.shape, x.dtype)
    bit_code.add_dots(ctx, steps, weight, x, logits)
    if bias is not None:
        bit_code.add_entries(ctx, steps, bias, logits)
    signs = 1.0 - 2.0 * steps.bits
    z = signs * logits.clip(-clip, clip)
    loss[...] = np.where(steps.nodes < 0, padding, softplus(z)).sum(axis=1)
    if slopes is not None and dx is not None:
        sigmoid = np.exp(np.minimum(z, 0)) / (1 + np.exp(-np.abs(z)))
        slopes[...] = signs * sigmoid * (1 if grad is None else grad[:, None])
        dx[...] = 0
        bit_code.add_rows(ctx, steps, weight, slopes, dx)
