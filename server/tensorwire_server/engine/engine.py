"""The path of an op's call: plan, reserve memory, receive, check and run, send."""

from collections.abc import Hashable, Sequence

from tensorwire import __version__
from tensorwire.casting import check_addressable
from tensorwire.results import ServerInfo
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.operand import Operand
from tensorwire_server.engine.admission import Admission
from tensorwire_server.engine.binding import bind, bind_specs, read_from_files, unbind
from tensorwire_server.engine.exchange import Exchange, wire_bytes
from tensorwire_server.engine.sharing import SharedPasses
from tensorwire_server.engine.workers import HostOutputs, Job, Workers
from tensorwire_server.ops import registry
from tensorwire_server.ops.plan import Plan
from tensorwire_server.store.store import Store


class Engine:
    def __init__(self, backend: Backend, admission: Admission, store: Store) -> None:
        self._backend = backend
        self._admission = admission
        self._store = store
        self._workers = Workers(backend)
        self._passes = SharedPasses(self._workers)

    def info(self) -> ServerInfo:
        budgets = self._admission.budgets
        limit, used = sum(b.limit for b in budgets), sum(b.used for b in budgets)
        return ServerInfo(__version__, self._backend.name, self._backend.device, limit, used)

    async def call(self, op: str, exchange: Exchange) -> None:
        bind_specs(self._store, exchange.stored)
        plan, needs = self._plan(op, exchange)
        async with self._admission.admit(needs, exchange.timing) as claims:
            try:
                await exchange.receive()
                outputs = await self._run(op, plan, exchange, claims)
            finally:
                unbind([*exchange.sent, *exchange.stored])
            # A slow download keeps nothing but what it has yet to fetch.
            result = sum(array.nbytes for array in outputs.values())
            for claim, nbytes in zip(claims, (result + wire_bytes(result), 0), strict=False):
                claim.try_resize(nbytes)
            await exchange.send(outputs)

    def _plan(self, op: str, exchange: Exchange) -> tuple[Plan, list[int]]:
        plan = registry.plan(op, exchange.fields)
        needs = self._needs(plan, exchange)
        # First, so that a call that can never fit is not sent off to try again as a stream.
        for budget, need in zip(self._admission.budgets, needs, strict=True):
            budget.check_possible(need)
        for name, spec in plan.outputs.items():
            check_addressable(name, spec.shape)
        exchange.expect(plan.outputs)
        return plan, needs

    def _needs(self, plan: Plan, exchange: Exchange) -> list[int]:
        """The bytes of host memory and, with a GPU, those of device memory."""
        brought = (*exchange.sent, *_on_disk(plan, exchange))
        moved = sum(operand.nbytes for operand in brought) + plan.output_bytes
        host, scratch = moved + wire_bytes(moved), plan.scratch_on(self._backend)
        return [host + scratch] if self._backend.device_memory is None else [host, moved + scratch]

    async def _run(
        self, op: str, plan: Plan, exchange: Exchange, claims: Sequence[Claim]
    ) -> HostOutputs:
        if not exchange.stored:
            return await self._compute(op, plan, exchange, claims, ())
        # Stored tensors are pinned only now, so that a slow upload never holds up a write.
        async with bind(self._store, exchange.stored) as bound:
            if bound.reshaped:
                plan, needs = self._plan(op, exchange)
                for claim, need in zip(claims, needs, strict=True):
                    claim.resize(need)
            await read_from_files(self._store, _on_disk(plan, exchange))
            return await self._compute(op, plan, exchange, claims, bound.versions)

    async def _compute(
        self, op: str, plan: Plan, exchange: Exchange, claims: Sequence[Claim], versions: Hashable
    ) -> HostOutputs:
        specs = (*exchange.sent, *exchange.stored, *plan.outputs.values())
        job = Job(plan, claims, plan.work or sum(spec.size for spec in specs), exchange.timing)
        if plan.sharing is None:
            return await self._workers.run(job)
        return await self._passes.run((op, plan.sharing.key, versions), job)


def _on_disk(plan: Plan, exchange: Exchange) -> list[Operand]:
    """The sharded operands whose values the op needs here."""
    return [each for each in exchange.stored if each.shards and each is not plan.remote]
