"""Screens never change an answer, and the right one does the work."""

import collections
import math

import numpy as np
import pytest

# The GPU tests are collected without the packages that this needs.
pytest.importorskip("tensorwire_server.backends.cpu.jit")

from tensorwire_server.core.backend import Backend
from tensorwire_server.core.parts import HostPart
from tensorwire_server.core.spec import Spec
from tensorwire_server.ops.search.cpu import exact_on_numba, one_pass_on_numba, scan, searches
from tensorwire_server.ops.search.cpu.screens import (
    codes_on_numba,
    compact_on_numba,
    on_numba,
    product_on_numba,
)
from tensorwire_server.ops.search.cpu.screens import on_numpy as screens_on_numpy
from tensorwire_server.ops.search.cpu.screens.on_numpy import NoScreen
from tests.ops.search.reference import (
    COSINE,
    EUCLIDEAN,
    HARD_DATA,
    METRICS,
    NEG_DOT,
    PRODUCT_METRICS,
    assert_nearest,
    assert_same,
    metric_id,
)
from tests.support.in_process import InProcess
from tests.support.stored import StoredCorpus

pytestmark = pytest.mark.usefixtures("no_tree")

NUMBA, NUMPY = Backend("numba", 2), Backend("numpy", 2)
ALL_SCREENS, ONE_PASS = scan.screens, searches.in_one_pass
SCREENS = {
    "compact": (NUMBA, "CompactScreen", PRODUCT_METRICS),
    "split": (NUMBA, "CompactScreen", PRODUCT_METRICS),
    "product": (NUMBA, "ProductScreen", PRODUCT_METRICS),
    "difference": (NUMBA, "DifferenceScreen", [m for m in METRICS if m not in (COSINE, NEG_DOT)]),
    "numpy": (NUMPY, "ProductScreen", PRODUCT_METRICS),
}


@pytest.fixture(params=SCREENS)
def screen(request, monkeypatch):
    """Runs a call through one screen alone, and holds it to the bits that no screen gives.

    The compact screen runs both in a scan and in the one compiled pass.
    """
    backend, name, metrics = SCREENS[request.param]
    monkeypatch.setattr(screens_on_numpy, "MIN_SCREENED_STEPS", 0)
    monkeypatch.setattr(
        codes_on_numba, "SPLIT_FEATURES", 0 if request.param == "split" else 1 << 20
    )

    def unscreened(ctx, search, density):
        return [lambda queries: NoScreen(search, queries)]

    def only_this(ctx, search, density):
        return [make for make in ALL_SCREENS(ctx, search, 16) if make.func.__name__ == name]

    def check(op, *arguments, **options):
        monkeypatch.setattr(scan, "screens", unscreened)
        monkeypatch.setattr(searches, "in_one_pass", lambda ctx, search: None)
        expected = getattr(InProcess(backend), op)(*arguments, **options)
        monkeypatch.setattr(scan, "screens", only_this)
        assert_same(getattr(StoredCorpus(backend), op)(*arguments, **options), expected)
        if op == "knn" and name == "CompactScreen":
            monkeypatch.setattr(searches, "in_one_pass", ONE_PASS)
            assert_same(StoredCorpus(backend).knn(*arguments, **options), expected)
            if arguments[0] is not None:  # A lone query takes another loop.
                alone = StoredCorpus(backend).knn(arguments[0][:1], *arguments[1:], **options)
                assert_same(alone, [each[:1] for each in expected])
        return expected

    check.backend, check.metrics = backend, metrics
    return check


def check_both_ops(screen, rng, queries, corpus, **options):
    nearest = screen("knn", queries, corpus, int(rng.choice([1, 4, 30])), **options)
    # A radius that some row lies at exactly.
    radius = float(rng.choice(nearest.distances[:, -1]))
    screen("radius_search", queries, corpus, 0 if math.isnan(radius) else radius, **options)


@pytest.mark.parametrize("kind", HARD_DATA)
def test_hard_data(screen, rng, kind):
    for metric in screen.metrics:
        for dtype in (np.float32, np.float64):
            count, features = rng.integers(3, 10), rng.choice([1, 2, 3, 15, 16, 17, 40])
            rows = HARD_DATA[kind](rng, (rng.integers(200, 600), features))
            queries = rng.permutation(rows)[:count].astype(rng.choice([dtype, np.float64]))
            mask = rng.random(len(rows)) < rng.choice([0.3, 1])
            check_both_ops(screen, rng, queries, rows.astype(dtype), mask=mask, **metric)


@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [(np.float32, (-44, -38, -20, 0, 19, 37)), (np.float64, (-322, -300, -160, 0, 153, 307))],
)
def test_every_scale(screen, rng, dtype, exponents):
    """Queries and corpus at the ends of the range, together and apart, and with stray rows."""
    for metric in screen.metrics:
        for exponent in exponents:
            for other in (exponent, rng.choice(exponents)):
                corpus = rng.standard_normal((120, 5)) * 10.0**exponent
                corpus[::17] = rng.standard_normal((8, 5)) * 10.0 ** rng.choice(exponents)
                queries = rng.standard_normal((3, 5)) * 10.0**other
                check_both_ops(screen, rng, queries.astype(dtype), corpus.astype(dtype), **metric)


@pytest.mark.parametrize("dtype", ["f2", "i1", "u1", "?", "i8"])
def test_other_types_and_self_search(screen, rng, dtype):
    corpus = rng.integers(0, 4, (150, 19)).astype(dtype)
    for metric in screen.metrics:
        check_both_ops(screen, rng, None, corpus, **metric)


def test_rows_that_tie_only_once_rounded(screen, rng):
    """From far away, thousands of true distances round to a few, and the lowest indices win."""
    corpus = rng.standard_normal((3000, 4)).astype(np.float32) + np.float32([3e6, 0, 0, 0])
    queries = rng.standard_normal((4, 4)) + np.array([1e8, 0, 0, 0])
    for metric in screen.metrics:
        check_both_ops(screen, rng, queries, corpus, **metric)


@pytest.mark.parametrize("features", [516, 517, 4097])
def test_the_largest_integer_products(screen, rng, features):
    """Rows of ±1 have every code at its limit, so a wrong query scale would overflow."""
    corpus = rng.choice(np.float32([-1, 1]), (140, features))
    corpus[70:] = -corpus[:70]
    for metric in screen.metrics[::3]:
        check_both_ops(screen, rng, corpus[60:63], corpus, **metric)


def test_products_whose_roundings_add_up(screen, rng):
    """In long rows of one value, every addition of a float32 sum errs the same way."""
    corpus = np.repeat(rng.uniform(-2, 2, (200, 1)).astype(np.float32), 1024, axis=1)
    assert screen("radius_search", corpus, corpus, 0)[1].tolist() == list(range(200))


def test_points_whose_products_underflow(screen, rng):
    """Some rows lie very close about the centre, while the rest set the scale."""
    for size in (1e-20, 1e-22, 1e-23):
        corpus = rng.standard_normal((300, 3), np.float32)
        corpus[:120] *= size
        for metric in screen.metrics[::3]:
            check_both_ops(screen, rng, corpus[:8], corpus, **metric)


def test_residuals_that_point_at_the_query(screen, rng):
    """The worst case of the bound: all that the codes leave out of a row lies along the query."""
    levels = rng.integers(-20, 20, (40, 8)).repeat(30, axis=0) + rng.uniform(-0.49, 0.49, (1200, 1))
    levels[:, 0] = 127
    corpus = rng.permutation(np.vstack([levels, -levels, np.zeros((2400, 8))])).astype(np.float32)
    queries = np.r_[0, np.ones(7)] * np.array([[3], [-50], [1e3]])
    for metric in screen.metrics:
        for _ in range(4):
            check_both_ops(screen, rng, queries, corpus, **metric)


def at_the_bound(rng, metric):
    """Queries, and a corpus that starts with a row whose residual points at each of them.

    The first feature sets the steps. Each query's own residual points back at its row.
    """
    signs = rng.choice([-1.0, 1.0], (8, 383))
    most = codes_on_numba.QUERY_LEVELS
    rows = np.c_[np.full(8, 127), signs * 0.49]
    queries = np.c_[np.full(8, most), signs * (most - 0.49)] * (127 / most)
    if metric is NEG_DOT:  # There the query's residual would leave room, so it has none.
        queries[:, 1:] = signs * 127
    return queries, np.vstack([rows, np.zeros((120, 384))])


@pytest.mark.parametrize("screen", ["compact"], indirect=True)
@pytest.mark.parametrize("metric", [EUCLIDEAN, NEG_DOT], ids=metric_id)
def test_the_bounds_of_the_codes_hold_and_have_little_to_spare(screen, rng, monkeypatch, metric):
    queries, corpus = at_the_bound(rng, metric)
    radii = InProcess(NUMBA).knn(queries, corpus, 1, **metric).distances[:, 0]
    assert screen("radius_search", queries, corpus, radii, **metric)[1].tolist() == list(range(8))

    fill, encode = codes_on_numba.CompactCorpus.fill, codes_on_numba.encode_queries

    def shorter_row_residuals(copy, *arguments):
        fill(copy, *arguments)
        copy.rows[1][:, product_on_numba.RESIDUAL] *= 0.97

    def shorter_query_residuals(*arguments):
        *codes, table = encode(*arguments)
        return *codes, table * np.c_[[1, 1, 1, 0.97, 1]]

    faults = [(codes_on_numba.CompactCorpus, "fill", shorter_row_residuals)]
    if metric == EUCLIDEAN:
        faults.append((compact_on_numba, "encode_queries", shorter_query_residuals))
    for fault in faults:
        with monkeypatch.context() as patch:
            patch.setattr(*fault)
            with pytest.raises(AssertionError):
                screen("radius_search", queries, corpus, radii, **metric)


def test_every_screen_keeps_rows_at_the_limit_and_has_no_ten_thousandth_to_spare(
    screen, rng, monkeypatch
):
    """Each radius is one row's very distance. In a plane, many residuals point at their query."""
    right, modules = screens_on_numpy.reaches, (compact_on_numba, on_numba)
    for metric in screen.metrics:
        queries, corpus = rng.standard_normal((2, 200, 2)).astype(rng.choice(["f4", "f8"]))
        own = np.arange(len(corpus))[:, None]
        radii = InProcess(screen.backend).knn(queries, corpus, 1, candidates=own, **metric)[0][:, 0]
        screen("radius_search", queries, corpus, radii, **metric)
        with monkeypatch.context() as patch:
            for module in (*modules, product_on_numba, screens_on_numpy):
                patch.setattr(module, "reaches", lambda *a: right(*a) - 1e-4 * abs(right(*a)))
            with pytest.raises(AssertionError):
                screen("radius_search", queries, corpus, radii, **metric)


@pytest.mark.parametrize("kind", HARD_DATA)
def test_the_one_pass_leaves_out_what_a_scan_does(rng, monkeypatch, kind):
    """On several threads, in many calls of its kernel, with a copy, one of its own, and none."""
    monkeypatch.setattr(one_pass_on_numba, "MIN_TASK_PRODUCTS", 1)
    monkeypatch.setattr(one_pass_on_numba, "TILE_PRODUCTS", 1 << 20)
    monkeypatch.setattr(one_pass_on_numba, "PATIENCE", math.inf)
    corpus = HARD_DATA[kind](rng, (700, 21)).astype(np.float32)
    groups = rng.integers(0, 3, len(corpus))
    for metric in PRODUCT_METRICS:
        for queries, options in (
            (corpus[:37], {"mask": rng.random(len(corpus)) < 0.7}),
            (corpus[:37], {"groups": groups, "query_groups": groups[:37]}),
            (None, {}),
        ):
            arguments = queries, corpus, int(rng.choice([1, 5, 40]))
            expected = InProcess(NUMPY).knn(*arguments, **options, **metric)
            for ops in (StoredCorpus(NUMBA), InProcess(NUMBA)):
                assert_same(ops.knn(*arguments, **options, **metric), expected)


@pytest.mark.parametrize("count", [1, 2])
def test_a_few_queries_take_the_compact_screen(scored, rng, count):
    rows = rng.standard_normal((20_003, 100), np.float32)
    result = StoredCorpus(NUMBA).knn(rows[:count], rows[3:], 5)
    assert_nearest(result, rows[:count], rows[3:], 5)
    assert list(scored) == ["CompactScreen"]
    assert scored["CompactScreen"] < count * 20_000 * 0.04


@pytest.mark.parametrize("metric", [EUCLIDEAN, COSINE, NEG_DOT], ids=metric_id)
def test_the_one_pass_scores_few_more_rows_than_enter_its_heaps(monkeypatch, rng, metric):
    """It counts each score as needless, and takes 4 off for each that was within the limit."""
    needless, kernel = [], one_pass_on_numba._scan
    monkeypatch.setattr(
        one_pass_on_numba, "_scan", lambda *a: needless.append(kernel(*a)) or needless[-1]
    )
    rows = rng.standard_normal((2200, 32), np.float32)
    rows[200::50] = np.nan
    StoredCorpus(NUMBA).knn(rows[:200], rows[200:], 10, **metric)
    assert -3 * 200 * 10 * 7 < sum(count for _, count in needless) < -2 * 200 * 10 * 5


@pytest.mark.parametrize("backend", [NUMBA, NUMPY], ids=["numba", "numpy"])
def test_a_narrow_filter_needs_no_screen_and_no_copy(scored, rng, backend):
    corpus, mask = rng.standard_normal((20_000, 40), np.float32), rng.random(20_000) < 0.02
    ops = StoredCorpus(backend)
    result = ops.knn(corpus[:5], corpus, 70, mask=mask)
    assert (scored, ops.budget.used) == ({"NoScreen": 5 * mask.sum()}, 0)
    distances, places = InProcess(backend).knn(corpus[:5], corpus[mask], 70)
    assert_same(result, (distances, np.flatnonzero(mask)[places]))


@pytest.mark.parametrize("kind", HARD_DATA)
def test_numpy_and_numba_give_the_same_bits(rng, kind):
    for metric in (*METRICS, {"p": 0}, {"p": 0.5}, {"p": 1.7}, {"p": 40}):
        for dtype, scale in (("f4", 1), ("f8", 1), ("f8", 1e-170), ("f8", 1e160)):
            shape = 60, rng.choice([1, 3, 15, 16, 17, 40, 300])
            with np.errstate(all="ignore"):
                corpus = (HARD_DATA[kind](rng, shape) * scale).astype(dtype)
            call = corpus[:5], corpus, 60
            assert_same(
                InProcess(NUMBA).knn(*call, **metric), InProcess(NUMPY).knn(*call, **metric)
            )


def test_one_compiled_kernel_serves_every_type_and_metric(rng):
    for dtype in ("f2", "f4", "f8", "i1", "u8"):
        corpus = rng.integers(0, 9, (900, 20)).astype(dtype)
        for metric in PRODUCT_METRICS:
            StoredCorpus(NUMBA).knn(corpus[:5], corpus, 2, **metric)
            StoredCorpus(NUMBA).radius_search(corpus[:5], corpus, 2, **metric)
            InProcess(NUMBA).radius_search(corpus[:5], corpus, 2, **metric)
    integer_kernels = compact_on_numba._hits, one_pass_on_numba._start, one_pass_on_numba._scan
    for kernel in (exact_on_numba._score, product_on_numba._points, *integer_kernels):
        assert len(kernel.signatures) == 1


@pytest.fixture
def scored(monkeypatch):
    """The number of pairs that each kind of screen has let through, with every search a scan."""
    counts = collections.Counter()

    def counted(screen):
        def survivors(tile, limits):
            for pairs in type(screen).survivors(screen, tile, limits):
                counts[type(screen).__name__] += len(pairs.rows)
                yield pairs

        screen.survivors = survivors
        return screen

    def counting(*arguments):
        return [
            lambda queries, make=make: counted(make(queries)) for make in ALL_SCREENS(*arguments)
        ]

    monkeypatch.setattr(scan, "screens", counting)
    monkeypatch.setattr(searches, "in_one_pass", lambda ctx, search: None)
    return counts


@pytest.mark.parametrize("metric", [EUCLIDEAN, COSINE, NEG_DOT], ids=metric_id)
@pytest.mark.parametrize("data", ["gaussian", "shifted", "outliers", "tiny", "sorted"])
def test_the_product_screens_drop_nearly_every_row(scored, rng, metric, data):
    rows = rng.standard_normal((20_128, 24), np.float32)
    if data == "shifted":
        rows += 1000
    elif data == "outliers":
        rows[128::500], rows[129::10] = 1e30, np.nan
    elif data == "tiny":
        rows *= 1e-15
    elif data == "sorted":
        rows[:, 0] += np.linspace(300, 100, len(rows))
        rows[:128, 0] = 100
    for ops, name in (
        (StoredCorpus(NUMBA), "CompactScreen"),
        (InProcess(NUMBA), "ProductScreen"),
        (InProcess(NUMPY), "ProductScreen"),
    ):
        scored.clear()
        ops.knn(rows[:128], rows[128:], 5, **metric)
        assert scored.keys() == {name}
        # Read from the front, every sorted row would be nearer than those before it.
        assert scored[name] < 128 * 20_000 * (0.3 if data == "sorted" else 0.04)


def test_tight_clusters_move_a_search_from_screen_to_screen(scored, rng):
    corpus = rng.standard_normal((2, 24))[rng.integers(2, size=100_000)]
    corpus = (corpus + 1e-5 * rng.standard_normal(corpus.shape)).astype(np.float32)
    result = StoredCorpus(Backend("numba", 1)).knn(corpus[:64], corpus, 3)
    assert list(scored) == ["CompactScreen", "ProductScreen", "DifferenceScreen"]
    assert sum(scored.values()) < 64 * 100_000 * 0.05
    assert_nearest(type(result)(*(part[:1] for part in result)), corpus[:1], corpus, 3)


def test_the_one_pass_gives_tight_clusters_up_to_the_scan(monkeypatch, rng):
    corpus = rng.standard_normal((2, 24))[rng.integers(2, size=100_000)]
    corpus = (corpus + 1e-5 * rng.standard_normal(corpus.shape)).astype(np.float32)
    answers = []
    monkeypatch.setattr(searches, "in_one_pass", lambda *a: answers.append(ONE_PASS(*a)))
    for rows in (corpus, rng.standard_normal(corpus.shape)):
        StoredCorpus(NUMBA).knn(rows[:64], rows, 3)
    assert [answer is None for answer in answers] == [True, False]


def test_the_float_screen_serves_when_memory_is_short(scored, rng):
    corpus = rng.standard_normal((2000, 32), np.float32)
    ops = StoredCorpus(NUMBA, limit=corpus.nbytes // 8)
    assert_nearest(ops.knn(corpus[:8], corpus, 3), corpus[:8], corpus, 3)
    assert (list(scored), ops.budget.used) == (["ProductScreen"], 0)


def test_the_compact_copy_is_a_quarter_and_serves_three_metrics(rng):
    corpus = rng.standard_normal((1600, 384), np.float32)
    ops = StoredCorpus(NUMBA)
    for metric in ("euclidean", "sqeuclidean", "neg_dot"):
        ops.knn(corpus[0], corpus, 1, metric=metric)
    recipe = codes_on_numba.Compact(normalise=False)
    made = recipe.allocate(None, HostPart(corpus), len(corpus))
    size = sum(array.nbytes for array in (*made.rows, made.frame.centre, made.encoding[0]))
    assert ops.budget.used == size == recipe.nbytes(Spec(corpus.shape, corpus.dtype), len(corpus))
    assert size < 0.28 * corpus.nbytes


@pytest.mark.parametrize("metric", [EUCLIDEAN, COSINE, NEG_DOT], ids=metric_id)
def test_the_compact_copy_follows_appends_and_updates(scored, rng, metric):
    rows = rng.standard_normal((1500, 33), np.float32)
    rows[900:] = rows[900:] * 50 + 20  # Unlike the rows that the frame was sampled from.
    ops = StoredCorpus(NUMBA)
    for count in (600, 601, 615, 890, 901, 1500, 1490):
        queries = rows[count - 8 : count].copy()
        changed = np.array([3, count - 20])
        rows[changed] = queries[:2] * 1.001
        ops.attachments.mark_stale(changed)
        result = ops.knn(queries, rows[:count], 4, **metric)
        assert_nearest(result, queries, rows[:count], 4, metric)
    assert "CompactScreen" in scored


@pytest.fixture
def encoded(monkeypatch):
    """The number of rows that each call has added to a compact copy."""
    counts, fill = [], codes_on_numba.CompactCorpus.fill

    def counted(copy, ctx, part, rows):
        counts.append(len(part.read(rows)))
        fill(copy, ctx, part, rows)

    monkeypatch.setattr(codes_on_numba.CompactCorpus, "fill", counted)
    return counts


@pytest.mark.parametrize("metric", [EUCLIDEAN, COSINE], ids=metric_id)
def test_an_append_adds_only_its_own_rows_to_the_copy(encoded, rng, metric):
    """On the way, the codes move from the heap to mappings, and then grow there."""
    rows, ops = rng.standard_normal((12_000, 400), np.float32), StoredCorpus(NUMBA)
    counts = [1000, 1001, 1500, 5000, 7003, 7004, 12_000]
    for count in counts:
        arguments = rows[[0, count // 2, count - 1]] + 0.1, rows[:count], 3
        assert_same(ops.knn(*arguments, **metric), InProcess(NUMBA).knn(*arguments, **metric))
    assert encoded == np.diff([0, *counts]).tolist()


def test_the_copy_is_made_anew_once_most_rows_lie_far_from_its_centre(encoded, scored, rng):
    rows, ops = rng.standard_normal((9000, 32), np.float32), StoredCorpus(NUMBA)
    rows[2000:] += 1000
    for count in (2000, 2500, 9000):
        scored.clear()
        ops.radius_search(rows[count - 8 : count], rows[:count], 5)
    assert encoded == [2000, 500, 9000]
    assert scored["CompactScreen"] < 8 * 9000 * 0.04
