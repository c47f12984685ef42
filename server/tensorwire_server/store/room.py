"""The memory and the disk space that no write may take.

They are what it takes to load the indexed tensors, to use them and to write them anew, so that a
store that is full can always be emptied again.
"""

from collections.abc import Mapping
from typing import NamedTuple

from tensorwire_server.store.names import is_internal
from tensorwire_server.store.version import Index

# For the tiles of a search, the blocks of a file and a call's messages, whatever the data's size.
WORKING_BYTES = 32 << 20
MOST_WORKING_SHARE = 1 / 4


class Needs(NamedTuple):
    """What must stay free for one tensor."""

    memory: int = 0
    disk: int = 0

    @staticmethod
    def of(name: str, file_bytes: int | None, index: Index | None) -> "Needs":
        """``file_bytes`` is None for a tensor with no file."""
        if index is None:
            return Needs(0, file_bytes or 0) if is_internal(name) else Needs()
        scratch = max(index.scratch_bytes, 1)  # Even an empty one needs the working memory.
        if file_bytes is None:
            return Needs(scratch)
        return Needs(max(scratch, index.loading_bytes), index.rewritten_bytes)


class Room:
    """Change it only with the store's lock."""

    def __init__(self, limit: int) -> None:
        self.working = min(WORKING_BYTES, int(MOST_WORKING_SHARE * limit))
        self._memory: dict[str, int] = {}
        # Tensors whose names are the same up to the suffix are written anew together.
        self._files: dict[str, dict[str, int]] = {}
        self._disk: dict[str, int] = {}

    def note(self, name: str, needs: Needs) -> None:
        group = _group(name)
        _set(self._memory, name, needs.memory)
        _set(self._files.setdefault(group, {}), name, needs.disk)
        _set(self._disk, group, sum(self._files[group].values()))
        if group not in self._disk:
            del self._files[group]

    def memory(self, coming: Mapping[str, Needs] = {}) -> int:
        """Once the ``coming`` versions are there too. One call runs in it, or one compaction."""
        needs = self._memory | {name: each.memory for name, each in coming.items()}
        most = max(needs.values(), default=0)
        return most and most + self.working

    def disk(self, coming: Mapping[str, Needs] = {}) -> int:
        groups: dict[str, dict[str, int]] = {}
        for name, needs in coming.items():
            files = groups.setdefault(group := _group(name), self._files.get(group, {}).copy())
            files[name] = needs.disk
        return max([0, *self._disk.values(), *[sum(each.values()) for each in groups.values()]])


def _group(name: str) -> str:
    return name.partition("@")[0]


def _set(numbers: dict[str, int], key: str, number: int) -> None:
    if number:
        numbers[key] = number
    else:
        numbers.pop(key, None)
