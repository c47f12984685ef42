"""Launches the sums over the steps that share a node."""

from tensorwire_server.backends.cuda.kernel import FLOATS, Kernel, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.bit_code import by_node
from tensorwire_server.ops.bit_code.by_node import Terms
from tensorwire_server.ops.bit_code.on_cuda import SOURCE, SPAN, launch

ADD_RUNS = Kernel(SOURCE, "add_runs", FLOATS)


@overrides(by_node.add_runs)
def add_runs(
    ctx: Context, terms: Terms, x: Array, out: Array, carries: Array, keep: bool, tiles: slice
) -> None:
    features = x.shape[1]
    threads = (tiles.stop - tiles.start) * blocks(features, SPAN)
    arguments = (*terms, len(terms.targets), x, features, out, carries, keep)
    launch(ctx, ADD_RUNS[x.dtype], threads, *arguments, tiles.start, tiles.stop)
