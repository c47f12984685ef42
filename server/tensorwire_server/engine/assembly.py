"""Builds everything below the gRPC layer from the settings."""

import asyncio
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from threadpoolctl import threadpool_limits

from tensorwire_server.backends.cpu import machine
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Budget
from tensorwire_server.engine import selection
from tensorwire_server.engine.admission import Admission
from tensorwire_server.engine.engine import Engine
from tensorwire_server.settings import DEFAULT_MEMORY_SHARE, Settings, StartupError
from tensorwire_server.store.disk.files import Role
from tensorwire_server.store.disk.folder import Folder
from tensorwire_server.store.loading import Loader
from tensorwire_server.store.store import Cluster, Store


@dataclass(frozen=True)
class Assembly:
    backend: Backend
    admission: Admission
    engine: Engine
    # The event loop keeps a task only as long as something else refers to it.
    following: asyncio.Task[None] | None


def assemble(settings: Settings) -> Assembly:
    """Call it on the event loop that will serve."""
    cluster = _cluster(settings)
    folder = None
    if settings.follow and not (settings.read_only and settings.data_dir):
        raise StartupError("--follow needs --read-only and --data-dir")
    if settings.data_dir is not None and not settings.read_only:
        folder = Folder(settings.data_dir)
    threads = settings.threads or machine.cpu_count()
    with _never_collected():
        backend, budgets = _equip(
            settings.backend, threads, settings.memory_limit, settings.device_memory_limit
        )
    admission = Admission(budgets, settings.max_queue)
    store = Store(budgets, folder, cluster, settings.read_only, settings.max_tensors)
    following = None
    if settings.data_dir is not None:
        role = Role.FOLLOWER if settings.follow else Role.WRITER if folder else Role.READER
        loader = Loader(store, settings.data_dir, role)
        loader.load()
        following = asyncio.create_task(loader.follow()) if settings.follow else None
    return Assembly(backend, admission, Engine(backend, admission, store), following)


@contextmanager
def _never_collected() -> Iterator[None]:
    """A back end's libraries stay for good. Searching them for cycles would only pause calls."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _equip(
    name: str, threads: int, memory_limit: int | None, device_memory_limit: int | None
) -> tuple[Backend, list[Budget]]:
    """A back end, and the budgets of the host and of its device if it has one."""
    machine.tune_allocator()
    # Ops spread their matrix products over the server's threads, and BLAS's own would compete.
    threadpool_limits(1, "blas")
    backend = selection.select(name, threads)
    budgets = [Budget(memory_limit or int(machine.memory_bytes() * DEFAULT_MEMORY_SHARE))]
    if backend.device_memory is not None:
        limit = device_memory_limit or int(backend.device_memory * DEFAULT_MEMORY_SHARE)
        budgets.append(Budget(limit, "device memory"))
    return backend, budgets


def _equip_worker(threads: int, memory_limit: int | None) -> tuple[Backend, list[Budget]]:
    """Runs on a Dask worker, whose hardware need not be the server's."""
    name = os.environ.get("TENSORWIRE_BACKEND") or "auto"
    if name not in ("auto", *selection.CANDIDATES):
        raise StartupError(f"TENSORWIRE_BACKEND must name a back end, got {name!r}")
    return _equip(name, threads, memory_limit, None)


def _cluster(settings: Settings) -> Cluster | None:
    if settings.cluster is None:
        return None
    if settings.data_dir is None:
        raise StartupError("--cluster needs --data-dir, the folder that the workers read")
    try:
        from tensorwire_server.cluster.part import DaskCluster
    except ImportError as error:
        raise StartupError(f"--cluster needs the extra [dask] ({error})") from None
    return DaskCluster(settings.cluster, _equip_worker)
