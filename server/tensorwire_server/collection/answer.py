"""What a call on a collection gives."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tensorwire.results import CollectionInfo
from tensorwire_server.core.spec import Array

if TYPE_CHECKING:
    import pyarrow as pa

# The name of the output that is an `Answer`.
ANSWER = "answer"
# Rows are copied into a message, and that is serialised and perhaps cut into chunks.
ROW_COPIES = 4


@dataclass
class Answer:
    """By the names of the response's fields. All of it is on the host."""

    tensors: dict[str, Array] = field(default_factory=dict)
    rows: "dict[str, dict[str, pa.Array]]" = field(default_factory=dict)
    count: int | None = None
    info: CollectionInfo | None = None

    @property
    def row_bytes(self) -> int:
        # A boolean or a null is a bit or nothing here, and a byte on the wire.
        columns = [column for each in self.rows.values() for column in each.values()]
        return sum([column.get_total_buffer_size() + 2 * len(column) for column in columns])

    @property
    def nbytes(self) -> int:
        """The memory that it takes until it is sent."""
        return sum([each.nbytes for each in self.tensors.values()]) + ROW_COPIES * self.row_bytes
