"""The ``cdist`` and ``cos-sim`` commands."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from typing import Any

import click
import numpy as np

from tensorwire.cli import progress, text
from tensorwire.cli.command import Job, op_command
from tensorwire.cli.flags import measure_flags
from tensorwire.cli.server import Server, Tensor
from tensorwire.results import Array, StoredTensor

# Distances are computed and written this many at a time: 32 MiB in float32.
BLOCK_DISTANCES = 1 << 23


@op_command
@click.argument("x")
@click.argument("y", required=False)
@measure_flags
def cdist(job: Job, x: str, y: str | None, measure: dict[str, Any]) -> None:
    """Compute all distances between the rows of X and Y.

    Y is X by default. The matrix may be larger than memory, if it goes to a .npy file or to text.
    """
    left = job.load(x)
    right = left if y is None else job.load(y)
    if job.stores("cdist", left, right, **measure):
        return
    shape = _result_shape(left.shape, right.shape)
    if shape is None or math.prod(shape) <= BLOCK_DISTANCES:
        job.output.tensors({"distances": job.server.compute("cdist", left, right, **measure)})
        return
    with closing(_blocks(job.server, left, right, shape, measure)) as blocks:
        if job.output.on_screen:  # Only the first block is shown, so no other is computed.
            first = next(blocks)
            blocks.close()
            text.show_matrix(first, shape)
        else:
            job.output.blocks("distances", shape, blocks)


def _result_shape(x: tuple[int, ...], y: tuple[int, ...]) -> tuple[int, ...] | None:
    """None where the shapes do not go together, which the server will put into words."""
    if min(len(x), len(y)) < 2 or x[-1] != y[-1]:
        return None
    try:
        return (*np.broadcast_shapes(x[:-2], y[:-2]), x[-2], y[-2])
    except ValueError:
        return None


def _blocks(
    server: Server, x: Tensor, y: Tensor, shape: tuple[int, ...], measure: dict[str, Any]
) -> Generator[Array, None, None]:
    x, done = server.values(x), 0
    is_held = len(y.shape) == 2 and (server.is_embedded or isinstance(y, StoredTensor))
    operand = server.reused(y) if is_held else nullcontext(server.values(y))
    with operand as y, progress.bar("cdist", " distances") as report:
        # A matrix of y that travels with each block needs a block large enough to pay for it.
        limit = max(BLOCK_DISTANCES, 0 if is_held else math.prod(y.shape[-2:]))
        if len(y.shape) == 2:
            x = text.as_rows(x)
        for pair in _pairs(x, y, limit):
            report(done, math.prod(shape))
            yield (block := server.call("cdist", *pair, **measure))
            done += block.size


def _pairs(x: Array, y: Any, limit: int) -> Iterator[tuple[Array, Tensor]]:
    """Pieces of the operands, whose results follow one another in memory."""
    shape = _result_shape(x.shape, y.shape) or ()
    each = math.prod(shape[1:])
    step = max(limit // each, 1)
    for start in range(0, shape[0], step):
        if len(shape) == 2:
            yield x[start : start + step], y
            continue
        batches = (t if t.ndim == len(shape) else t[None] for t in (x, y))
        left, right = (t if len(t) == 1 else t[start : start + step] for t in batches)
        yield from [(left, right)] if each <= limit else _pairs(left[0], right[0], limit)


@op_command
@click.argument("x")
@click.argument("y")
@click.option(
    "--min-squared-norm",
    type=float,
    default=0.0,
    help="Raise squared norms to this, which pulls the cosines of short vectors toward 0.",
)
def cos_sim(job: Job, x: str, y: str, min_squared_norm: float) -> None:
    """Compute the cosine of each row of X with the same row of Y.

    If Y has one row, every row of X is compared with it. An archive also gets the norms.
    """
    left, right = job.load(x), job.load(y)
    if job.stores("cos_sim", left, right, min_squared_norm=min_squared_norm):
        return
    result = job.server.compute("cos_sim", left, right, min_squared_norm=min_squared_norm)
    similarity = result.similarity.ravel()
    columns = {"row": np.arange(len(similarity)), "similarity": similarity}
    job.output.tensors(result._asdict(), columns)
