"""A program: the plans of a call's steps, for any call with those steps and such inputs."""

import itertools
import math
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorwire.call import Call
from tensorwire.errors import InvalidArgumentError, TensorwireError
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Budget
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import Location
from tensorwire_server.core.spec import Spec
from tensorwire_server.engine import planner
from tensorwire_server.engine.planner import BACK_END, HOST, LinkedStep, PlannedStep
from tensorwire_server.ops.plan import Workspace
from tensorwire_server.store.store import in_flight_bytes
from tensorwire_server.store.transaction import Transaction
from tensorwire_server.store.writes import WRITE_CLASSES, Write

# The cache holds programs with this many steps and inputs in all, at a few kilobytes each.
MAX_CACHED_SIZE = 2048


class Grant(NamedTuple):
    """The memory that one call of a program runs in."""

    # Its peak on each budget.
    needs: list[int]
    # For each step that is planned. That of a write is what it holds until the commit.
    workspaces: list[Workspace | None]


@dataclass(eq=False)
class SizedStep:
    """A step of a program, with its plan and the memory that the call has by then."""

    step: LinkedStep
    # None if only the values can tell whether it fits its operands.
    planned: PlannedStep | None
    exact: bool
    # What the call needs on each budget during the step, less workspaces and staged writes.
    needs: list[int]


class Program:
    """It depends on no value, no budget and no state of the store, but for its inputs' specs."""

    def __init__(self, call: Call, inputs: Sequence[Operand], backend: Backend) -> None:
        self.inputs = inputs
        sent = [operand for operand in inputs if operand.stored is None]
        # Whether the caller's arrays are on a GPU, where its results then stay.
        self.on_device = any(operand.location is Location.DEVICE for operand in sent)
        steps = planner.link(call, [operand.slot for operand in sent if call.owns_arrays])
        self.slots = len(inputs) + sum(len(step.gives) for step in steps)
        self.sized_steps: list[SizedStep] = []
        # The outputs that go back to the caller, as far as they are planned.
        self.results: list[Spec] = []
        # The bytes of each value that is still needed, with its budget.
        live = {o.slot: (HOST, o.nbytes) for o in sent if o.location is Location.HOST}
        held = [sum(nbytes for _, nbytes in live.values())]
        if backend.device_memory is not None:
            held.append(0)
        self._before_steps = held.copy()
        for step, (planned, exact) in zip(
            steps, planner.plan_steps(steps, inputs, backend), strict=True
        ):
            own = planned.needs if planned else [0] * len(held)
            needs = [before + more for before, more in zip(held, own, strict=True)]
            self.sized_steps.append(SizedStep(step, planned, exact, needs))
            for name, spec in planned.plan.outputs.items() if planned else ():
                if step.is_wanted(name):  # A result stays until the call ends.
                    self.results.append(spec)
                    held[BACK_END if self.on_device else HOST] += spec.nbytes
                on_gpu = planned is not None and planned.on_gpu
                if name in step.gives and (on_gpu or not step.is_wanted(name)):
                    budget = BACK_END if on_gpu else HOST
                    live[step.gives[name]] = budget, spec.nbytes
                    held[budget] += spec.nbytes
            for slot in step.last_uses:
                budget, nbytes = live.pop(slot, (HOST, 0))
                held[budget] -= 0 if budget == HOST and slot in step.expendable else nbytes
        for before, after in itertools.pairwise(self.sized_steps):
            if after.planned and after.planned.plan.on_host and not after.planned.write:
                gives, last_uses = before.step.gives, after.step.last_uses
                before.step.for_host = {name for name in gives if gives[name] in last_uses}
        self.sent_bytes = planner.nbytes(sent)
        self._in_flight = in_flight_bytes(self.sent_bytes + planner.nbytes(self.results))
        # Known even for a write that is not planned: the turn is taken before any step runs.
        self.writes = [
            _write(sized) for sized in self.sized_steps if sized.step.op in WRITE_CLASSES
        ]
        # For each stored input, the steps that take it.
        self._stored = [
            (operand, [s for s in self.sized_steps if operand.slot in s.step.takes.values()])
            for operand in inputs
            if operand.stored is not None
        ]
        # With so many bytes free or more, every step gets the most workspace that helps it.
        self._ample, self._full_grant = 0, Grant([], [])
        if not self.writes:
            self._full_grant = self._grant(math.inf, None)
            attached = [each.planned.attachment_bytes for each in self.sized_steps if each.planned]
            self._ample = self._full_grant.needs[BACK_END] + max(attached, default=0)

    @property
    def size(self) -> int:
        return len(self.sized_steps) + len(self.inputs)

    def holds_for(self, values: Sequence[Any]) -> bool:
        """Whether it suits these stored tensors, whose lengths are no part of its key."""
        for operand, sized_steps in self._stored:
            if (value := values[operand.slot]).shape != operand.shape:
                for sized in sized_steps:
                    if sized.planned and not sized.planned.holds_for(operand, value):
                        return False
        return True

    def grant(self, budgets: Sequence[Budget], transaction: Transaction | None) -> Grant:
        """For a call as things stand. Refuses one that cannot fit, or whose writes must fail."""
        free = budgets[BACK_END].limit - budgets[BACK_END].stored
        if transaction is None and free >= self._ample:
            grant = self._full_grant
            if len(budgets) == 1:
                return grant
        else:
            grant = self._grant(free, transaction)
        for budget, need in zip(budgets, grant.needs, strict=True):
            budget.check_possible(need)
        return grant

    def least(self, transaction: Transaction | None) -> Grant:
        return self._grant(0, transaction)

    def check_addressable(self) -> None:
        for sized in self.sized_steps:
            if sized.planned:
                planner.check_outputs_addressable(sized.step, sized.planned)

    def _grant(self, free: float, transaction: Transaction | None) -> Grant:
        peaks, workspaces = self._before_steps.copy(), list[Workspace | None]()
        writes = _WritePlanner(transaction, self.writes) if transaction else None
        for sized in self.sized_steps:
            needs, planned = sized.needs.copy(), sized.planned
            if writes and sized.step.op in WRITE_CLASSES:
                workspace = writes.plan(sized)
            else:
                in_flight = self._in_flight if len(needs) == 1 else 0
                staged = writes.held if writes and len(needs) == 1 else 0
                left = free - needs[BACK_END] - in_flight - staged
                workspace = planned.grant(left) if planned else None
                if planned and workspace:
                    needs[BACK_END if planned.on_gpu else HOST] += workspace.nbytes
            needs[HOST] += writes.held if writes else 0
            peaks = list(map(max, peaks, needs))
            workspaces.append(workspace)
        peaks[HOST] += self._in_flight
        return Grant(peaks, workspaces)


class _WritePlanner:
    """Plans a call's writes in turn, each on the state that the earlier ones leave."""

    def __init__(self, transaction: Transaction, writes: Sequence[Write]) -> None:
        self._transaction, self._writes = transaction, iter(writes)
        self._states = {write.name: transaction.state(write.name) for write in writes}
        # Names whose shapes are only bounds, or unknown.
        self._inexact: set[str] = set()
        # The bytes that the writes hold until the commit: their own, and the operands they keep.
        self.held = self._kept = 0

    def plan(self, sized: SizedStep) -> Workspace | None:
        write, planned, states = next(self._writes), sized.planned, self._states
        name, workspace = write.name, None
        if not sized.exact:
            self._inexact.add(name)
        try:
            self._transaction.store.check(write)
            if (state := states.pop(name, None)) and planned:
                states[name], nbytes = self._transaction.plan(write, state, self.held + self._kept)
                self.held += nbytes
                self._kept += kept_bytes(planned)
                workspace = Workspace(nbytes, planned.backend.threads.count, 1)
        except TensorwireError as error:
            if name not in self._inexact or not isinstance(error, InvalidArgumentError):
                planner.name_step(error, sized.step.number, sized.step.op)
                raise
        return workspace


def kept_bytes(planned: PlannedStep) -> int:
    """Of a write's operands, what it may keep until the commit."""
    return sum([o.nbytes for o in planned.operands if o.expendable and o.location is Location.HOST])


def _write(sized: SizedStep) -> Write:
    if sized.planned and sized.planned.write:
        return sized.planned.write
    return planner.unplanned_write(sized.step)


class ProgramCache:
    """The programs of recent calls. Any thread may use it."""

    def __init__(self) -> None:
        self._programs: dict[Hashable, Program] = {}
        self._size = 0
        self._lock = threading.Lock()
        self.get = self._programs.get

    def put(self, key: Hashable, program: Program) -> None:
        """The oldest go first. Tracking use would cost each call more than a plan now and then."""
        with self._lock:
            if (outgrown := self._programs.pop(key, None)) is not None:
                self._size -= outgrown.size
            self._programs[key] = program
            self._size += program.size
            while self._size > MAX_CACHED_SIZE:
                self._size -= self._programs.pop(next(iter(self._programs))).size
