"""Attachments: what an op derives from stored rows and keeps between calls, such as an index."""

from collections.abc import Hashable
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, Spec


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

    def mark_stale(self, rows: NDArray[np.int64]) -> None:
        """Notes that ``rows`` were changed in place, while nobody reads the tensor."""

    def close(self) -> None:
        """Drops them all. Calls that are using one keep it until they end."""
