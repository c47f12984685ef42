"""What the client's methods return."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorwire.collection import records
from tensorwire.errors import InvalidArgumentError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Floats: TypeAlias = NDArray[np.floating[Any]]
Indices: TypeAlias = NDArray[np.int64]

# The types of a result's fields: arrays, or in a pipeline each a `Value`.
if TYPE_CHECKING:
    from typing_extensions import TypeVar  # Python's own has no default before 3.13.

    F = TypeVar("F", default=Floats, covariant=True)
    N = TypeVar("N", default=Indices, covariant=True)
    A = TypeVar("A", default=Array, covariant=True)
    Codes = TypeVar("Codes", default=NDArray[np.signedinteger[Any]], covariant=True)
    MaxAbs = TypeVar("MaxAbs", default=NDArray[np.float32], covariant=True)
else:
    from typing import TypeVar

    F, N, A, Codes, MaxAbs = map(TypeVar, ("F", "N", "A", "Codes", "MaxAbs"))


class CosSim(NamedTuple, Generic[F]):
    """Cosine similarities, and the floored norms that they were divided by."""

    similarity: F
    x_norm: F
    y_norm: F


class Grads(NamedTuple, Generic[F]):
    """The gradients of two inputs. The one that ``wrt=`` left out is None."""

    dx: F | None = None
    dy: F | None = None


class Neighbors(NamedTuple, Generic[F, N]):
    """For each query its nearest rows: nearest first, ties by lower index, NaN last."""

    distances: F
    indices: N

    def to_csr(self, n: int) -> Any:
        """As `Matches.to_csr`. An infinite distance, which padding has, is no entry."""
        distances, indices = np.atleast_2d(np.asarray(self.distances), np.asarray(self.indices))
        if indices.ndim > 2:
            raise InvalidArgumentError(f"to_csr: a batch is no one graph, got {indices.shape}")
        found = distances != np.inf
        offsets = np.append(0, found.sum(axis=1).cumsum())
        return Matches(distances[found], indices[found], offsets).to_csr(n)


class Matches(NamedTuple, Generic[F, N]):
    """Rows within a radius. Query ``i`` owns ``offsets[i]:offsets[i + 1]`` of the other two."""

    distances: F
    indices: N
    offsets: N

    def to_csr(self, n: int) -> Any:
        """A SciPy matrix of the distances, with a row for each query and ``n`` columns.

        A distance of 0 is an entry too. Each row stays in order of distance, as scikit-learn wants.
        """
        from scipy.sparse import csr_matrix

        distances, indices, offsets = map(np.asarray, self)
        if n < (least := indices.max(initial=-1) + 1):
            raise InvalidArgumentError(f"to_csr: n must be at least {least}, got {n}")
        # A copy, since SciPy may sort the entries in place.
        return csr_matrix((distances, indices, offsets), (len(offsets) - 1, n), copy=True)


class Duplicates(NamedTuple, Generic[F, N]):
    """The duplicates in order, and for each the nearest earlier row that stays."""

    rows: N
    originals: N
    distances: F


class Clusters(NamedTuple, Generic[N, A]):
    """Each row's cluster, or -1 for noise, and whether it is a core row."""

    labels: N
    core: A


class _CodesAndMaxAbs(NamedTuple, Generic[Codes, MaxAbs]):
    codes: Codes
    max_abs: MaxAbs


class Quantized(_CodesAndMaxAbs[Codes, MaxAbs]):
    """Integer codes, and the magnitude that the largest code stands for. It unpacks as those two.

    ``channel_axis`` is the axis of the codes whose indices each have a ``max_abs`` of their own.
    As an argument of ``matmul`` or ``dequantize`` it may hold any two tensors, stored ones too.
    """

    channel_axis: int | None = None

    def __new__(cls, codes: Codes, max_abs: MaxAbs, *, channel_axis: int | None = None) -> Self:
        self = tuple.__new__(cls, (codes, max_abs))
        self.channel_axis = channel_axis
        return self

    def _replace(self, **changes: Any) -> Self:
        fields: dict[str, Any] = self._asdict() | {"channel_axis": self.channel_axis}
        return type(self)(**fields | changes)

    __replace__ = _replace

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, channel_axis={self.channel_axis})"


class Top(NamedTuple, Generic[A, N]):
    """The best values along an axis and their places: sorted, ties by lower index, NaN last."""

    values: A
    indices: N


class SparseRows(NamedTuple, Generic[F, N]):
    """The non-zero rows of a matrix: their numbers, sorted and distinct, and their values."""

    rows: N
    values: F


class Classes(NamedTuple, Generic[F, N]):
    """For each sample its likeliest classes, likeliest first, ties by lower label."""

    log_probs: F
    labels: N


@dataclass(frozen=True)
class HSigmoidGrads(Generic[F, N]):
    """A hierarchical-sigmoid loss and its gradients.

    When they are sparse, ``rows`` lists the nodes that ``dweight`` and ``dbias`` hold.
    """

    loss: F
    dx: F
    dweight: F
    dbias: F | None = None
    rows: N | None = None


@dataclass(frozen=True)
class StoredTensor:
    """A tensor on the server. As an argument it stands for whatever its name holds by then."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    persistent: bool
    version: str


@dataclass(frozen=True)
class ServerInfo:
    """What a server runs on, and its memory budget in bytes."""

    version: str
    backend: str
    device: str
    memory_limit: int
    memory_used: int
    # Why it runs on the CPU although it has a GPU. Empty if it uses one, or has none.
    gpu_failure: str = ""


@dataclass(frozen=True)
class CollectionInfo:
    """A collection's settings, its number of rows, and the types of its ids and fields.

    A type is "bool", "int", "float", "string", "timestamp", "string_list", "int_list" or "json",
    or "null" for a field that has had no value yet. ``id_type`` is None before the first row.
    ``commit`` grows with each write, never goes back for this name, and is the same on replicas.
    """

    name: str
    dim: int
    metric: str
    p: float | None
    dtype: DType
    persistent: bool
    count: int
    id_type: str | None
    fields: dict[str, str]
    commit: int = 0


class Rows(NamedTuple):
    """Rows of a collection. A field is a masked array, or for strings and lists one of objects."""

    ids: Array
    vectors: Array | None
    fields: dict[str, Array]

    def records(self) -> list[dict[str, Any]]:
        """For each row its ``id``, any ``vector``, and its fields that are not null."""
        return records.as_records(self._own(), self.fields)

    def to_arrow(self) -> Any:
        """A table with the columns of `records`. A ``json`` field is its text, as bytes."""
        return records.as_table(self._own(), self.fields)

    def to_pandas(self) -> Any:
        """A data frame with the columns of `records`."""
        return records.as_frame(self._own(), self.fields)

    def _own(self) -> dict[str, Array]:
        return {"id": self.ids} | ({} if self.vectors is None else {"vector": self.vectors})

    def __repr__(self) -> str:
        return records.summary("Rows", self.ids, self.fields)


@dataclass(frozen=True, repr=False)
class Hits:
    """What a collection's search found. Distances, scores and fields are shaped like ``ids``."""

    # None after a keyword search.
    distances: Floats | Any
    ids: Array
    fields: dict[str, Array]
    # Where answers may differ in length: query ``i`` owns ``offsets[i]:offsets[i + 1]``.
    offsets: Indices | None = None
    # Where the rows searched each other: the id of each query.
    query_ids: Array | None = None
    # The sum of the boosts less the distance, or BM25. None for a search by distance alone.
    scores: Floats | None = None
    vectors: Array | None = None
    # Whether the query was one vector and no matrix, which ``offsets`` does not tell.
    _one_query: bool = field(default=False, kw_only=True)

    def __iter__(self) -> Iterator[Any]:
        """It unpacks as ``distances, ids, fields``."""
        return iter((self.distances, self.ids, self.fields))

    def records(self) -> list[Any]:
        """A dictionary for each hit, less its nulls. For a matrix of queries, a list for each."""
        flat = records.as_records(self._own(), self.fields)
        if (offsets := self._offsets()) is None:
            return flat
        return [flat[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]

    def to_arrow(self) -> Any:
        """A table of all hits, with ``query`` or ``query_id`` for a matrix of queries."""
        return records.as_table(self._queries() | self._own(), self.fields)

    def to_pandas(self) -> Any:
        """A data frame with the columns of `to_arrow`."""
        return records.as_frame(self._queries() | self._own(), self.fields)

    def _own(self) -> dict[str, Array]:
        """The columns that are not fields, with a row for each hit."""
        own = {
            "id": self.ids,
            "distance": self.distances,
            "score": self.scores,
            "vector": self.vectors,
        }
        return {
            name: values.reshape(self.ids.size, *values.shape[self.ids.ndim :])
            for name, values in own.items()
            if values is not None
        }

    def _offsets(self) -> Indices | None:
        """Where the hits of each query begin, or None for one query."""
        if self.ids.ndim == 2:
            return np.arange(len(self.ids) + 1) * int(self.ids.shape[1])
        return None if self._one_query else self.offsets

    def _queries(self) -> dict[str, Array]:
        if (offsets := self._offsets()) is None:
            return {}
        numbers = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        return (
            {"query": numbers} if self.query_ids is None else {"query_id": self.query_ids[numbers]}
        )

    def __repr__(self) -> str:
        return records.summary("Hits", self.ids, self.fields)
