"""The steps of a call, and how they hand values to each other."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any

from tensorwire.errors import InvalidArgumentError, TensorwireError
from tensorwire_server.core.operand import Operand
from tensorwire_server.store.writes import WRITES, Write

READS = ("get", "stat")
# Among the outputs that the caller wants of a step, this stands for all.
ALL = ""


@dataclass(eq=False)
class Step:
    """An op, a read or a write. As a context manager, it puts its name in front of errors."""

    op: str
    # Its place in a pipeline. Any other call is one step, which has none.
    number: int | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    # The tensors among the fields, at any depth.
    operands: list[Operand] = field(default_factory=list)
    # By name: the outputs that the caller wants, and those that later steps take.
    wanted: set[str] = field(default_factory=set)
    passed_on: dict[str, Operand] = field(default_factory=dict)
    # For a call on a collection, its name.
    collection: str | None = None
    # `link` sets the rest.
    write: Write | None = None
    # The operands that no later step takes.
    last_uses: list[Operand] = field(default_factory=list)

    @property
    def is_op(self) -> bool:
        return self.op not in WRITES and self.op not in READS

    def is_wanted(self, output: str) -> bool:
        return ALL in self.wanted or output in self.wanted

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if isinstance(error, TensorwireError) and self.number is not None:
            error.args = (f"step {self.number} ({self.op}): {error}",)


def link(steps: Sequence[Step]) -> None:
    """Makes the writes, gives the reads their tensor, and finds each operand's last use."""
    for step in steps:
        if step.op in WRITES:
            with step:
                step.write = step.write or _write(step)
        elif step.op in READS:
            step.fields["tensor"] = Operand.named(step.fields.pop("name", ""))
            step.operands.append(step.fields["tensor"])
    last_steps = {operand: step for step in steps for operand in step.operands}
    for operand, step in last_steps.items():
        step.last_uses.append(operand)

    # A write may keep a value, rather than copy it, if nothing else will use that.
    spoken_for = {o for step in steps for name, o in step.passed_on.items() if step.is_wanted(name)}
    for step in steps:
        if step.write:
            for operand in step.last_uses:
                operand.expendable = operand.stored is None and operand not in spoken_for
            spoken_for.update(step.operands)


def _write(step: Step) -> Write:
    for each in dataclasses.fields(WRITES[step.op]):
        if each.default is dataclasses.MISSING and each.name not in step.fields:
            raise InvalidArgumentError(f"{each.name} is required")
    return WRITES[step.op](**step.fields)
