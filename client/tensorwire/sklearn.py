"""Exact neighbours for scikit-learn pipelines."""

import copy
import functools
import os
from collections.abc import Hashable, Sequence
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from tensorwire import frames, promotion
from tensorwire.arguments import as_array
from tensorwire.client import Client
from tensorwire.embedded_client import embedded
from tensorwire.errors import InvalidArgumentError
from tensorwire.options import Metric, metric_fields
from tensorwire.results import Array, Neighbors

__all__ = ["KNeighborsTransformer"]

_FLOATS = [np.float64, np.float32]


@functools.cache
def _own_client(pid: int) -> Client:
    """By process, since a forked child cannot use its parent's. It stores nothing."""
    return embedded()


class KNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Turns rows into the sparse graph of their exact nearest neighbours among the fitted rows.

    It stands in for scikit-learn's class of this name, before an estimator that takes
    ``metric="precomputed"``. As there, ``mode="distance"`` gives one neighbour more than
    ``n_neighbors``, since a fitted row finds itself, and ``p`` applies to ``minkowski`` alone.

    Without a ``client``, all transformers of a process share an embedded one. The fitted rows go
    with each call, so nothing is left in its store. A pickle leaves the client and its token out.
    """

    n_samples_fit_: int
    _rows: Array
    _columns: Sequence[Hashable] | None = None

    def __init__(
        self,
        client: Client | None = None,
        *,
        mode: Literal["distance", "connectivity"] = "distance",
        n_neighbors: int = 5,
        metric: Metric = "minkowski",
        p: float = 2,
    ) -> None:
        self.client = client
        self.mode = mode
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.p = p

    def fit(self, X: Any, y: Any = None) -> Self:  # noqa: N803
        """Keeps ``X`` as the rows to search."""
        if not isinstance(self.client, Client | None):
            raise InvalidArgumentError(f"client must be a tensorwire.Client, got {self.client!r}")
        if self.mode not in ("distance", "connectivity"):
            raise InvalidArgumentError(f"mode must be distance or connectivity, got {self.mode!r}")
        if not isinstance(self.n_neighbors, Integral) or self.n_neighbors < 1:
            raise InvalidArgumentError(f"n_neighbors must be 1 or more, got {self.n_neighbors!r}")
        metric_fields("KNeighborsTransformer", self.metric, None)
        self._rows, self._columns = self._read(X, reset=True), frames.column_names(X)
        self.n_samples_fit_ = self._n_features_out = len(self._rows)
        return self

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None) -> Neighbors:  # noqa: N803
        """The neighbours of the rows of ``X``, or without it of each fitted row among the rest."""
        check_is_fitted(self)
        # scikit-learn compares only names that are text, and only of some kinds of frame.
        if place := frames.misordered(self._columns, frames.column_names(X)):
            raise InvalidArgumentError(
                f"the fitted rows and X must have their columns in the same order, but {place}"
            )
        queries = None if X is None else self._read(X, reset=False)
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        if k > self.n_samples_fit_ - (X is None):
            raise InvalidArgumentError(
                f"{k} neighbours need more fitted rows, got n_samples_fit = {self.n_samples_fit_}"
            )
        p = self.p if self.metric == "minkowski" else None
        client = self.client or _own_client(os.getpid())
        return client.knn(queries, self._rows, k, metric=self.metric, p=p)

    def transform(self, X: Any) -> Any:  # noqa: N803
        """A CSR matrix with a row for each of ``X``, and a column for each fitted row."""
        k = self.n_neighbors + (self.mode == "distance")
        distances, indices = self.kneighbors(X, k)
        weights = distances if self.mode == "distance" else np.ones(indices.shape)
        starts = np.arange(0, indices.size + 1, k)
        shape = (len(indices), self.n_samples_fit_)
        return csr_matrix((weights.ravel(), indices.ravel(), starts), shape, np.float64)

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
