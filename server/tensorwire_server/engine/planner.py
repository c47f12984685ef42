"""Plans a call's steps from shapes alone, and finds the most memory that it holds at once."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tensorwire.casting import check_addressable
from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Budget
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import Location
from tensorwire_server.core.spec import Spec
from tensorwire_server.engine import collection_steps, store_steps
from tensorwire_server.engine.exchange import Exchange, wire_bytes
from tensorwire_server.engine.steps import ALL, Step
from tensorwire_server.ops import registry
from tensorwire_server.ops.plan import Plan
from tensorwire_server.store.transaction import Transaction
from tensorwire_server.store.writes import State

# Lists of bytes have an entry for each budget: the host's, and then the device's if there is one.
HOST, BACK_END = 0, -1


@dataclass
class Planned:
    plan: Plan
    # Stored operands that are not in memory, and that it needs there whole.
    to_read: list[Operand]
    # Its own bytes, beyond the values that it finds in memory.
    needs: list[int]
    on_gpu: bool


class Planner:
    def __init__(
        self,
        exchange: Exchange,
        transaction: Transaction,
        backend: Backend,
        budgets: Sequence[Budget],
    ) -> None:
        self._exchange, self._transaction = exchange, transaction
        self._backend, self._budgets = backend, budgets
        self.planned: dict[Step, Planned] = {}
        # A collection's plan is for one state, however alike the shapes of the next are.
        self._ledgers: dict[str, object] = {}

    def describe_stored(self) -> bool:
        """Gives stored operands their tensors' current shapes, and tells whether any changed."""
        changed = False
        for step in self._exchange.steps:
            for operand in step.operands:
                if operand.stored is not None:
                    with step:
                        version = self._transaction.store.current(operand.stored)
                    if version.ledger is not None:
                        changed |= self._ledgers.get(version.name) is not version.ledger
                        self._ledgers[version.name] = version.ledger
                    part = version.part
                    now = part.shape, part.dtype, part.location
                    changed |= now != (operand.shape, operand.dtype, operand.location)
                    operand.shape, operand.dtype, operand.location = now
        return changed

    def timeline(self) -> "Timeline":
        return Timeline(self._exchange.sent, len(self._budgets))

    def plan_call(self) -> list[int]:
        """Plans the steps, or refuses them, and gives the call's peak on each budget.

        Where values decide a length, later steps are planned with a bound on it. If that does not
        suit one, it and those that depend on it are planned only as they run.
        """
        self.planned.clear()
        steps, budget = self._exchange.steps, self._budgets[BACK_END]
        states = {s.write.name: self._transaction.state(s.write.name) for s in steps if s.write}
        memory = self.timeline()
        # Operands and written names: those with only a bound for a shape, and those with none.
        bounded: set[Operand | str] = set()
        unknown: set[Operand | str] = set()
        for step in steps:
            written = [step.write.name] if step.write else []
            taken: list[Operand | str] = [*step.operands, *written]
            given: list[Operand | str] = [*step.passed_on.values(), *written]
            exact = bounded.isdisjoint(taken)
            with step:
                if step.write:
                    self._transaction.store.check(step.write)
                try:
                    if unknown.isdisjoint(taken):
                        room = budget.limit - budget.stored - memory.held(BACK_END)
                        self.planned[step] = self.plan_step(step, states, room, memory)
                except InvalidArgumentError:
                    if exact:
                        raise
            if not exact:
                bounded.update(given)
            if planned := self.planned.get(step):
                bounded.update(
                    o for name, o in step.passed_on.items() if name in planned.plan.bounded
                )
                memory.add(step, planned, planned.plan.outputs)
            else:
                unknown.update(given)

        peaks = memory.peaks()
        # First, so that a call that can never fit is not sent off to try again as a stream.
        for each, peak in zip(self._budgets, peaks, strict=True):
            each.check_possible(peak)
        for step, planned in self.planned.items():
            with step:
                for name, spec in planned.plan.outputs.items():
                    check_addressable(name, spec.shape)
        self._exchange.expect(memory.results)
        return peaks

    def plan_step(
        self, step: Step, states: dict[str, State], room: int, memory: "Timeline"
    ) -> Planned:
        """With threads and tiles that fit ``room`` bytes of the back end's memory, if any do.

        A write moves its name on in ``states``. ``memory`` has had the steps before this one.
        """
        backend, plan = self._backend, self._plan(step, states, memory)
        computes = step.is_op and not plan.on_host
        on_gpu = computes and backend.device_memory is not None
        if step.number is not None:
            _check_outputs(step, plan)
        for name, operand in step.passed_on.items():
            operand.shape, operand.dtype = plan.outputs[name].shape, plan.outputs[name].dtype
            operand.location = Location.DEVICE if on_gpu else Location.HOST

        on_disk = (Location.FILE, Location.CLUSTER)
        to_read = [o for o in step.operands if o.location in on_disk and o is not plan.corpus]
        made = plan.output_bytes
        own = _bytes(to_read) + (0 if plan.streams else made)
        if on_gpu:
            sent = {o for o in step.operands if o.stored is None and o.location is Location.HOST}
            plan = plan.fitted(backend, room - own - _bytes(sent))
            needs = [own, own + _bytes(sent) + plan.scratch_on(backend)]
        elif computes:
            plan = plan.fitted(backend, room - own - wire_bytes(memory.traffic + made))
            needs = [own + plan.scratch_on(backend)]
        else:
            downloaded = [o for o in step.operands if o.location is Location.DEVICE]
            needs = [own + _bytes(downloaded) + plan.scratch, 0][: len(self._budgets)]
        return Planned(plan, to_read, needs, on_gpu)

    def _plan(self, step: Step, states: dict[str, State], memory: "Timeline") -> Plan:
        if step.collection is not None:
            return collection_steps.plan(step, self._transaction)
        if step.is_op:
            return registry.plan(step.op, step.fields)
        if step.write:
            return store_steps.write(self._transaction, step.write, states, memory.written)
        if step.op == "stat":
            return store_steps.stat(self._transaction, **step.fields)
        if step.number is None:
            return store_steps.download(self._transaction.store, **step.fields)
        return store_steps.get(**step.fields)


class Timeline:
    """What a call holds as it goes from step to step."""

    def __init__(self, sent: Sequence[Operand], budgets: int) -> None:
        # The bytes that cross the wire, and those that the writes so far hold until the commit.
        self.traffic, self.written = _bytes(sent), 0
        self.results: list[Spec] = []
        # The values that are still needed, with the budget of each.
        self._live = {operand: HOST for operand in sent if operand.location is Location.HOST}
        self._held = [_bytes(self._live), 0][:budgets]
        self._peaks = self._held.copy()

    def held(self, budget: int) -> int:
        return self._held[budget]

    def during(self, step: Step, planned: Planned) -> list[int]:
        """What the call needs on each budget while its next step runs."""
        needs = [held + need for held, need in zip(self._held, planned.needs, strict=True)]
        results = [spec for name, spec in planned.plan.outputs.items() if step.is_wanted(name)]
        needs[HOST] += wire_bytes(self.traffic + _bytes(results))
        return needs

    def add(self, step: Step, planned: Planned, outputs: Mapping[str, Spec]) -> None:
        for budget, need in enumerate(planned.needs):
            self._peaks[budget] = max(self._peaks[budget], self._held[budget] + need)
        # Results and staged writes stay until the call ends.
        results = [spec for name, spec in outputs.items() if step.is_wanted(name)]
        self.results += results
        self.traffic += (returned := _bytes(results))
        self._held[HOST] += planned.needs[HOST] if step.write else returned
        self.written += planned.needs[HOST] if step.write else 0
        for name, operand in step.passed_on.items():
            on_device = operand.location is Location.DEVICE
            if on_device or not step.is_wanted(name):
                self._live[operand] = BACK_END if on_device else HOST
                self._held[self._live[operand]] += operand.nbytes
        for operand in step.last_uses:
            if operand.expendable and operand.location is Location.HOST:
                self.written += operand.nbytes
            elif operand in self._live:
                self._held[self._live.pop(operand)] -= operand.nbytes

    def peaks(self) -> list[int]:
        return [self._peaks[HOST] + wire_bytes(self.traffic), *self._peaks[1:]]


def _bytes(specs: Collection[Spec]) -> int:
    return sum([spec.nbytes for spec in specs]) if specs else 0


def _check_outputs(step: Step, plan: Plan) -> None:
    described = () if step.is_op or step.op in ("get", "delete") else ("stored",)
    for name in (step.wanted - {ALL, *described} | step.passed_on.keys()) - plan.outputs.keys():
        names = ", ".join(plan.outputs) or "none"
        raise InvalidArgumentError(f"{name!r:.100} must be one of the tensors it gives: {names}")
