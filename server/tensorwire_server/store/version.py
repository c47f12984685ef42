"""One state of a stored tensor."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from tensorwire.errors import FailedPreconditionError, Reason
from tensorwire.results import StoredTensor
from tensorwire_server.core.parts import Part
from tensorwire_server.store.disk.files import TensorFile

if TYPE_CHECKING:
    from tensorwire_server.store.ledger.ledger import Ledger


@dataclass(frozen=True)
class Version:
    name: str
    part: Part
    # For a persistent tensor, whether or not its rows are also in memory.
    file: TensorFile | None
    token: str
    # For the log of a collection, what it says.
    ledger: "Ledger | None" = None

    def with_ledger(self, earlier: "Version | None") -> "Version":
        from tensorwire_server.store.ledger.ledger import Ledger  # Arrow is slow to import.

        try:
            if self.part.ndim != 1 or self.part.dtype != np.uint8:
                raise ValueError(f"it holds {self.part.dtype} of shape {self.part.shape}")
            return replace(
                self, ledger=Ledger.of(self.part.read(), earlier.ledger if earlier else None)
            )
        except (ValueError, LookupError, OSError, TypeError) as error:
            raise FailedPreconditionError(
                f"{self.name!r} is not the log of a collection: {error}", Reason.DAMAGED_FILE
            ) from None

    def describe(self) -> StoredTensor:
        persistent = self.file is not None
        return StoredTensor(self.name, self.part.shape, self.part.dtype, persistent, self.token)
