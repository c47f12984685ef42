"""What a search costs with a tree and without, roughly, in nanoseconds of one thread."""

from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import PANEL

# A row fits one vector of the exact routine. With more features, a tree would prune nothing anyway.
MAX_FEATURES = 16
# A sorted shortlist takes time in the square of its length, and cannot stop halfway through a row.
MAX_K = 1 << 14
# A radius is taken to hold this many rows. With far more, both ways mostly score and sort.
MATCHES = 16
# Python's part in a scan, and in building and in searching a tree. A walk is charged a little more
# than a scan, so that searches too small to gain never earn a tree, and wait for it to compile.
SCAN_OVERHEAD, BUILD_OVERHEAD, WALK_OVERHEAD = 1.5e5, 1e5, 1.7e5


def suits(search: Search) -> bool:
    """Whether a tree can answer it at all."""
    return (
        0 < search.features <= MAX_FEATURES
        and search.metric.of_differences
        and search.metric.p >= 1
        and search.candidates is None
        and (search.k or 0) <= MAX_K
    )


def of_scan(search: Search, rows: int) -> float:
    """For so many eligible rows. Limits that start from nothing admit several times k rows."""
    metric, features = search.metric, search.features
    pair = 0.4 + 0.01 * features if metric.euclidean else 1.5 + 0.04 * features * metric.cost
    scores = min(rows, 5 * (search.k or MATCHES // 4))
    return SCAN_OVERHEAD + rows * (1 + search.count * pair) + search.count * scores * 60


def of_build(rows: int, features: int) -> float:
    return BUILD_OVERHEAD + rows * (5 * rows.bit_length() + 8 * features)


def of_walk(search: Search, rows: int, eligible: int) -> float:
    return WALK_OVERHEAD + search.count * of_query(search, rows, eligible)


def of_query(search: Search, rows: int, eligible: int) -> float:
    """In a tree of ``rows``, on data that fills all its dimensions, which is the worst.

    A cube that holds the wanted rows is ``side`` leaves long, so it touches (1 + side)^M of them.
    The ball of a smaller p has to be wider to hold as many.
    """
    features, k = search.features, min(search.k or MATCHES, eligible)
    side = (k * rows / eligible / PANEL) ** (1 / features) * (1 + 0.5 / search.metric.p)
    leaves = min((1 + side) ** features, rows / PANEL + 1)
    return float(100 + leaves * (10 + 4 * features) + k * (60 * search.metric.cost + k / 4))


def of_own_tree(search: Search, rows: int) -> float:
    """Of a tree that is built for this search, from so many eligible rows."""
    return of_build(rows, search.features) + of_walk(search, rows, rows)


def without_kept_tree(search: Search, rows: int) -> float:
    return min(of_scan(search, rows), of_own_tree(search, rows))
