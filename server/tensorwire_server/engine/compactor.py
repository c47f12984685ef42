"""Reclaims the space of a collection's dead rows, by calls that the server makes itself."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping

from tensorwire.errors import NotFoundError, TensorwireError
from tensorwire_server.core.caller import Caller
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.engine import collection_steps
from tensorwire_server.engine.exchange import Exchange, Output, Result, Timing
from tensorwire_server.engine.steps import Step
from tensorwire_server.store.store import Store

log = logging.getLogger(__name__)

# After a failure, such as a full disk, it waits this long, and twice that after the next.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 300.0


class _Errand:
    """An `Exchange` with nobody at the other end."""

    def __init__(self, step: Step) -> None:
        self.name, self.steps, self.timing, self.caller = step.op, [step], Timing(), Caller()
        self.sent: list[Operand] = []
        self.is_contended: Callable[[], bool] = bool

    def expect(self, outputs: Collection[Spec | Array]) -> None:
        """There is no reply to fit."""

    async def receive(self) -> None:
        """Nothing is sent."""

    async def receive_pieces(self) -> AsyncIterator[bytes | memoryview]:
        for operand in self.sent:
            yield operand.host.tobytes()

    async def send(self, results: Mapping[Output, Result]) -> None:
        """Nothing is wanted."""


class Compactor:
    """Reads go on during a compaction. Writes to that collection wait for it."""

    def __init__(self, store: Store, call: Callable[[Exchange], Awaitable[None]]) -> None:
        self._store, self._call = store, call
        self._running: dict[str, asyncio.Task[None]] = {}

    def consider(self, name: str) -> None:
        """After a write to the collection."""
        if name not in self._running and (step := self._step(name)):
            self._running[name] = asyncio.create_task(self._compact(name, step))

    def _step(self, name: str) -> Step | None:
        from tensorwire_server.collection.compaction import is_fragmented, is_stale

        try:
            state = collection_steps.state(name, self._store)
        except TensorwireError:  # It is gone, or damaged.
            return None
        if not ((stale := is_stale(state, self._store.free_bytes)) or is_fragmented(state)):
            return None
        drops_dead = stale and state.ledger.count < state.ledger.slots
        return Step("compact", collection=name, fields={"drops_dead": drops_dead})

    async def _compact(self, name: str, step: Step | None) -> None:
        pause = FIRST_PAUSE_SECONDS
        try:
            while step is not None:
                start = time.perf_counter()
                try:
                    await self._call(_Errand(step))
                except NotFoundError:
                    pass
                except Exception as error:
                    expected = isinstance(error, TensorwireError)
                    log.warning("cannot compact %r yet: %s", name, error, exc_info=not expected)
                else:
                    log.debug("compacted %r in %.3f s", name, time.perf_counter() - start)
                    step = self._step(name)
                    continue
                await asyncio.sleep(pause)
                pause, step = min(2 * pause, LONGEST_PAUSE_SECONDS), self._step(name)
        finally:
            del self._running[name]
