"""Chooses the back end: the fastest that agrees with NumPy on a few small calls."""

import importlib.util
import itertools
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tensorwire.arguments import Fields
from tensorwire.call import Call
from tensorwire_server.backends.cpu.deferred import DeferredNumba
from tensorwire_server.backends.cuda.backend import CudaBackend
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.context import Context
from tensorwire_server.core.dtypes import TYPES
from tensorwire_server.core.indices import check_range
from tensorwire_server.core.spec import Array
from tensorwire_server.engine.engine import Engine
from tensorwire_server.ops import cuda_kernels, registry, sized_calls
from tensorwire_server.settings import StartupError
from tensorwire_server.store import rows

log = logging.getLogger(__name__)

DEVICE_FILES = Path("/dev")
# How CUDA fails on a machine that has no GPU.
NO_GPU = ("ModuleNotFoundError", "cudaErrorNoDevice", "cudaErrorInsufficientDriver")


def _cuda(threads: int) -> Backend:
    from tensorwire_server.backends.cuda.cupy_backend import CupyBackend

    return CupyBackend(threads)


# Fastest first, each with what it takes.
CANDIDATES: dict[str, tuple[Callable[[int], Backend], str]] = {
    "cuda": (_cuda, "an NVIDIA GPU and the extra [cuda12] or [cuda13]"),
    "numba": (lambda threads: Backend("numba", threads), "the extra [cpu]"),
    "numpy": (lambda threads: Backend("numpy", threads), "a working NumPy"),
}


def select(name: str, threads: int, defer: bool = False) -> Backend:
    """The back end ``name``, or for "auto" the first that works.

    With ``defer``, "auto" finds out whether Numba does only when a kernel is first needed.
    """
    *faster, last = CANDIDATES if name == "auto" else [name]
    backend: Backend | None = None
    gpu_failure = ""
    for candidate in faster:
        if defer and candidate == "numba" and importlib.util.find_spec("numba"):
            backend = DeferredNumba(threads, _numba_works)
            break
        try:
            backend = _start(candidate, threads)
            break
        except StartupError as problem:
            if candidate == "cuda" and _has_gpu(str(problem)):
                gpu_failure = str(problem)
                log.warning("there is a GPU, but the server will use the CPU: %s", problem)
            else:
                log.info("%s", problem)
    backend = backend or _start(last, threads)
    backend.gpu_failure = gpu_failure
    return backend


def _numba_works() -> bool:
    try:
        _start("numba", 1)
    except StartupError as problem:
        log.warning("using the numpy back end, as %s", problem)
        return False
    return True


def _has_gpu(failure: str) -> bool:
    """A missing package or driver library can hide a GPU from CUDA, but not its device file."""
    return any(DEVICE_FILES.glob("nvidia[0-9]*")) or not any(sign in failure for sign in NO_GPU)


def _start(name: str, threads: int) -> Backend:
    make, needs = CANDIDATES[name]
    try:
        backend = make(threads)
        _self_check(backend)
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise StartupError(
            f"the {name} back end does not work ({cause}); it needs {needs}"
        ) from None
    return backend


def _self_check(backend: Backend) -> None:
    """One compiled kernel and one matrix product, since cuBLAS loads only when it is first used."""
    x, y = np.sin(np.arange(2 * 33 * 70, dtype=np.float32)).reshape(2, 33, 70)
    checks: dict[str, tuple[Fields, str, Array]] = {
        "cos_sim": (
            {"x": x, "y": y},
            "similarity",
            (x * y).sum(1) / np.sqrt((x * x).sum(1) * (y * y).sum(1)),
        ),
        "matmul": ({"x": x, "y": y, "transpose_y": True}, "result", x @ y.T),
    }
    engine = Engine(backend)
    for op, (fields, output, expected) in checks.items():
        if not np.allclose(engine.run(Call.of(op, fields))[0][output], expected, 1e-5, 1e-4):
            raise ArithmeticError(f"{op} disagrees with NumPy")


def warm(backend: Backend, stopping: Callable[[], bool]) -> None:
    """Compiles every kernel, or loads it from the cache."""
    engine, calls = Engine(backend), registry.examples()
    if isinstance(backend, CudaBackend):
        # Some of its kernels serve only calls that are too large to be examples.
        for variant in cuda_kernels.variants():
            if stopping():
                return
            backend.compile(variant)
        _warm_conversions(backend)
        # CuPy has kernels of its own for large arrays, and cuBLAS loads its kernels by size too.
        calls = itertools.chain(calls, sized_calls.calls())
    for op, fields in calls:
        if stopping():
            return
        engine.run(Call.of(op, fields))
    rows.warm(Context(backend, 1))


def _warm_conversions(backend: CudaBackend) -> None:
    """CuPy compiles a copy for each pair of types, and an update of chosen rows for each type."""
    with backend.running():
        chosen = backend.to_device(np.arange(2))
        check_range("indices", chosen, 2)  # As for those that an earlier step leaves on the device.
        for dtype in TYPES:
            array = backend.to_device(np.ones((2, 2), dtype))
            array[chosen] = array.copy()
            for target in (np.float32, np.float64, np.int64):
                array.astype(target)
