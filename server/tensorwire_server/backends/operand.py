"""An op's view of a tensor: a shape and a type while it is planned, and values once it runs."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from tensorwire_server.backends.context import Context

# On the CUDA back end this is a CuPy array, which has the same interface.
Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]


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
        return self.size * self.dtype.itemsize


@dataclass(eq=False)
class Operand(Spec):
    """A tensor argument of one call.

    ``host`` is set after planning. It is row-major, aligned and in native byte order. It is also
    writable, since Numba compiles again for a read-only array, but no op may write to it.
    """

    # The name in the store, for a stored tensor.
    stored: str | None = None
    attachments: Attachments | None = None
    # For a stored matrix that a cluster holds: its `ops.search.shards.Shards`.
    shards: Any = None
    host: Array = field(init=False, repr=False)

    @classmethod
    def of(cls, array: Array) -> Operand:
        """An operand that already has its values."""
        operand = cls(array.shape, array.dtype.newbyteorder("="))
        operand.host = np.require(array, operand.dtype, ("C", "A", "W", "E"))
        return operand


class Attachment(Protocol):
    """Something derived from the rows of a stored tensor, and kept between calls."""

    def fill(self, ctx: Context, tensor: Array, rows: slice | NDArray[np.int64]) -> None:
        """Derives ``rows`` from the host array ``tensor``.

        A slice is new rows at the end, while other calls may be reading earlier ones. An array is
        sorted, distinct rows that were changed in place, and then nobody is reading.
        """


A = TypeVar("A", bound=Attachment, covariant=True)


class Recipe(Hashable, Protocol[A]):
    """How to make one kind of attachment. Equal recipes share one, so use a frozen dataclass."""

    def nbytes(self, spec: Spec, capacity: int) -> int:
        """What it takes in the back end's memory, with room for ``capacity`` rows."""

    def allocate(self, ctx: Context, tensor: Array, capacity: int) -> A:
        """Makes one with no row filled. It may sample ``tensor``, but must not keep it."""


class Attachments(Protocol):
    """The attachments of one stored tensor."""

    def get(self, ctx: Context, recipe: Recipe[A], tensor: Array) -> A | None:
        """The attachment, up to date for ``tensor``'s rows, or None if memory is short.

        It stays valid until the call ends, and may cover rows appended since the call began.
        """
