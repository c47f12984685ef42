"""The path of every call: plan, reserve, receive, take a snapshot, run, commit, send."""

import functools
from collections.abc import Sequence
from contextlib import AsyncExitStack

from tensorwire import __version__
from tensorwire.results import ServerInfo, StoredTensor
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import Location
from tensorwire_server.engine.admission import Admission
from tensorwire_server.engine.exchange import Blocks, Exchange, Output, Result, wire_bytes
from tensorwire_server.engine.program import Program
from tensorwire_server.engine.sharing import SharedPasses
from tensorwire_server.engine.workers import Job, Workers
from tensorwire_server.store.parts import Uploaded
from tensorwire_server.store.store import Store
from tensorwire_server.store.transaction import Transaction
from tensorwire_server.store.writes import Put


class Engine:
    def __init__(self, backend: Backend, admission: Admission, store: Store) -> None:
        self._backend = backend
        self._admission = admission
        self.store = store
        self._workers = Workers(backend)
        self._passes = SharedPasses(self._workers)

    def info(self) -> ServerInfo:
        budgets = self._admission.budgets
        limit, used = sum(b.limit for b in budgets), sum(b.used for b in budgets)
        return ServerInfo(__version__, self._backend.name, self._backend.device, limit, used)

    async def call(self, exchange: Exchange) -> None:
        transaction = Transaction(self.store)
        program = Program(exchange, transaction, self._backend, self._admission.budgets)
        writes = list(program.writes.values())
        exchange.is_contended = lambda: bool(self._admission.queue)
        program.describe_stored()
        to_file = _upload_to_file(exchange, program, transaction)
        async with self._admission.admit(program.plan(), exchange.timing) as claims:
            async with AsyncExitStack() as held:
                held.push_async_callback(transaction.close)
                held.callback(program.release)
                await (
                    self._spool(exchange, to_file, transaction) if to_file else exchange.receive()
                )
                # The snapshot comes only now, so that a slow upload never holds up a write.
                reads = {operand.stored or "" for operand in program.stored}
                await held.enter_async_context(transaction.begin(reads, writes))
                if program.describe_stored() or writes:
                    for claim, need in zip(claims, program.plan(), strict=True):
                        claim.resize(need)
                program.bind(claims)
                results = await self._run(exchange, program, transaction, claims)
                tensors = [r for r in results.values() if not isinstance(r, StoredTensor)]
                exchange.expect(tensors)
                if writes:
                    program.release()
                    await transaction.commit()
                if any(isinstance(tensor, Blocks) for tensor in tensors):
                    await exchange.send(results)  # These are read from the snapshot.
                    return
            # A slow download keeps nothing but what it has yet to fetch.
            size = sum(tensor.nbytes for tensor in tensors)
            for claim, nbytes in zip(claims, (size + wire_bytes(size), 0), strict=False):
                claim.try_resize(nbytes)
            await exchange.send(results)

    async def _spool(self, exchange: Exchange, put: Put, transaction: Transaction) -> None:
        """The tensor passes through memory a piece at a time, so it may have any size."""
        in_thread = self.store.in_thread
        await in_thread(lambda: self.store.folder.check_room(put.name, put.tensor))
        draft = await in_thread(lambda: transaction.draft(put.name, put.tensor))
        async for piece in exchange.receive_pieces():
            await in_thread(functools.partial(draft.write, piece))
        put.tensor.parts = [Uploaded(draft)]

    async def _run(
        self,
        exchange: Exchange,
        program: Program,
        transaction: Transaction,
        claims: Sequence[Claim],
    ) -> dict[Output, Result]:
        if not program.computes:  # Copies and the disk, which need no worker.
            return await self.store.in_thread(lambda: program.run(Context(self._backend, 1)))
        plans = program.plans
        waits = any(plan.corpus and plan.corpus.location is Location.CLUSTER for plan in plans)
        job = Job(program.run, claims, program.work, exchange.timing, waits)
        if exchange.name == "pipeline" or not program.is_shareable:
            return await self._workers.run(job)
        versions = tuple(version.token for version in transaction.snapshot.values())
        return await self._passes.run((exchange.name, *sorted(versions)), job, plans[0])


def _upload_to_file(exchange: Exchange, program: Program, transaction: Transaction) -> Put | None:
    """A lone `put` whose tensor is to stay out of memory goes from the wire to its file."""
    put = next(iter(program.writes.values()), None)
    if exchange.name != "put" or not isinstance(put, Put) or put.tensor.stored is not None:
        return None
    transaction.store.check(put)
    if not put.plan(transaction.state(put.name), transaction)[0].in_file:
        return None
    put.tensor.location = Location.FILE
    return put
