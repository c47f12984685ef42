"""Parts: ranges of a tensor's rows, wherever those lie."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from tensorwire_server.core.attachments import A, Attachments, Recipe, Source, mapped
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, Spec

# Rows are copied this much at a time, which takes a few milliseconds.
COPYING_BYTES = 8 << 20

# Takes a file descriptor, offsets, and a matrix of bytes with a line for each offset. Tells whether
# it could fill them all.
RowReader: TypeAlias = Callable[[int, Array, Array], bool]


class Location(IntEnum):
    """Where a part's rows lie. Unlike their values, this is known when a call is planned."""

    HOST = auto()
    DEVICE = auto()
    FILE = auto()
    CLUSTER = auto()


class Part(Spec):  # Not an ABC, which would make each `isinstance` a Python call.
    """Consecutive rows of a tensor, from row ``start`` on, with attachments of their own."""

    location: Location
    # Whether each row lies in one piece. If not, reading a few is hardly quicker than many.
    row_major = True

    def __init__(
        self, spec: Spec | Array, start: int = 0, attachments: Attachments | None = None
    ) -> None:
        self.shape, self.dtype = spec.shape, spec.dtype
        self.start, self.attachments = start, attachments

    @property
    def in_memory(self) -> bool:
        return self.location in (Location.HOST, Location.DEVICE)

    @abstractmethod
    def read(self, rows: slice | Array | None = None) -> Array:
        """All its rows or the given ones, counted from its own first, as a host array.

        It may be the part's own memory, so it must not be written to.
        """

    def gather(self, rows: Array, read_rows: RowReader) -> Array:
        """`read`, for a caller that has a quicker way to get scattered rows out of a file."""
        return self.read(rows)

    def blocks(self, rows: Array | None = None) -> Iterator[Array]:
        """What `read` would give, a block of rows at a time."""
        count = self.shape[0] if rows is None else len(rows)
        for start in range(0, count if self.size else 0, self.block_rows):
            block = slice(start, start + self.block_rows)
            yield self.read(block if rows is None else rows[block])

    def attachment(self, ctx: Context, recipe: Recipe[A]) -> A | None:
        """What ``recipe`` derives from stored rows. None if they are not, or memory is short."""
        if self.attachments is None or not ctx.may_borrow:
            return None
        return self.attachments.get(ctx, recipe, self)

    def ready_attachment(self, ctx: Context, recipe: Recipe[A], most: int) -> tuple[A, int] | None:
        """`attachment` without the wait: see `Attachments.get_ready`."""
        if self.attachments is None or not ctx.may_borrow:
            return None
        return self.attachments.get_ready(ctx, recipe, self, most)

    def resident(self, ctx: Context) -> Array | None:
        """All its rows on a GPU, if they are there, or are stored and there is room for them."""
        copy = self.attachment(ctx, KeepRows(on_device=True)) if self.ndim else None
        if copy is None:
            return None
        ctx.resident.append(copy.addresses)
        return copy.array if len(copy.array) == self.shape[0] else copy.array[: self.shape[0]]

    def load(self, ctx: Context) -> Array:
        """All its rows as an array of the back end. A GPU keeps stored ones between calls."""
        if ctx.backend.device_memory is None:
            return self.read()
        if (array := self.resident(ctx)) is not None:
            return array
        # A tensor that is two operands of one call travels once.
        if (array := self._uploaded.get(ctx)) is None:
            if self.attachments is not None:
                ctx.reserve_scratch(self.nbytes)  # Admission counted on their being there.
            array = self._uploaded[ctx] = ctx.backend.to_device(self.read())
        return array

    @cached_property
    def _uploaded(self) -> WeakValueDictionary[Context, Array]:
        """By call, and only for as long as that call holds the array."""
        return WeakValueDictionary()


class HostPart(Part):
    location = Location.HOST

    def __init__(
        self, array: Array, start: int = 0, attachments: Attachments | None = None
    ) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.start, self.attachments = start, attachments

    def read(self, rows: slice | Array | None = None) -> Array:
        return self.array if rows is None else self.array[rows]

    def blocks(self, rows: Array | None = None) -> Iterator[Array]:
        yield self.read(rows)


class DevicePart(Part):
    """A caller's array or an earlier step's result, on the GPU unless the host asks for it."""

    location = Location.DEVICE

    def __init__(self, array: Array, backend: Backend) -> None:
        super().__init__(array)
        self.array = array
        self._backend = backend

    def read(self, rows: slice | Array | None = None) -> Array:
        return self._backend.to_host(self.array if rows is None else self.array[rows])

    def resident(self, ctx: Context) -> Array:
        return self.array


def addresses_of(array: Any) -> range:
    """Of the bytes of a row-major device array."""
    return range(array.data.ptr, array.data.ptr + array.nbytes)


@dataclass
class _Copy:
    array: Array
    on_device: bool

    @cached_property
    def addresses(self) -> range:
        return addresses_of(self.array)

    def fill(self, ctx: Context, part: Source, rows: slice | NDArray[np.int64]) -> None:
        move = ctx.backend.to_device if self.on_device else np.asarray
        if not isinstance(rows, slice):
            self.array[move(rows)] = move(part.read(rows))
            return
        size = COPYING_BYTES * part.shape[0] // max(part.nbytes, 1) + 1
        for step in ctx.tiles(rows.stop - rows.start, size):
            some = slice(rows.start + step.start, rows.start + step.stop)
            self.array[some] = move(part.read(some))


@dataclass(frozen=True)
class KeepRows:
    """The recipe of a plain copy: on a GPU, or in host memory for rows that lie in a file."""

    on_device: bool

    def nbytes(self, spec: Spec, capacity: int) -> int:
        return Spec((capacity, *spec.shape[1:]), spec.dtype).nbytes

    def allocate(self, ctx: Context, part: Source, capacity: int) -> _Copy:
        spec = Spec((capacity, *part.shape[1:]), part.dtype)
        return _Copy(ctx.empty(spec) if self.on_device else mapped(spec), self.on_device)
