"""Runs a call's planned steps in order, on one thread, and stages its writes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorwire.errors import Reason, TensorwireError
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import DevicePart, Location
from tensorwire_server.engine.exchange import Output, Result
from tensorwire_server.engine.planner import BACK_END, HOST, Planned, Planner
from tensorwire_server.engine.steps import Step
from tensorwire_server.ops.plan import Plan
from tensorwire_server.store.transaction import Transaction

_SHORT_OF_MEMORY = (Reason.MEMORY_LIMIT, Reason.SERVER_BUSY)


class Runner:
    def __init__(
        self,
        steps: Sequence[Step],
        planner: Planner,
        transaction: Transaction,
        claims: Sequence[Claim],
    ) -> None:
        self._steps, self._planner = steps, planner
        self._transaction, self._claims = transaction, claims

    def run(self, ctx: Context) -> dict[Output, Result]:
        """Gives what is wanted, on the host. All else stays on the back end until its last use."""
        results: dict[Output, Result] = {}
        for number, step in enumerate(self._steps):
            ctx.check()
            with step:
                wanted = self._hand_on(ctx, step, self._run_step(ctx, step))
            results.update((Output(number, name), value) for name, value in wanted.items())
            for operand in step.last_uses:
                operand.release()
        return results

    def _run_step(self, ctx: Context, step: Step) -> dict[str, Any]:
        planned = self._planner.planned.get(step)
        if planned is None or planned.shapes != [operand.shape for operand in step.operands]:
            budget = self._claims[BACK_END].budget
            room = budget.limit - budget.used + (planned.needs[BACK_END] if planned else 0)
            planned, growths = self._plan_again(step, room)
            for claim, growth in zip(self._claims, growths, strict=True):
                claim.grow(max(growth, 0))
        for operand in planned.to_read:
            operand.hold(operand.part.read())
        if step.write:
            ctx.threads = planned.plan.threads_on(ctx.backend)
            stored = self._transaction.stage(ctx, step.write, self._claims[HOST])
            return {"stored": stored} if stored else {}
        claimed = [claim.nbytes for claim in self._claims]
        try:
            return _outputs(ctx, step, planned.plan)
        except TensorwireError as error:
            if error.reason not in _SHORT_OF_MEMORY or not step.is_op:
                raise
        # A result whose size only the values tell may lack just the room that this call spends on
        # speed. So it runs once more, with the least scratch and no attachment.
        ctx.backend.synchronize()
        ctx.cleanup.close()
        ctx.attaches = False
        planned, growths = self._plan_again(step, room=0)
        for claim, nbytes, growth in zip(self._claims, claimed, growths, strict=True):
            claim.resize(nbytes + growth)
        return _outputs(ctx, step, planned.plan)

    def _plan_again(self, step: Step, room: int) -> tuple[Planned, list[int]]:
        """The new plan, and how much more it needs than the last."""
        names = [step.write.name] if step.write else []
        old = self._planner.planned.get(step)
        new = self._planner.plan_step(step, {n: self._transaction.state(n) for n in names}, room)
        self._planner.planned[step] = new
        return new, [need - (old.needs[i] if old else 0) for i, need in enumerate(new.needs)]

    def _hand_on(self, ctx: Context, step: Step, outputs: dict[str, Any]) -> dict[str, Result]:
        """Gives later steps their operands, and the caller what it wants."""
        on_device = step.is_op and ctx.backend.device_memory is not None
        for name, operand in step.passed_on.items():
            operand.shape = outputs[name].shape
            if on_device:
                operand.parts = [DevicePart(outputs[name], ctx.backend)]
            else:
                operand.hold(outputs[name])
        return {
            name: ctx.backend.to_host(value) if on_device else value
            for name, value in outputs.items()
            if step.is_wanted(name)
        }


def _outputs(ctx: Context, step: Step, plan: Plan) -> dict[str, Any]:
    ctx.threads = plan.threads_on(ctx.backend)
    outputs = dict(plan.run(ctx))
    # A view of an operand could outlive the snapshot, or be stored under two names.
    arrays = [each.host for each in step.operands if each.part.location is Location.HOST]
    for name, value in outputs.items():
        if isinstance(value, np.ndarray) and any(np.may_share_memory(value, a) for a in arrays):
            outputs[name] = value.copy()
    return outputs
