"""A plan's view of an argument: a shape and a type, and where each run finds the values."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensorwire_server.core import mappings
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import HostPart, Location, Part
from tensorwire_server.core.spec import Array, Spec

# The elements that are converted in one go: some milliseconds on a CPU, and enough to fill a GPU.
CONVERTED_TILE = 1 << 22


@dataclass(eq=False)
class Operand(Spec):
    """It holds no values, so one plan serves many calls, also at the same time."""

    # Its place in `Context.values`.
    slot: int = 0
    # While a step runs, it is in memory, unless the plan has it as `reads_in_parts`.
    location: Location = Location.HOST
    # The name in the store, for a stored tensor.
    stored: str | None = None
    # A plain number, whose type does not widen the tensor that it meets.
    weak: bool = False
    # Whether a write may keep its array, since nothing else will use it.
    expendable: bool = False

    def value(self, ctx: Context) -> Any:
        """For an input that is no tensor, such as a filter."""
        return ctx.values[self.slot]

    def part(self, ctx: Context) -> Part:
        part: Part = ctx.values[self.slot]
        return part

    def host(self, ctx: Context) -> Array:
        """The values, row-major, aligned and in native byte order.

        They are writable, since Numba compiles again for a read-only array, but no op may write.
        """
        array: Array = ctx.values[self.slot].read()
        return array

    def load(self, ctx: Context, dtype: DTypeLike | None = None) -> Array:
        """The values as an array of the back end. The plan's scratch must cover a conversion."""
        part = ctx.values[self.slot]
        in_place = isinstance(part, HostPart) and ctx.backend.device_memory is None
        array: Array = part.array if in_place else part.load(ctx)
        if dtype is None or array.dtype == dtype:
            return array
        converted = ctx.empty(Spec(array.shape, np.dtype(dtype)))
        for tile in ctx.tiles(array.size, CONVERTED_TILE):
            converted.reshape(-1)[tile] = array.reshape(-1)[tile]
        return converted

    @property
    def copy_bytes(self) -> int:
        """The memory that `private_array` takes. An array from a GPU is a copy already."""
        return 0 if self.expendable or self.location is Location.DEVICE else self.nbytes

    def private_array(self, ctx: Context) -> Array:
        """`host`, as an array that nobody else refers to."""
        if self.part(ctx).location is not Location.HOST or self.expendable:
            return self.host(ctx)
        copy = mappings.empty(self)
        copy[...] = self.host(ctx)
        return copy
