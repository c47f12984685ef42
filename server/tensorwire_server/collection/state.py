"""A collection as one call sees it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tensorwire.collection.limits import MAX_ROWS_BYTES
from tensorwire.collection.types import ID, WORDS
from tensorwire.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    Reason,
    ResourceExhaustedError,
)
from tensorwire.results import CollectionInfo
from tensorwire_server.collection.answer import ROW_COPIES
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.store.ledger.ledger import Ledger
from tensorwire_server.store.ledger.sizes import value_bytes
from tensorwire_server.store.names import public
from tensorwire_server.store.version import Version

# So few rows cannot be too many, even if they are all the largest one.
_FEW_ROWS = 128


@dataclass(frozen=True)
class State:
    name: str
    ledger: Ledger
    vectors: Spec
    persistent: bool

    @staticmethod
    def of(log: Version, vectors: Version) -> "State":
        name, ledger, part = public(log.name), log.ledger, vectors.part
        assert ledger is not None
        if part.ndim != 2 or part.shape[0] != ledger.slots:
            raise FailedPreconditionError(
                f"the two files of the collection {name!r} are not from the same moment; restore "
                "both from a backup, or delete it",
                Reason.DAMAGED_FILE,
            )
        return State(name, ledger, Spec(part.shape, part.dtype), log.file is not None)

    @property
    def dim(self) -> int:
        return self.vectors.shape[1]

    def describe(self) -> CollectionInfo:
        ledger = self.ledger
        words = {name: WORDS[kind] for name, kind in ledger.types.items()}
        id_type = words.pop(ID)
        return CollectionInfo(
            self.name,
            self.dim,
            ledger.distance.metric,
            ledger.distance.p,
            self.vectors.dtype,
            self.persistent,
            ledger.count,
            None if id_type == "null" else id_type,
            words,
        )

    def type_of(self, field: str) -> pa.DataType:
        """While there are no rows, any name is a field that is still to come."""
        if field not in self.ledger.types and self.ledger.count:
            known = ", ".join(map(repr, self.ledger.fields)) or "none"
            raise InvalidArgumentError(
                f"{self.name!r} has no field {field!r:.150}; its fields are: {known:.300}"
            )
        return self.ledger.types.get(field, pa.null())

    def wanted(self, fields: Sequence[str], all_fields: bool) -> list[str]:
        if all_fields and fields:
            raise InvalidArgumentError("fields must be empty beside all_fields")
        names = self.ledger.fields if all_fields else list(dict.fromkeys(fields))
        for name in names:
            self.type_of(name)
        return names

    def rows(self, ctx: Context, slots: Array, fields: Sequence[str]) -> dict[str, pa.Array]:
        """The ids and ``fields`` of ``slots``. Their size is known before any is repeated."""
        names, take = [ID, *fields], self.ledger.take
        if len(slots) <= _FEW_ROWS:
            columns = {name: take(name, slots) for name in names}
            _reserve(ctx, sum([each.get_total_buffer_size() for each in columns.values()]))
            return columns
        distinct, places = np.unique(slots, return_inverse=True)
        repeats, columns, total = np.bincount(places), {}, 0
        for name in names:
            ctx.check()
            try:
                values = take(name, distinct)
            except (pa.ArrowInvalid, pa.ArrowCapacityError):  # Past 32-bit offsets.
                raise _too_large() from None
            nbytes = int(value_bytes(values) @ repeats) + 8 * len(slots)
            _reserve(ctx, nbytes, total)
            columns[name], total = values.take(places), total + nbytes
        return columns


def _reserve(ctx: Context, nbytes: int, earlier: int = 0) -> None:
    if earlier + nbytes > MAX_ROWS_BYTES:
        raise _too_large()
    ctx.reserve(ROW_COPIES * nbytes)


def _too_large() -> ResourceExhaustedError:
    return ResourceExhaustedError(
        f"the ids and fields of one reply may take {MAX_ROWS_BYTES:,} bytes; ask for fewer rows "
        "or fields"
    )
