"""Runs a call's planned steps in order, on one thread, and stages its writes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorwire.errors import Reason, TensorwireError
from tensorwire_server.collection.answer import ANSWER
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import DevicePart, Location
from tensorwire_server.core.spec import Spec
from tensorwire_server.engine.exchange import Output, Result
from tensorwire_server.engine.planner import BACK_END, HOST, Planned, Planner
from tensorwire_server.engine.steps import Step
from tensorwire_server.ops import direct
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
        self._memory = planner.timeline()
        self._admitted = [claim.nbytes for claim in claims]
        # What the staged writes have taken out of the host's claim, into claims of their own.
        self._staged_bytes = 0

    def run(self, ctx: Context) -> dict[Output, Result]:
        """Gives what is wanted, on the host. All else stays on the back end until its last use."""
        results: dict[Output, Result] = {}
        as_planned = True
        for number, step in enumerate(self._steps):
            ctx.check()
            with step:
                if not as_planned or step not in self._planner.planned:
                    self._fit(ctx, step)
                outputs = self._run_step(ctx, step)
                wanted = self._hand_on(ctx, step, outputs)
            results.update((Output(number, name), value) for name, value in wanted.items())
            if step is not self._steps[-1]:
                planned = self._planner.planned[step]
                made = {n: Spec(outputs[n].shape, outputs[n].dtype) for n in planned.plan.outputs}
                as_planned &= all(made[n].shape == o.shape for n, o in planned.plan.outputs.items())
                self._memory.add(step, planned, made)
            del outputs
            for operand in step.last_uses:
                operand.release()
        return results

    def _fit(self, ctx: Context, step: Step) -> None:
        """Plans a step again, now that values have decided a length, and claims what it needs.

        What earlier steps claimed beyond the admitted bytes goes back, unless it is still in use.
        """
        staged = [self._staged_bytes, 0][: len(self._claims)]
        claim = self._claims[BACK_END]
        others = claim.budget.used - claim.nbytes - staged[BACK_END]
        room = claim.budget.limit - others - self._memory.held(BACK_END)
        needs = self._memory.during(step, self._plan_again(step, room))
        for claim, need, admitted, taken in zip(
            self._claims, needs, self._admitted, staged, strict=True
        ):
            claim.budget.check_possible(need)
            nbytes = max(need - taken, min(claim.nbytes, admitted - taken), 0)
            if not claim.try_resize(nbytes):
                _let_go_of_attachments(ctx)
                claim.resize(nbytes)

    def _run_step(self, ctx: Context, step: Step) -> dict[str, Any]:
        planned = self._planner.planned[step]
        for operand in planned.to_read:
            operand.hold(operand.part.read())
        if step.write:
            ctx.threads = planned.plan.threads_on(ctx.backend)
            claim = self._claims[HOST]
            before = claim.nbytes
            stored = self._transaction.stage(ctx, step.write, claim, self._memory.written)
            self._staged_bytes += before - claim.nbytes
            return {"stored": stored} if stored else {}
        claimed = [claim.nbytes for claim in self._claims]
        try:
            return _outputs(ctx, step, planned.plan)
        except TensorwireError as error:
            if error.reason not in _SHORT_OF_MEMORY or not step.is_op:
                raise
        # A result whose size only the values tell may lack just the room that this call spends on
        # speed. So it runs once more, with the least scratch and no attachment.
        _let_go_of_attachments(ctx)
        ctx.attaches = False
        least = self._plan_again(step, room=0)
        for budget, claim in enumerate(self._claims):
            claim.resize(claimed[budget] - planned.needs[budget] + least.needs[budget])
        return _outputs(ctx, step, least.plan)

    def _plan_again(self, step: Step, room: int) -> Planned:
        states = {step.write.name: self._transaction.state(step.write.name)} if step.write else {}
        planned = self._planner.plan_step(step, states, room, self._memory)
        self._planner.planned[step] = planned
        return planned

    def _hand_on(self, ctx: Context, step: Step, outputs: dict[str, Any]) -> dict[str, Result]:
        """Gives later steps their operands, and the caller what it wants."""
        on_device = self._planner.planned[step].on_gpu
        for name, operand in step.passed_on.items():
            operand.shape = outputs[name].shape
            if on_device:
                operand.parts = [DevicePart(outputs[name], ctx.backend)]
            else:
                operand.hold(outputs[name])
        wanted = {name: value for name, value in outputs.items() if step.is_wanted(name)}
        if on_device and ANSWER not in wanted:
            wanted |= direct.to_host(ctx.backend, wanted)
        return wanted


def _let_go_of_attachments(ctx: Context) -> None:
    """The budget can then take back those that this call has used."""
    ctx.backend.synchronize()
    ctx.cleanup.close()


def _outputs(ctx: Context, step: Step, plan: Plan) -> dict[str, Any]:
    ctx.threads = plan.threads_on(ctx.backend)
    outputs = dict(plan.run(ctx))
    # A view of an operand could outlive the snapshot, or be stored under two names.
    arrays = [each.host for each in step.operands if each.part.location is Location.HOST]
    for name, value in outputs.items():
        if isinstance(value, np.ndarray) and any(np.may_share_memory(value, a) for a in arrays):
            outputs[name] = value.copy()
    return outputs
