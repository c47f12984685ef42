"""The ``cuda`` back end on a real GPU. No other module imports CuPy."""

import functools
import itertools
import logging
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np
from cupy.cuda import cublas, driver, runtime

from tensorwire.errors import FailedPreconditionError, ResourceExhaustedError
from tensorwire_server.backends.cpu import compiling
from tensorwire_server.backends.cuda.backend import (
    CudaBackend,
    as_operand,
    is_operand,
    leading_dimension,
)
from tensorwire_server.backends.cuda.kernel import COMPILE_OPTIONS, SLOT_BYTES, Dim3, Variant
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
# More than any kernel has.
MAX_PARAMETERS = 64
# Arrays up to this size reuse those of earlier calls, with no call to the driver. No budget counts
# what is kept for that, so it is given back once it passes the second size.
SMALL_BYTES, MAX_SMALL_POOL_BYTES = 1 << 20, 64 << 20
# DLPack's number for the stream whose address is 0.
DEFAULT_STREAM = 1

_NOTHING = nullcontext()
# The runtime, the driver and cuBLAS each have an error class, and a name for this.
_OUT_OF_MEMORY = ("cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC")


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
        self.address = self.bytes.ctypes.data
        self.done = cupy.cuda.Event(disable_timing=True)


class _Lane:
    """What one running call has to itself. Lanes are reused, since pinning memory is slow."""

    def __init__(self) -> None:
        # A call computes on the lane's own stream, unless its caller has one.
        self.compute = self.own = cupy.cuda.Stream()
        # The compute stream waits for each upload, so waiting for it is waiting for both.
        self.uploads = cupy.cuda.Stream()
        self.stages = itertools.cycle([_Stage(), _Stage()])
        self.allocated = cupy.cuda.Event(disable_timing=True)
        self.checkpoint = cupy.cuda.Event(disable_timing=True)
        self.launches = 0
        # A launch's arguments, and the address of each, from which the driver copies it at once.
        slots = np.zeros(MAX_PARAMETERS * SLOT_BYTES, np.uint8)
        self._addresses = np.arange(MAX_PARAMETERS) * SLOT_BYTES + slots.ctypes.data
        self.slots, self.parameters = slots.data, self._addresses.ctypes.data


class _Local(threading.local):
    lane: Any = None
    callers_stream: Any = None


class CupyBackend(CudaBackend):
    """The first visible GPU. The constructor raises if it cannot be used."""

    def __init__(self, threads: int) -> None:
        card = runtime.getDeviceProperties(0)
        with cupy.cuda.Device(0):
            free, _ = runtime.memGetInfo()
        super().__init__(cupy, card["name"].decode(), free, card["multiProcessorCount"])
        self._held = ExitStack()
        self._allocate_large = _one_pool_for_all_streams(self._held)
        self._small = cupy.cuda.MemoryPool(self._allocate_large)
        self._copiers = Threads(threads)
        self._idle: list[_Lane] = []
        self._local = _Local()
        self._functions: dict[Variant, Any] = {}
        # NVRTC and cuBLAS load on first use, so only using them shows that they are there.
        with self.running():
            ones, product = cupy.ones((2, 2), np.float32), cupy.empty((2, 2), np.float32)
            self.multiply(ones, ones, product)
            self.to_host(product)

    def running(self) -> AbstractContextManager[None]:
        """Gives the call a stream, and leaves none of its work in flight, however it ends."""
        return _NOTHING if self._local.lane else self._with_lane()

    def callers_stream(self, address: int | None) -> Any:
        stream = cupy.cuda.get_current_stream(0) if address is None else _stream_at(address)
        if stream.ptr and stream.is_capturing():
            raise FailedPreconditionError(
                "a call waits for its results, so it cannot be captured in a CUDA graph"
            )
        # That handle means another stream on each thread, and a call may change threads. The
        # default stream is ordered with all of them.
        return cupy.cuda.Stream.null if stream.ptr == runtime.streamPerThread else stream

    def adopt(self, array: Any, stream: Any) -> Any:
        if type(array) is not cupy.ndarray or stream is not cupy.cuda.get_current_stream(0):
            # The producer makes `stream` wait for the work that it has queued.
            with cupy.cuda.Device(0):
                array = cupy.from_dlpack(array.__dlpack__(stream=stream.ptr or DEFAULT_STREAM))
        if is_operand(array):
            return array
        with self._on_the_card(), _as_current(stream):
            copy = as_operand(array)
        # The copy is only queued. Until it has run, the producer must not reuse what it exported.
        weakref.finalize(copy, lambda kept: None, array)
        return copy

    @contextmanager
    def on_stream(self, stream: Any) -> Iterator[None]:
        try:
            self._local.callers_stream = stream
            yield
        finally:
            self._local.callers_stream = None

    def close(self) -> None:
        super().close()
        self._copiers.close()
        self._held.close()
        with cupy.cuda.Device(0):
            self._small.free_all_blocks()
        while self._idle:  # The pool lets go of memory when a stream is waited for.
            self._idle.pop().own.synchronize()

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def compile(self, variant: Variant) -> Any:
        if variant not in self._functions:
            name, source = variant.expression, variant.kernel.source
            log.info("compiling the kernel %s of %s, unless it is cached", name, source.name)
            with cupy.cuda.Device(0):
                module = cupy.RawModule(
                    code=source.text, options=COMPILE_OPTIONS, name_expressions=[name]
                )
                self._functions[variant] = module.get_function(name).kernel
        return self._functions[variant]

    def launch(self, variant: Variant, grid: Dim3, block: Dim3, arguments: Sequence[Any]) -> None:
        """CuPy's own launch makes an object of each argument, which takes several times as long."""
        function, lane = self._functions.get(variant) or self.compile(variant), self._local.lane
        packed = variant.pack(cupy.ndarray, arguments)
        lane.slots[: len(packed)] = packed
        driver.launchKernel(function.ptr, *grid, *block, 0, lane.compute.ptr, lane.parameters, 0)
        lane.launches += 1
        if lane.launches % LAUNCHES_AHEAD == 0:
            if lane.launches > LAUNCHES_AHEAD:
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
                stream = self._local.lane.compute
                device.data.copy_from_host_async(host.ctypes.data, host.nbytes, stream)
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
            target.copy_from_host_async(stage.address, len(piece), lane.uploads)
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
            if 0 < sum([host.nbytes for host in hosts]) <= min(COPY_PIECE_BYTES, STAGE_BYTES):
                self._download_together(pairs)
            else:
                for device, target in pairs:
                    self._download(device, target)
        return hosts

    def _download_together(self, pairs: list[tuple[Any, Array]]) -> None:
        """Small arrays share one pinned buffer, and one wait."""
        lane, start = self._local.lane, 0
        stage, arriving = next(lane.stages), []
        for device, target in pairs:
            device.data.copy_to_host_async(stage.address + start, len(target), lane.compute)
            arriving.append((target, stage.bytes[start : (start := start + len(target))]))
        lane.compute.synchronize()
        for target, staged in arriving:
            target[:] = staged

    def _download(self, device: Any, target: Array) -> None:
        """Each piece travels while the one before it is copied out of its pinned buffer."""
        lane = self._local.lane

        def request(start: int) -> _Stage:
            stage: _Stage = next(lane.stages)
            size = min(STAGE_BYTES, len(target) - start)
            source = device.data + start
            source.copy_to_host_async(stage.address, size, lane.compute)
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
    def _with_lane(self) -> Iterator[None]:
        local = self._local
        with _SETTINGS, self._on_the_card():
            try:
                try:
                    lane = self._idle.pop()
                except IndexError:
                    lane = _Lane()
                local.lane, lane.launches = lane, 0
                lane.compute = lane.own if local.callers_stream is None else local.callers_stream
                with _as_current(lane.compute):
                    yield
            finally:
                used, local.lane = local.lane, None
                # An error that outlives the call that met it has poisoned the whole context.
                try:
                    (used.compute if used else cupy.cuda.Stream.null).synchronize()
                except runtime.CUDARuntimeError as error:
                    raise BackendBrokenError(f"the GPU can run nothing more: {error}") from error
                if used:
                    self._idle.append(used)

    @contextmanager
    def _on_the_card(self) -> Iterator[None]:
        """With our device and our memory. The program's thread may have others."""
        theirs = runtime.getDevice()
        runtime.setDevice(0)  # This also gives a new thread the context, which a launch needs.
        try:
            with cupy.cuda.using_allocator(self._allocator()):
                yield
        except (cupy.cuda.memory.OutOfMemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not str(error).startswith(_OUT_OF_MEMORY):
                raise
            raise ResourceExhaustedError(f"the GPU is out of memory: {error}") from error
        finally:
            if theirs:
                runtime.setDevice(theirs)

    def _allocator(self) -> Any:
        if self._small.total_bytes() > MAX_SMALL_POOL_BYTES:
            self._small.free_all_blocks()
            return self._allocate_large
        return self._allocate

    def _allocate(self, nbytes: int) -> Any:
        return self._small.malloc(nbytes) if nbytes <= SMALL_BYTES else self._allocate_large(nbytes)


@contextmanager
def _as_current(stream: Any) -> Iterator[None]:
    """CuPy's own ``with stream`` forgets a stream that the program chose with ``use()``."""
    theirs = cupy.cuda.get_current_stream()
    try:
        stream.use()
        yield
    finally:
        theirs.use()


@functools.cache
def _stream_at(address: int) -> Any:
    """Kept, since an array is freed on its own stream only while that stream's object lives."""
    foreign = SimpleNamespace(__cuda_stream__=lambda: (0, address))
    return cupy.cuda.Stream.from_external(foreign) if address else cupy.cuda.Stream.null


def _one_pool_for_all_streams(held: ExitStack) -> Any:
    """CuPy's own pool has a free list per stream, so memory that one call frees is lost to the
    next. The driver's pool has not."""
    if not runtime.deviceGetAttribute(runtime.cudaDevAttrMemoryPoolsSupported, 0):
        return cupy.cuda.get_allocator()
    held.enter_context(_KEEPING_FREED_MEMORY)
    if compiling.owns_process:
        cupy.cuda.set_allocator(cupy.cuda.malloc_async)
    return cupy.cuda.malloc_async


def _layout(matrix: Array) -> tuple[int, int | None]:
    """cuBLAS's name for how a matrix lies, and its leading dimension."""
    if (step := leading_dimension(matrix)) is not None:
        return cublas.CUBLAS_OP_N, step
    return cublas.CUBLAS_OP_T, leading_dimension(matrix, transposed=True)


def _bytes_of(host: Array) -> Array:
    return host.reshape(-1).view(np.uint8)
