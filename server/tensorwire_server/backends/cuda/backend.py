"""All that launch code may ask of a device. CuPy provides it, and so does the tests' emulator."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tensorwire_server.backends.cuda.kernel import PACK_BYTES, Dim3, Variant
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.spec import Array


class CudaBackend(Backend, ABC):
    """A back end whose arrays are in device memory, and whose work is queued in order."""

    # The device, as ``__dlpack_device__`` names it: the first of CUDA's.
    dlpack_device = (2, 0)

    def __init__(self, xp: Any, device: str, memory: int, processors: int) -> None:
        # A call's stream belongs to its thread, so `Context.parallel` must not leave that thread.
        super().__init__("cuda", threads=1)
        self.xp = xp
        self.device = device
        self.device_memory = memory
        # The number of streaming multiprocessors. It must not decide the order of a sum.
        self.processors = processors

    @abstractmethod
    def compile(self, variant: Variant) -> Any:
        """Makes a kernel ready, which its first launch would otherwise do."""

    @abstractmethod
    def launch(self, variant: Variant, grid: Dim3, block: Dim3, arguments: Sequence[Any]) -> None:
        """Queues a kernel. `Variant.pack` checks the arguments."""

    @abstractmethod
    def callers_stream(self, address: int | None) -> Any:
        """The stream at ``address``, or else the array module's current one on this thread."""

    @abstractmethod
    def adopt(self, array: Any, stream: Any) -> Array:
        """A caller's array on this device, through DLPack, for work that is queued on ``stream``.

        It is copied only if a kernel could not read it: see `as_operand`.
        """

    @abstractmethod
    def on_stream(self, stream: Any) -> AbstractContextManager[None]:
        """Inside, this thread's calls run on ``stream``.

        Memory is freed in the order of the stream that took it. So on that stream a caller can
        queue work on a result, and drop it at once.
        """

    @abstractmethod
    def multiply(self, x: Array, y: Array, out: Array, add: bool = False) -> None:
        """Stores ``x @ y`` in ``out``, or adds it, with no copy of any of them.

        They are matrices of one float type, or stacks of them in which a length of 1 broadcasts.
        Each needs a `leading_dimension`, but ``x`` and ``y`` may have it once transposed.
        """

    def inner_products(self, x: Array, y: Array, out: Array, add: bool) -> None:
        self.multiply(x, y.T, out, add)


def is_operand(array: Any) -> bool:
    """Whether kernels can read a device array: it is row-major, aligned, and of plain numbers."""
    plain = array.dtype.kind in "iuf"
    return bool(plain and array.flags.c_contiguous and array.data.ptr % PACK_BYTES == 0)


def as_operand(array: Any) -> Any:
    """A copy, unless it `is_operand`. Booleans become 0 or 1, and bfloat16 becomes float32."""
    if array.dtype == np.bool_:
        return array.view(np.uint8).astype(np.bool_, order="C")
    if array.dtype.type.__name__ == "bfloat16":
        return array.astype(np.float32, order="C")
    return array if is_operand(array) else array.copy(order="C")


def leading_dimension(matrix: Array, transposed: bool = False) -> int | None:
    """The elements from one row to the next, if the rows are dense and apart, as cuBLAS needs."""
    axes = slice(-1, -3, -1) if transposed else slice(-2, None)
    (rows, columns), (down, across) = matrix.shape[axes], matrix.strides[axes]
    if columns > 1 and across != matrix.itemsize:
        return None
    step = down // matrix.itemsize if rows > 1 else columns
    return step if columns <= step < 2**31 else None
