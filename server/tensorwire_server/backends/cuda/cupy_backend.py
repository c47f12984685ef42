"""The ``cuda`` back end on a real GPU. No other module imports CuPy."""

import itertools
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import cupy
import numpy as np
from cupy.cuda import cublas, runtime

from tensorwire.errors import ResourceExhaustedError
from tensorwire_server.backends.cpu import compiling
from tensorwire_server.backends.cuda.backend import CudaBackend, leading_dimension
from tensorwire_server.backends.cuda.kernel import COMPILE_OPTIONS, Dim3, Variant
from tensorwire_server.core.backend import BackendBrokenError
from tensorwire_server.core.guard import CountedGuard
from tensorwire_server.core.spec import Array
from tensorwire_server.core.threads import Threads

log = logging.getLogger(__name__)

# One pinned buffer: large enough to hide a transfer's fixed cost, small enough to start it soon.
STAGE_BYTES = 8 << 20
# One core cannot copy as fast as the bus, so threads fill a buffer in pieces of this size.
COPY_PIECE_BYTES = 2 << 20
# Up to here, the driver's own staging of an upload takes fewer calls than ours.
UNSTAGED_BYTES = 64 << 10
# The host runs at most twice this many launches ahead, so a cancelled call leaves little queued.
LAUNCHES_AHEAD = 8


def _settings() -> tuple[Any, ...]:
    core = cupy._core
    accelerators = core.get_reduction_accelerators(), core.get_routine_accelerators()
    return core.get_compute_type(np.float32), *map(list, accelerators)


def _apply(settings: tuple[Any, ...]) -> None:
    cupy._core.set_compute_type(np.float32, settings[0])
    cupy._core.set_reduction_accelerators(settings[1])
    cupy._core.set_routine_accelerators(settings[2])


# These are the whole process's, so they are held only while a call computes. Products are in full
# float32 whatever CUPY_TF32 says, as TF32 keeps 10 bits of each factor. And with CUB, a reduction
# compiles a new kernel for seconds whenever its size enters a new range, which no warming can
# foresee. Large reductions are kernels of our own.
_SETTINGS = CountedGuard(
    _settings, _apply, (cupy._core._routines_linalg.COMPUTE_TYPE_DEFAULT, [], [])
)


def _keep_in_pool(nbytes: int) -> None:
    pool = runtime.deviceGetMemPool(0)
    runtime.memPoolSetAttribute(pool, runtime.cudaMemPoolAttrReleaseThreshold, nbytes)


# The driver's pool keeps nothing that is freed, unless it is told to.
_KEEPING_FREED_MEMORY = CountedGuard(lambda: 0, _keep_in_pool, 2**64 - 1)


class _Stage:
    """A pinned buffer, and the end of the last transfer that used it."""

    def __init__(self) -> None:
        memory = cupy.cuda.alloc_pinned_memory(STAGE_BYTES)
        self.bytes = np.frombuffer(memory, np.uint8, STAGE_BYTES)
        self.done = cupy.cuda.Event(disable_timing=True)


class _Lane:
    """What one running call has to itself. Lanes are reused, since pinning memory is slow."""

    def __init__(self) -> None:
        self.compute = cupy.cuda.Stream()
        # The compute stream waits for each upload, so waiting for it is waiting for both.
        self.uploads = cupy.cuda.Stream()
        self.stages = itertools.cycle([_Stage(), _Stage()])
        self.allocated = cupy.cuda.Event(disable_timing=True)
        self.checkpoint = cupy.cuda.Event(disable_timing=True)
        self.launches = 0


class CupyBackend(CudaBackend):
    """The first visible GPU. The constructor raises if it cannot be used."""

    def __init__(self, threads: int) -> None:
        card = runtime.getDeviceProperties(0)
        free, _ = runtime.memGetInfo()
        super().__init__(cupy, card["name"].decode(), free, card["multiProcessorCount"])
        self._held = ExitStack()
        self._allocator = _one_pool_for_all_streams(self._held)
        self._copiers = Threads(threads)
        self._idle: list[_Lane] = []
        self._local = threading.local()
        self._functions: dict[Variant, Any] = {}
        # NVRTC and cuBLAS load on first use, so only using them shows that they are there.
        with self.running():
            ones, product = cupy.ones((2, 2), np.float32), cupy.empty((2, 2), np.float32)
            self.multiply(ones, ones, product)
            self.to_host(product)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Gives the call a stream, and leaves none of its work in flight, however it ends."""
        if getattr(self._local, "lane", None) is not None:
            yield
            return
        with (
            _SETTINGS,
            cupy.cuda.using_allocator(self._allocator),
            _reporting_exhaustion(),
            self._borrowed_lane() as lane,
            lane.compute,
        ):
            yield

    def close(self) -> None:
        super().close()
        self._copiers.close()
        self._held.close()
        while self._idle:  # The pool lets go of memory when a stream is waited for.
            self._idle.pop().compute.synchronize()

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def compile(self, variant: Variant) -> Any:
        if variant not in self._functions:
            name, source = variant.expression, variant.kernel.source
            log.info("compiling the kernel %s of %s, unless it is cached", name, source.name)
            module = cupy.RawModule(
                code=source.text, options=COMPILE_OPTIONS, name_expressions=[name]
            )
            self._functions[variant] = module.get_function(name)
        return self._functions[variant]

    def launch(self, variant: Variant, grid: Dim3, block: Dim3, arguments: Sequence[Any]) -> None:
        self.compile(variant)(grid, block, tuple(arguments))
        lane = self._local.lane
        lane.launches += 1
        if lane.launches % LAUNCHES_AHEAD == 0:
            lane.checkpoint.synchronize()
            lane.checkpoint.record(lane.compute)

    def multiply(self, x: Any, y: Any, out: Any, add: bool = False) -> None:
        # cuBLAS is column-major, so it is asked for the transpose: y's times x's.
        (y_op, y_step), (x_op, x_step) = _layout(y), _layout(x)
        factors = np.array([1, add], out.dtype)
        alpha = factors.ctypes.data
        beta, step = alpha + out.itemsize, leading_dimension(out)
        handle = cupy.cuda.get_cublas_handle()
        shape = (handle, y_op, x_op, out.shape[-1], out.shape[-2], x.shape[-1], alpha)
        if out.ndim == 2 or len(out) == 1:
            gemm = cublas.sgemm if out.dtype == np.float32 else cublas.dgemm
            gemm(*shape, y.data.ptr, y_step, x.data.ptr, x_step, beta, out.data.ptr, step)
            return
        kind = runtime.CUDA_R_32F if out.dtype == np.float32 else runtime.CUDA_R_64F

        def stack(array: Any, step: int | None) -> tuple[Any, ...]:
            return array.data.ptr, kind, step, array.strides[0] // out.itemsize * (len(array) > 1)

        operands = (*stack(y, y_step), *stack(x, x_step), beta, *stack(out, step))
        cublas.gemmStridedBatchedEx(*shape, *operands, len(out), kind, cublas.CUBLAS_GEMM_DEFAULT)

    def to_device(self, array: Array) -> Any:
        host = np.asarray(array, order="C")
        with self.running():
            device = cupy.empty(host.shape, host.dtype)
            if host.nbytes > UNSTAGED_BYTES:
                self._upload(_bytes_of(host), device)
            elif host.size:
                device.set(host)
        return device

    def _upload(self, source: Array, device: Any) -> None:
        """Each piece travels while the next is copied into its pinned buffer."""
        lane = self._local.lane
        # Work that is still queued may be using the memory that `device` was given.
        lane.allocated.record(lane.compute)
        lane.uploads.wait_event(lane.allocated)
        for start in range(0, len(source), STAGE_BYTES):
            piece, stage = source[start : start + STAGE_BYTES], next(lane.stages)
            stage.done.synchronize()
            self._copy(piece, stage.bytes[: len(piece)])
            target = device.data + start
            target.copy_from_host_async(stage.bytes.ctypes.data, len(piece), lane.uploads)
            stage.done.record(lane.uploads)
            lane.compute.wait_event(stage.done)

    def to_host(self, array: Any) -> Array:
        return self.all_to_host([array])[0]

    def all_to_host(self, arrays: Sequence[Any]) -> list[Array]:
        hosts = [np.empty(array.shape, array.dtype) for array in arrays]
        with self.running():
            pairs = [
                (cupy.ascontiguousarray(array), _bytes_of(host))
                for array, host in zip(arrays, hosts, strict=True)
                if host.size
            ]
            if 0 < sum(host.nbytes for host in hosts) <= min(COPY_PIECE_BYTES, STAGE_BYTES):
                self._download_together(pairs)
            else:
                for device, target in pairs:
                    self._download(device, target)
        return hosts

    def _download_together(self, pairs: list[tuple[Any, Array]]) -> None:
        """Small arrays share one pinned buffer, and one wait."""
        lane = self._local.lane
        stage = next(lane.stages)
        starts = list(itertools.accumulate((len(target) for _, target in pairs), initial=0))
        address = stage.bytes.ctypes.data
        for (device, target), start in zip(pairs, starts, strict=False):
            device.data.copy_to_host_async(address + start, len(target), lane.compute)
        lane.compute.synchronize()
        for (_, target), start in zip(pairs, starts, strict=False):
            target[:] = stage.bytes[start : start + len(target)]

    def _download(self, device: Any, target: Array) -> None:
        """Each piece travels while the one before it is copied out of its pinned buffer."""
        lane = self._local.lane

        def request(start: int) -> _Stage:
            stage: _Stage = next(lane.stages)
            size = min(STAGE_BYTES, len(target) - start)
            source = device.data + start
            source.copy_to_host_async(stage.bytes.ctypes.data, size, lane.compute)
            stage.done.record(lane.compute)
            return stage

        following = request(0)
        for start in range(0, len(target), STAGE_BYTES):
            stage, piece = following, target[start : start + STAGE_BYTES]
            if start + STAGE_BYTES < len(target):
                following = request(start + STAGE_BYTES)
            stage.done.synchronize()
            self._copy(stage.bytes[: len(piece)], piece)

    def _copy(self, source: Array, target: Array) -> None:
        def copy_piece(number: int) -> None:
            piece = slice(number * COPY_PIECE_BYTES, (number + 1) * COPY_PIECE_BYTES)
            target[piece] = source[piece]

        self._copiers.map(copy_piece, -(-len(source) // COPY_PIECE_BYTES), self._copiers.count)

    @contextmanager
    def _borrowed_lane(self) -> Iterator[_Lane]:
        lane = None
        try:
            try:
                lane = self._idle.pop()
            except IndexError:
                lane = _Lane()
            self._local.lane = lane
            yield lane
        finally:
            self._local.lane = None
            # An error that outlives the call that met it has poisoned the whole context.
            try:
                (lane.compute if lane else cupy.cuda.Stream.null).synchronize()
            except runtime.CUDARuntimeError as error:
                raise BackendBrokenError(f"the GPU can run nothing more: {error}") from error
            if lane:
                self._idle.append(lane)


def _one_pool_for_all_streams(held: ExitStack) -> Any:
    """CuPy's own pool has a free list per stream, so memory that one call frees is lost to the
    next. The driver's pool has not."""
    if not runtime.deviceGetAttribute(runtime.cudaDevAttrMemoryPoolsSupported, 0):
        return cupy.cuda.get_allocator()
    held.enter_context(_KEEPING_FREED_MEMORY)
    if compiling.owns_process:
        cupy.cuda.set_allocator(cupy.cuda.malloc_async)
    return cupy.cuda.malloc_async


@contextmanager
def _reporting_exhaustion() -> Iterator[None]:
    try:
        yield
    except (cupy.cuda.memory.OutOfMemoryError, RuntimeError) as error:
        # The runtime, the driver and cuBLAS each have an error class, and a name for this.
        names = ("cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC")
        if isinstance(error, RuntimeError) and not str(error).startswith(names):
            raise
        raise ResourceExhaustedError(f"the GPU is out of memory: {error}") from error


def _layout(matrix: Array) -> tuple[int, int | None]:
    """cuBLAS's name for how a matrix lies, and its leading dimension."""
    if (step := leading_dimension(matrix)) is not None:
        return cublas.CUBLAS_OP_N, step
    return cublas.CUBLAS_OP_T, leading_dimension(matrix, transposed=True)


def _bytes_of(host: Array) -> Array:
    return host.reshape(-1).view(np.uint8)
