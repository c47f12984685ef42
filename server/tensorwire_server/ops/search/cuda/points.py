"""`knn` of many points with few features and a small k: one launch, and a thread to each query."""

from itertools import product

from tensorwire_server.backends.cuda.kernel import Kernel, blocks
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.rows_on_cuda import DIFFERENCE_STEPS, Kind
from tensorwire_server.ops.rules import FLOAT32
from tensorwire_server.ops.search.cuda import screens
from tensorwire_server.ops.search.cuda.screens import POINT_FEATURES, POINT_STEPS
from tensorwire_server.ops.search.cuda.select import Scorer
from tensorwire_server.ops.search.cuda.source import TILE_ROWS, source
from tensorwire_server.ops.search.cuda.strips import Stage
from tensorwire_server.ops.search.request import Search

NEAREST_POINTS = Kernel(source("points.cu"), "nearest_points", product(POINT_FEATURES, POINT_STEPS))

# A thread keeps its best in order by insertion, which takes up to k steps.
MOST_K = 16
# Fewer threads leave most of a card idle, which matters once each has more than a few rows.
ENOUGH_QUERIES, FEW_ROWS = 8192, 4096


def suit(search: Search) -> bool:
    queries = search.count * (1 if search.lengths is None else len(search.lengths))
    return (
        0 < search.features <= POINT_FEATURES[-1]
        and 0 < (search.k or 0) <= MOST_K
        and search.corpus.dtype == FLOAT32
        and search.candidates is None
        and DIFFERENCE_STEPS.get(Kind.of(search.metric)) in POINT_STEPS
        and search.count >= screens.POINT_QUERIES
        and (queries >= ENOUGH_QUERIES or search.rows <= FEW_ROWS)
        and screens.fit_float32(search)
    )


class NearestPoints(Scorer):
    """It screens for itself, so it takes no marks."""

    def take(self, stage: Stage, marks: Array | None, picks: Array | None = None) -> None:
        search, queries, kind = self.search, self._queries, Kind.of(self.search.metric)
        width = min(each for each in POINT_FEATURES if each >= search.features)
        error = screens.direct_error(search.metric, search.features, FLOAT32)
        NEAREST_POINTS[width, DIFFERENCE_STEPS[kind]](
            self.ctx,
            (blocks(queries.height, TILE_ROWS), queries.matrices),
            TILE_ROWS,
            *(queries.scored, queries.height, search.features, kind, error),
            *(self._rows, *self._numbering, *stage, *self._filters, queries.first_own),
            *(queries.limits, queries.k, *queries.table),
        )
