"""The values at a path into a ``json`` field, as ordinary columns: one for each type among them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from tensorwire.collection.types import ARROW_TYPES
from tensorwire_server.collection.comparisons import microseconds
from tensorwire_server.collection.fitting import word_of
from tensorwire_server.collection.ledger.column import Column
from tensorwire_server.collection.ledger.ledger import Ledger
from tensorwire_server.collection.ledger.pieces import Slots, listed
from tensorwire_server.collection.ledger.sizes import cut
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array

# A value that no comparison applies to, and that only exists.
_OBJECT = pa.int8()
_KEPT_PATHS = 32
# So much JSON is parsed between two chances to stop.
_STEP_BYTES = 1 << 20
# A row takes this in each of Python's lists, even if it has no value.
_LIST_ITEM_BYTES = 8
# At a path's first use, if cheaper tests have left less than this share of the rows, only those
# are parsed. It may never be used again.
_FEW = 1 / 8
_USED_ONCE = object()
_parse = json.JSONDecoder().decode

_Columns: TypeAlias = dict[pa.DataType, Column]


class _Extracted(NamedTuple):
    columns: _Columns
    # Of the state that they are for: its entries, its live slots, and the field's last update.
    entries: int
    live: Array
    updated: int


@dataclass(frozen=True)
class Path:
    field: str
    keys: tuple[str, ...]
    # Whether its strings are read as ISO 8601, to be compared with a timestamp.
    as_times: bool

    def values(self, texts: pa.Array) -> Iterator[tuple[pa.DataType, pa.Array]]:
        """For each type that occurs, a column that is null where the value is of another."""
        scalars = defaultdict[str, list[Any]](lambda: [None] * len(texts))
        lists = defaultdict[str, list[Any]](lambda: [None] * len(texts))
        for row, text in enumerate(texts.view(pa.string()).to_numpy(zero_copy_only=False)):
            value = None if text is None else _parse(text)
            for key in self.keys:
                value = value.get(key) if type(value) is dict else None
            if type(value) is list:
                lists["string"][row] = []  # So that each array is in some column.
                for word, item in map(self._scalar, value):
                    if word not in ("null", "object"):
                        if lists[word][row] is None:
                            lists[word][row] = []
                        lists[word][row].append(item)
            elif value is not None:
                word, item = self._scalar(value)
                scalars[word][row] = item
        for word, values in scalars.items():
            yield (kind := ARROW_TYPES.get(word, _OBJECT)), pa.array(values, kind)
        for word, values in lists.items():
            yield (kind := pa.list_(ARROW_TYPES[word])), pa.array(values, kind)

    def _scalar(self, value: Any) -> tuple[str, Any]:
        """Its column's word, and what that holds for it. An integer past 64 bits stays text."""
        if type(value) in (dict, list):
            return "object", 0
        word = word_of(value)
        if word == "string" and self.as_times and (time := microseconds(value)) is not None:
            return "timestamp", time
        return word, str(value).encode() if word == "json" else value


class Paths:
    """Extracts paths for one filter. What it extracts from all rows is kept for later calls."""

    def __init__(self, ctx: Context, ledger: Ledger) -> None:
        self._ctx, self._ledger = ctx, ledger
        self._whole: dict[Path, _Columns] = {}
        self._at_first_use: set[Path] = set()

    def kept(self, path: Path) -> _Extracted | None:
        known = self._ledger.derived.get(self._ctx, ("path", path))
        return known if isinstance(known, _Extracted) else None

    def columns(self, path: Path, slots: Slots) -> Iterable[Column]:
        """They are right at least for the live ones of ``slots``."""
        ledger = self._ledger
        if path not in self._whole:
            if ledger.derived.get(self._ctx, ("path", path)) is None:
                self._at_first_use.add(path)
                self._keep(path, _USED_ONCE, 0)
            is_narrowed = not isinstance(slots, range)
            if path in self._at_first_use and is_narrowed and len(slots) < _FEW * ledger.count:
                return self._extended(path, {}, listed(slots)).values()
            self._whole[path] = self._caught_up(path)
        return self._whole[path].values()

    def _caught_up(self, path: Path) -> _Columns:
        ledger, known = self._ledger, self.kept(path)
        source, live = ledger.column(path.field), ledger.live
        if known is not None and known.entries == ledger.entries and not ledger.tentative:
            return known.columns
        # What a later state has extracted serves this one too, unless the field was updated since.
        is_later = known is not None and known.entries >= ledger.entries
        if known is None or known.updated > ledger.entries or (is_later and ledger.tentative):
            known = _Extracted({}, 0, np.empty(0, bool), 0)
        seen, updated = min(len(known.live), ledger.slots), source.updated_since(known.entries)
        again = live[:seen] & ~known.live[:seen]
        again[updated[updated < seen]] = True
        columns = self._extended(path, known.columns, np.arange(seen, ledger.slots))
        columns = self._extended(path, columns, np.flatnonzero(again), updates=True)
        if not is_later:
            last = max([patch.written for patch in source.patches], default=0)
            nbytes = live.nbytes + sum([column.nbytes for column in columns.values()])
            self._keep(path, _Extracted(columns, ledger.entries, live, last), nbytes)
        return columns

    def _keep(self, path: Path, value: object, nbytes: int) -> None:
        if not self._ledger.tentative:
            self._ledger.derived.put(self._ctx, ("path", path), value, nbytes, _KEPT_PATHS)

    def _extended(
        self, path: Path, columns: _Columns, slots: Array, updates: bool = False
    ) -> _Columns:
        ctx, ledger, columns = self._ctx, self._ledger, columns.copy()
        source = ledger.column(path.field)
        # A dead row's text may be from before the field was declared, and so not be JSON.
        slots = slots[ledger.live[slots]]
        for part in cut(source.sizes(slots) + _LIST_ITEM_BYTES, _STEP_BYTES) if len(slots) else ():
            ctx.check()
            some = slots[part]
            found = dict(path.values(source.take(some)))
            ctx.reserve(sum([values.nbytes for values in found.values()]))
            # An update may have changed a value's type, and so makes it null in the other columns.
            for kind in (columns.keys() | found.keys()) if updates else found:
                values = found[kind] if kind in found else pa.nulls(len(some), kind)
                column = columns.get(kind) or Column(kind, 0)
                columns[kind] = column.extended([(some, values)], ledger.entries, updates)
        return columns
