"""The shape rules and the scratch of every op that takes a code."""

from collections.abc import Callable, Collection, Mapping

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import DType, Spec
from tensorwire_server.ops import sorting
from tensorwire_server.ops.bit_code.by_node import SUM_TILE, by_node_scratch
from tensorwire_server.ops.bit_code.codes import Code
from tensorwire_server.ops.bit_code.steps import CPU_TILE, STEP_COST, TILE_COPIES
from tensorwire_server.ops.plan import Outputs, Plan, TileScratch
from tensorwire_server.ops.streaming import GPU_COPIED_TILE


def feature_count(x: Spec, weight: Spec | None = None, code: Code | None = None) -> int:
    """D, where ``x`` is (N, D) for the N samples of ``code``, and ``weight`` is (nodes, D)."""
    if x.ndim != 2:
        raise InvalidArgumentError(f"x must have shape (samples, features), got {x.shape}")
    samples, features = x.shape
    if code is not None and samples != code.samples:
        raise InvalidArgumentError(
            f"x must have a row for each of the code's {code.samples} samples, got {samples}"
        )
    if weight is not None and weight.shape[1:] != (features,):
        raise InvalidArgumentError(
            f"weight must have shape (nodes, {features}) to match x, got {weight.shape}"
        )
    if code is not None and weight is not None:
        code.check_nodes("weight", weight.shape[0])
    return features


def plan_along(
    code: Code,
    dtype: DType,
    outputs: Mapping[str, Spec],
    run: Callable[[Context], Outputs],
    features: int = 0,
    scratch: int = 0,
    *,
    sorts: bool = False,
    bounded: Collection[str] = (),
) -> Plan:
    """The plan of an op that expands ``code``, and works on ``features`` elements at each step.

    One that ``sorts`` also sums over the steps that share a node.
    """
    cost = features + STEP_COST
    # No tile splits a path, or a tile of a sum.
    least = max(code.width, SUM_TILE) * cost

    def tile_bytes(tile: int) -> int:
        return min(code.size * cost, max(tile, least)) * TILE_COPIES * dtype.itemsize

    def needs(divisor: int) -> TileScratch:
        sorting_bytes = sorting.thread_scratch(code.size) if sorts else 0
        return {
            "thread_scratch": max(tile_bytes(CPU_TILE // divisor), sorting_bytes),
            "gpu_scratch": tile_bytes(GPU_COPIED_TILE // divisor),
        }

    if sorts:
        scratch += by_node_scratch(code.size, max(features, 1), dtype)
    return Plan(outputs, run, code.scratch + scratch, bounded=bounded, tile_scratch=needs)
