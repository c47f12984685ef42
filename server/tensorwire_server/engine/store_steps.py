"""Plans the steps that read or write the store, in the form of an op's plan."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import Location
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.engine.exchange import Blocks
from tensorwire_server.ops.plan import Plan
from tensorwire_server.store import rows
from tensorwire_server.store.store import Store
from tensorwire_server.store.transaction import Transaction
from tensorwire_server.store.writes import State, Write


def write(transaction: Transaction, write: Write, states: dict[str, State], written: int) -> Plan:
    """It gives no tensor, so its plan has nothing to run before the write is staged."""
    states[write.name], scratch = transaction.plan(write, states[write.name], written)
    return Plan({}, lambda ctx: {}, scratch, corpus=write.source)


def stat(transaction: Transaction, tensor: Operand) -> Plan:
    def run(ctx: Context) -> dict[str, Any]:
        return {"stored": transaction.snapshot[tensor.stored or ""].describe()}

    return Plan({}, run, corpus=tensor)


def get(tensor: Operand, indices: Operand | None = None) -> Plan:
    """As a step among others: its result is whole, in memory."""
    spec = _picked(tensor, indices)

    def run(ctx: Context) -> dict[str, Array]:
        numbers = _numbers(tensor, indices)
        return {"tensor": tensor.part.read(numbers).reshape(spec.shape)}

    return Plan({"tensor": spec}, run, 8 * indices.size if indices else 0, corpus=tensor)


def download(store: Store, tensor: Operand, indices: Operand | None = None) -> Plan:
    """A `get` by itself, which is sent straight from the store's memory or file.

    Rows picked from memory are copied instead, so that a slow download holds up no write.
    """
    in_memory = tensor.location is Location.HOST
    if indices is not None and in_memory:
        return get(tensor, indices)
    spec = _picked(tensor, indices)

    async def off_the_loop(blocks: Iterator[Array]) -> AsyncIterator[Array]:
        while (block := await store.in_thread(lambda: next(blocks, None))) is not None:
            yield block

    def run(ctx: Context) -> dict[str, Any]:
        numbers = _numbers(tensor, indices)
        return {"tensor": Blocks(spec.shape, spec.dtype, off_the_loop(tensor.part.blocks(numbers)))}

    held = 0 if in_memory else min(tensor.block_bytes, 2 * spec.nbytes)
    scratch = held + (8 * indices.size if indices else 0)
    return Plan({"tensor": spec}, run, scratch, corpus=tensor, streams=True)


def _numbers(tensor: Operand, indices: Operand | None) -> Array | None:
    return None if indices is None else rows.checked(indices, tensor.shape[0]).reshape(-1)


def _picked(tensor: Operand, indices: Operand | None) -> Spec:
    if indices is None:
        return Spec(tensor.shape, tensor.dtype)
    return rows.selection(tensor.stored or "", tensor, indices)
