"""The engine's view of one call's transport."""

from collections.abc import AsyncIterator, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from tensorwire.results import StoredTensor
from tensorwire_server.collection.answer import Answer
from tensorwire_server.core.caller import Caller
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.engine.steps import Step


@dataclass
class Timing:
    """Seconds spent waiting for memory or a worker, and then computing."""

    queued: float = 0.0
    computing: float = 0.0


class Output(NamedTuple):
    """One output of one step."""

    step: int
    name: str


@dataclass(eq=False)
class Blocks(Spec):
    """A result that is read a block of rows at a time while it is sent."""

    blocks: AsyncIterator[Array]


Result: TypeAlias = Array | Blocks | StoredTensor | Answer


class Exchange(Protocol):
    # For errors and metrics: the op, or "pipeline".
    name: str
    caller: Caller
    steps: list[Step]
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
