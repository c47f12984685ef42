"""What a transaction asks of the data folder: at most one change for each name."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.store.disk.drafts import Draft, Link
from tensorwire_server.store.disk.files import TensorFile


@dataclass(frozen=True)
class Replace:
    """A finished draft becomes the name's file."""

    name: str
    draft: Draft | Link


@dataclass(frozen=True)
class Extend:
    """The rows in ``blocks`` go after those of ``file``, which then holds ``spec``."""

    name: str
    file: TensorFile
    spec: Spec
    # It starts with the file's lineage.
    version: str
    blocks: Iterable[Array]


@dataclass(frozen=True)
class Remove:
    name: str


Change: TypeAlias = Replace | Extend | Remove
