"""The methods of collections. `make generate` derives the sync twin from this file."""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from tensorwire.arguments import Input, TensorLike, resolve
from tensorwire.methods.async_store import AsyncStore
from tensorwire.options import metric_fields
from tensorwire.results import CollectionInfo, Hits, Rows
from tensorwire.wire import row_requests
from tensorwire.wire.replies import Reply
from tensorwire.wire.requests import Request
from tensorwire.wire.rows import collection_info, read_rows
from tensorwire.wire.schema import METHODS


class AsyncCollections(AsyncStore):
    """Rows with an id, a vector and fields, which are searched exactly under any filter."""

    async def create_collection(
        self,
        name: str,
        dim: int,
        *,
        metric: str = "minkowski",
        p: float | None = None,
        dtype: DTypeLike | None = None,
        persistent: bool | None = None,
        exist_ok: bool = False,
        timeout: float | None = None,
    ) -> "AsyncCollection":
        """An empty collection. It is persistent if the server has a data folder, unless told not.

        Without a ``dtype``, vectors are uint8 for ``bit_hamming``, float64 up to 16 features, and
        otherwise float32. With ``exist_ok``, one that has this name and these settings will do,
        and without a ``dtype`` it may have any.
        """
        op = "create_collection"
        fields = {"collection": name, "dim": dim, "exist_ok": exist_ok}
        fields |= metric_fields(op, metric, p)
        fields |= {"dtype": row_requests.dtype_word(op, dtype), "persistent": persistent}
        await self._call(op, resolve(op, fields), timeout, [op])
        return AsyncCollection(self, name)

    async def collection(self, name: str, *, timeout: float | None = None) -> "AsyncCollection":
        """A collection that exists."""
        found = AsyncCollection(self, name)
        await found.info(timeout=timeout)
        return found

    async def list_collections(self, *, timeout: float | None = None) -> list[CollectionInfo]:
        """Every collection, sorted by name."""
        method = METHODS["list_collections"]
        request = Request(method.name, method.request, {})
        reply = await self._read(method, request, self._attempts(method.name, timeout))
        return [collection_info(message.info) for message in reply.messages]

    async def delete_collection(self, name: str, *, timeout: float | None = None) -> None:
        """Removes a collection and its rows. A missing one is no error."""
        op = "delete_collection"
        await self._call(op, {"collection": name}, timeout, [op])


class AsyncCollection:
    """A collection on the server. Every call sees one whole state, and every write is atomic.

    A column is a list, a NumPy array, a pandas series or an Arrow array. ``where`` is a dictionary
    such as ``{"tenant": "a", "year": {"$gte": 2020}}``. Where ``fields`` names the fields to give,
    None stands for all.
    """

    def __init__(self, client: AsyncCollections, name: str) -> None:
        self.name = name
        self._client = client

    def __repr__(self) -> str:
        return f"<collection {self.name!r}>"

    async def info(self, *, timeout: float | None = None) -> CollectionInfo:
        """Its settings, its number of rows, and the types of its ids and fields."""
        _, body = await self._call("describe_collection", timeout, {})
        return collection_info(body.info)

    async def upsert(
        self,
        ids: Any,
        vectors: TensorLike,
        *,
        fields: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Adds rows, or replaces the whole of those that exist. Of repeated ids, the last wins."""
        op = "upsert_rows"
        rows = row_requests.rows(op, ids, fields)
        await self._call(op, timeout, {"rows": rows, "vectors": Input(vectors)})

    async def update(
        self, ids: Any, fields: Mapping[str, Any], *, timeout: float | None = None
    ) -> None:
        """Changes some fields of rows that exist."""
        op = "update_rows"
        await self._call(op, timeout, {"rows": row_requests.rows(op, ids, fields)})

    async def delete(
        self,
        ids: Any = None,
        *,
        where: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> int:
        """Removes the rows that match ``ids``, ``where`` or both, and says how many."""
        op = "delete_rows"
        _, body = await self._call(op, timeout, row_requests.choice(op, where, ids))
        return int(body.count)

    async def get(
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
        request = row_requests.choice(op, where, ids) | row_requests.wanted(op, fields)
        request |= {"vectors": vectors, "limit": limit, "after": row_requests.after(op, after)}
        reply, body = await self._call(op, timeout, request)
        found, columns = read_rows(reply, body, "rows")
        return Rows(found, reply.tensors.get("vectors"), columns)

    async def count(
        self, *, where: Mapping[str, Any] | None = None, timeout: float | None = None
    ) -> int:
        """The number of rows that match."""
        op = "count_rows"
        _, body = await self._call(op, timeout, row_requests.choice(op, where))
        return int(body.count)

    async def search(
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
        return await self._hits("search_rows", queries, where, fields, timeout, {"k": k})

    async def radius_search(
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
        request = {"radius": radius, "max_neighbors": max_neighbors}
        return await self._hits("radius_search_rows", queries, where, fields, timeout, request)

    async def _hits(
        self,
        op: str,
        queries: TensorLike | None,
        where: Mapping[str, Any] | None,
        fields: Sequence[str] | None,
        timeout: float | None,
        request: dict[str, Any],
    ) -> Hits:
        request |= row_requests.choice(op, where) | row_requests.wanted(op, fields)
        reply, body = await self._call(op, timeout, request | {"queries": Input(queries)})
        distances = reply.tensors["distances"]
        ids, columns = read_rows(reply, body, "rows", distances.shape)
        query_ids = read_rows(reply, body, "query_ids")[0] if queries is None else None
        return Hits(distances, ids, columns, reply.tensors.get("offsets"), query_ids)

    async def _call(
        self, op: str, timeout: float | None, fields: dict[str, Any]
    ) -> tuple[Reply, Any]:
        """Also gives the response, whether or not that came in a stream."""
        request = resolve(op, {"collection": self.name, **fields})
        reply = await self._client._call(op, request, timeout, [op])
        (message,) = reply.messages
        return reply, message if isinstance(message, METHODS[op].response) else getattr(message, op)
