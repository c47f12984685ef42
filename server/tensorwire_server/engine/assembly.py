"""Builds everything below the gRPC layer from the settings."""

from dataclasses import dataclass

from threadpoolctl import threadpool_limits

from tensorwire_server.backends import machine
from tensorwire_server.backends.backend import Backend
from tensorwire_server.backends.memory import Budget
from tensorwire_server.engine import selection
from tensorwire_server.engine.admission import Admission
from tensorwire_server.engine.engine import Engine
from tensorwire_server.engine.storage import Storage
from tensorwire_server.settings import DEFAULT_MEMORY_SHARE, Settings
from tensorwire_server.store.folder import Folder
from tensorwire_server.store.store import Store


@dataclass(frozen=True)
class Parts:
    backend: Backend
    admission: Admission
    engine: Engine
    storage: Storage


def assemble(settings: Settings) -> Parts:
    """Call it on the event loop that will serve."""
    folder = Folder(settings.data_dir, settings.read_only) if settings.data_dir else None
    machine.tune_allocator()
    # Ops spread their matrix products over the server's threads, and BLAS's own would compete.
    threadpool_limits(1, "blas")
    backend = selection.select(settings.backend, settings.threads or machine.cpu_count())
    budgets = [Budget(settings.memory_limit or int(machine.memory_bytes() * DEFAULT_MEMORY_SHARE))]
    if backend.device_memory is not None:
        limit = settings.device_memory_limit or int(backend.device_memory * DEFAULT_MEMORY_SHARE)
        budgets.append(Budget(limit, "device memory"))
    admission = Admission(budgets, settings.max_queue)
    store = Store(budgets[0], budgets[-1], folder, settings.read_only, settings.max_tensors)
    return Parts(backend, admission, Engine(backend, admission, store), Storage(admission, store))
