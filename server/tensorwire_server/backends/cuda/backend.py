"""All that launch code may ask of a device. CuPy provides it, and so does the tests' emulator."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tensorwire_server.backends.cuda.kernel import Dim3, Variant
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.spec import Array


class CudaBackend(Backend, ABC):
    """A back end whose arrays are in device memory, and whose work is queued in order."""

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
        """Queues a kernel. Each argument is a device array or a NumPy scalar of the exact type."""

    @abstractmethod
    def inner_products(self, x: Array, y: Array, out: Array, add: bool) -> None:
        """Stores ``x @ y.T`` in ``out``, or adds it. All are contiguous, and of one float type."""

    @abstractmethod
    def upload(self, host: Array, device: Array, tiles: Iterable[slice]) -> Iterator[slice]:
        """Copies tiles of rows between like arrays, and yields each once it may be used.

        Work that is queued for one tile runs while the next one travels.
        """
