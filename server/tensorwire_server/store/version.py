"""One state of a stored tensor."""

from dataclasses import dataclass

from tensorwire.results import StoredTensor
from tensorwire_server.core.parts import Part
from tensorwire_server.store.disk.files import TensorFile


@dataclass(frozen=True)
class Version:
    name: str
    part: Part
    # For a persistent tensor, whether or not its rows are also in memory.
    file: TensorFile | None
    token: str

    def describe(self) -> StoredTensor:
        persistent = self.file is not None
        return StoredTensor(self.name, self.part.shape, self.part.dtype, persistent, self.token)
