"""The plans of the steps that read the store."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.indices import row_numbers
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import Location
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.plan import Plan
from tensorwire_server.ops.registry import internal
from tensorwire_server.store import rows


@dataclass(eq=False)
class Blocks(Spec):
    """A result that is read a block of rows at a time while it is sent."""

    blocks: Iterator[Array]

    def whole(self, check: Callable[[], None] = lambda: None) -> Array:
        """As a new array."""
        array = np.empty(self.shape, self.dtype)
        unfilled = array.reshape(-1)
        for block in self.blocks:
            check()
            unfilled[: block.size], unfilled = block.reshape(-1), unfilled[block.size :]
        return array


@internal
def stat(outputs: Operand) -> Plan:
    """Gives what was looked up when the call was expanded."""
    return Plan({}, lambda ctx: vars(outputs.value(ctx)), on_host=True)


@internal
def get(tensor: Operand, indices: Operand | None = None) -> Plan:
    """As a step among others: its result is whole, in memory."""
    spec = _picked(tensor, indices)

    def run(ctx: Context) -> dict[str, Array]:
        return {"tensor": tensor.part(ctx).read(_numbers(ctx, tensor, indices)).reshape(spec.shape)}

    scratch = 8 * indices.size if indices else 0
    return Plan({"tensor": spec}, run, scratch, reads_in_parts=tensor, on_host=True)


@internal
def download(tensor: Operand, indices: Operand | None = None) -> Plan:
    """A `get` by itself, which is sent straight from the store's memory or file.

    Rows picked from memory are copied instead, so that a slow download holds up no write.
    """
    in_memory = tensor.location is Location.HOST
    if indices is not None and in_memory:
        return get(tensor, indices)
    spec = _picked(tensor, indices)

    def run(ctx: Context) -> dict[str, Any]:
        blocks = tensor.part(ctx).blocks(_numbers(ctx, tensor, indices))
        return {"tensor": Blocks(spec.shape, spec.dtype, blocks)}

    held = 0 if in_memory else min(tensor.block_bytes, 2 * spec.nbytes)
    scratch = held + (8 * indices.size if indices else 0)
    return Plan({"tensor": spec}, run, scratch, reads_in_parts=tensor, streams=True, on_host=True)


def _numbers(ctx: Context, tensor: Operand, indices: Operand | None) -> Array | None:
    if indices is None:
        return None
    return row_numbers("indices", indices.host(ctx), tensor.shape[0]).reshape(-1)


def _picked(tensor: Operand, indices: Operand | None) -> Spec:
    if indices is None:
        return Spec(tensor.shape, tensor.dtype)
    return rows.selection(tensor.stored or "", tensor, indices)
