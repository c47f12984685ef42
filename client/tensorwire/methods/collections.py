"""The methods of a collection."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorwire.arguments import TensorLike
from tensorwire.collection.plain import ID, as_numpy
from tensorwire.collection.where import read_filter
from tensorwire.errors import InvalidArgumentError
from tensorwire.methods.kinds import Awaiting, Methods, method, nothing
from tensorwire.names import is_unicode
from tensorwire.results import Array, CollectionInfo, Hits, Rows


class CollectionMethods:
    """Rows with an id, a vector and fields. A call sees one whole state, and a write is atomic.

    A column is a list, a NumPy array, a pandas series or an Arrow array. ``where`` is a dictionary
    such as ``{"tenant": "a", "year": {"$gte": 2020}}``. Where ``fields`` names the fields to give,
    None stands for all.
    """

    def __init__(self, client: Methods, name: str) -> None:
        self.name = name
        self._client = client

    def __repr__(self) -> str:
        return f"<collection {self.name!r}>"

    @method
    def info(self, *, timeout: float | None = None) -> CollectionInfo:
        """Its settings, its number of rows, and the types of its ids and fields."""
        request = {"collection": self.name}
        return self._client._perform("describe_collection", request, _info, timeout)

    @method
    def upsert(
        self,
        ids: Any,
        vectors: TensorLike,
        *,
        fields: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Adds rows, or replaces the whole of those that exist. Of repeated ids, the last wins."""
        op = "upsert_rows"
        request = {"collection": self.name, "rows": _table(op, ids, fields), "vectors": vectors}
        return self._client._perform(op, request, nothing, timeout)

    @method
    def update(self, ids: Any, fields: Mapping[str, Any], *, timeout: float | None = None) -> None:
        """Changes some fields of rows that exist."""
        op = "update_rows"
        request = {"collection": self.name, "rows": _table(op, ids, fields)}
        return self._client._perform(op, request, nothing, timeout)

    @method
    def delete(
        self,
        ids: Any = None,
        *,
        where: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> int:
        """Removes the rows that match ``ids``, ``where`` or both, and says how many."""
        op = "delete_rows"
        return self._client._perform(op, self._request(op, where, ids), _count, timeout)

    @method
    def get(
        self,
        ids: Any = None,
        *,
        where: Mapping[str, Any] | None = None,
        fields: Sequence[str] | None = None,
        vectors: bool = False,
        limit: int | None = None,
        after: str | int | None = None,
        timeout: float | None = None,
    ) -> Rows:
        """Rows in the order of ``ids``, less those that are missing.

        Without ``ids``, or with ``limit`` or ``after``, they are in order of id. For the next page,
        pass the last id as ``after``.
        """
        op = "get_rows"
        request = self._request(op, where, ids, fields)
        request |= {"vectors": vectors, "limit": limit, "after": _after(op, after)}
        return self._client._perform(op, request, _rows, timeout)

    @method
    def count(self, *, where: Mapping[str, Any] | None = None, timeout: float | None = None) -> int:
        """The number of rows that match."""
        op = "count_rows"
        return self._client._perform(op, self._request(op, where), _count, timeout)

    @method
    def search(
        self,
        queries: TensorLike | None,
        k: int,
        *,
        where: Mapping[str, Any] | None = None,
        fields: Sequence[str] | None = (),
        timeout: float | None = None,
    ) -> Hits:
        """Each query's ``k`` nearest rows among those that match, or as many as there are.

        Ties go to the row upserted first. With queries of None, those rows search each other.
        """
        op = "search_rows"
        request = self._request(op, where, None, fields)
        request["queries"], request["k"] = queries, k
        return self._client._perform(op, request, _hits, timeout)

    @method
    def radius_search(
        self,
        queries: TensorLike | None,
        radius: float,
        *,
        where: Mapping[str, Any] | None = None,
        fields: Sequence[str] | None = (),
        max_neighbors: int | None = None,
        timeout: float | None = None,
    ) -> Hits:
        """The matching rows within ``radius`` of each query, nearest first, with ``offsets``."""
        op = "radius_search_rows"
        request = self._request(op, where, None, fields)
        request |= {"queries": queries, "radius": radius, "max_neighbors": max_neighbors}
        return self._client._perform(op, request, _hits, timeout)

    def _request(
        self, op: str, where: Any, ids: Any = None, fields: Sequence[str] | None = ()
    ) -> dict[str, Any]:
        """Which rows a call is about, and which of their fields it is to give."""
        request: dict[str, Any] = {"collection": self.name}
        if ids is not None:
            request["ids"] = _table(op, list(ids) if isinstance(ids, set | frozenset) else ids)
        if where is not None:
            request["where"] = read_filter(op, where)
        if fields is None:
            request["all_fields"] = True
        elif type(fields) is not tuple or fields:
            request["fields"] = _names(op, fields) or None
        return request


class Collection(CollectionMethods):
    """A collection of a `Client`."""


class AsyncCollection(Awaiting, CollectionMethods):
    """A collection of an `AsyncClient`."""


def _table(op: str, ids: Any, fields: Mapping[str, Any] | None = None) -> object:
    from tensorwire.collection.columns import table  # With it comes Arrow, which takes a while.

    return table(op, ids, fields)


def _after(op: str, last_id: str | int | None) -> object:
    if last_id is None:
        return None
    from tensorwire.collection.columns import column

    return column(f"{op}: after", [last_id], lambda row: "as the id")


def _names(op: str, fields: Any) -> tuple[str, ...]:
    names = tuple(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise InvalidArgumentError(f"{op}: fields must be a list of names, got {fields!r:.100}")
    for name in names:
        if not is_unicode(name):
            raise InvalidArgumentError(f"{op}: fields must be valid Unicode, got {name!r:.100}")
    return tuple(map(str.__str__, names))


def _info(info: CollectionInfo) -> CollectionInfo:
    return info


def _count(count: int) -> int:
    return count


def _rows(rows: Mapping[str, Any], vectors: Array | None = None) -> Rows:
    columns = as_numpy(rows, (-1,))
    return Rows(columns.pop(ID), vectors, columns)


def _hits(
    distances: Array,
    rows: Mapping[str, Any],
    offsets: Array | None = None,
    query_ids: Mapping[str, Any] | None = None,
) -> Hits:
    columns = as_numpy(rows, distances.shape)
    searchers = None if query_ids is None else as_numpy(query_ids, (-1,))[ID]
    return Hits(distances, columns.pop(ID), columns, offsets, searchers)
