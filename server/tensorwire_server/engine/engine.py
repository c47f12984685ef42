"""The path of every call: plan, reserve, receive, take a snapshot, run, commit, send."""

import functools
from collections.abc import Sequence

from tensorwire import __version__
from tensorwire.results import ServerInfo, StoredTensor
from tensorwire_server.collection.answer import Answer
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import Location
from tensorwire_server.engine import collection_steps, permissions
from tensorwire_server.engine.admission import Admission
from tensorwire_server.engine.compactor import Compactor
from tensorwire_server.engine.exchange import Blocks, Exchange, Output, Result, wire_bytes
from tensorwire_server.engine.planner import Planner
from tensorwire_server.engine.runner import Runner
from tensorwire_server.engine.sharing import SharedPasses
from tensorwire_server.engine.steps import Step, link
from tensorwire_server.engine.workers import Job, Workers
from tensorwire_server.ops.plan import Plan
from tensorwire_server.store.parts import Uploaded
from tensorwire_server.store.store import Store
from tensorwire_server.store.transaction import Transaction
from tensorwire_server.store.writes import Write

# With no more elements than this, in and out, no tile of an op takes over a few milliseconds.
SMALL_ELEMENTS = 1 << 15


class Engine:
    def __init__(self, backend: Backend, admission: Admission, store: Store) -> None:
        self._backend = backend
        self._admission = admission
        self.store = store
        self._workers = Workers(backend)
        self._passes = SharedPasses(self._workers)
        self._compactor = Compactor(store, self.call)

    def info(self) -> ServerInfo:
        budgets = self._admission.budgets
        limit, used = sum(b.limit for b in budgets), sum(b.used for b in budgets)
        on = self._backend
        return ServerInfo(__version__, on.name, on.device, limit, used, on.gpu_failure)

    async def call(self, exchange: Exchange) -> None:
        collection_steps.unfold(exchange.steps, self.store)
        link(exchange.steps)
        permissions.check(exchange)
        exchange.is_contended = lambda: bool(self._admission.queue)
        transaction = Transaction(self.store)
        planner = Planner(exchange, transaction, self._backend, self._admission.budgets)
        planner.describe_stored()
        spooled = _spooled_write(exchange.steps, transaction)
        async with self._admission.admit(planner.plan_call(), exchange.timing) as claims:
            try:
                await (_spool(exchange, spooled, transaction) if spooled else exchange.receive())
                results = await self._transact(exchange, planner, transaction, claims)
            finally:
                _release(exchange)
                await transaction.close()
            if results is not None:
                # A slow download keeps nothing but what it has yet to fetch.
                size = sum(r.nbytes for r in results.values() if not isinstance(r, StoredTensor))
                for claim, nbytes in zip(claims, (size + wire_bytes(size), 0), strict=False):
                    claim.try_resize(nbytes)
                await exchange.send(results)

    async def _transact(
        self, exchange: Exchange, planner: Planner, transaction: Transaction, claims: list[Claim]
    ) -> dict[Output, Result] | None:
        """Gives the results, or sends them itself if they are read from the snapshot.

        That is taken only after the upload, so that a slow one never holds up a write.
        """
        steps = exchange.steps
        stored = {o: o.stored for step in steps for o in step.operands if o.stored is not None}
        writes = [step.write for step in steps if step.write]
        if not stored and not writes:
            return await self._run(exchange, planner, transaction, claims)
        async with transaction.begin(set(stored.values()), writes):
            if planner.describe_stored() or writes:
                for claim, need in zip(claims, planner.plan_call(), strict=True):
                    claim.resize(need)
            for operand, name in stored.items():
                operand.parts = [transaction.snapshot[name].part]
            results = await self._run(exchange, planner, transaction, claims)
            tensors = [each for each in results.values() if not isinstance(each, StoredTensor)]
            if writes:
                # Before the commit, so that a refused call wrote nothing.
                exchange.expect([each for each in tensors if not isinstance(each, Answer)])
                permissions.log_deletes(exchange)
                await transaction.commit()
                if steps[0].collection is not None:
                    self._compactor.consider(steps[0].collection)
            if not any(isinstance(tensor, Blocks) for tensor in tensors):
                return results
            await exchange.send(results)
            return None

    async def _run(
        self, exchange: Exchange, planner: Planner, transaction: Transaction, claims: list[Claim]
    ) -> dict[Output, Result]:
        steps, planned = exchange.steps, planner.planned
        run = Runner(steps, planner, transaction, claims).run
        if not any(step.is_op for step in steps):  # Copies and the disk, which need no worker.
            return await self.store.in_thread(lambda: run(Context(self._backend, 1)))
        job = Job(exchange.name, run, claims, exchange.timing)
        lone = planned[steps[0]] if len(steps) == 1 and steps[0].number is None else None
        if lone is None or lone.to_read:
            return await self._workers.run(job)
        job.small = _is_small(steps[0], lone.plan)
        if lone.plan.sharing is None:
            return await self._workers.run(job)
        versions = sorted(version.token for version in transaction.snapshot.values())
        return await self._passes.run((exchange.name, *versions), job, lone.plan)


def _is_small(step: Step, plan: Plan) -> bool:
    size = sum([spec.size for spec in (*step.operands, *plan.outputs.values())])
    in_memory = plan.corpus is None or plan.corpus.location is Location.HOST
    return size <= SMALL_ELEMENTS and in_memory


def _spooled_write(steps: Sequence[Step], transaction: Transaction) -> Write | None:
    """A lone write of a sent tensor that is to stay out of memory."""
    write = steps[0].write if steps and steps[0].number is None else None
    if write is None or write.source is None or write.source.stored is not None:
        return None
    transaction.store.check(write)
    if not write.spools(transaction.state(write.name), transaction):
        return None
    write.source.location = Location.FILE
    return write


async def _spool(exchange: Exchange, write: Write, transaction: Transaction) -> None:
    """The tensor goes from the wire to a file a piece at a time, so it may have any size."""
    in_thread, (tensor,) = transaction.store.in_thread, exchange.sent
    draft = await in_thread(lambda: transaction.draft(write.name, tensor))
    async for piece in exchange.receive_pieces():
        await in_thread(functools.partial(draft.write, piece))
    await in_thread(draft.finish)
    tensor.parts = [Uploaded(draft)]


def _release(exchange: Exchange) -> None:
    for operand in (*exchange.sent, *(each for step in exchange.steps for each in step.operands)):
        operand.release()
