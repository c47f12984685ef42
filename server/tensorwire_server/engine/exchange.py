"""The engine's view of one call: its steps, and its transport."""

from collections.abc import AsyncIterator, Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from tensorwire.results import StoredTensor
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, Spec


@dataclass
class Timing:
    """Seconds spent waiting for memory or a worker, and then computing."""

    queued: float = 0.0
    computing: float = 0.0


@dataclass(eq=False)
class Step:
    """An op, a read or a write. A lone RPC is a call of one step."""

    op: str
    fields: dict[str, Any] = field(default_factory=dict)
    # The tensors among the fields, at any depth.
    operands: list[Operand] = field(default_factory=list)
    # Those of its outputs that later steps take, by name.
    passed_on: dict[str, Operand] = field(default_factory=dict)


class Output(NamedTuple):
    """One output of one step. Among those that are wanted, an empty name stands for all."""

    step: int
    name: str


@dataclass(eq=False)
class Blocks(Spec):
    """A result that is read a block of rows at a time while it is sent."""

    blocks: AsyncIterator[Array]


Result: TypeAlias = Array | Blocks | StoredTensor


class Exchange(Protocol):
    # For errors and metrics: the op, or "pipeline".
    name: str
    steps: list[Step]
    wanted: set[Output]
    # The operands whose values the client sends.
    sent: list[Operand]
    timing: Timing
    # Whether other calls wait for memory, so that a slow transfer would hold them up.
    is_contended: Callable[[], bool]

    def expect(self, outputs: Collection[Spec | Array]) -> None:
        """Refuses outputs that the reply could not carry."""

    async def receive(self) -> None:
        """Gives each sent operand its values."""

    def receive_pieces(self) -> AsyncIterator[bytes | memoryview]:
        """In place of `receive`: the little-endian bytes of the one sent operand."""

    async def send(self, results: Mapping[Output, Result]) -> None: ...


def wire_bytes(payload: int) -> int:
    """The copies of a payload that are in flight: two of a message, or a stream's few chunks."""
    return 2 * min(payload, 4 << 20)
