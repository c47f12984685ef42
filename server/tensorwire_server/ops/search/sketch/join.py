"""The pairs within a radius, by a sketch."""

import bisect
import itertools

from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.cpu.panels import Pairs
from tensorwire_server.ops.search.join import Join
from tensorwire_server.ops.search.request import Take
from tensorwire_server.ops.search.sketch.codes import NO_RADII, Side
from tensorwire_server.ops.search.sketch.on_numpy import survivors
from tensorwire_server.ops.search.sketch.trial import BLOCK, Sketch
from tensorwire_server.ops.search.sorting import Scored

# A thread takes a block of queries through so many rows at a time: enough to repay packing the
# block, and few enough that the threads end together.
TILE_ROWS = 1 << 15


class SketchJoin(Join):
    def __init__(self, ctx: Context, sketch: Sketch) -> None:
        super().__init__(ctx, sketch.search)
        self._sketch = sketch

    def pairs(self, queries: Array, rows: Array, triangle: bool, take: Take) -> None:
        ctx, sketch, limits = self.ctx, self._sketch, self.search.limits
        assert limits is not None
        # The last blocks of a triangle are the longest, so they go first.
        starts = range(0, len(queries), BLOCK)[::-1]
        stops = [min(start + BLOCK, len(rows)) if triangle else len(rows) for start in starts]
        ends = [*itertools.accumulate(-(-stop // TILE_ROWS) for stop in stops)]

        def tile(number: slice) -> None:
            block = bisect.bisect(ends, number.start)
            start, first = starts[block], (ends[block] - number.stop) * TILE_ROWS
            asking, near = queries[start : start + BLOCK], rows[first : stops[block]][:TILE_ROWS]
            own = Side(sketch.queries, asking, sketch.balls.radii(asking, limits[asking]))
            others, lead = (
                Side(sketch.rows, near, NO_RADII),
                start - first if triangle else len(near),
            )
            for places in survivors(ctx, self.search.sizes, own, others, lead):
                if len(places.rows):
                    pairs = Pairs(asking[places.queries], near[places.rows])
                    distances = sketch.distances(ctx, pairs)
                    take(Scored(*pairs, distances).at(distances <= limits[pairs.queries]))

        ctx.parallel(ends[-1], 1, tile, reports=True)
