"""The engine: a library of blocking calls, which run on their caller's thread."""

import logging
import math
import sys
from collections.abc import Sequence
from contextlib import ExitStack

from tensorwire.call import Call, Result
from tensorwire.errors import (
    InternalError,
    ResourceExhaustedError,
    TensorwireError,
    UnavailableError,
)
from tensorwire_server.collection.compactor import Compactor
from tensorwire_server.core.backend import Backend, BackendBrokenError
from tensorwire_server.core.budget import Budget
from tensorwire_server.core.caller import ANYONE, Caller
from tensorwire_server.core.cancellation import Cancellation
from tensorwire_server.engine.admission import Admission
from tensorwire_server.engine.builder import Builder
from tensorwire_server.engine.execution import Execution, Resources
from tensorwire_server.engine.reads import Blocks
from tensorwire_server.engine.scheduler import Scheduler
from tensorwire_server.store.store import Store

log = logging.getLogger(__name__)


class Engine:
    """Any number of threads may call it. Without a store, it has an empty one with no limit."""

    def __init__(
        self,
        backend: Backend,
        store: Store | None = None,
        max_queue: int = 64,
        owned: ExitStack | None = None,
        purge_after: float = math.inf,
    ) -> None:
        """``owned`` is what to close along with it."""
        self.backend = backend
        self.store = store or Store(_unlimited(backend))
        self.admission = Admission(self.store.budgets, max_queue)
        scheduler = Scheduler(backend)
        self.compactor = compactor = Compactor(self.store, purge_after)
        self.builder = Builder(backend, self.store, scheduler)
        self._resources = Resources(
            backend, self.store, self.admission, scheduler, compactor, self.builder
        )
        self._owned = owned or ExitStack()
        self._owned.callback(scheduler.close)
        self._owned.callback(self.builder.close)
        self._owned.callback(compactor.close)
        self.store.with_room = compactor.with_room
        self.store.watchers += compactor.consider, self.builder.consider
        self._owned.callback(self.store.watchers.clear)
        for consider in self.store.watchers:
            consider(list(self.store.versions))

    def run(
        self, call: Call, cancellation: Cancellation | None = None, caller: Caller = ANYONE
    ) -> Result:
        """Makes a call whose inputs are all there. See `public_error` for what it raises."""
        cancellation = cancellation or Cancellation()
        execution = Execution(self._resources, call, caller, cancellation)
        try:
            execution.prepare()
            execution.reserve()
            result = execution.run()
            execution.commit()
            if call.name == "get" and isinstance(blocks := result[0]["tensor"], Blocks):
                # Like a download, it goes into the caller's memory, and not the budget's.
                result[0]["tensor"] = blocks.whole(cancellation.check)
            return result
        finally:
            execution.close()

    def begin(self, call: Call, cancellation: Cancellation, caller: Caller) -> Execution:
        """For a front that receives and sends between the phases of `run`."""
        return Execution(self._resources, call, caller, cancellation)

    def close(self) -> None:
        """Ends its threads, and gives back its memory and its data folder. No call may be open."""
        self._owned.close()


def public_error(name: str, cause: Exception) -> TensorwireError:
    """What the caller of ``name`` is told of an exception. Any but a refusal is also logged."""
    if isinstance(cause, TensorwireError):
        return type(cause)(f"{name}: {cause}", cause.reason)
    log.error("%s failed", name, exc_info=cause)
    if isinstance(cause, MemoryError):
        return ResourceExhaustedError(f"{name}: the machine is out of memory")
    if isinstance(cause, BackendBrokenError):
        return UnavailableError(f"{name}: the device has failed, and the server is stopping")
    return InternalError(f"{name}: internal error; the server's log has the details")


def _unlimited(backend: Backend) -> Sequence[Budget]:
    host = Budget(sys.maxsize)
    return [host] if backend.device_memory is None else [host, Budget(sys.maxsize, beside=host)]
