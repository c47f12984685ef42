"""The principal axes of a corpus. Along the first few, its *head*, lies most of each row's length.

Real embeddings have a short head. The product of two points over the head, plus the product of the
lengths of their *tails*, is at least their whole product, so a screen can rule out most rows from
the head alone. Gaussian rows have none, and are not rotated.

**The rotation's error.** Q is the float32 matrix of the axes, and U the orthogonal matrix nearest
to it. Their distance is the largest |σ - 1| among the singular values of Q, which is at most
δ = ‖QᵀQ - I‖, and that is measured. A float32 product Q b is off by at most γ |Q| |b| in each
coordinate, and so by γ √M (1 + δ) |b| in length. Hence it is within `Axes.error` times |b| of U b.
U keeps every distance and product, so `bounds` holds for rotated points once each residual has
grown by that much. With only d of the axes, U has d orthonormal columns, and √d takes the place of
√M. Nothing rests on the axes being the principal ones, except speed.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np

from tensorwire_server.core import blas
from tensorwire_server.core.attachments import Source, mapped
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.search import bounds
from tensorwire_server.ops.search.bounds import Frame

# A head is a multiple of this many features, which as bytes are a cache line.
HEAD_STEP = 64
# Axes are kept in blocks of this many, which are a cache line for each feature.
BLOCK_AXES = 16
# Finding the axes takes time in the cube of the features, and about a second for the most.
MIN_FEATURES, MAX_FEATURES = 96, 1536
# Rotating a query costs as much as screening about 8 rows for each feature.
MIN_ROWS_PER_FEATURE = 16
# The axes are fitted to this many rows for each feature, which are read so many at a time.
FITTED_ROWS_PER_FEATURE, FITTING_STEP = 8, 512
# A head is tried on other rows, since it always looks good on those that it was fitted to.
TRIAL_QUERIES, TRIAL_ROWS = 64, 1024
# Going on to a row's tail costs as much as this many features of a head, and 2 for each of its own.
TAIL_OVERHEAD = 512
# A head has to bring the cost of a row down to this share.
MAX_COST_SHARE = 0.8
# A quick look at this many rows tells data that spreads over most of its features.
GLANCE_ROWS, MAX_SPREAD_SHARE = 128, 0.7
# Axes are outdated once the tails have this many times the share of the lengths that they had.
MAX_TAIL_DRIFT = 1.5


class Axes(NamedTuple):
    # The `matrix`, as ``blocks[block, feature, axis]``, which is how a kernel reads it.
    blocks: Array
    # The number of features in the head.
    head: int
    # A rotated point is within this share of its length from where an exact rotation takes it.
    error: float
    # The share of a typical point's squared length that lay in its tail.
    tail_share: float

    @classmethod
    def sampled(cls, ctx: Context, corpus: Source, frame: Frame) -> Self | None:
        """None unless a sample shows that a head pays, or if there is no memory to find one."""
        if not may_have_head(corpus, frame):
            return None
        features = corpus.shape[1]
        # The matrices of an eigendecomposition in float64, and the copies of the trial's rows.
        with ctx.borrowed(48 * features * (features + TRIAL_ROWS)) as granted:
            if not granted:
                return None
            trial = range(TRIAL_QUERIES + TRIAL_ROWS)
            matrix = fitted(ctx, corpus, frame, first=trial.stop)
            points = _points(corpus, frame, trial)
            if not (head := _best_head(blas.matmul(points, matrix))):
                return None
            blocks = mapped(Spec((-(-features // BLOCK_AXES), features, BLOCK_AXES), matrix.dtype))
            columns = np.pad(matrix, [(0, 0), (0, -features % BLOCK_AXES)])
            blocks[:] = columns.reshape(features, -1, BLOCK_AXES).swapaxes(0, 1)
            return cls(blocks, head, rotation_error(matrix), _tail_share(points, matrix[:, :head]))

    @property
    def matrix(self) -> Array:
        """(M, M) float32, with an axis in each column, from the most variance down."""
        features = self.blocks.shape[1]
        return self.blocks.swapaxes(0, 1).reshape(features, -1)[:, :features]

    def suit(self, corpus: Source, frame: Frame) -> bool:
        """Whether the rows that the corpus has now still lie along them."""
        now = _tail_share(_points(corpus, frame, range(GLANCE_ROWS)), self.matrix[:, : self.head])
        return now <= MAX_TAIL_DRIFT * self.tail_share + 0.05


def is_large_enough(rows: int, features: int) -> bool:
    return MIN_FEATURES <= features <= MAX_FEATURES and rows >= MIN_ROWS_PER_FEATURE * features


def may_have_head(corpus: Source, frame: Frame) -> bool:
    return is_large_enough(*corpus.shape) and is_concentrated(corpus, frame)


def is_concentrated(corpus: Source, frame: Frame) -> bool:
    """The mean squared cosine of two points is 1 / D, if they spread evenly over D dimensions."""
    features, points = corpus.shape[1], _points(corpus, frame, range(GLANCE_ROWS))
    if len(points) < GLANCE_ROWS // 2:
        return False
    directions = bounds.normalised(points)[0]
    directions = bounds.normalised(directions - directions.mean(axis=0))[0]
    cosines = blas.matmul(directions, directions.T)[np.triu_indices(len(points), 1)]
    return bool(np.square(cosines).mean() * MAX_SPREAD_SHARE * features > 1)


def rotation_error(matrix: Array) -> float:
    """See the top of this file. The last factor covers the float64 steps here."""
    (features, axes), exact = matrix.shape, matrix.astype(np.float64)
    skew = math.sqrt(bounds.squares(blas.matmul(exact.T, exact) - np.eye(axes)).sum())
    return (skew + bounds.product_error(features) * math.sqrt(axes) * (1 + skew)) * 1.001


def _points(corpus: Source, frame: Frame, picks: range) -> Array:
    points = frame.points(bounds.sample(corpus, picks))
    tame: Array = points[bounds.squares(points) < bounds.WILD**2]
    return tame


def _directions(
    ctx: Context, corpus: Source, frame: Frame, first: int, axes: int
) -> Iterator[Array]:
    """Enough to fit so many axes to. Unlike points, no outlier among them takes one for itself."""
    for step in ctx.tiles(FITTED_ROWS_PER_FEATURE * axes, FITTING_STEP):
        picks = range(first + step.start, first + step.stop)
        yield bounds.normalised(_points(corpus, frame, picks))[0].astype(np.float32)


def _principal(samples: Iterable[Array], features: int) -> Array:
    moments = np.zeros((features, features))
    for sample in samples:
        moments += blas.matmul(sample.T, sample)
    return blas.eigenvectors(moments)[:, ::-1].astype(np.float32, order="C")


def fitted(ctx: Context, corpus: Source, frame: Frame, first: int) -> Array:
    """All the axes as columns, from the rows that `bounds.sample` has from ``first`` on."""
    features = corpus.shape[1]
    return _principal(_directions(ctx, corpus, frame, first, features), features)


def leading(ctx: Context, corpus: Source, frame: Frame, first: int, count: int) -> Array:
    """Nearly the first ``count`` of `fitted`, in time that is linear in the features.

    Sums of the directions lie mostly along the first axes, and more so once they are multiplied by
    the moments. The axes are then fitted within the space that those span.
    """
    features, rng = corpus.shape[1], np.random.default_rng(0)
    directions = functools.partial(_directions, ctx, corpus, frame, first, count)
    sums, moved = np.zeros((2, features, count), np.float32)
    for some in directions():
        sums += blas.matmul(some.T, rng.standard_normal((len(some), count), np.float32))
    for some in directions():
        moved += blas.matmul(some.T, blas.matmul(some, sums))
    basis = blas.orthonormal(moved)
    return blas.matmul(
        basis, _principal((blas.matmul(some, basis) for some in directions()), count)
    )


def _best_head(rotated: Array) -> int:
    """The cheapest for finding the nearest of these points to some others, or 0 for none.

    That limit is about what a search of a large corpus has, on average over its rows.
    """
    queries, rows = rotated[:TRIAL_QUERIES], rotated[TRIAL_QUERIES:]
    if not len(rows):
        return 0
    features = rotated.shape[1]
    squares = bounds.squares(queries)[:, None] + bounds.squares(rows)

    def least_squares(head: int) -> Array:
        tails = (np.sqrt(bounds.squares(each[:, head:])) for each in (queries, rows))
        heads = blas.matmul(queries[:, :head], rows[:, :head].T)
        least: Array = squares - 2 * (heads + np.outer(*tails))
        return least

    limits = least_squares(features).min(axis=1, keepdims=True)
    costs = {0: MAX_COST_SHARE * features}
    for head in range(HEAD_STEP, int(costs[0]) + 1, HEAD_STEP):
        left = np.mean(least_squares(head) < limits)
        costs[head] = head + left * (TAIL_OVERHEAD + 2 * (features - head))
    return min(costs, key=costs.__getitem__)


def _tail_share(points: Array, head: Array) -> float:
    directions = bounds.normalised(points)[0]
    tails = bounds.squares(directions) - bounds.squares(blas.matmul(directions, head))
    return float(tails.sum() / max(len(tails), 1))
