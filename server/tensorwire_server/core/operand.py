"""An op's view of a tensor: a shape and a type while it is planned, and values once it runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from tensorwire.arguments import Number
from tensorwire_server.core import mappings
from tensorwire_server.core.attachments import A, Attachments, Recipe
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import HostPart, Location, Part
from tensorwire_server.core.spec import Array, Spec

# The elements that are converted in one go: some milliseconds on a CPU, and enough to fill a GPU.
CONVERTED_TILE = 1 << 22


@dataclass(eq=False)
class Operand(Spec):
    """A tensor argument of one call."""

    # The name in the store, for a stored tensor.
    stored: str | None = None
    location: Location = Location.HOST
    # A plain number, whose type does not widen the tensor that it meets.
    weak: bool = False
    # Its values, while the op runs. They are one part, in memory, unless the plan names the
    # operand as its `corpus`.
    parts: Sequence[Part] = field(default=(), repr=False)
    # Whether a write may keep its array, since nothing else will use it.
    expendable: bool = False

    @classmethod
    def of(cls, array: Array, attachments: Attachments | None = None) -> Self:
        """An operand that already has its values."""
        operand = cls(array.shape, array.dtype.newbyteorder("="), weak=isinstance(array, Number))
        operand.hold(np.require(array, operand.dtype, ("C", "A", "W", "E")), attachments)
        return operand

    @classmethod
    def named(cls, stored: str | None = None) -> Self:
        """A stored tensor, or a step's output. Planning gives it a shape and a type."""
        return cls((), np.dtype(np.void), stored)

    def hold(self, array: Array, attachments: Attachments | None = None) -> None:
        self.parts = [HostPart(array, attachments=attachments)]

    def release(self) -> None:
        """Frees the values now, whatever plans and tracebacks may still refer to the operand."""
        self.parts = ()

    @property
    def part(self) -> Part:
        (part,) = self.parts
        return part

    @property
    def host(self) -> Array:
        """The values, row-major, aligned and in native byte order.

        They are writable, since Numba compiles again for a read-only array, but no op may write.
        """
        return self.part.read()

    @property
    def copy_bytes(self) -> int:
        """The memory that `private_array` takes. An array from a GPU is a copy already."""
        return 0 if self.expendable or self.location is Location.DEVICE else self.nbytes

    def private_array(self) -> Array:
        """`host`, as an array that nobody else refers to."""
        if self.part.location is not Location.HOST or self.expendable:
            return self.host
        copy = mappings.empty(self)
        copy[...] = self.host
        return copy

    def load(self, ctx: Context, dtype: DTypeLike | None = None) -> Array:
        """The values as an array of the back end. The plan's scratch must cover a conversion."""
        array = self.part.load(ctx)
        if dtype is None or array.dtype == dtype:
            return array
        converted = ctx.empty(Spec(array.shape, np.dtype(dtype)))
        for tile in ctx.tiles(array.size, CONVERTED_TILE):
            converted.reshape(-1)[tile] = array.reshape(-1)[tile]
        return converted

    def attachment(self, ctx: Context, recipe: Recipe[A]) -> A | None:
        return self.part.attachment(ctx, recipe)
