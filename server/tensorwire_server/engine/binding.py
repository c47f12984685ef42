"""Ties the operands that name stored tensors to the store: first their shapes, then values."""

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from tensorwire_server.backends.operand import Operand
from tensorwire_server.store.store import Store


class Bound(NamedTuple):
    # Whether a write changed a shape or type since planning.
    reshaped: bool
    versions: tuple[str, ...]


def bind_specs(store: Store, operands: Iterable[Operand]) -> bool:
    """Gives each operand its tensor's current shape and type, and tells whether any changed."""
    changed = False
    for operand in operands:
        spec = store.current(operand.stored or "").spec
        changed |= (operand.shape, operand.dtype) != (spec.shape, spec.dtype)
        operand.shape, operand.dtype = spec.shape, spec.dtype
    return changed


@asynccontextmanager
async def bind(store: Store, operands: Sequence[Operand]) -> AsyncIterator[Bound]:
    """Gives each operand its tensor's current values, which stay whole meanwhile."""
    names = [operand.stored or "" for operand in operands]
    async with store.reading(names) as versions:
        for name, operand in zip(names, operands, strict=True):
            if resident := versions[name].resident:
                operand.host, operand.attachments = resident.array, resident.attachments
        yield Bound(bind_specs(store, operands), tuple(versions[name].token for name in names))


def unbind(operands: Iterable[Operand]) -> None:
    """Frees the values now, whatever plans and tracebacks may still refer to the operands."""
    for operand in operands:
        vars(operand).pop("host", None)
