"""Attachments: what an op derives from stored rows and keeps between calls, such as an index."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tensorwire_server.core.context import Context
from tensorwire_server.core.mappings import Mapping
from tensorwire_server.core.spec import Array, DType, Shape, Spec

# Smaller arrays come from the heap, since a process may have only some 65,000 mappings.
MAPPED_BYTES = 1 << 20


class Source(Protocol):
    """The rows that an attachment is derived from: a `Part`, in memory or in a file."""

    shape: Shape
    dtype: DType

    @property
    def in_memory(self) -> bool: ...

    @property
    def nbytes(self) -> int: ...

    def read(self, rows: slice | Array | None = None) -> Array: ...


class Attachment(Protocol):
    """Something derived from the rows of a stored tensor, and kept between calls."""

    def fill(self, ctx: Context, part: Source, rows: slice | NDArray[np.int64]) -> None:
        """Derives ``rows`` of ``part``, reading few enough at a time to need no memory to speak of.

        A slice is new rows at the end. An array is sorted, distinct rows that were changed in
        place. Other calls may be reading the rows before the first of them.
        """


class Growing(ABC):
    """An attachment that can keep what it has derived when appends outgrow it."""

    @abstractmethod
    def grow(self, ctx: Context, part: Source, capacity: int) -> bool:
        """Makes room for ``capacity`` rows while others read it. False asks to be made anew."""


A = TypeVar("A", bound=Attachment, covariant=True)


class Recipe(Hashable, Protocol[A]):
    """How to make one kind of attachment. Equal recipes share one, so use a frozen dataclass."""

    def nbytes(self, spec: Spec, capacity: int) -> int:
        """What it takes in the back end's memory, with room for ``capacity`` rows."""

    def allocate(self, ctx: Context, part: Source, capacity: int) -> A:
        """Makes one with no row filled. It may sample ``part``, but must not keep it."""


class Attachments(Protocol):
    """The attachments of one stored tensor."""

    def get(self, ctx: Context, recipe: Recipe[A], part: Source) -> A | None:
        """The attachment, up to date for ``part``'s rows, or None if memory is short.

        It stays valid until the call ends, and may cover rows appended since the call began.
        """

    def get_ready(
        self, ctx: Context, recipe: Recipe[A], part: Source, most: int
    ) -> tuple[A, int] | None:
        """`get`, for a call that can do without. If more than ``most`` rows must be derived, it
        leaves them to `Context.defer`, and gives what there is.

        Also gives how many of the first rows are up to date. The others must not be read.
        """

    def mark_stale(self, rows: NDArray[np.int64]) -> None:
        """Notes that ``rows`` were changed in place, while nobody reads the tensor."""

    def close(self) -> None:
        """Drops them all. Calls that are using one keep it until they end."""


def mapped(spec: Spec) -> Array:
    """An unfilled host array that starts on a cache line, and goes back to the system when dropped.

    What ``malloc`` gives out may stay with the process, and so beyond the budget.
    """
    if spec.nbytes >= MAPPED_BYTES:
        return Mapping.for_growth(spec.nbytes).array(spec)
    raw = np.empty(spec.nbytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + spec.nbytes].view(spec.dtype).reshape(spec.shape)


def lengthened(ctx: Context, array: Array, length: int) -> Array | None:
    """A `mapped` array with more rows, where it is if it can be. None if a copy would not fit."""
    spec, mapping = Spec((length, *array.shape[1:]), array.dtype), Mapping.of(array)
    if mapping is not None and spec.nbytes <= mapping.reserve:
        return mapping.array(spec)
    with ctx.borrowed(array.nbytes) as granted:
        if not granted:
            return None
        longer = mapped(spec)
        longer[: len(array)] = array
        return longer
