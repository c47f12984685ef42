"""Plans a call's steps from specs alone, and finds the memory that they hold."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorwire.call import ALL, Arguments, Call, Input, Output
from tensorwire.casting import check_addressable
from tensorwire.errors import InvalidArgumentError, TensorwireError
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import Location
from tensorwire_server.core.spec import Spec
from tensorwire_server.ops import registry
from tensorwire_server.ops.plan import Plan, Workspace
from tensorwire_server.store.writes import WRITE_CLASSES, Write

# Lists of bytes have an entry for each budget: the host's, and then the device's if there is one.
HOST, BACK_END = 0, -1


@dataclass(eq=False)
class LinkedStep:
    """A step, with the slots of `Context.values` that it takes and gives."""

    op: str
    arguments: Arguments
    # Its place in a pipeline. Any other call is one step to its caller, whatever it expands to.
    number: int | None
    takes: dict[Input | Output, int] = field(default_factory=dict)
    gives: dict[str, int] = field(default_factory=dict)
    wanted: set[str] = field(default_factory=set)
    # The slots that no later step takes, and those of them whose array a write may keep.
    last_uses: list[int] = field(default_factory=list)
    expendable: set[int] = field(default_factory=set)
    # The outputs that only the next step takes, and on the host. They leave a GPU with the results.
    for_host: set[str] = field(default_factory=set)

    def is_wanted(self, output: str) -> bool:
        return ALL in self.wanted or output in self.wanted


@dataclass(eq=False)
class PlannedStep:
    plan: Plan
    write: Write | None
    operands: list[Operand]
    # Stored operands that are not in memory, and that it needs there whole.
    to_read: list[Operand]
    # Its own bytes, beside its workspace and the values that it finds in memory.
    needs: list[int]
    backend: Backend
    # The operands that earlier steps give, whose shapes may turn out otherwise.
    passed: list[Operand]
    on_gpu: bool

    @functools.cached_property
    def most(self) -> Workspace:
        if self.plan.on_host:
            return Workspace(self.plan.scratch, 1, 1)
        return next(self.plan.workspaces(self.backend))

    @functools.cached_property
    def _workspaces(self) -> list[Workspace]:
        return [self.most] if self.plan.on_host else list(self.plan.workspaces(self.backend))

    @functools.cached_property
    def attachment_bytes(self) -> int:
        estimate = self.plan.attachment_bytes
        return estimate(self.backend) if estimate else 0

    def grant(self, free: float) -> Workspace:
        """The largest workspace in ``free`` bytes: beside its attachment, if any fits there."""
        if self.most.nbytes + self.attachment_bytes <= free:
            return self.most
        least = self._workspaces[-1]
        if least.nbytes + self.attachment_bytes <= free:
            free -= self.attachment_bytes
        return next((each for each in self._workspaces if each.nbytes <= free), least)

    def holds_for(self, operand: Operand, value: Spec) -> bool:
        return value.shape == operand.shape or value.size in self.plan.tolerates.get(operand, ())


def name_step(error: TensorwireError, number: int | None, op: str) -> None:
    """Puts a pipeline's step in front of an error."""
    if number is not None:
        error.args = (f"step {number} ({op}): {error}",)


def references(arguments: Arguments) -> Iterator[Input | Output]:
    for _, value in arguments:
        if isinstance(value, Arguments):
            yield from references(value)
        elif isinstance(value, Input | Output):
            yield value


def link(call: Call, owned: Collection[int]) -> list[LinkedStep]:
    """The inputs have the first slots. ``owned`` are those whose arrays the store may keep."""
    numbered = call.name == "pipeline"
    steps = [LinkedStep(*step, i if numbered else None) for i, step in enumerate(call.steps)]
    for output in call.wanted:
        steps[output.step].wanted.add(output.name)
    slots, keepable = len(call.inputs), set(owned)
    for step in steps:
        for reference in references(step.arguments):
            if isinstance(reference, Input):
                step.takes[reference] = reference.number
                continue
            giver = steps[reference.step]
            if reference.name not in giver.gives:
                giver.gives[reference.name], slots = slots, slots + 1
                if not giver.is_wanted(reference.name):
                    keepable.add(giver.gives[reference.name])
            step.takes[reference] = giver.gives[reference.name]
    last_users = {slot: step for step in steps for slot in step.takes.values()}
    for slot, user in last_users.items():
        user.last_uses.append(slot)
    for step in steps:
        if step.op in WRITE_CLASSES:
            step.expendable = keepable.intersection(step.last_uses)
            keepable.difference_update(step.takes.values())
    return steps


def plan_step(step: LinkedStep, operands: Mapping[int, Operand], backend: Backend) -> PlannedStep:
    """``operands`` are by slot. A write's plan does nothing: the transaction stages it."""
    own = {slot: operands[slot] for slot in step.takes.values()}
    own |= {slot: dataclasses.replace(own[slot], expendable=True) for slot in step.expendable}

    def as_fields(arguments: Arguments) -> dict[str, Any]:
        return {name: as_field(value) for name, value in arguments}

    def as_field(value: Any) -> Any:
        if isinstance(value, Arguments):
            return as_fields(value)
        return own[step.takes[value]] if isinstance(value, Input | Output) else value

    write = None
    if step.op in WRITE_CLASSES:
        write = registry.call(WRITE_CLASSES[step.op], as_fields(step.arguments))
        plan = Plan({}, lambda ctx: {}, reads_in_parts=write.source, on_host=True)
    else:
        plan = registry.plan(step.op, as_fields(step.arguments))
    if step.number is not None:
        _check_outputs(step, plan)

    tensors = own.values()
    on_disk = [o for o in tensors if o.location in (Location.FILE, Location.CLUSTER)]
    to_read = [operand for operand in on_disk if operand is not plan.reads_in_parts]
    made = nbytes(to_read) + (0 if plan.streams else plan.output_bytes)
    if backend.device_memory is None:
        needs = [made]
    elif plan.on_host:
        needs = [made + nbytes([o for o in tensors if o.location is Location.DEVICE]), 0]
    else:
        uploaded = [o for o in tensors if o.stored is None and o.location is Location.HOST]
        needs = [made, made + nbytes(uploaded)]
    passed = [own[slot] for taken, slot in step.takes.items() if isinstance(taken, Output)]
    on_gpu = not plan.on_host and backend.device_memory is not None
    return PlannedStep(plan, write, list(tensors), to_read, needs, backend, passed, on_gpu)


def unplanned_write(step: LinkedStep) -> Write:
    """Its name and its conditions, for a write whose operands have no shapes yet."""
    return registry.call(WRITE_CLASSES[step.op], dict(step.arguments))


def _check_outputs(step: LinkedStep, plan: Plan) -> None:
    gives_description = step.op == "stat" or (step.op in WRITE_CLASSES and step.op != "delete")
    asked = step.wanted - ({ALL, "stored"} if gives_description else {ALL})
    for name in (asked | step.gives.keys()) - plan.outputs.keys():
        names = ", ".join(plan.outputs) or "none"
        raise InvalidArgumentError(f"{name!r:.100} must be one of the tensors it gives: {names}")


def plan_steps(
    steps: Sequence[LinkedStep], inputs: Sequence[Operand], backend: Backend
) -> Iterator[tuple[PlannedStep | None, bool]]:
    """Each step's plan, and whether its operands' shapes are exact.

    Where values decide a length, later steps are planned with a bound on it. If that does not
    suit one, it and those that depend on it have no plan until they run.
    """
    operands, bounded = dict(enumerate(inputs)), set[int]()
    for step in steps:
        planned, exact = None, bounded.isdisjoint(step.takes.values())
        try:
            if all(slot in operands for slot in step.takes.values()):
                planned = plan_step(step, operands, backend)
        except TensorwireError as error:
            if exact or not isinstance(error, InvalidArgumentError):
                name_step(error, step.number, step.op)
                raise
        for name, slot in step.gives.items():
            if planned is None or not exact or name in planned.plan.bounded:
                bounded.add(slot)
            if planned is not None:
                spec = planned.plan.outputs[name]
                location = Location.DEVICE if planned.on_gpu else Location.HOST
                operands[slot] = Operand(spec.shape, spec.dtype, slot, location)
        yield planned, exact


def check_outputs_addressable(step: LinkedStep, planned: PlannedStep) -> None:
    try:
        for name, spec in planned.plan.outputs.items():
            check_addressable(name, spec.shape)
    except TensorwireError as error:
        name_step(error, step.number, step.op)
        raise


def nbytes(specs: Collection[Spec]) -> int:
    return sum([spec.nbytes for spec in specs])
