"""The memory of tensors that are staged: new buffers, and more rows for those that exist."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from tensorwire_server.core.attachments import Attachments as AnyAttachments
from tensorwire_server.core.budget import Budget, Claim
from tensorwire_server.core.mappings import HUGE_PAGE_BYTES, LARGE_BYTES, RESERVE_FACTOR, Mapping
from tensorwire_server.core.spec import Array
from tensorwire_server.store.attachments import Attachments
from tensorwire_server.store.parts import Resident

# A full buffer in the heap is copied to one with this share of spare rows, so that an append costs
# its own rows, amortised.
SPARE_ROWS = 0.5
# From this size a tensor that grows leaves the heap, where the arena of the thread that copied it
# would keep its pages. In a large budget the size is raised, to bound the number of small mappings.
LEAST_MAPPED_BYTES = 128 << 10
MAX_MAPPINGS = 4096
# A tensor that passes this share of the budget moves for the last time, while there is room for a
# copy: from that size a mapping's reserve covers the whole budget.
LAST_MOVE_SHARE = 2 / RESERVE_FACTOR


def reserve_bytes(resident: Resident) -> int:
    """The size that it can grow to without moving."""
    buffer, limit = resident.buffer, resident.claim.budget.limit
    mapping = Mapping.of(buffer)
    if mapping is None:
        return buffer.nbytes
    if mapping.reserve >= limit or buffer.nbytes >= LAST_MOVE_SHARE * limit:
        return mapping.reserve
    # Just short of the share, since a buffer of that size counts as having made its last move.
    return min(mapping.reserve, math.ceil(LAST_MOVE_SHARE * limit) - 1)


class Buffers:
    """Closing it gives back all that was not published. Do so before the names' next write."""

    def __init__(self, budgets: Sequence[Budget]) -> None:
        # Tensors are in the host's memory, and attachments in the back end's.
        self._attachment_budget = budgets[-1]
        self._claims = ExitStack()
        # Each buffer that has grown where it is, as it was before, and the claim for the growth.
        self._grown: list[tuple[Resident, Claim]] = []

    def adopt(
        self, buffer: Array, claim: Claim, attachments: AnyAttachments | None = None
    ) -> Resident:
        """Takes over ``buffer``, and its part of ``claim``."""
        own = self._claims.enter_context(claim.split(buffer.nbytes))
        return Resident(buffer, buffer, own, attachments or Attachments(self._attachment_budget))

    def extend(self, old: Resident, rows: int, claim: Claim) -> Resident:
        """``old`` with room for ``rows`` in all. ``claim`` covers the least that this takes."""
        if rows <= len(old.buffer):
            return old.with_length(rows)
        nbytes, mapping = old.with_rows(rows).nbytes, Mapping.of(old.buffer)
        if mapping is not None and nbytes <= (reserve := reserve_bytes(old)):
            # Up to the end of a huge page, since the system gives one only if it is all usable.
            spare = min(-nbytes % HUGE_PAGE_BYTES, reserve - nbytes, nbytes // 4)
            buffer = mapping.array(old.with_rows(rows + _afford(old, spare, claim)))
            growth = self._claims.enter_context(claim.split(buffer.nbytes - old.buffer.nbytes))
            self._grown.append((old, growth))
            return Resident(buffer[:rows], buffer, old.claim, old.attachments)
        if nbytes >= min(max(LEAST_MAPPED_BYTES, claim.budget.limit / MAX_MAPPINGS), LARGE_BYTES):
            buffer = Mapping.for_growth(nbytes).array(old.with_rows(rows))
        else:
            spare = _afford(old, int(old.nbytes * SPARE_ROWS), claim)
            buffer = np.empty(old.with_rows(rows + spare).shape, old.dtype)
        buffer[: old.shape[0]] = old.array
        return self.adopt(buffer, claim, old.attachments).with_length(rows)

    def shrink(self, old: Resident, kept: Array) -> Resident:
        """Moves the rows that are flagged to the front, while nobody reads ``old``."""
        count, buffer = 0, old.buffer
        for start in range(0, len(kept), old.block_rows):
            some = slice(start, start + old.block_rows)
            rows = old.array[some][kept[some]]
            buffer[count : (count := count + len(rows))] = rows
        if mapping := Mapping.of(buffer):
            mapping.truncate((buffer := buffer[:count]).nbytes)
            old.claim.resize(buffer.nbytes)
        return Resident(buffer[:count], buffer, old.claim, Attachments(self._attachment_budget))

    def keep_growth(self) -> None:
        """Call it just before publishing."""
        for old, growth in self._grown:
            old.claim.absorb(growth)
        self._grown.clear()

    def close(self) -> None:
        while self._grown:
            buffer = self._grown.pop()[0].buffer
            if mapping := Mapping.of(buffer):
                mapping.truncate(buffer.nbytes)
        self._claims.close()


def _afford(tensor: Resident, nbytes: int, claim: Claim) -> int:
    """Adds spare rows to ``claim``, up to ``nbytes`` if memory allows, and says how many."""
    row_bytes = tensor.with_rows(1).nbytes
    rows = nbytes // row_bytes if row_bytes else 0
    while not claim.try_resize(claim.nbytes + rows * row_bytes):
        rows //= 2
    return rows
