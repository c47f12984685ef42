"""The ``cdist`` and ``cos-sim`` commands."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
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
    x = server.values(x)
    if len(y.shape) == 2 and (server.private or isinstance(y, StoredTensor)):
        with server.reused(y) as held:
            rows, step = text.as_rows(x), max(BLOCK_DISTANCES // shape[-1], 1)
            pairs = ((rows[start : start + step], held) for start in range(0, len(rows), step))
            yield from _computed(server, pairs, shape, measure)
    else:
        x, y = (t.reshape((1,) * (len(shape) - t.ndim) + t.shape) for t in (x, server.values(y)))
        # A matrix of y travels with each block, so the block must be large enough to pay for it.
        limit = max(BLOCK_DISTANCES, math.prod(y.shape[-2:]))
        yield from _computed(server, _pairs(x, y, shape, limit), shape, measure)


def _pairs(x: Array, y: Array, shape: tuple[int, ...], limit: int) -> Iterator[tuple[Array, Array]]:
    """Pieces of operands of equal rank, whose results follow one another in memory."""
    each = math.prod(shape[1:])
    step = max(limit // each, 1)
    for start in range(0, shape[0], step):
        if len(shape) == 2:
            yield x[start : start + step], y
            continue
        left, right = (t if len(t) == 1 else t[start : start + step] for t in (x, y))
        if each <= limit:
            yield left, right
        else:
            yield from _pairs(left[0], right[0], shape[1:], limit)


def _computed(
    server: Server,
    pairs: Iterator[tuple[Array, Tensor]],
    shape: tuple[int, ...],
    measure: dict[str, Any],
) -> Iterator[Array]:
    done = 0
    with progress.bar("cdist", " distances") as report:
        for x, y in pairs:
            report(done, math.prod(shape))
            block = server.call("cdist", x, y, **measure)
            done += block.size
            yield block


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
    job.output.tensors(
        result._asdict(), {"row": np.arange(len(similarity)), "similarity": similarity}
    )
