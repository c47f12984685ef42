"""The path of a store call: the same steps as an op's, with the store doing the work."""

import dataclasses

from tensorwire.errors import InvalidArgumentError
from tensorwire.results import StoredTensor
from tensorwire_server.backends.memory import Claim
from tensorwire_server.backends.operand import Operand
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
        need = _operand_bytes(exchange) + self._store.plan(write) + _wire_bytes(exchange)
        async with self._admission.admit([need], exchange.timing) as (claim,):
            try:
                await exchange.receive()
                # Copied within the turn, or a put of a tensor to its own name could undo a write.
                async with self._store.turn(write.name):
                    await self._copy_stored(exchange, claim)
                    return await self._store.write(write, claim, _operand_bytes(exchange))
            finally:
                unbind([*exchange.sent, *exchange.stored])

    async def get(self, exchange: Exchange) -> None:
        name: str = exchange.fields.get("name", "")
        indices: Operand | None = exchange.fields.get("indices")
        bind_specs(self._store, exchange.stored)

        def need(version: Version) -> int:
            if indices is None:
                return wire_bytes(version.spec.nbytes)
            picked = rows.selection(version, indices).nbytes
            return indices.nbytes + 8 * indices.size + picked + wire_bytes(indices.nbytes + picked)

        planned = need(self._store.current(name))
        async with self._admission.admit([planned], exchange.timing) as (claim,):
            try:
                await exchange.receive()
                await self._copy_stored(exchange, claim)
                async with self._store.reading([name]) as versions:
                    version = versions[name]
                    claim.resize(need(version))
                    if indices is None:  # Sent from the store's own memory, with no copy.
                        await exchange.send({"tensor": next(version.blocks())})
                        return
                    picked = await self._store.in_thread(
                        lambda: next(version.blocks(rows.checked(version, indices)))
                    )
                await exchange.send({"tensor": picked})
            finally:
                unbind([*exchange.sent, *exchange.stored])

    async def _copy_stored(self, exchange: Exchange, claim: Claim) -> None:
        """Copies stored operands, so that a write never waits while it is also a reader."""
        async with bind(self._store, exchange.stored):
            claim.resize(max(claim.nbytes, _operand_bytes(exchange)))
            for operand in exchange.stored:
                operand.host = await self._store.in_thread(operand.host.copy)


def _operand_bytes(exchange: Exchange) -> int:
    return sum(operand.nbytes for operand in (*exchange.sent, *exchange.stored))


def _wire_bytes(exchange: Exchange) -> int:
    return wire_bytes(sum(operand.nbytes for operand in exchange.sent))
