"""The engine's view of one call's transport."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, Spec


@dataclass
class Timing:
    """Seconds spent waiting for memory or a worker, and then computing."""

    queued: float = 0.0
    computing: float = 0.0


class Exchange(Protocol):
    # The request's fields, and the operands among them: those sent, and those named.
    fields: dict[str, Any]
    sent: list[Operand]
    stored: list[Operand]
    timing: Timing

    def expect(self, outputs: Mapping[str, Spec]) -> None:
        """Refuses outputs that the reply could not carry."""

    async def receive(self) -> None:
        """Gives each sent operand its values."""

    async def send(self, outputs: Mapping[str, Array]) -> None: ...


class Stream(Exchange, Protocol):
    """A streamed call, through which a tensor can pass without ever being whole in memory."""

    def receive_pieces(self) -> AsyncIterator[bytes | memoryview]:
        """In place of `receive`: the little-endian bytes of the sent operand, if there is one."""

    async def send_blocks(self, name: str, spec: Spec, blocks: AsyncIterator[Array]) -> None:
        """In place of `send`: one output, as its rows in order."""


def wire_bytes(payload: int) -> int:
    """The copies of a payload that are in flight: two of a message, or a stream's few chunks."""
    return 2 * min(payload, 4 << 20)
