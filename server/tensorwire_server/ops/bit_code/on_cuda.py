"""Launches the work on one tile of samples."""

from typing import Any

import numpy as np

from tensorwire_server.backends.cuda.kernel import FLOATS, WARP, Kernel, Source, Variant, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.bit_code import on_numpy
from tensorwire_server.ops.bit_code.by_node import SUM_TILE
from tensorwire_server.ops.bit_code.steps import Steps

# No kernel shares anything within a block, and small blocks even out paths of unlike length.
THREADS = 128
# The features that a thread reads at once: 16 bytes of float32.
SPAN = 4
# The rows that a thread has in flight while it sums a run.
TERMS_AHEAD = 8
# Threads enough to fill any card, and few enough for each warp to make one atomic operation.
REDUCING_THREADS = 1 << 17

_SIZES = {"THREADS": THREADS, "SPAN": SPAN, "SUM_TILE": SUM_TILE, "TERMS_AHEAD": TERMS_AHEAD}
SOURCE = Source(__file__, "rows.cuh", "bit_code.cu", **_SIZES)
LARGEST_NODE = Kernel(SOURCE, "largest_node")
SIMPLE_STEPS = Kernel(SOURCE, "simple_steps")
END_PATHS = Kernel(SOURCE, "end_paths")
ADD_ENTRIES = Kernel(SOURCE, "add_entries", FLOATS)
SUM_SET_STEPS = Kernel(SOURCE, "sum_set_steps", FLOATS)
ADD_DOTS = Kernel(SOURCE, "add_dots", FLOATS)
ADD_ROWS = Kernel(SOURCE, "add_rows", FLOATS)


def launch(ctx: Context, kernel: Kernel | Variant, threads: int, *arguments: Any) -> None:
    kernel(ctx, blocks(threads, THREADS), THREADS, *arguments)


@overrides(on_numpy.simple_steps)
def simple_steps(ctx: Context, labels: Array, classes: int, steps: Steps) -> None:
    nodes, bits, _ = steps
    launch(ctx, SIMPLE_STEPS, nodes.size, labels, classes, nodes.size, nodes.shape[1], nodes, bits)


@overrides(on_numpy.end_paths)
def end_paths(ctx: Context, steps: Steps) -> None:
    launch(ctx, END_PATHS, len(steps.nodes) * WARP, *steps.nodes.shape, steps.nodes, steps.bits)


@overrides(on_numpy.largest_node)
def largest_node(ctx: Context, nodes: Array) -> int:
    largest = ctx.backend.to_device(np.array([-1], np.int64))
    launch(ctx, LARGEST_NODE, min(nodes.size, REDUCING_THREADS), nodes, nodes.size, largest)
    return int(ctx.backend.to_host(largest)[0])


@overrides(on_numpy.add_entries)
def add_entries(ctx: Context, steps: Steps, vec: Array, tmat: Array) -> None:
    launch(ctx, ADD_ENTRIES[tmat.dtype], tmat.size, steps.nodes, tmat.size, vec, tmat)


@overrides(on_numpy.sum_set_steps)
def sum_set_steps(ctx: Context, steps: Steps, tmat: Array, sums: Array, *, scale: float) -> None:
    kernel = SUM_SET_STEPS[tmat.dtype]
    launch(ctx, kernel, len(tmat) * WARP, steps.bits, *tmat.shape, tmat, scale, sums)


@overrides(on_numpy.add_dots)
def add_dots(ctx: Context, steps: Steps, weight: Array, x: Array, tmat: Array) -> None:
    kernel = ADD_DOTS[x.dtype]
    launch(ctx, kernel, len(x) * WARP, steps.nodes, *tmat.shape, weight, x.shape[1], x, tmat)


@overrides(on_numpy.add_rows)
def add_rows(ctx: Context, steps: Steps, weight: Array, tmat: Array, x: Array) -> None:
    kernel = ADD_ROWS[x.dtype]
    launch(ctx, kernel, len(x) * WARP, steps.nodes, *tmat.shape, weight, x.shape[1], tmat, x)
