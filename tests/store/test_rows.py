"""The sums of `add_to_rows` on both CPU back ends, against exact arithmetic."""

import tracemalloc

import numpy as np
import pytest

from tensorwire import InvalidArgumentError
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import HostPart
from tensorwire_server.core.spec import Spec
from tensorwire_server.store import rows, writes
from tensorwire_server.store.parts import Resident


@pytest.fixture(params=["numpy", "numba"])
def ctx(request):
    return Context(Backend(request.param, 2), 2)


def added(ctx, table, indices, values, scale):
    update = rows.Update.of(np.asarray(indices), np.asarray(values, table.dtype), table.shape[1:])
    rows.added(ctx, table, None, update, scale).apply(table)
    return table


@pytest.mark.parametrize("shape", [(7,), (7, 1), (40, 3, 5), (3000, 129)])
def test_sums_are_rounded_once(ctx, rng, shape):
    """Whole numbers of 24 bits have exact sums in float64, and not in float32."""
    table = rng.integers(-(2**24), 2**24, shape).astype(np.float32)
    indices = rng.integers(len(table), size=(len(table), 3))
    values = rng.integers(-(2**24), 2**24, (len(table), 1, *shape[1:]))
    expected = table.astype(np.int64)
    np.add.at(expected, indices, -3 * values)
    assert np.array_equal(added(ctx, table, indices, values, -3.0), expected.astype(np.float32))


@pytest.mark.parametrize("column", [0, 31, 32, 64])
def test_overflow_is_refused_and_an_infinite_term_is_not(ctx, column):
    table = np.zeros((1, 65), np.float32)
    table[0, column] = 3e38
    with pytest.raises(InvalidArgumentError, match="must fit float32"):
        added(ctx, table, [0], table, 1.0)
    infinite = np.where(table, np.inf, 0)
    assert np.array_equal(added(ctx, table, [0], infinite, 1.0), infinite)


@pytest.mark.parametrize("kind", [writes.SetRows, writes.AddToRows])
@pytest.mark.parametrize(
    ("stored", "sent"), [("f4", "f4"), ("f2", "f8"), ("i8", "f4"), ("i1", "i1")]
)
@pytest.mark.parametrize(
    ("shape", "indices", "values"),
    [
        ((4000, 64), (4000,), (4000, 64)),
        ((9000, 40), (900, 10), (900, 1, 1)),
        ((30_000,), (30_000,), ()),
    ],
)
def test_updates_need_no_more_than_they_plan(ctx, rng, kind, stored, sent, shape, indices, values):
    rows.warm(ctx)
    table = np.zeros(shape, stored)
    staged = writes.Staged(
        writes.State(Spec(shape, table.dtype)), Resident(table, table, None, None)
    )
    numbers = rng.permutation(shape[0]).reshape(indices)
    ctx.values = [HostPart(numbers), HostPart(np.ones(values, sent))]
    operands = [Operand(part.shape, part.dtype, slot) for slot, part in enumerate(ctx.values)]
    write = kind(indices=operands[0], values=operands[1])
    state, planned = write.plan(staged.state, None)
    tracemalloc.start()
    try:
        for count in (1, 2):  # The claims of a pipeline's writes add up.
            staged = write.stage(ctx, staged, state, None, None)
            assert tracemalloc.get_traced_memory()[1] <= count * planned
    finally:
        tracemalloc.stop()
