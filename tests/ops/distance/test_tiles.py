"""The CPU's distance tiles: their error bound, memory, threads and cancellation."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensorwire_server.core.backend import Backend
from tensorwire_server.core.cancellation import CallCancelledError
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.ops import registry
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.distance.tile_on_numpy import fill_tile, relative_error
from tensorwire_server.ops.distance.tiling import BLOCK_ELEMENTS, PairTiling, rows_of
from tests.ops.distance import reference
from tests.ops.distance.test_distance import NORMS, both_floats, each
from tests.ops.distance.test_grad import SOME, operands
from tests.support.in_process import InProcess, Planned, Traced, gate_cancelled_after, most, running


def test_tiles_cover_every_pair_once_within_their_limits(rng):
    for _ in range(200):
        shape = (*rng.integers(1, 5, rng.integers(3)).tolist(), *rng.integers(1, 90, 2).tolist())
        features, pairs = int(rng.choice([1, 9000, 1 << 20])), int(rng.choice([200, 3000, 10**6]))
        tiling = PairTiling(shape, features, pairs)
        if tiling.count > 500:
            continue
        seen, visited = np.zeros(shape, int), np.zeros((*[1] * (len(shape) - 2), shape[-1], 1), int)
        for tile in tiling:
            seen[tile] += 1
            rows_of(visited, tile, 1)[...] += 1
            assert seen[tile].size <= tiling.pairs <= pairs
        assert (seen == 1).all()
        assert (visited == tiling.visits(visited.shape, 1)).all()
        assert tiling.elements <= 2 * max(BLOCK_ELEMENTS, features)


@each([*NORMS, {"p": 0.1}, {"p": 7}, {"p": 77.7}, {"metric": "sqeuclidean"}])
@both_floats
def test_a_tile_keeps_its_error_bound_and_its_columns(cpu_ops, rng, measure, dtype):
    metric = Metric.parse(measure.get("metric", "minkowski"), measure.get("p"))
    for rows, features in [(30, 1), (9, 3), (1, 70), (9, 70)]:
        scales = 2.0 ** rng.integers(-55, 55, (rows, 1))
        x = (rng.standard_normal((rows, features)) * scales).astype(dtype)
        y = np.concatenate(
            [x[:3] * dtype(1.001), 0 * x[:1], x[:1] + rng.normal(size=(30, features))], dtype=dtype
        )
        wide = np.full((rows, len(y) + 3), -7, dtype)
        ctx = Context(cpu_ops.backend, 1)
        with running(ctx):
            fill_tile(ctx, metric, x, y, wide[:, 1:-2])
        assert (wide[:, [0, -2, -1]] == -7).all()
        exact, bound = (
            reference.cdist(x, y, **measure),
            1 + np.longdouble(relative_error(metric, features, x.dtype)),
        )
        slack = features * np.finfo(dtype).smallest_subnormal
        assert (wide[:, 1:-2] >= exact / bound - slack).all()
        assert (
            (wide[:, 1:-2] <= exact * bound + slack) | (exact * bound > np.finfo(dtype).max)
        ).all()


@each(SOME[:2])
@pytest.mark.parametrize(("x_shape", "y_shape"), [((900, 9), (1100, 9)), ((30, 9), (40, 600, 9))])
def test_threads_do_not_change_a_bit(cpu_ops, rng, measure, x_shape, y_shape):
    x, y, grad = operands(rng, x_shape, y_shape)
    alone = InProcess(Backend(cpu_ops.backend.name, threads=1))
    assert_array_equal(cpu_ops.cdist(x, y, **measure), alone.cdist(x, y, **measure))
    results = (ops.cdist_grad(x, y, grad, **measure) for ops in (cpu_ops, alone))
    for shared, single in zip(*results, strict=True):
        assert_array_equal(shared, single)


@each([{"p": 0}, {"p": 2}, {"metric": "cosine"}])
@pytest.mark.parametrize("dtype", ["i1", pytest.param("i4", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [
        ((700, 1), (700, 1)),
        ((1, 300), (4000, 300)),
        ((9, 70_000), (9, 70_000)),
        ((2, 30), (9000, 3, 30)),
    ],
)
def test_scratch_is_within_the_plan(cpu_ops, rng, measure, dtype, x_shape, y_shape):
    x, y, grad = operands(rng, x_shape, y_shape)
    traced = Traced(cpu_ops.backend)
    traced.cdist(x.astype(dtype), y.astype(dtype), **measure)
    traced.cdist_grad(x.astype(dtype), y.astype(dtype), grad, **measure)
    assert traced.scratch < 128 << 20


@each([{"p": 0.5}, {"p": 2}, {"metric": "cosine"}, {"metric": "neg_dot"}])
@pytest.mark.parametrize("features", [1, 20])
def test_scratch_is_within_the_plan_when_pairs_are_in_doubt(rng, measure, features):
    x = np.repeat(rng.standard_normal((5, features)), 60, 0) * 1e200
    traced = Traced(Backend("numpy", 1))
    traced.SLACK = 1 << 17
    traced.cdist(x, x, **measure)
    traced.cdist_grad(x / 1e200, x / 1e200, np.ones((300, 300)), **measure)


@both_floats
def test_a_wider_type_claims_its_own_scratch(cpu_ops, rng, dtype):
    x, y, grad = operands(rng, (2, 40), (8000, 40), dtype)
    x[0, 0] = np.finfo(dtype).tiny
    traced = Traced(cpu_ops.backend)
    traced.cdist_grad(x, y, grad)
    assert traced.reserved > 8 * y.size


def test_a_small_call_plans_little_scratch():
    x, grad = (Operand(shape, np.dtype("f4")) for shape in [(16, 8), (16, 16)])
    for op, fields in [("cdist", {"x": x, "y": x}), ("cdist_grad", {"x": x, "y": x, "grad": grad})]:
        assert most(registry.plan(op, fields), Backend("numpy", 1)).nbytes < 1 << 18


@pytest.mark.parametrize("threads", [1, 2, 64])
@pytest.mark.parametrize(
    ("x_shape", "y_shape"), [((64, 64, 16384),) * 2, ((20480, 128), (2048, 128)), ((40960, 3),) * 2]
)
def test_large_calls_plan_little_scratch(threads, x_shape, y_shape):
    x, y, grad = (
        Operand(s, np.dtype("f4")) for s in (x_shape, y_shape, (*x_shape[:-1], y_shape[-2]))
    )
    for op, fields in [("cdist", {"x": x, "y": y}), ("cdist_grad", {"x": x, "y": y, "grad": grad})]:
        assert most(registry.plan(op, fields), Backend("numpy", threads)).nbytes <= 256 << 20


@pytest.mark.slow
def test_wide_batches_against_themselves_need_little_scratch(rng):
    x = rng.standard_normal((64, 64, 16384), np.float32)
    traced = Traced(Backend("numba", threads=2))
    dx, dy = traced.cdist_grad(x, x, np.ones((64, 64, 64), np.float32))
    assert traced.scratch <= 256 << 20
    np.testing.assert_allclose(dx[-1], dy[-1], atol=1e-5)


@pytest.mark.parametrize("op", ["cdist", "cdist_grad"])
def test_a_cancelled_call_stops_between_tiles(cpu_ops, rng, op):
    fields = dict(zip(("x", "y", "grad"), operands(rng, (1000, 8), (1000, 8)), strict=True))
    if op == "cdist":
        del fields["grad"]
    with pytest.raises(CallCancelledError):
        Planned(op, fields).run(Backend(cpu_ops.backend.name, 1), gate=gate_cancelled_after(2))


@both_floats
def test_the_vector_power_keeps_its_error_bound(rng, dtype):
    from tests.ops.distance.power import powers  # Only here, since it needs Numba.

    info = np.finfo(dtype)
    wide = 2.0 ** rng.uniform(info.minexp - info.nmant, info.maxexp - 0.01, 3000)
    bases = np.concatenate([wide, rng.uniform(0.5, 2, 3004), [0, 1, np.inf, np.nan]]).astype(dtype)
    for exponent in (1e-30, 0.01, 1 / 3, 0.999, 1, 1.7, 2, 13.1, 1000.3, 1e30):
        got = powers(bases, float(exponent))
        with np.errstate(all="ignore"):
            exact = bases.astype(np.longdouble) ** exponent
            rounded = exact.astype(dtype)
            allowed = (3 * exponent + 32) * info.eps / 2 * exact + info.smallest_subnormal
            close = (abs(got - exact) <= allowed) & np.isfinite(rounded)
        assert_array_equal(got[~close], rounded[~close])
        assert_array_equal(got[-4:], bases[-4:])
