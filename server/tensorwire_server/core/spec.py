"""The shape and type of a tensor, which are all that planning a call may use."""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

# On the CUDA back end this is a CuPy array, which has the same interface.
Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

# A tensor that is not in memory passes through it in blocks of whole rows, of about this size.
BLOCK_BYTES = 2 << 20


@dataclass(eq=False)
class Spec:
    """The shape and type of a tensor. Sizes are Python ints, so they never overflow."""

    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def with_rows(self, count: int) -> "Spec":
        return Spec((count, *self.shape[1:]), self.dtype)

    @property
    def block_rows(self) -> int:
        return max(BLOCK_BYTES // self.with_rows(1).nbytes, 1) if self.size else 1

    @property
    def block_bytes(self) -> int:
        """The memory for reading it in blocks: one that is in use, and the next as it is read."""
        return 2 * min(self.with_rows(self.block_rows).nbytes, self.nbytes)
