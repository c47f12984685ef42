"""The tree of a stored corpus, as an attachment.

The first is built in the background. Rows that were appended or changed since are *loose*, and are
searched beside it. Each search adds what they cost it to a debt, and the tree is built anew once
that would have paid for it. So no pattern of writes and searches takes much over twice the time of
the best choice. A search builds a tree itself only if that is the quickest way to its own answer.
"""

import threading
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorwire_server.core.attachments import Growing, Source
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.search.cpu.tree.layout import Tree, tree_bytes

# Once one row in this many has changed, the tree is dropped.
CHANGED_SHARE = 8


class Built(NamedTuple):
    """A tree of the first ``rows`` rows. It is replaced and never changed, so it needs no lock."""

    tree: Tree
    rows: int
    # Sorted.
    changed: Array

    def count_loose(self, rows: int) -> int:
        return len(self.changed) + max(rows - self.rows, 0)

    def loose(self, rows: int) -> Array:
        """Those among the first ``rows``, in order."""
        return np.append(self.changed[self.changed < rows], np.arange(self.rows, rows))


class KeptTree(Growing):
    def __init__(self) -> None:
        self.built: Built | None = None
        self.debt = 0.0
        # Whether any build has been started.
        self.tried = False
        # Nobody waits for it: while one call builds, the others go on as before.
        self.building = threading.Lock()

    def grow(self, ctx: Context, part: Source, capacity: int) -> bool:
        """The new rows are loose, and take no room until the next build."""
        return True

    def fill(self, ctx: Context, part: Source, rows: slice | NDArray[np.int64]) -> None:
        built = self.built
        if built is None or isinstance(rows, slice):
            return
        rows = rows[: rows.searchsorted(built.rows)]
        if (len(built.changed) + len(rows)) * CHANGED_SHARE > built.rows:
            self.built = None
            return
        places = built.changed.searchsorted(rows)
        new = places == built.changed.searchsorted(rows, "right")
        self.built = built._replace(changed=np.insert(built.changed, places[new], rows[new]))


@dataclass(frozen=True)
class KeepTree:
    """The recipe. One tree serves every p."""

    def nbytes(self, spec: Spec, capacity: int) -> int:
        return tree_bytes(capacity, spec.shape[1]) + 8 * capacity // CHANGED_SHARE

    def allocate(self, ctx: Context, part: Source, capacity: int) -> KeptTree:
        return KeptTree()
