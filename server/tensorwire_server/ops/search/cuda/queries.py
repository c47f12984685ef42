"""Some queries on the device, with what a scan of the corpus has learnt about each."""

import copy

import numpy as np

from tensorwire_server.backends.cuda.kernel import Kernel, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, DType
from tensorwire_server.ops.distance.rows_on_cuda import THREADS, Kind, team_grid, type_code
from tensorwire_server.ops.rules import FLOAT32, FLOAT64
from tensorwire_server.ops.search.cuda import stand_ins
from tensorwire_server.ops.search.cuda.source import COUNTERS
from tensorwire_server.ops.search.cuda.stand_ins import INT8, Frame
from tensorwire_server.ops.search.found import Found
from tensorwire_server.ops.search.request import Search

PREPARE = Kernel(stand_ins.SOURCE, "prepare_queries", (INT8, FLOAT32))

# The doubles in ``Probe`` of stage.cuh.
PROBE_VALUES = 6
# The screen on codes loads those of up to this many queries, whether or not they all exist.
CODED_TOGETHER = 64
# As ``first_own``, it is no query's row.
NO_OWN_ROW = -(1 << 62)


def query_bytes(features: int) -> int:
    """As it is given, in float64, in a screen's form or on its way to a head, with its numbers."""
    return 16 * features + 3 * stand_ins.row_bytes(features, FLOAT32) + 320


class Queries:
    """``given`` is (Q, M), or (B, Q, M) for a batch, and holds the search's queries ``block``.

    One launch prepares them all, and empties their ``table``. Besides float64 they take the
    ``form`` that a screen reads: that of stand-ins if there is a ``frame``, else plain values.
    """

    def __init__(
        self,
        ctx: Context,
        search: Search,
        block: slice,
        given: Array,
        table: Found | None,
        form: DType,
        frame: Frame | None,
    ) -> None:
        xp, to_device, features = ctx.xp, ctx.backend.to_device, search.features
        self.block, self.height = block, given.shape[-2]
        self.matrices = given.shape[0] if given.ndim == 3 else 1
        self.count = count = self.matrices * self.height
        self.single = search.dtype == FLOAT32
        self.k = search.k or 0
        # The arguments that make a ``Table`` of stage.cuh.
        self.table = (None, None) if table is None else (table.distances, table.indices)
        self.groups = None if search.query_groups is None else to_device(search.query_groups[block])
        self.first_own = NO_OWN_ROW
        if search.first_query is not None:
            self.first_own = search.first_query + block.start - search.corpus.start
        # While a limit is NaN, no screen drops anything.
        self.limited = search.limits is not None
        self.limits = (
            to_device(search.limits_of(block)) if self.limited else xp.empty(count, FLOAT64)
        )
        self.counters = xp.empty((count, COUNTERS), np.uint64)
        if search.metric.of_bits:  # They are read as they are given, so no feature is converted.
            wide, features = None, 0
        else:
            wide = xp.empty((count, features), FLOAT64)
        self.scored = self.screened = given if wide is None else wide

        narrow = codes = self.probes = None
        width = stand_ins.code_width(features, form)
        if frame is not None:
            padded = blocks(count, CODED_TOGETHER) * CODED_TOGETHER if form == INT8 else count
            codes = self.screened = xp.empty((padded, width), form)
            self.probes = xp.empty((count, PROBE_VALUES), FLOAT64)
        elif form == FLOAT32:
            narrow = self.screened = xp.empty((count, features), FLOAT32)
        PREPARE[FLOAT32 if codes is None else form](
            ctx,
            team_grid(count),
            THREADS,
            *(given, type_code(given), count, features, Kind.of(search.metric), wide, narrow),
            *(frame and frame.values, width, codes, self.probes),
            *(None if self.limited else self.limits, self.counters),
            *(self.k, self.single, *self.table),
        )

    def some(self, part: slice) -> "Queries":
        """A view of some of them, with their values and limits. Tables and groups are not cut."""
        some = copy.copy(self)
        some.count = some.height = part.stop - part.start
        some.block = slice(self.block.start + part.start, self.block.start + part.stop)
        some.scored, some.limits = self.scored[part], self.limits[part]
        some.counters, some.first_own = self.counters[part], self.first_own + part.start
        return some
