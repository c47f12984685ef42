"""One state of a stored tensor."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field

from tensorwire.errors import InvalidArgumentError
from tensorwire.results import StoredTensor
from tensorwire_server.core.budget import Budget, Claim
from tensorwire_server.core.spec import Array, Shape, Spec
from tensorwire_server.store.attachments import Attachments
from tensorwire_server.store.files import TensorFile

# A tensor that is not in memory passes through it in blocks of whole rows, of about this size.
BLOCK_BYTES = 2 << 20


@dataclass(frozen=True)
class Resident:
    """Appends share a buffer: a version sees its own first rows, and later ones fill the rest."""

    array: Array
    buffer: Array
    # For the buffer. The store holds it while this is the current version, and so does each reader.
    claim: Claim
    attachments: Attachments

    @classmethod
    def of(cls, array: Array, claim: Claim, attachment_budget: Budget) -> "Resident":
        """Takes over ``array``, and its part of ``claim``."""
        return cls(array, array, claim.split(array.nbytes), Attachments(attachment_budget))


@dataclass(frozen=True)
class Version:
    """A persistent tensor has a file, and only a sharded one is not also resident."""

    name: str
    spec: Spec
    resident: Resident | None
    file: TensorFile | None
    # Random, so that it is not used again even after a restart.
    token: str = field(init=False, default_factory=lambda: secrets.token_hex(12))

    def describe(self) -> StoredTensor:
        persistent = self.file is not None
        return StoredTensor(self.name, self.spec.shape, self.spec.dtype, persistent, self.token)

    @property
    def rows(self) -> int:
        return self._with_axis()[0]

    def with_rows(self, count: int) -> Spec:
        return Spec((count, *self._with_axis()[1:]), self.spec.dtype)

    def _with_axis(self) -> Shape:
        if not self.spec.ndim:
            raise InvalidArgumentError(f"{self.name!r} must have rows, got shape ()")
        return self.spec.shape

    @property
    def block_rows(self) -> int:
        return max(BLOCK_BYTES // self.with_rows(1).nbytes, 1) if self.spec.size else 1

    @property
    def block_bytes(self) -> int:
        """The memory that `blocks` needs: one block in use, and the next as it is read."""
        return 0 if self.resident else 2 * self.with_rows(min(self.block_rows, self.rows)).nbytes

    def blocks(self, indices: Array | None = None) -> Iterator[Array]:
        """The elements in order, or those of the rows ``indices``. It may wait for the disk."""
        if self.resident:
            yield self.resident.array if indices is None else self.resident.array[indices]
        elif self.file and self.spec.size:
            count, step = self.rows if indices is None else len(indices), self.block_rows
            for start in range(0, count, step):
                if indices is None:
                    yield self.file.read(self.with_rows(min(step, count - start)), start)
                else:
                    yield self.file.take(indices[start : start + step])
