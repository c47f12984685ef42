"""Exact neighbours and clusters for scikit-learn pipelines."""

import copy
import functools
import os
from collections.abc import Hashable, Sequence
from numbers import Integral, Real
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    ClusterMixin,
    TransformerMixin,
)
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from tensorwire import frames, promotion
from tensorwire.arguments import as_array
from tensorwire.client import Client
from tensorwire.embedded_client import embedded
from tensorwire.errors import InvalidArgumentError
from tensorwire.options import Metric, metric_fields
from tensorwire.results import Array, Matches, Neighbors

__all__ = ["DBSCAN", "KNeighborsTransformer", "RadiusNeighborsTransformer"]

Mode: TypeAlias = Literal["distance", "connectivity"]

_FLOATS = [np.float64, np.float32]


@functools.cache
def _own_client(pid: int) -> Client:
    """By process, since a forked child cannot use its parent's. It stores nothing."""
    return embedded()


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """As in scikit-learn, ``p`` applies to ``minkowski`` alone.

    Without a ``client``, all estimators of a process share an embedded one. The rows go with each
    call, so nothing is left in its store. A pickle leaves the client and its token out.
    """

    client: Client | None
    metric: Metric
    p: float | None

    def _check(self) -> None:
        if not isinstance(self.client, Client | None):
            raise InvalidArgumentError(f"client must be a tensorwire.Client, got {self.client!r}")
        metric_fields(type(self).__name__, self.metric, None)

    def _call(self, op: str, *arguments: Any, **options: Any) -> Any:
        method = getattr(self.client or _own_client(os.getpid()), op)
        p = self.p if self.metric == "minkowski" else None
        return method(*arguments, metric=self.metric, p=p, **options)

    def _read(self, given: Any, reset: bool) -> Array:
        """As floats, but for packed bits and for integers that a float would round."""
        try:
            frame = frames.read(given)
        except ValueError as error:
            raise InvalidArgumentError(f"X cannot be read as a tensor: {error}") from None
        values = given if frame is None else frame
        types = None if self.metric == "bit_hamming" else _FLOATS
        rows: Array = check_array(values, dtype=types, estimator=self, input_name="X")
        validate_data(self, given, reset=reset, skip_check_array=True)
        if rows is values or promotion.may_be_rounded(rows) is None:
            return rows
        return as_array(type(self).__name__, "X", values)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "client": None}

    def __copy__(self) -> Self:
        """Unlike a pickle, a copy keeps the client."""
        twin = object.__new__(type(self))
        twin.__dict__ = dict(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__ = copy.deepcopy(dict(vars(self)), memo)
        return twin


class _GraphTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Estimator):  # type: ignore[misc]
    """Turns rows into a CSR matrix, with a row for each and a column for each fitted row."""

    mode: Mode
    n_samples_fit_: int
    _rows: Array
    _columns: Sequence[Hashable] | None = None

    def fit(self, X: Any, y: Any = None) -> Self:  # noqa: N803
        """Keeps ``X`` as the rows to search."""
        self._check()
        if self.mode not in ("distance", "connectivity"):
            raise InvalidArgumentError(f"mode must be distance or connectivity, got {self.mode!r}")
        self._rows, self._columns = self._read(X, reset=True), frames.column_names(X)
        self.n_samples_fit_ = self._n_features_out = len(self._rows)
        return self

    def _queries(self, given: Any) -> Array | None:
        check_is_fitted(self)
        # scikit-learn compares only names that are text, and only of some kinds of frame.
        if place := frames.misordered(self._columns, frames.column_names(given)):
            raise InvalidArgumentError(
                f"the fitted rows and X must have their columns in the same order, but {place}"
            )
        return None if given is None else self._read(given, reset=False)

    def _graph(self, found: Matches) -> Any:
        weights = found.distances if self.mode == "distance" else np.ones(len(found.indices))
        return found._replace(distances=weights.astype(np.float64)).to_csr(self.n_samples_fit_)


class KNeighborsTransformer(_GraphTransformer):
    """Turns rows into the sparse graph of their exact nearest neighbours among the fitted rows.

    It stands in for scikit-learn's class of this name, before an estimator that takes
    ``metric="precomputed"``. As there, ``mode="distance"`` gives one neighbour more than
    ``n_neighbors``, since a fitted row finds itself. Without a ``client`` it uses an embedded one.
    """

    def __init__(
        self,
        client: Client | None = None,
        *,
        mode: Mode = "distance",
        n_neighbors: int = 5,
        metric: Metric = "minkowski",
        p: float = 2,
    ) -> None:
        self.client = client
        self.mode = mode
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.p = p

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None) -> Neighbors:  # noqa: N803
        """The neighbours of the rows of ``X``, or without it of each fitted row among the rest."""
        queries = self._queries(X)
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        if k > self.n_samples_fit_ - (X is None):
            raise InvalidArgumentError(
                f"{k} neighbours need more fitted rows, got n_samples_fit = {self.n_samples_fit_}"
            )
        found: Neighbors = self._call("knn", queries, self._rows, k)
        return found

    def transform(self, X: Any) -> Any:  # noqa: N803
        """A CSR matrix with a row for each of ``X``, and a column for each fitted row."""
        k = self.n_neighbors + (self.mode == "distance")
        distances, indices = self.kneighbors(X, k)
        offsets = np.arange(0, indices.size + 1, k)
        return self._graph(Matches(distances.ravel(), indices.ravel(), offsets))

    def _check(self) -> None:
        super()._check()
        if not isinstance(self.n_neighbors, Integral) or self.n_neighbors < 1:
            raise InvalidArgumentError(f"n_neighbors must be 1 or more, got {self.n_neighbors!r}")


class RadiusNeighborsTransformer(_GraphTransformer):
    """Turns rows into the sparse graph of all fitted rows within ``radius``, nearest first.

    It stands in for scikit-learn's class of this name. Without a ``client`` it uses an
    embedded one.
    """

    def __init__(
        self,
        client: Client | None = None,
        *,
        mode: Mode = "distance",
        radius: float = 1.0,
        metric: Metric = "minkowski",
        p: float = 2,
    ) -> None:
        self.client = client
        self.mode = mode
        self.radius = radius
        self.metric = metric
        self.p = p

    def transform(self, X: Any) -> Any:  # noqa: N803
        """A CSR matrix with a row for each of ``X``, and a column for each fitted row."""
        queries = self._queries(X)
        return self._graph(self._call("radius_search", queries, self._rows, self.radius))

    def _check(self) -> None:
        super()._check()
        _check_radius("radius", self.radius, self.metric)


class DBSCAN(ClusterMixin, _Estimator):  # type: ignore[misc]
    """Gives the labels of scikit-learn's class of this name, in memory that follows only the rows.

    Without a ``client`` it uses an embedded one.
    """

    def __init__(
        self,
        eps: float = 0.5,
        *,
        min_samples: int = 5,
        metric: Metric = "euclidean",
        p: float | None = None,
        client: Client | None = None,
    ) -> None:
        self.eps = eps
        self.min_samples = min_samples
        self.metric = metric
        self.p = p
        self.client = client

    def fit(self, X: Any, y: Any = None) -> Self:  # noqa: N803
        """Sets ``labels_``, ``core_sample_indices_`` and ``components_``, the core rows."""
        self._check()
        _check_radius("eps", self.eps, self.metric)
        rows = self._read(X, reset=True)
        self.labels_, core = self._call("dbscan", rows, self.eps, min_samples=self.min_samples)
        self.core_sample_indices_, self.components_ = np.flatnonzero(core), rows[core]
        return self


def _check_radius(name: str, radius: Any, metric: Metric) -> None:
    least = -np.inf if metric == "neg_dot" else 0
    if not (isinstance(radius, Real) and float(radius) >= least):
        raise InvalidArgumentError(f"{name} must be a number of {least} or more, got {radius!r}")
