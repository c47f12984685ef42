"""Runs a program's steps in order, on the caller's thread, and stages its writes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np

from tensorwire.call import ALL, Result
from tensorwire.errors import Reason, TensorwireError
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import DevicePart, HostPart, Part, addresses_of
from tensorwire_server.engine import planner
from tensorwire_server.engine.planner import BACK_END, HOST, LinkedStep, PlannedStep
from tensorwire_server.engine.program import Grant, Program, kept_bytes
from tensorwire_server.engine.scheduler import Scheduler
from tensorwire_server.engine.sharing import SharedPasses
from tensorwire_server.ops.plan import Plan, Workspace
from tensorwire_server.store.store import in_flight_bytes
from tensorwire_server.store.transaction import Transaction

T = TypeVar("T")

_SHORT_OF_MEMORY = (Reason.MEMORY_LIMIT, Reason.SERVER_BUSY)


class Runner:
    """One call's run. Values stay on the back end until their last use."""

    # Set once the back end is in use, which it is not for a call that only reads or writes.
    _running: AbstractContextManager[None] | None = None
    # Whether a length that the values decided has made the grant out of date.
    _diverged = False
    # What the staged writes hold, and how much of it they have moved into claims of their own.
    _written = _moved = 0

    def __init__(
        self,
        ctx: Context,
        claims: Sequence[Claim],
        transaction: Transaction | None,
        scheduler: Scheduler,
        passes: SharedPasses,
    ) -> None:
        self._ctx, self._claims, self._transaction = ctx, claims, transaction
        self._scheduler, self._passes = scheduler, passes

    def run(self, program: Program, grant: Grant) -> Result:
        ctx, values = self._ctx, self._ctx.values
        self._program, self._grant = program, grant
        self._result: Result = []
        if program.on_device:
            # The device memory that the caller has: its operands, and then its results.
            self._callers = [addresses_of(v.array) for v in values if isinstance(v, DevicePart)]
        try:
            self._scheduler.enter(ctx.gate)
            with np.errstate(all="ignore"):  # NaN and infinity are results here.
                for sized, workspace in zip(program.sized_steps, grant.workspaces, strict=True):
                    step = sized.step
                    try:
                        self._run_step(step, sized.planned, workspace)
                    except TensorwireError as error:
                        planner.name_step(error, step.number, step.op)
                        raise
                    for slot in step.last_uses:
                        values[slot] = None
        except BaseException as error:
            self._finish(type(error), error, error.__traceback__)
            raise
        self._finish(None, None, None)
        return self._result

    def _finish(self, *exception: Any) -> None:
        """The back end may turn an error into one of ours."""
        try:
            if self._running is not None:
                self._running.__exit__(*exception)
        finally:
            self._ctx.release_attachments()
            self._scheduler.leave(self._ctx.gate)

    def _run_step(
        self, step: LinkedStep, planned: PlannedStep | None, workspace: Workspace | None
    ) -> None:
        ctx, values = self._ctx, self._ctx.values
        ctx.check()
        if planned is None or (planned.passed and not self._holds(planned)):
            planned, self._diverged = self._plan_again(step), True
        if workspace is None or self._diverged:
            workspace = self._claim_for(step, planned)
        _, ctx.threads, ctx.tile_divisor = workspace
        for operand in planned.to_read:
            values[operand.slot] = HostPart(operand.host(ctx))
        sharing, on_device = planned.plan.sharing, planned.on_gpu
        if planned.write:
            outputs = self._stage(planned, workspace)
        # A call that is running may hold what a pass waits for. And a pass answers on the host.
        elif sharing is None or self._running is not None or self._program.on_device:
            outputs = self._compute(step, planned)
        else:
            common = [each and id(values[each.slot]) for each in sharing.common]
            key = step.op, sharing.key, ctx.threads, ctx.tile_divisor, *common
            alone = functools.partial(self._compute, step, planned)
            together = functools.partial(self._compute_together, planned.plan)
            outputs, shared = self._passes.run(key, ctx, sharing, alone, together)
            on_device &= not shared
        self._hand_on(step, planned, outputs, on_device)

    def _holds(self, planned: PlannedStep) -> bool:
        """Whether the plan suits what the earlier steps gave."""
        values = self._ctx.values
        return all(planned.holds_for(operand, values[operand.slot]) for operand in planned.passed)

    def _start_computing(self) -> None:
        if self._running is None:
            ctx = self._ctx
            on_cpu = ctx.backend.device_memory is None
            running = ctx.backend.running() if on_cpu else self._scheduler.on_gpu(ctx)
            running.__enter__()
            self._running = running

    def _compute(self, step: LinkedStep, planned: PlannedStep) -> Mapping[str, Any]:
        ctx, plan = self._ctx, planned.plan
        if not plan.on_host:
            self._start_computing()
        try:
            return ctx.backend.run_small(ctx, plan.run) if plan.small else plan.run(ctx)
        except TensorwireError as error:
            if error.reason not in _SHORT_OF_MEMORY or plan.on_host:
                raise
        # A result whose size only the values tell may lack just the room that this call spends on
        # speed. So its grant falls to the least that it can run in.
        self._release_attachments()
        ctx.may_borrow, self._diverged = False, True
        _, ctx.threads, ctx.tile_divisor = self._claim_for(step, planned)
        return plan.run(ctx)

    def _compute_together(self, plan: Plan, run: Callable[[Context], T]) -> T:
        if not plan.on_host:
            self._start_computing()
        return self._ctx.backend.run_small(self._ctx, run) if plan.small else run(self._ctx)

    def _stage(self, planned: PlannedStep, workspace: Workspace) -> Mapping[str, Any]:
        assert self._transaction is not None
        assert planned.write is not None
        claim = self._claims[HOST]
        before = claim.nbytes
        stored = self._transaction.stage(self._ctx, planned.write, claim, self._written)
        self._written += workspace.nbytes + kept_bytes(planned)
        self._moved += before - claim.nbytes
        return {"stored": stored} if stored else {}

    def _hand_on(
        self, step: LinkedStep, planned: PlannedStep, given: Mapping[str, Any], on_device: bool
    ) -> None:
        """Gives later steps their operands, and the caller what it wants, on the host."""
        ctx, values, outputs = self._ctx, self._ctx.values, dict(given)
        for name, value in given.items():
            if not isinstance(value, np.ndarray):
                continue
            # A view of an operand could outlive the snapshot, or be stored under two names.
            for operand in planned.operands:
                if isinstance(part := values[operand.slot], HostPart) and (
                    value is part.array
                    or (value.base is not None and np.may_share_memory(value, part.array))
                ):
                    outputs[name] = value.copy()
        on_host, stay = outputs, self._program.on_device
        if on_device:
            names = [n for n in outputs if n in step.for_host or (not stay and step.is_wanted(n))]
            arrays = ctx.backend.all_to_host([outputs[name] for name in names]) if names else []
            on_host = dict(zip(names, arrays, strict=True))
        for name, slot in step.gives.items():
            if isinstance(value := outputs[name], Part):
                values[slot] = value
            elif on_device and name not in step.for_host:
                values[slot] = DevicePart(value, ctx.backend)
            else:
                values[slot] = HostPart(on_host[name])
        outputs = outputs if stay else on_host
        if ALL not in step.wanted:
            outputs = {name: value for name, value in outputs.items() if name in step.wanted}
        if stay:
            outputs = {name: self._as_own(value) for name, value in outputs.items()}
        if step.number is None and self._result:
            self._result[0] |= outputs
        else:
            self._result.append(outputs)

    def _as_own(self, result: Any) -> Any:
        """A tensor on the device, in memory that no operand, stored tensor or other result has."""
        ctx = self._ctx
        if isinstance(result, np.ndarray):
            return ctx.backend.to_device(result)
        if isinstance(result, ctx.xp.ndarray):
            address = result.data.ptr
            if any(address in taken for taken in (*self._callers, *ctx.resident)):
                result = result.copy()
            self._callers.append(addresses_of(result))
        return result

    def _plan_again(self, step: LinkedStep) -> PlannedStep:
        """With the real shapes of what the earlier steps gave."""
        values, inputs = self._ctx.values, self._program.inputs
        operands = {}
        for slot in step.takes.values():
            if slot < len(inputs) and inputs[slot].stored is None:
                operands[slot] = inputs[slot]
            else:
                part = values[slot]
                stored = inputs[slot].stored if slot < len(inputs) else None
                operands[slot] = Operand(part.shape, part.dtype, slot, part.location, stored)
        return planner.plan_step(step, operands, self._ctx.backend)

    def _claim_for(self, step: LinkedStep, planned: PlannedStep) -> Workspace:
        """Grants a step its workspace from what is free now, and claims all that it needs.

        What earlier steps claimed beyond the first grant goes back, unless it is still in use.
        """
        ctx, claims = self._ctx, self._claims
        needs = [*map(sum, zip(self._held(step, planned), planned.needs, strict=False))]
        moved = [self._moved, 0]
        if planned.write and self._transaction:
            state = self._transaction.state(planned.write.name)
            _, nbytes = self._transaction.plan(planned.write, state, self._written)
            workspace = Workspace(nbytes, ctx.backend.threads.count, 1)
        else:
            claim = claims[BACK_END]
            others = claim.budget.used - claim.nbytes - moved[len(claims) - 1]
            free = claim.budget.limit - others - needs[BACK_END]
            # Below 0, so that tiles shrink even where all their memory is claimed as it runs.
            workspace = planned.grant(free if ctx.may_borrow else -1)
        needs[BACK_END if planned.on_gpu else HOST] += workspace.nbytes
        for claim, need, granted, own in zip(claims, needs, self._grant.needs, moved, strict=False):
            claim.budget.check_possible(need)
            # Later steps may need what was granted, unless this one is short of memory itself.
            kept = min(claim.nbytes, granted - own) if ctx.may_borrow else 0
            if not claim.try_resize(nbytes := max(need - own, kept, 0)):
                self._release_attachments()
                claim.resize(nbytes)
        return workspace

    def _held(self, step: LinkedStep, planned: PlannedStep) -> tuple[int, int]:
        """What the call holds on the host and on a device: values, results, writes and messages."""
        results = [v for outputs in self._result for v in outputs.values() if hasattr(v, "nbytes")]
        returned = planner.nbytes(results)
        coming = planner.nbytes([s for n, s in planned.plan.outputs.items() if step.is_wanted(n)])
        in_flight = in_flight_bytes(self._program.sent_bytes + returned + coming)
        on_host, on_device = returned + self._written + in_flight, 0
        for part in self._ctx.values:
            if isinstance(part, DevicePart):
                on_device += part.nbytes
            # A stored tensor, which has attachments, has a claim of its own.
            elif isinstance(part, HostPart) and part.attachments is None:
                on_host += 0 if any(part.array is each for each in results) else part.nbytes
        return on_host, on_device

    def _release_attachments(self) -> None:
        self._ctx.backend.synchronize()
        self._ctx.release_attachments()
