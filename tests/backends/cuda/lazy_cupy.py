"""The part of CuPy that `CupyBackend` calls, with streams that run as late as CUDA allows.

Queued work happens only when something waits for it. So a missing wait, or a pinned buffer that is
reused too soon, gives wrong bytes here every time, and on a GPU now and then.
"""

import collections
import contextlib
import ctypes
import threading
import types
from unittest import mock

import numpy as np

_current = threading.local()
# The addresses of each pinned buffer.
_pinned = []


class CUDARuntimeError(RuntimeError):
    pass


class Stream:
    def __init__(self):
        self.ptr = id(self)
        self.queue = collections.deque()
        self.finished = 0

    def use(self):
        _current.stream = self

    def run_until(self, count):
        while self.finished < count:
            self.queue[0]()  # An error stays at the head, as a sticky one does.
            self.queue.popleft()
            self.finished += 1

    def synchronize(self):
        self.run_until(self.finished + len(self.queue))

    def wait_event(self, event):
        self.queue.append(event.synchronize)


class Event:
    def __init__(self, disable_timing):
        self.synchronize = lambda: None

    def record(self, stream):
        count = stream.finished + len(stream.queue)
        self.synchronize = lambda: stream.run_until(count)


class Pointer:
    def __init__(self, address):
        self.address = address

    @property
    def ptr(self):
        return self.address

    def __add__(self, offset):
        return Pointer(self.address + offset)

    def copy_from_host_async(self, host, size, stream):
        """The driver reads memory that is not pinned before it returns."""
        pinned = any(host in each for each in _pinned)
        source = host if pinned else ctypes.string_at(host, size)
        stream.queue.append(lambda: ctypes.memmove(self.address, source, size))

    def copy_to_host_async(self, host, size, stream):
        stream.queue.append(lambda: ctypes.memmove(host, self.address, size))


class DeviceArray(np.ndarray):
    @property
    def data(self):
        return Pointer(self.ctypes.data)


def _alloc_pinned_memory(size):
    memory = np.zeros(size, np.uint8)
    _pinned.append(range(memory.ctypes.data, memory.ctypes.data + size))
    return memory


def _add_settings(cupy):
    values = {"compute_type": "tf32", "reduction_accelerators": [1], "routine_accelerators": [1]}
    for name in values:
        setattr(cupy._core, f"get_{name}", lambda *_, name=name: values[name])
        setattr(cupy._core, f"set_{name}", lambda *given, n=name: values.update({n: given[-1]}))

    @contextlib.contextmanager
    def using_allocator(allocator):
        _current.allocator = allocator
        try:
            yield
        finally:
            del _current.allocator

    cupy.cuda.using_allocator = using_allocator
    cupy.cuda.get_allocator = lambda: getattr(_current, "allocator", "pool")


def modules():
    """Entries for ``sys.modules``. Kernels do nothing."""
    _pinned.clear()
    cupy = mock.Mock()
    cupy.empty = lambda shape, dtype: np.full(shape, 77, dtype).view(DeviceArray)
    cupy.ones = cupy.empty
    cupy.ascontiguousarray = lambda array: array
    cupy.ndarray = DeviceArray
    cuda = cupy.cuda
    cuda.Stream, cuda.Event, cuda.alloc_pinned_memory = Stream, Event, _alloc_pinned_memory
    cuda.Device = contextlib.nullcontext
    cuda.MemoryPool.return_value.total_bytes.return_value = 0
    cuda.runtime.getDevice.return_value = 0
    cuda.get_current_stream = lambda: getattr(_current, "stream", None) or Stream()
    cuda.memory = types.SimpleNamespace(OutOfMemoryError=MemoryError)
    cuda.runtime.CUDARuntimeError = CUDARuntimeError
    cuda.runtime.getDeviceProperties.return_value = {"name": b"Lazy", "multiProcessorCount": 1}
    cuda.runtime.memGetInfo.return_value = (1 << 30, 1 << 30)
    _add_settings(cupy)
    return {"cupy": cupy, "cupy.cuda": cuda}
