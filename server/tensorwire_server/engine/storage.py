"""The path of a store call: the same steps as an op's, with the store doing the work."""

import asyncio
import dataclasses
from collections.abc import Callable

from tensorwire.errors import InvalidArgumentError
from tensorwire.results import StoredTensor
from tensorwire_server.backends.memory import Claim
from tensorwire_server.backends.operand import Array, Operand
from tensorwire_server.backends.waiting import outlast
from tensorwire_server.engine.admission import Admission
from tensorwire_server.engine.binding import bind, bind_specs, unbind
from tensorwire_server.engine.exchange import Exchange, wire_bytes
from tensorwire_server.store import rows
from tensorwire_server.store.store import Store
from tensorwire_server.store.version import Version
from tensorwire_server.store.writes import WRITES


class Storage:
    def __init__(self, admission: Admission, store: Store) -> None:
        self._admission = admission
        self._store = store

    def describe_all(self) -> list[StoredTensor]:
        return self._store.describe_all()

    async def write(self, op: str, exchange: Exchange) -> StoredTensor | None:
        for field in dataclasses.fields(WRITES[op]):
            if field.default is dataclasses.MISSING and field.name not in exchange.fields:
                raise InvalidArgumentError(f"{field.name} is required")
        write = WRITES[op](**exchange.fields)
        bind_specs(self._store, exchange.stored)
        need = _operand_bytes(exchange)
        need += wire_bytes(need) + self._store.plan(write)
        async with self._admission.admit([need], exchange.timing) as (claim,):
            try:
                await self._own_operands(exchange, claim)
                return await self._store.write(write, claim, _operand_bytes(exchange))
            finally:
                unbind([*exchange.sent, *exchange.stored])

    async def get(self, exchange: Exchange) -> None:
        name: str = exchange.fields.get("name", "")
        indices: Operand | None = exchange.fields.get("indices")
        bind_specs(self._store, exchange.stored)

        def need(version: Version) -> int:
            if indices is None:
                return wire_bytes(version.array.nbytes)
            picked = rows.selection(version, indices).nbytes
            return _operand_bytes(exchange) + 8 * indices.size + picked + wire_bytes(picked)

        planned = need(self._store.current(name))
        async with self._admission.admit([planned], exchange.timing) as (claim,):
            await self._own_operands(exchange, claim)
            async with self._store.reading([name]) as versions:
                version = versions[name]
                claim.resize(need(version))
                if indices is None:  # Sent from the store's own memory, with no copy.
                    await exchange.send({"tensor": version.array})
                    return
                picked = await _in_thread(lambda: version.array[rows.checked(version, indices)])
            await exchange.send({"tensor": picked})

    async def _own_operands(self, exchange: Exchange, claim: Claim) -> None:
        """Copies stored operands, so that a write never waits while it is also a reader."""
        await exchange.receive()
        async with bind(self._store, exchange.stored):
            claim.resize(max(claim.nbytes, _operand_bytes(exchange)))
            for operand in exchange.stored:
                operand.host = await _in_thread(operand.host.copy)


def _operand_bytes(exchange: Exchange) -> int:
    return sum(operand.nbytes for operand in (*exchange.sent, *exchange.stored))


async def _in_thread(work: Callable[[], Array]) -> Array:
    return await outlast(asyncio.get_running_loop().run_in_executor(None, work))
