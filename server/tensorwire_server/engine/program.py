"""A call's steps: plans them from shapes, finds their peak of memory, and runs them in order."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorwire.casting import check_addressable
from tensorwire.errors import InvalidArgumentError, Reason, TensorwireError
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Budget, Claim
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import DevicePart, Location
from tensorwire_server.core.spec import Spec
from tensorwire_server.engine import store_steps
from tensorwire_server.engine.exchange import Exchange, Output, Result, Step, wire_bytes
from tensorwire_server.ops import registry
from tensorwire_server.ops.plan import Plan
from tensorwire_server.store.transaction import Transaction
from tensorwire_server.store.writes import WRITES, State, Write

_READS = ("get", "stat")
_SHORT_OF_MEMORY = (Reason.MEMORY_LIMIT, Reason.SERVER_BUSY)


@dataclass
class _Planned:
    plan: Plan
    # The shapes of the operands that it holds for.
    shapes: list[tuple[int, ...]]
    # Its own bytes on each budget, beyond the values that it finds there.
    needs: list[int]


class Program:
    def __init__(
        self,
        exchange: Exchange,
        transaction: Transaction,
        backend: Backend,
        budgets: Sequence[Budget],
    ) -> None:
        self._exchange, self._transaction = exchange, transaction
        self._backend, self._budgets = backend, budgets
        self._steps = steps = exchange.steps
        self._planned: dict[Step, _Planned] = {}
        self.writes: dict[Step, Write] = {}
        for step in steps:
            if step.op in WRITES:
                with self._naming(step):
                    self.writes[step] = store_steps.write_of(step)
            elif step.op in _READS:
                name = step.fields.pop("name", "")
                step.fields["tensor"] = Operand((), np.dtype(np.void), stored=name)
                step.operands.append(step.fields["tensor"])
        self._last_use = {operand: step for step in steps for operand in step.operands}
        self.stored = [operand for operand in self._last_use if operand.stored is not None]
        self.computes = any(self._is_op(step) for step in steps)
        self._claims: Sequence[Claim] = ()
        for step in self.writes:
            self._mark_expendable(step)

    @property
    def plans(self) -> list[Plan]:
        return [planned.plan for planned in self._planned.values()]

    @property
    def work(self) -> int:
        return sum(
            plan.work or sum(spec.size for spec in (*step.operands, *plan.outputs.values()))
            for step, plan in zip(self._planned, self.plans, strict=True)
        )

    @property
    def is_shareable(self) -> bool:
        """Whether its one step may run in another call's pass, which reads no file for it."""
        (step,), (plan,) = self._steps, self.plans
        return plan.sharing is not None and not self._to_read(step, plan)

    def describe_stored(self) -> bool:
        """Gives stored operands their tensors' current shapes, and tells whether any changed."""
        changed = False
        for operand in self.stored:
            with self._naming(self._last_use[operand]):
                part = self._transaction.store.current(operand.stored or "").part
            now = part.shape, part.dtype, part.location
            changed |= now != (operand.shape, operand.dtype, operand.location)
            operand.shape, operand.dtype, operand.location = now
        return changed

    def plan(self) -> list[int]:
        """Plans each step, and gives the most that the call holds of each budget at once.

        Where values decide a length, later steps are planned with its largest. If that does not
        suit one, its planning waits until it runs.
        """
        self._planned.clear()
        states = {write.name: self._transaction.state(write.name) for write in self.writes.values()}
        sent = {each: each.nbytes for each in self._exchange.sent if each.location is Location.HOST}
        # By budget: the values that are still needed, and what stays until the call ends.
        live: list[dict[Operand, int]] = [sent, {}][: len(self._budgets)]
        kept, peaks = [0] * len(live), [sum(values.values()) for values in live]
        wanted: list[Spec] = []
        # Operands and written names whose shapes are only bounds, and operands with none yet.
        inexact: set[Operand | str] = set()
        unknown: set[Operand] = set()
        traffic = sum(operand.nbytes for operand in self._exchange.sent)

        for number, step in enumerate(self._steps):
            write = self.writes.get(step)
            in_doubt = not inexact.isdisjoint([*step.operands, write.name if write else ""])
            held = [k + sum(values.values()) for k, values in zip(kept, live, strict=True)]
            room = self._budgets[-1].limit - self._budgets[-1].stored - held[-1]
            with self._naming(step):
                if write:
                    self._transaction.store.check(write)
                try:
                    if unknown.isdisjoint(step.operands) and (not write or write.name in states):
                        self._planned[step] = self._plan_step(step, states, room, traffic)
                except InvalidArgumentError:
                    if not in_doubt:
                        raise
            if in_doubt:
                inexact.update([*step.passed_on.values(), *([write.name] if write else [])])
            if (planned := self._planned.get(step)) is None:
                unknown.update(step.passed_on.values())
                states.pop(write.name if write else "", None)
                continue

            peaks = [max(p, h + n) for p, h, n in zip(peaks, held, planned.needs, strict=True)]
            outputs = planned.plan.outputs
            for name, operand in step.passed_on.items():
                operand.shape, operand.dtype = outputs[name].shape, outputs[name].dtype
                live[-1][operand] = operand.nbytes
                if name in planned.plan.bounded:
                    inexact.add(operand)
            results = [spec for name, spec in outputs.items() if self._is_wanted(number, name)]
            wanted += results
            traffic += sum(spec.nbytes for spec in results)
            kept[0] += sum(spec.nbytes for spec in results)
            if write:
                kept[0] += planned.needs[0] + sum(o.nbytes for o in step.operands if o.expendable)
            for operand in self._ending_at(step):
                for values in live:
                    values.pop(operand, None)

        peaks[0] += wire_bytes(traffic)
        # First, so that a call that can never fit is not sent off to try again as a stream.
        for budget, peak in zip(self._budgets, peaks, strict=True):
            budget.check_possible(peak)
        for step, planned in self._planned.items():
            for name, spec in planned.plan.outputs.items():
                with self._naming(step):
                    check_addressable(name, spec.shape)
        self._exchange.expect(wanted)
        return peaks

    def bind(self, claims: Sequence[Claim]) -> None:
        """Gives stored operands their rows, once the transaction has begun."""
        self._claims = claims
        for operand in self.stored:
            operand.parts = [self._transaction.snapshot[operand.stored or ""].part]

    def run(self, ctx: Context) -> dict[Output, Result]:
        """Runs the steps and stages the writes. Gives what is wanted, on the host."""
        results: dict[Output, Result] = {}
        for number, step in enumerate(self._steps):
            ctx.check()
            with self._naming(step):
                outputs = self._run_step(ctx, step)
            on_device = self._is_op(step) and self._backend.device_memory is not None
            for name, value in outputs.items():
                if self._is_wanted(number, name):
                    results[Output(number, name)] = (
                        ctx.backend.to_host(value) if on_device else value
                    )
                if operand := step.passed_on.get(name):
                    operand.shape = value.shape
                    if on_device:
                        operand.parts = [DevicePart(value, self._backend)]
                    else:
                        operand.hold(value)
            outputs = value = None
            if len(self._steps) > 1:
                for operand in self._ending_at(step):
                    operand.release()
        return results

    def release(self) -> None:
        for operand in (*self._last_use, *self._exchange.sent):
            operand.release()

    def _plan_step(
        self, step: Step, states: dict[str, State], room: int, traffic: int = 0
    ) -> _Planned:
        """With threads and tiles small enough for ``room`` bytes of the back end's memory."""
        transaction, backend = self._transaction, self._backend
        if write := self.writes.get(step):
            states[write.name], scratch = write.plan(states[write.name], transaction)
            plan = Plan({}, lambda ctx: self._stage(ctx, write), scratch, corpus=write.source)
        elif step.op == "stat":
            plan = store_steps.stat(transaction, **step.fields)
        elif self._exchange.name == "get":
            plan = store_steps.download(transaction.store, **step.fields)
        elif step.op == "get":
            plan = store_steps.get(**step.fields)
        else:
            plan = registry.plan(step.op, step.fields)
        self._check_outputs(step, plan)
        if backend.device_memory is not None and self._is_op(step):
            for operand in step.passed_on.values():
                operand.location = Location.DEVICE

        def total(*places: Location) -> int:
            return sum(o.nbytes for o in set(step.operands) if o.location in places)

        read = sum(operand.nbytes for operand in self._to_read(step, plan))
        made = 0 if plan.streams else plan.output_bytes
        if not self._is_op(step):
            needs = [read + total(Location.DEVICE) + made + plan.scratch, 0]
        elif backend.device_memory is None:
            plan = plan.fitted(backend, room - read - made - wire_bytes(traffic + made))
            needs = [read + made + plan.scratch_on(backend)]
        else:
            uploaded = sum(o.nbytes for o in step.operands if o.stored is None) - total(
                Location.DEVICE
            )
            plan = plan.fitted(backend, room - read - uploaded - made)
            needs = [read + made, read + uploaded + made + plan.scratch_on(backend)]
        return _Planned(plan, [o.shape for o in step.operands], needs[: len(self._budgets)])

    def _run_step(self, ctx: Context, step: Step) -> Any:
        planned = self._planned.get(step)
        if planned is None or planned.shapes != [operand.shape for operand in step.operands]:
            budget = self._budgets[-1]
            room = budget.limit - budget.used + (planned.needs[-1] if planned else 0)
            planned = self._replan(step, room, [claim.nbytes for claim in self._claims])
        for operand in self._to_read(step, planned.plan):
            operand.hold(operand.part.read())
        claimed = [claim.nbytes for claim in self._claims]
        try:
            return self._outputs(ctx, step, planned.plan)
        except TensorwireError as error:
            if error.reason not in _SHORT_OF_MEMORY or not self._is_op(step):
                raise
        # A result whose size only the values tell may lack just the room that this call spends on
        # speed. So try once more with the least scratch, and with no attachment.
        ctx.backend.synchronize()
        ctx.cleanup.close()
        ctx.attaches = False
        return self._outputs(ctx, step, self._replan(step, 0, claimed, shrink=True).plan)

    def _replan(self, step: Step, room: int, claimed: list[int], shrink: bool = False) -> _Planned:
        write = self.writes.get(step)
        states = {write.name: self._transaction.state(write.name)} if write else {}
        old, new = self._planned.get(step), self._plan_step(step, states, room)
        for index, claim in enumerate(self._claims):
            growth = new.needs[index] - (old.needs[index] if old else 0)
            claim.resize(claimed[index] + (growth if shrink else max(growth, 0)))
        self._planned[step] = new
        return new

    def _outputs(self, ctx: Context, step: Step, plan: Plan) -> dict[str, Any]:
        ctx.threads = plan.threads_on(self._backend)
        outputs = dict(plan.run(ctx))
        # A view of an operand could outlive the snapshot, or be stored under two names.
        arrays = [o.host for o in step.operands if o.part.location is Location.HOST]
        for name, value in outputs.items():
            if isinstance(value, np.ndarray) and any(np.may_share_memory(value, a) for a in arrays):
                outputs[name] = value.copy()
        return outputs

    def _stage(self, ctx: Context, write: Write) -> dict[str, Any]:
        stored = self._transaction.stage(ctx, write, self._claims[0])
        return {"stored": stored} if stored else {}

    def _check_outputs(self, step: Step, plan: Plan) -> None:
        number = self._steps.index(step)
        described = {"stored"} if step.op not in ("get", "delete") and not self._is_op(step) else ()
        wanted = {name for of, name in self._exchange.wanted if of == number}
        for name in (step.passed_on.keys() | wanted - {"", *described}) - plan.outputs.keys():
            raise InvalidArgumentError(
                f"it has no tensor {name!r:.100} to give, only: {', '.join(plan.outputs) or 'none'}"
            )

    def _mark_expendable(self, step: Step) -> None:
        """A write may keep, rather than copy, a value that nothing else will use."""
        for operand in self._ending_at(step):
            uses = sum(each.operands.count(operand) for each in self.writes)
            operand.expendable = operand.stored is None and uses == 1
        for number, earlier in enumerate(self._steps):
            for name, operand in earlier.passed_on.items():
                operand.expendable &= not self._is_wanted(number, name)

    def _ending_at(self, step: Step) -> list[Operand]:
        return [operand for operand in step.operands if self._last_use[operand] is step]

    def _is_wanted(self, number: int, name: str) -> bool:
        return (number, "") in self._exchange.wanted or (number, name) in self._exchange.wanted

    @staticmethod
    def _is_op(step: Step) -> bool:
        return step.op not in WRITES and step.op not in _READS

    @staticmethod
    def _to_read(step: Step, plan: Plan) -> list[Operand]:
        """The stored operands that are not in memory, and that the step needs there whole."""
        on_disk = (Location.FILE, Location.CLUSTER)
        return [o for o in step.operands if o.location in on_disk and o is not plan.corpus]

    @contextmanager
    def _naming(self, step: Step) -> Iterator[None]:
        try:
            yield
        except TensorwireError as error:
            if self._exchange.name == "pipeline":
                error.args = (f"step {self._steps.index(step)} ({step.op}): {error}",)
            raise
