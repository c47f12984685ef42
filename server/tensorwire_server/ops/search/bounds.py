"""The error bound of the screens that rest on inner products, and its proof.

**Points.** A row x becomes the point b = (x - c) u, where c is a centre and u a power of 2 that
brings typical points near length 1. For cosine, x is normalised first. A query becomes a point a,
in the same way, or for `neg_dot` by normalising alone. A row can win or tie only if its rounded
distance is at most the query's limit. Its float64 distance is then below the *reach*, the next
number of the result type, and its true distance below that plus a float64 error. So it lies

    in a ball,        |a - b| <= R,     for Euclidean distance, its square, and cosine;
    in a half-space,  -<a, b> <= T,     for `neg_dot`.

A zero vector, normalised to 0, is at 1 from any unit vector, inside the ball of its cosine
distance, 1, whose radius is sqrt(2).

**Stand-ins.** A screen replaces a and b by A and B, in float32 or as small integers, and knows
residuals with |a - A| <= s and |b - B| <= r. Its product P is within γ |A| |B| of <A, B>.

In a ball, |A - B| <= S + r with S = R + s, by the triangle inequality. Squared and halved,

    (|B|² - r²) / 2 - P - S r - γ |A| |B|  <=  (S² - |A|²) / 2.

In a half-space, <a, b> = <A, B> + <a, b - B> + <a - A, B> and |a| <= 1, so

    0 - P - 1 r - (s + γ |A|) |B|  <=  T.

Both read ``curved * bias - P - per_residual * r - per_length * |B| <= ceiling``. A row keeps
``bias``, r and |B|, its *terms*, and `coefficients` gives the rest for a query. A screen drops a
pair only when the left side is greater than the right.

**Rounding.** The test runs in float32, with fewer than 8 roundings on the way of any term, so its
error is below 2⁻²¹ times the sum of the terms' sizes. Each term is moved by `SLACK`, twice that,
in the safe direction. The other half covers the float64 steps before, which are good to 2⁻³⁶.

**Range.** Residuals are at least `FLOOR`, and `SLACK` times FLOOR² is more than anything that
underflow can lose. A point longer than `WILD` could overflow: such a row has an infinite
residual, and such a query a NaN one, so the test cannot drop their pairs. Nor can it while the
limit is NaN. A row whose every distance is NaN has a residual of minus infinity, and is dropped
at any finite ceiling.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tensorwire_server.core import blas
from tensorwire_server.core.attachments import Source
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.metric import Metric

SLACK = 2.0**-20
FLOOR = 2.0**-40
WILD = 2.0**40
# The share of a point's length that rounding it to float32 can move it by, doubled.
FLOAT32_RESIDUAL = 2.0**-23
# From this length to its inverse, a sum of squares loses nothing that matters to its range.
SAFE_LENGTH = 1e-100
# The most features for which the bounds above hold, and integer products fit in 32 bits.
MAX_FEATURES = 1 << 16
# The centre is the median of this many rows. It is a tenth or two of a standard deviation off,
# and unlike a mean it ignores outliers.
SAMPLE = 63
# Very wide rows are sampled only up to this many values.
SAMPLE_VALUES = 1 << 15
# A frame is outdated once it makes the codes of typical rows this many times coarser than need be,
# or their points have moved this far toward `FLOOR` or `WILD`.
MAX_DRIFT, MAX_UNIT_DRIFT = 2.0, 2.0**16

# The shapes of the region: a ball whose radius goes with the limit or with its root, or flat.
BALL, ROOT_BALL, HALF_SPACE = range(3)


def region(metric: Metric) -> int | None:
    """The shape of the region within a limit, or None where these bounds do not apply."""
    if metric.name in ("minkowski", "bit_hamming"):
        return BALL if metric.euclidean else None
    return HALF_SPACE if metric.name == "neg_dot" else ROOT_BALL


def product_error(features: int) -> float:
    """γ for a float32 inner product, summed in any order."""
    return 1.01 * features * 2.0**-24


def normalised(rows: Array) -> tuple[Array, Array]:
    """float64 rows at length 1, or 0 if they were, and their lengths."""
    lengths = np.sqrt(squares(rows))
    if ((lengths > SAFE_LENGTH) & (lengths < 1 / SAFE_LENGTH)).all():
        return rows / lengths[:, None], lengths
    peaks = np.abs(rows).max(axis=1, initial=0.0)
    rows = rows / np.where(peaks == 0, 1, peaks)[:, None]
    lengths = np.sqrt(np.square(rows).sum(axis=1))
    rows /= np.maximum(lengths, 1)[:, None]
    return rows, lengths * peaks


def squares(points: Array) -> Array:
    """The squared length of each row, in float64."""
    result: Array = np.einsum("ij,ij->i", points, points, dtype=np.float64)
    return result


class Frame(NamedTuple):
    """The map from rows to points. Any finite one is right, and a good one prunes more."""

    centre: Array
    unit: float
    normalise: bool

    @classmethod
    def sampled(cls, corpus: Source, normalise: bool) -> Frame:
        return cls._around(_few_rows(corpus, normalise), normalise)

    @classmethod
    def _around(cls, sample: Array, normalise: bool) -> Frame:
        if not len(sample):
            return cls(np.zeros(sample.shape[1]), 1.0, normalise)
        middle = len(sample) // 2
        centre = np.sort(sample, axis=0)[middle].copy()
        spreads = np.sort(np.abs(sample - centre).max(axis=1))
        spread = spreads[middle] or spreads[-1] or np.abs(centre).max()
        exponent = min(max(math.frexp(spread)[1], -900), 900)
        return cls(centre, math.ldexp(1, -exponent), normalise)

    def suits(self, corpus: Source) -> bool:
        """Whether it serves the rows that the corpus has now nearly as well as a new one would."""
        sample = _few_rows(corpus, self.normalise)
        if not len(sample):
            return True
        new = self._around(sample, self.normalise)
        # The step of a row's codes goes with its farthest coordinate from the centre.
        now, best = (np.median(np.abs(sample - f.centre).max(axis=1)) for f in (self, new))
        in_range = 1 / MAX_UNIT_DRIFT < new.unit / self.unit < MAX_UNIT_DRIFT
        return bool(now <= MAX_DRIFT * best) and in_range

    def points(self, rows: Array) -> Array:
        """The points of float64 rows."""
        points: Array = (normalised(rows)[0] if self.normalise else rows) - self.centre
        points *= self.unit
        return points


def places(rows: int, picks: range) -> Array:
    """Some of an endless sequence of row numbers, in golden-ratio steps, which fit no period."""
    shares = np.arange(picks.start, picks.stop) * (math.sqrt(5) - 1) / 2 % 1
    numbers: Array = (shares * rows).astype(np.int64)
    return numbers


def sample(corpus: Source, picks: range) -> Array:
    """The rows at some `places`, in float64, less those that are not finite."""
    rows = corpus.read(places(corpus.shape[0], picks)).astype(np.float64)
    finite: Array = rows[np.isfinite(rows).all(axis=1)]
    return finite


def _few_rows(corpus: Source, normalise: bool) -> Array:
    rows, features = corpus.shape
    few = sample(corpus, range(max(min(SAMPLE, rows, SAMPLE_VALUES // features), 1)))
    return normalised(few)[0] if normalise else few


def row_terms(squared_length: Any, residual: Any) -> tuple[Any, Any, Any]:
    """``bias``, r and |B| of stand-ins, from their distances to their points' float32 forms.

    This, `scales` and `coefficients` take arrays, or scalars when Numba compiles them.
    """
    length = np.sqrt(squared_length)
    residual = residual + (length + residual) * FLOAT32_RESIDUAL + FLOOR
    bias = (squared_length * (1 - SLACK) - residual * residual * (1 + SLACK)) / 2
    return bias, residual, length


def scales(
    shape: int, normalise: bool, features: int, unit: Any, length: Any, along: Any, centre: Any
) -> tuple[Any, Any, Any]:
    """A query's gain and offset (see `QueryPoints`), and whether it is in range for them.

    Only a half-space needs its ``length``, ``along`` = <a, c>, and the 1-norm of the ``centre``.
    """
    # The exact routine's error, and that of making points, for lengths of 1; and what underflow
    # can add to a sum.
    error, underflow = (features + 16) * 2.0**-52, features * 2.0**-1070
    if shape == HALF_SPACE:
        # -<q, x> = -|q| (<a, c> + <a, b> / u), with an error of |q| (|c| + |b| / u) error.
        gain = unit / length
        offset = (along + 4 * error * centre + underflow) * unit + underflow * gain
        # The exact routine may overflow where the true product does not.
        return gain, offset, (length > 1e-290) & (length * (centre + WILD / unit) < 1e300)
    gain = unit if shape == BALL else unit * unit
    if normalise:  # 1 - cos is half the squared distance of the unit vectors.
        return 2 * gain, 16 * error * gain, gain > 1e-290
    return gain, underflow * gain, gain > 1e-290


class QueryPoints(NamedTuple):
    """A block of queries as points, with what `coefficients` needs of each."""

    points: Array
    # R is ``gain * reach + offset``, or the root of that, and T is the same.
    gains: Array
    offsets: Array
    # Queries that no screen may act for. Their points are 0.
    wild: Array

    @classmethod
    def of(cls, queries: Array, frame: Frame, shape: int) -> QueryPoints:
        count, features = queries.shape
        points, lengths = normalised(queries) if shape == HALF_SPACE else (frame.points(queries), 1)
        centred = blas.matmul(points, frame.centre), np.abs(frame.centre).sum()
        unit = np.float64(frame.unit)
        gain, offset, tame = scales(shape, frame.normalise, features, unit, lengths, *centred)
        wild = ~(tame & (squares(points) < WILD * WILD))
        points[wild] = 0
        return cls(points, np.full(count, gain), np.full(count, offset), wild)

    def table(self, stand_ins: Array, error: float) -> Array:
        """For these stand-ins and their γ, a row for each later argument of `coefficients`."""
        lengths = np.sqrt(squares(stand_ins))
        residuals = np.sqrt(squares(self.points - stand_ins)) + FLOOR * (1 + lengths)
        residuals[self.wild] = np.nan
        return np.array([self.gains, self.offsets, lengths, residuals, lengths * (error + SLACK)])


def coefficients(
    shape: int, reach: Any, gain: Any, offset: Any, length: Any, residual: Any, product_error: Any
) -> tuple[Any, Any, Any]:
    """A query's side of the test: ``per_residual``, ``per_length`` and ``ceiling``."""
    level = gain * reach + offset
    up = 1 + SLACK
    if shape == HALF_SPACE:
        return up + residual, (product_error + residual) * up, level + np.abs(level) * SLACK
    # No distance is negative, so any ball will do for a radius that is.
    level = np.abs(level)
    radius = (np.sqrt(level) if shape == ROOT_BALL else level) + residual
    ceiling = (radius * radius * up - length * length * (1 - SLACK)) / 2
    return radius * up, product_error * up, ceiling
