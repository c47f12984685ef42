"""The methods of a collection."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorwire.arguments import TensorLike, as_array
from tensorwire.collection.boosts import read_boosts
from tensorwire.collection.plain import DECLARABLE, ID, as_numpy
from tensorwire.collection.where import read_filter
from tensorwire.errors import InvalidArgumentError
from tensorwire.methods.kinds import Awaiting, Methods, method, nothing
from tensorwire.names import is_unicode
from tensorwire.results import Array, CollectionInfo, Duplicates, Floats, Hits, Rows, StoredTensor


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
        fields: Any = None,
        replace_where: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Adds rows, or replaces the whole of those that exist. Of repeated ids, the last wins.

        ``fields`` maps names to columns, or is a data frame or a dictionary for each row. The same
        commit deletes the rows that match ``replace_where`` and are not among ``ids``.
        """
        op = "upsert_rows"
        request = {"collection": self.name, "rows": _table(op, ids, fields), "vectors": vectors}
        if replace_where is not None:
            request["replace_where"] = read_filter(op, replace_where)
        return self._client._perform(op, request, nothing, timeout)

    @method
    def update(
        self,
        ids: Any = None,
        fields: Any = None,
        *,
        where: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> int:
        """Changes some fields of rows that exist, and says of how many rows.

        With ``where``, each field has one value, and any ``ids`` narrow the rows as in `delete`.
        """
        from tensorwire.collection.tables import assignments

        op = "update_rows"
        if where is None and ids is None:
            raise InvalidArgumentError(f"{op}: ids or a where with a condition is required")
        if where is not None and ids is not None:
            where = {"$and": [{ID: {"$in": ids}}, where]}
        request = self._request(op, where)
        request["rows"] = _table(op, ids, fields) if where is None else assignments(op, fields)
        return self._client._perform(op, request, _count, timeout)

    @method
    def declare_fields(self, fields: Mapping[str, str], *, timeout: float | None = None) -> None:
        """Sets types that no write then changes, as in ``{"price": "float", "meta": "json"}``."""
        op = "declare_fields"
        request = {"collection": self.name, "fields": declarations(op, fields)}
        return self._client._perform(op, request, nothing, timeout)

    @method
    def drop_field(self, name: str, *, timeout: float | None = None) -> None:
        """Removes a field from every row, and frees its name and its type."""
        request = {"collection": self.name, "name": name}
        return self._client._perform("drop_field", request, nothing, timeout)

    @method
    def compact(self, *, timeout: float | None = None) -> None:
        """Returns once no file holds a deleted row or a dropped field."""
        request = {"collection": self.name}
        return self._client._perform("compact_collection", request, nothing, timeout)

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
    def count(
        self,
        *,
        where: Mapping[str, Any] | None = None,
        near: TensorLike | None = None,
        radius: float | None = None,
        timeout: float | None = None,
    ) -> int:
        """The number of rows that match, and lie within ``radius`` of the vector ``near``."""
        op = "count_rows"
        request = self._request(op, where) | _ball(near, radius)
        return self._client._perform(op, request, _count, timeout)

    @method
    def facet(
        self,
        field: str,
        *,
        where: Mapping[str, Any] | None = None,
        near: TensorLike | None = None,
        radius: float | None = None,
        limit: int | None = None,
        timeout: float | None = None,
    ) -> dict[Any, int]:
        """How many of the rows that `count` counts have each value, the commonest first."""
        op = "facet_rows"
        request = self._request(op, where) | _ball(near, radius) | {"field": field, "limit": limit}
        return self._client._perform(op, request, _facet, timeout)

    @method
    def search(
        self,
        queries: TensorLike | None,
        k: int,
        *,
        where: Mapping[str, Any] | None = None,
        fields: Sequence[str] | None = (),
        vectors: bool = False,
        offset: int = 0,
        max_distance: float | None = None,
        boost: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        group_by: str | None = None,
        per_group: int = 1,
        timeout: float | None = None,
    ) -> Hits:
        """Each query's ``k`` best rows among those that match, or as many as there are.

        A row's score is the sum of the boosts less its distance, and ties go to the row upserted
        first. ``group_by`` keeps ``per_group`` rows for each value of a field. With queries of
        None, the matching rows search each other.
        """
        op = "search_rows"
        request = self._request(op, where, None, fields)
        request["queries"], request["k"] = queries, k
        _rank(request, vectors, offset, max_distance, boost, group_by, per_group)
        return self._client._perform(op, request, functools.partial(_hits, queries), timeout)

    @method
    def similar(
        self,
        ids: Any,
        k: int,
        *,
        where: Mapping[str, Any] | None = None,
        fields: Sequence[str] | None = (),
        vectors: bool = False,
        offset: int = 0,
        max_distance: float | None = None,
        boost: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        group_by: str | None = None,
        per_group: int = 1,
        timeout: float | None = None,
    ) -> Hits:
        """`search`, with the rows of one id or of a list of ids as queries. None finds itself."""
        op, is_one = "search_rows", isinstance(ids, str) or not isinstance(ids, Iterable)
        request = self._request(op, where, [ids] if is_one else ids, fields) | {"k": k}
        _rank(request, vectors, offset, max_distance, boost, group_by, per_group)
        answer = _hits_of_one_row if is_one else functools.partial(_hits, None)
        return self._client._perform(op, request, answer, timeout)

    @method
    def keyword_search(
        self,
        field: str,
        text: str,
        k: int,
        *,
        where: Mapping[str, Any] | None = None,
        fields: Sequence[str] | None = (),
        timeout: float | None = None,
    ) -> Hits:
        """The ``k`` best matching rows by BM25, among those whose field has any of the words."""
        op = "keyword_search_rows"
        request = self._request(op, where, None, fields) | {"field": field, "text": text, "k": k}
        return self._client._perform(op, request, _keyword_hits, timeout)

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
        return self._client._perform(op, request, functools.partial(_hits, queries), timeout)

    @method
    def find_duplicates(
        self,
        radius: float,
        *,
        where: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Duplicates[Floats, Array]:
        """The ids of the matching rows that are near an earlier one which is no duplicate itself.

        Rows count as earlier by their last upsert. Nothing is deleted.
        """
        op = "find_duplicate_rows"
        request = self._request(op, where) | {"radius": radius}
        return self._client._perform(op, request, _duplicates, timeout)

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


def declarations(op: str, fields: Any) -> tuple[tuple[str, str], ...] | None:
    """Pairs of a name and a type's word, or None for no field, as on the wire."""
    if not isinstance(fields, Mapping):
        raise InvalidArgumentError(f"{op}: fields must map names to types, got {fields!r:.100}")
    for name, word in fields.items():
        if not isinstance(word, str) or word not in DECLARABLE:
            raise InvalidArgumentError(
                f"{op}: the type of field {name!r:.150} must be one of {', '.join(DECLARABLE)}, "
                f"got {word!r:.100}"
            )
    return tuple(zip(_names(op, fields), map(str.__str__, fields.values()), strict=True)) or None


def _ball(near: TensorLike | None, radius: float | None) -> dict[str, Any]:
    return {"near": near} if radius is None else {"near": near, "radius": radius}


def _rank(
    request: dict[str, Any],
    vectors: bool,
    offset: int,
    max_distance: float | None,
    boost: Any,
    group_by: str | None,
    per_group: int,
) -> None:
    """Adds the options that differ from a plain search's, which an older server can answer too."""
    is_plain = vectors is False and max_distance is None and boost is None and group_by is None
    if not (is_plain and type(offset) is type(per_group) is int and (offset, per_group) == (0, 1)):
        request |= {
            "vectors": vectors,
            "offset": offset,
            "max_distance": max_distance,
            "boost": None if boost is None else read_boosts("search_rows", boost),
            "group_by": group_by,
            "per_group": per_group,
        }


def _table(op: str, ids: Any, fields: Any = None) -> object:
    from tensorwire.collection.tables import table  # With it comes Arrow, which takes a while.

    return table(op, ids, fields)


def _after(op: str, last_id: str | int | None) -> object:
    if last_id is None:
        return None
    from tensorwire.collection.columns import column

    return column(f"{op}: after", [last_id], lambda row: "as the id", one_type=True)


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
    queries: Any,
    distances: Array,
    rows: Mapping[str, Any],
    offsets: Array | None = None,
    query_ids: Mapping[str, Any] | None = None,
    scores: Array | None = None,
    vectors: Array | None = None,
) -> Hits:
    columns = as_numpy(rows, distances.shape)
    searchers = None if query_ids is None else as_numpy(query_ids, (-1,))[ID]
    is_one = offsets is not None and len(offsets) == 2 and _is_one_vector(queries)
    ids = columns.pop(ID)
    return Hits(distances, ids, columns, offsets, searchers, scores, vectors, _one_query=is_one)


def _hits_of_one_row(**outputs: Any) -> Hits:
    """Shaped as for a query that is one vector."""
    if "offsets" not in outputs:
        outputs |= {name: each[0] for name, each in outputs.items() if isinstance(each, np.ndarray)}
    return dataclasses.replace(_hits(None, **outputs), _one_query=True)


def _keyword_hits(scores: Array, rows: Mapping[str, Any]) -> Hits:
    columns = as_numpy(rows, scores.shape)
    return Hits(None, columns.pop(ID), columns, scores=scores)


def _facet(values: Mapping[str, Any], counts: Array) -> dict[Any, int]:
    (column,) = as_numpy(values, counts.shape).values()
    return dict(zip(column.tolist(), counts.tolist(), strict=True))


def _is_one_vector(queries: Any) -> bool:
    """A stored tensor that is given only by its name counts as a matrix."""
    if queries is None or isinstance(queries, str):
        return False
    given = queries if isinstance(queries, StoredTensor) else as_array("", "queries", queries)
    return len(given.shape) == 1


def _duplicates(rows: Any, originals: Any, distances: Floats) -> Duplicates[Floats, Array]:
    return Duplicates(_rows(rows).ids, _rows(originals).ids, distances)
