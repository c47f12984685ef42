"""One state of a stored tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from tensorwire.results import StoredTensor
from tensorwire_server.core.parts import Part
from tensorwire_server.store.disk.files import TensorFile


class Index(Protocol):
    """What a layer above has read out of a tensor. The store counts it, and never drops it."""

    @property
    def nbytes(self) -> int: ...


@dataclass(frozen=True)
class Version:
    name: str
    part: Part
    # For a persistent tensor, whether or not its rows are also in memory.
    file: TensorFile | None
    # What callers know as its version, and give as ``if_version``.
    tag: str
    index: Index | None = None

    def describe(self) -> StoredTensor:
        persistent = self.file is not None
        return StoredTensor(self.name, self.part.shape, self.part.dtype, persistent, self.tag)


# Given a new version and the name's last, gives the new one's index, if it has one. If it raises a
# `TensorwireError`, the name is set aside.
Indexer: TypeAlias = Callable[[Version, Version | None], Index | None]
