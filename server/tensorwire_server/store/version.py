"""One state of a stored tensor."""

import secrets
from dataclasses import dataclass, field

from tensorwire.results import StoredTensor
from tensorwire_server.backends.memory import Claim
from tensorwire_server.backends.operand import Array
from tensorwire_server.store.attachments import Attachments


@dataclass(frozen=True)
class Version:
    """Appends share a buffer: a version sees its own first rows, and later ones fill the rest."""

    name: str
    array: Array
    buffer: Array
    # For the buffer. The store holds it while this is the current version, and so does each reader.
    claim: Claim
    attachments: Attachments
    persistent: bool
    # Random, so that it is not used again even after a restart.
    token: str = field(init=False, default_factory=lambda: secrets.token_hex(12))

    def describe(self) -> StoredTensor:
        array = self.array
        return StoredTensor(self.name, array.shape, array.dtype, self.persistent, self.token)
