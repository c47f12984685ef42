"""What a client's method asks for, and what it gets back. A transport turns one into the other."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

# Among the outputs that the caller wants of a step, this name stands for all.
ALL = ""
# In one pipeline.
MAX_STEPS = 256
# The steps that change the store.
WRITES = frozenset(
    {"put", "append", "set_rows", "add_to_rows", "delete"}
    | {"create_collection", "delete_collection", "upsert_rows", "update_rows", "delete_rows"}
    | {"rename_collection", "compact_collection", "declare_fields", "drop_field"}
)


class Input(NamedTuple):
    """An argument that is one of the call's inputs."""

    number: int


class Output(NamedTuple):
    """One output of one step: an argument of a later step, or something that the caller wants."""

    step: int
    name: str


class Stored(NamedTuple):
    """An input that the store already holds."""

    name: str


class Arguments(tuple[tuple[str, Any], ...]):
    """Pairs of a name and a value, as in the op's request, less those that are unset.

    A value is an `Input`, an `Output`, nested `Arguments`, or a plain value of the type that the
    protocol gives it: a number, a boolean, text, an enum's lower-case word, or a tuple of those.
    """

    __slots__ = ()


class Step(NamedTuple):
    """An op, a read or a write."""

    op: str
    arguments: Arguments


@dataclass(slots=True)
class Call:
    """Steps, and the inputs that they take.

    The steps hold no data, so they can be hashed, and calls that differ only in their inputs'
    values share a plan.
    """

    # For errors and metrics: the op of a lone step, or "pipeline".
    name: str
    steps: tuple[Step, ...]
    # Arrays, `Stored` tensors, and a collection's rows and filters.
    inputs: list[Any]
    wanted: tuple[Output, ...] = (Output(0, ALL),)
    # Whether nobody else refers to the arrays, so that the store may keep one without a copy.
    owns_arrays: bool = False

    @property
    def writes(self) -> bool:
        return not WRITES.isdisjoint([step.op for step in self.steps])

    @property
    def label(self) -> str:
        """What the client's own errors begin with."""
        return "info" if self.name == "get_server_info" else self.name

    @classmethod
    def of(cls, op: str, fields: Mapping[str, Any]) -> Self:
        """A lone step. Fields that are not plain values or dictionaries become its inputs."""
        inputs: list[Any] = []
        return cls(op, (Step(op, as_arguments(fields, inputs)),), inputs)


def as_arguments(fields: Mapping[str, Any], inputs: list[Any]) -> Arguments:
    """Adds each field that is data to ``inputs``, and leaves out those that are None."""
    pairs = []
    for name, value in fields.items():
        if isinstance(value, dict):
            value = as_arguments(value, inputs)
        elif isinstance(value, float):
            value += 0.0  # Or -0.0, which equals 0.0, would share its plan and give other bits.
        elif value is None:
            continue
        elif isinstance(value, Stored) or not isinstance(value, (int, str, tuple)):
            inputs.append(value)
            value = Input(len(inputs) - 1)
        pairs.append((name, value))
    return Arguments(pairs)


# For each step, the outputs that were wanted, by their names in the op's response.
Result: TypeAlias = list[dict[str, Any]]
