"""Builds an engine from the settings."""

import gc
import os
from contextlib import ExitStack, closing

from tensorwire_server.backends.cpu import compiling, machine
from tensorwire_server.collection.names import LOG
from tensorwire_server.core.budget import Budget, Claim
from tensorwire_server.core.parts import Part
from tensorwire_server.engine import selection
from tensorwire_server.engine.engine import Engine
from tensorwire_server.settings import DEFAULT_MEMORY_SHARE, EngineSettings, StartupError
from tensorwire_server.store.disk.files import Role
from tensorwire_server.store.disk.folder import Folder
from tensorwire_server.store.following import Follower
from tensorwire_server.store.loading import Loader
from tensorwire_server.store.store import Cluster, Store
from tensorwire_server.store.version import Index, Indexer, Version


def assemble(settings: EngineSettings, memory_share: float = DEFAULT_MEMORY_SHARE) -> Engine:
    """It leaves the process's own settings alone. Closing the engine undoes all that it does."""
    if settings.follow and not (settings.read_only and settings.data_dir):
        raise StartupError("--follow needs --read-only and --data-dir")
    with ExitStack() as opened:
        cluster, folder = _cluster(settings, opened), None
        if settings.data_dir is not None and not settings.read_only:
            folder = Folder(settings.data_dir)
            opened.callback(folder.close)
        threads = settings.threads or machine.cpu_count()
        backend = selection.select(settings.backend, threads, defer=not settings.warm)
        opened.callback(backend.close)
        budgets = [Budget(settings.memory_limit or int(machine.memory_bytes() * memory_share))]
        if backend.device_memory is not None:
            limit = settings.device_memory_limit or int(backend.device_memory * memory_share)
            budgets.append(Budget(limit, "device memory", beside=budgets[0]))
        store = Store(
            budgets,
            folder,
            cluster,
            settings.read_only,
            settings.max_tensors,
            Indexer(LOG, _read_ledger),
        )
        opened.callback(store.close)
        if settings.data_dir is not None:
            role = Role.FOLLOWER if settings.follow else Role.WRITER if folder else Role.READER
            loader = Loader(store, settings.data_dir, role)
            follower = Follower(loader, settings.max_lag) if settings.follow else None
            loader.load()
            if follower:
                store.follower = follower
                follower.start()
                opened.callback(follower.close)
        return Engine(backend, store, settings.max_queue, opened.pop_all(), settings.purge_after)


def assemble_in_own_process(settings: EngineSettings) -> Engine:
    """`assemble`, for a process that does nothing else, and so is tuned for the engine."""
    from threadpoolctl import threadpool_limits  # Importing it changes the environment.

    machine.tune_allocator(settings.memory_limit)
    compiling.owns_process = True
    # Arrow's own allocator would keep what it frees, outside the budget.
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"
    # Any other value could make cuBLAS round the factors of a product.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    # Ops spread their matrix products over the engine's threads, and BLAS's own would compete.
    threadpool_limits(1, "blas")
    # A back end's libraries stay for good. Searching them for cycles would only pause calls.
    gc.disable()
    try:
        return assemble(settings)
    finally:
        gc.freeze()
        gc.enable()


def _read_ledger(name: str, log: Part, earlier: Version | None, claim: Claim) -> Index:
    from tensorwire_server.collection.loading import read_ledger  # Arrow is slow to import.

    return read_ledger(name, log, earlier, claim)


def _start_worker_engine(threads: int, memory_limit: int | None) -> Engine:
    """Runs on a Dask worker, whose hardware need not be the server's."""
    name = os.environ.get("TENSORWIRE_BACKEND") or "auto"
    if name not in ("auto", *selection.CANDIDATES):
        raise StartupError(f"TENSORWIRE_BACKEND must name a back end, got {name!r}")
    settings = EngineSettings(backend=name, threads=threads, memory_limit=memory_limit)
    return assemble_in_own_process(settings)


def _cluster(settings: EngineSettings, opened: ExitStack) -> Cluster | None:
    if settings.cluster is None:
        return None
    if settings.data_dir is None:
        raise StartupError("--cluster needs --data-dir, the folder that the workers read")
    try:
        from tensorwire_server.cluster.part import DaskCluster
    except ImportError as error:
        raise StartupError(f"--cluster needs the extra [dask] ({error})") from None
    return opened.enter_context(closing(DaskCluster(settings.cluster, _start_worker_engine)))
