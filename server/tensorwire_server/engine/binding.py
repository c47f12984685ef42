"""Ties the operands that name stored tensors to the store: first their shapes, then values."""

import functools
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from tensorwire_server.core.operand import Operand
from tensorwire_server.store.store import Store


class Bound(NamedTuple):
    # Whether a write since planning changed a shape, a type, or whether a tensor is sharded.
    reshaped: bool
    versions: tuple[str, ...]


def bind_specs(store: Store, operands: Iterable[Operand]) -> bool:
    """Describes each operand by its tensor's current version, and tells whether any changed."""
    changed = False
    for operand in operands:
        before = (operand.shape, operand.dtype, operand.shards is None)
        version = store.current(operand.stored or "")
        operand.shape, operand.dtype = version.spec.shape, version.spec.dtype
        operand.shards = store.shards(version)
        changed |= before != (operand.shape, operand.dtype, operand.shards is None)
    return changed


@asynccontextmanager
async def bind(store: Store, operands: Sequence[Operand]) -> AsyncIterator[Bound]:
    """Holds each operand's tensor at its current version, and gives resident ones their values."""
    names = [operand.stored or "" for operand in operands]
    async with store.reading(names) as versions:
        for name, operand in zip(names, operands, strict=True):
            if resident := versions[name].resident:
                operand.hold(resident.array, resident.attachments)
        yield Bound(bind_specs(store, operands), tuple(versions[name].token for name in names))


async def read_from_files(store: Store, operands: Iterable[Operand]) -> None:
    """Within `bind`, gives sharded operands their values, in memory that the call has claimed."""
    for operand in operands:
        file = store.current(operand.stored or "").file
        assert file is not None
        operand.hold(await store.in_thread(functools.partial(file.read, operand)))


def unbind(operands: Iterable[Operand]) -> None:
    """Frees the values now, whatever plans and tracebacks may still refer to the operands."""
    for operand in operands:
        operand.release()
