"""The path of a store call: the same steps as an op's, with the store doing the work."""

import dataclasses
import functools
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, closing
from typing import cast

from tensorwire.errors import InvalidArgumentError, UnavailableError
from tensorwire.results import StoredTensor
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array
from tensorwire_server.engine.admission import Admission
from tensorwire_server.engine.binding import bind, bind_specs, read_from_files, unbind
from tensorwire_server.engine.exchange import Exchange, Stream, wire_bytes
from tensorwire_server.store import npy, rows
from tensorwire_server.store.files import Draft
from tensorwire_server.store.store import Store
from tensorwire_server.store.version import Version
from tensorwire_server.store.writes import WRITES, Install, Put


class Storage:
    def __init__(self, admission: Admission, store: Store) -> None:
        self._admission = admission
        self._store = store

    def describe_all(self) -> list[StoredTensor]:
        return self._store.describe_all()

    def describe(self, name: str) -> StoredTensor:
        return self._store.current(name).describe()

    async def write(self, op: str, exchange: Exchange) -> StoredTensor | None:
        for field in dataclasses.fields(WRITES[op]):
            if field.default is dataclasses.MISSING and field.name not in exchange.fields:
                raise InvalidArgumentError(f"{field.name} is required")
        write = WRITES[op](**exchange.fields)
        bind_specs(self._store, exchange.stored)
        need = _operand_bytes(exchange) + self._store.plan(write) + _wire_bytes(exchange)
        if isinstance(write, Put) and write.is_sharded(self._store.slot(write.name)):
            return await self._put_on_disk(write, cast(Stream, exchange))
        async with self._admission.admit([need], exchange.timing) as (claim,):
            try:
                await exchange.receive()
                # Copied within the turn, or a put of a tensor to its own name could undo a write.
                async with self._store.turn(write.name):
                    await self._copy_stored(exchange, claim)
                    return await self._store.write(write, claim, _operand_bytes(exchange))
            finally:
                unbind([*exchange.sent, *exchange.stored])

    async def _put_on_disk(self, put: Put, exchange: Stream) -> StoredTensor | None:
        """The tensor passes through memory a piece at a time, so it may have any size."""
        store, source = self._store, put.tensor.stored
        folder, drafts = store.slot(put.name).folder, ExitStack()

        def begin() -> Draft:
            folder.check_room(put.name, put.tensor)
            return drafts.enter_context(closing(folder.draft(put.name, put.tensor)))

        need = _wire_bytes(exchange) + (store.current(source).block_bytes if source else 0)
        async with self._admission.admit([need], exchange.timing) as (claim,):
            try:
                draft = await store.in_thread(begin)
                async for piece in exchange.receive_pieces():
                    await store.in_thread(functools.partial(draft.write, piece))
                async with store.turn(put.name):
                    if source:
                        await self._copy_to(draft, source, claim)
                    await store.in_thread(draft.finish)
                    install = Install(name=put.name, if_version=put.if_version, draft=draft)
                    return await store.write(install, claim, 0)
            finally:
                await store.in_thread(drafts.close)

    async def _copy_to(self, draft: Draft, source: str, claim: Claim) -> None:
        async with self._store.reading([source]) as versions:
            version = versions[source]
            if version.spec.ndim != draft.spec.ndim:
                raise UnavailableError(f"{source!r} was replaced during the call; try again")
            claim.resize(version.block_bytes)
            draft.restart(version.spec)
            async for block in self._off_the_loop(version.blocks()):
                await self._store.in_thread(functools.partial(draft.write, npy.elements(block)))

    async def get(self, exchange: Stream) -> None:
        name: str = exchange.fields.get("name", "")
        indices: Operand | None = exchange.fields.get("indices")
        bind_specs(self._store, exchange.stored)

        def need(version: Version) -> int:
            if indices is None:
                return version.block_bytes + wire_bytes(version.spec.nbytes)
            picked = rows.selection(version, indices).nbytes
            held = picked if version.resident else min(version.block_bytes, 2 * picked)
            return indices.nbytes + 8 * indices.size + held + wire_bytes(indices.nbytes + picked)

        planned = need(self._store.current(name))
        async with self._admission.admit([planned], exchange.timing) as (claim,):
            try:
                await exchange.receive()
                await self._copy_stored(exchange, claim)
                async with self._store.reading([name]) as versions:
                    claim.resize(need(versions[name]))
                    picked = await self._send_or_pick(exchange, versions[name], indices)
                if picked is not None:
                    await exchange.send({"tensor": picked})
            finally:
                unbind([*exchange.sent, *exchange.stored])

    async def _send_or_pick(
        self, exchange: Stream, version: Version, indices: Operand | None
    ) -> Array | None:
        """Sends straight from the store's memory or file, or gives a copy that needs neither."""
        spec, numbers = version.spec, None
        if indices is not None:
            spec = rows.selection(version, indices)
            numbers = await self._store.in_thread(lambda: rows.checked(version, indices))
        if version.resident is None:
            await exchange.send_blocks("tensor", spec, self._off_the_loop(version.blocks(numbers)))
        elif numbers is None:
            await exchange.send({"tensor": version.resident.array})
        else:
            return await self._store.in_thread(lambda: next(version.blocks(numbers)))
        return None

    async def _off_the_loop(self, blocks: Iterator[Array]) -> AsyncIterator[Array]:
        while (block := await self._store.in_thread(lambda: next(blocks, None))) is not None:
            yield block

    async def _copy_stored(self, exchange: Exchange, claim: Claim) -> None:
        """Copies stored operands, so that a write never waits while it is also a reader."""
        async with bind(self._store, exchange.stored):
            claim.resize(max(claim.nbytes, _operand_bytes(exchange)))
            for operand in exchange.stored:
                if operand.shards:
                    await read_from_files(self._store, [operand])
                else:
                    operand.hold(await self._store.in_thread(operand.host.copy))


def _operand_bytes(exchange: Exchange) -> int:
    return sum(operand.nbytes for operand in (*exchange.sent, *exchange.stored))


def _wire_bytes(exchange: Exchange) -> int:
    return wire_bytes(sum(operand.nbytes for operand in exchange.sent))
