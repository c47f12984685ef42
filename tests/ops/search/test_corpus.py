"""A corpus in a file gives the bits that one array gives."""

import pickle

import numpy as np
import pytest

from tensorwire_server.core.budget import Budget
from tensorwire_server.core.parts import HostPart, Location
from tensorwire_server.ops.search import kernels
from tensorwire_server.ops.search.filter import Filter
from tensorwire_server.ops.search.sizes import Sizes
from tensorwire_server.store.attachments import Attachments
from tests.conftest import in_process
from tests.ops.search.reference import COSINE, EUCLIDEAN, HARD_DATA, NEG_DOT, assert_same
from tests.ops.search.test_chosen_rows import check_random_searches, grid
from tests.support.in_process import InProcess, Traced


class InFile(HostPart):
    """Copies what is read, as a file does, and counts the rows."""

    location = Location.FILE
    rows_read = 0

    def read(self, rows=None):
        values = super().read(rows).copy()
        self.rows_read += len(values)
        return values


class WithCorpus(InProcess):
    """Gives each search ``part`` as its corpus, and halves its sizes ``shrinks`` times."""

    def __init__(self, backend, part, shrinks=0):
        super().__init__(backend)
        self.part, self.shrinks = part, shrinks

    def _plan(self, op, fields):
        return super()._plan(op, fields | {"corpus": self.part})

    def _workspace(self, plan):
        return next(w for w in plan.workspaces(self.backend) if w.tile_divisor == 2**self.shrinks)


class TracedWithCorpus(WithCorpus, Traced):
    pass


@pytest.mark.parametrize(
    "target", ["numpy", "numba", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_a_file_with_any_filters(rng, monkeypatch, target):
    corpus = grid(rng, 24, 3)
    ops = WithCorpus(in_process(target).backend, InFile(corpus))
    for rows in (7, 24):
        monkeypatch.setattr(Sizes, "part_rows", lambda self, row_bytes, rows=rows: rows)
        check_random_searches(ops, rng, corpus, times=5)


@pytest.mark.parametrize("kind", ["gaussian", "tied", "drifting", "not-finite"])
@pytest.mark.parametrize("budget", [0, 1 << 30])
def test_a_file_has_the_bits_of_an_array(cpu_ops, rng, kind, budget):
    """At the least sizes it streams in three parts, and a self-search takes two rounds."""
    corpus = HARD_DATA[kind](rng, (3000, 50)).astype(np.float32)
    ops = WithCorpus(cpu_ops.backend, InFile(corpus, 0, Attachments(Budget(budget))), shrinks=6)
    for metric in (EUCLIDEAN, COSINE, NEG_DOT, {"p": 1}):
        call = corpus[::700], corpus, int(rng.choice([1, 70, 2000]))
        nearest = cpu_ops.knn(*call, **metric)
        assert_same(ops.knn(*call, **metric), nearest)
        call = corpus[::700], corpus, np.nan_to_num(nearest.distances[:, -1])
        assert_same(ops.radius_search(*call, **metric), cpu_ops.radius_search(*call, **metric))
    few = corpus[:200]
    ops.part = InFile(few, 0, Attachments(Budget(budget)))
    assert_same(ops.knn(None, few, 3), cpu_ops.knn(None, few, 3))


def test_each_part_starts_from_the_limits_of_those_before(rng, monkeypatch):
    corpus, queries = rng.standard_normal((2, 60, 4), np.float32)
    one, nearest, limits = in_process("numpy"), kernels.nearest, []
    expected = [one.knn(queries, corpus[:rows], 3).distances[:, -1] for rows in (20, 40)]
    monkeypatch.setattr(kernels, "nearest", lambda c, s: limits.append(s.limits) or nearest(c, s))
    monkeypatch.setattr(Sizes, "part_rows", lambda self, row_bytes: 20)
    WithCorpus(one.backend, InFile(corpus)).knn(queries, corpus, 3)
    assert limits[0] is None
    np.testing.assert_array_equal(limits[1:], expected)


def test_only_survivors_and_chosen_rows_are_read(rng):
    corpus = rng.standard_normal((20_000, 32), np.float32)
    file = InFile(corpus, 0, Attachments(Budget(1 << 30)))

    def rows_read(target, **options):
        before = file.rows_read
        WithCorpus(in_process(target).backend, file).knn(corpus[:2], corpus, 3, **options)
        return file.rows_read - before

    assert rows_read("numba") > 20_000  # This makes the compact copy.
    assert rows_read("numba") < 500
    assert rows_read("numpy") == 20_000
    assert rows_read("numpy", include=range(0, 20_000, 100)) < 500
    assert rows_read("numpy", candidates=[[5, 9], [7, 19_999]]) == 4


@pytest.mark.parametrize("shrinks", [1, 3])
@pytest.mark.parametrize(("count", "k"), [(1, 5), (150, 100)])
@pytest.mark.parametrize("place", [HostPart, InFile])
def test_smaller_sizes_keep_to_their_scratch(cpu_ops, rng, place, count, k, shrinks):
    corpus = rng.standard_normal((30_000 if count == 1 else 2000, 64), np.float32)
    ops = TracedWithCorpus(cpu_ops.backend, place(corpus), shrinks)
    assert_same(ops.knn(corpus[:count], corpus, k), cpu_ops.knn(corpus[:count], corpus, k))


def test_a_filter_gives_the_same_rows_in_every_form(rng):
    mask, include, exclude = rng.random(50) < 0.6, *rng.integers(50, size=(2, 30))
    numbers = np.arange(50)
    forms = [
        (mask, mask),
        (include, np.isin(numbers, include)),
        (exclude, ~np.isin(numbers, exclude)),
    ]
    for chosen in np.ndindex(2, 2, 2):
        given = (form[0] if on else None for form, on in zip(forms, chosen, strict=True))
        flags = np.all([form[1] | (not on) for form, on in zip(forms, chosen, strict=True)], axis=0)
        eligible = pickle.loads(pickle.dumps(Filter.of(50, *given).cut(slice(9, 42))))
        flags = flags[9:42]
        assert eligible.count == flags.sum()
        assert_same(
            (eligible.numbers(), eligible.bits(), eligible.admits(np.arange(33))),
            (np.flatnonzero(flags), np.packbits(flags, bitorder="little"), flags),
        )
