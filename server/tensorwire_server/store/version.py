"""One state of a stored tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tensorwire.results import StoredTensor
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.parts import Part
from tensorwire_server.store.disk.files import TensorFile


class Index(Protocol):
    """What a layer above makes of a tensor, whose own rows then stay out of memory."""

    @property
    def nbytes(self) -> int: ...

    @property
    def scratch_bytes(self) -> int:
        """The memory that must stay free for it to be used."""

    @property
    def loading_bytes(self) -> int:
        """The memory beyond `nbytes` that it takes to make it from its tensor again."""

    @property
    def rewritten_bytes(self) -> int:
        """The disk space that must stay free for its tensor to be written anew."""

    def retire(self, successors: Sequence["Index"]) -> None:
        """The store has let go of it, at the moment when it took the ``successors``."""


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


class Indexer(NamedTuple):
    """For the tensors whose names end in ``suffix``. A write brings their next index with it."""

    suffix: str
    # Takes a name, its rows, and its last version if they go on from that. It grows the claim by
    # what the new index takes beyond that version's.
    read: Callable[[str, Part, Version | None, Claim], Index]
