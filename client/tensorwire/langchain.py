"""A collection as a LangChain vector store."""

import json
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Self

import numpy as np
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import VectorStore
from langchain_core.vectorstores.utils import maximal_marginal_relevance

from tensorwire.client import Client
from tensorwire.errors import InvalidArgumentError, NotFoundError
from tensorwire.handles import Collection
from tensorwire.options import Metric, metric_fields
from tensorwire.results import Array

__all__ = ["TensorwireVectorStore"]

# The field that holds, as one JSON object, the metadata that no field of its own can.
_REST = "metadata_json"
_SCALARS = bool, int, float, str, datetime, np.bool_, np.integer, np.floating


class TensorwireVectorStore(VectorStore):
    """Keeps documents in a collection, which the first write creates with ``metric``.

    The text is the field ``text_field``, and each key of the metadata is a field too. So
    ``filter`` is a collection's ``where``, and a search is exact under it. A score is a distance.

    The async methods are LangChain's own, which call these on a thread.
    """

    def __init__(
        self,
        client: Client,
        collection_name: str,
        embedding: Embeddings,
        *,
        metric: Metric = "cosine",
        text_field: str = "page_content",
    ) -> None:
        if not isinstance(client, Client):
            raise InvalidArgumentError(
                f"client must be a tensorwire.Client, also for the async methods, got {client!r}"
            )
        metric_fields(type(self).__name__, metric, None)
        self.collection = Collection(client, collection_name)
        self._client = client
        self._embedding = embedding
        self._metric = metric
        self._text_field = text_field

    @classmethod
    def from_texts(
        cls,
        texts: list[str],
        embedding: Embeddings,
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: list[str] | None = None,
        **kwargs: Any,
    ) -> Self:
        """The other keywords are the constructor's, such as ``client`` and ``collection_name``."""
        store = cls(embedding=embedding, **kwargs)
        store.add_texts(texts, metadatas, ids=ids)
        return store

    @property
    def embeddings(self) -> Embeddings:
        return self._embedding

    def add_texts(
        self,
        texts: Iterable[str],
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: Sequence[str | None] | None = None,
        **kwargs: Any,
    ) -> list[str]:
        """One atomic upsert. A text without an id gets a random one."""
        texts = list(texts)
        for name, given in (("metadatas", metadatas), ("ids", ids)):
            if given is not None and len(given) != len(texts):
                raise InvalidArgumentError(
                    f"{name} must have an entry for each of {len(texts)} texts, got {len(given)}"
                )
        if not texts:
            return []
        keys = [str(uuid.uuid4()) if key is None else key for key in ids or [None] * len(texts)]
        rows = [self._fields(metadata) for metadata in metadatas or ()]
        names = dict.fromkeys(name for row in rows for name in row)
        fields = {self._text_field: texts} | {n: [row.get(n) for row in rows] for n in names}
        vectors = np.asarray(self._embedding.embed_documents(texts))
        try:
            self.collection.upsert(keys, vectors, fields=fields)
        except NotFoundError:
            name, dim = self.collection.name, vectors.shape[-1]
            self._client.create_collection(name, dim, metric=self._metric, exist_ok=True)
            self.collection.upsert(keys, vectors, fields=fields)
        return keys

    def delete(self, ids: list[str] | None = None, **kwargs: Any) -> bool:
        """Deletes the documents with ``ids``, or those that match ``filter``. It needs either."""
        where = _where(**kwargs)
        if ids is None and where is None:
            raise InvalidArgumentError("delete needs ids or a filter")
        with suppress(NotFoundError):
            self.collection.delete(ids, where=where)
        return True

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        try:
            rows = self.collection.get(list(ids))
        except NotFoundError:
            return []
        return self._documents(rows.ids, rows.fields)

    def similarity_search(self, query: str, k: int = 4, **kwargs: Any) -> list[Document]:
        return self.similarity_search_by_vector(self._embedding.embed_query(query), k, **kwargs)

    def similarity_search_by_vector(
        self, embedding: list[float], k: int = 4, **kwargs: Any
    ) -> list[Document]:
        found = self.similarity_search_with_score_by_vector(embedding, k, **kwargs)
        return [document for document, _ in found]

    def similarity_search_with_score(
        self, query: str, k: int = 4, **kwargs: Any
    ) -> list[tuple[Document, float]]:
        embedding = self._embedding.embed_query(query)
        return self.similarity_search_with_score_by_vector(embedding, k, **kwargs)

    def similarity_search_with_score_by_vector(
        self, embedding: list[float], k: int = 4, **kwargs: Any
    ) -> list[tuple[Document, float]]:
        """The nearest documents that match ``filter``, each with its distance."""
        where = _where(**kwargs)
        try:
            hits = self.collection.search(embedding, k, where=where, fields=None)
        except NotFoundError:
            return []
        documents = self._documents(hits.ids, hits.fields)
        return list(zip(documents, hits.distances.tolist(), strict=True))

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **kwargs: Any
    ) -> list[Document]:
        return self.max_marginal_relevance_search_by_vector(
            self._embedding.embed_query(query), k, fetch_k, lambda_mult, **kwargs
        )

    def max_marginal_relevance_search_by_vector(
        self,
        embedding: list[float],
        k: int = 4,
        fetch_k: int = 20,
        lambda_mult: float = 0.5,
        **kwargs: Any,
    ) -> list[Document]:
        where = _where(**kwargs)
        try:
            hits = self.collection.search(embedding, max(k, fetch_k), where=where)
            # With the filter again, since a row may have changed between the two calls.
            rows = self.collection.get(hits.ids, where=where, vectors=True)
        except NotFoundError:
            return []
        assert rows.vectors is not None
        documents = self._documents(rows.ids, rows.fields)
        query = np.asarray(embedding)
        picked = maximal_marginal_relevance(query, rows.vectors.tolist(), lambda_mult, k)
        return [documents[at] for at in picked]

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        """For vectors of length 1, each of these is the cosine similarity."""
        try:
            info = self.collection.info()
        except NotFoundError:
            return float  # There is nothing to score.
        match info.metric, info.p:
            case "cosine", _:
                return lambda distance: 1 - distance
            case "neg_dot", _:
                return lambda distance: -distance
            case "sqeuclidean", _:
                return lambda distance: 1 - distance / 2
            case "minkowski", None | 2:
                return lambda distance: 1 - distance**2 / 2
        raise InvalidArgumentError(
            "relevance scores need the metric cosine, neg_dot, euclidean or sqeuclidean"
        )

    def _fields(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        fields, rest = {}, {}
        for key, value in metadata.items():
            is_name = isinstance(key, str) and key[:1] not in ("", "$")
            if is_name and key not in (self._text_field, _REST) and _fits_a_field(value):
                fields[key] = value
            else:
                rest[key] = value
        try:
            return fields | {_REST: json.dumps(rest)} if rest else fields
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"the metadata under {list(rest)} must fit a field or JSON: {error}"
            ) from None

    def _documents(self, ids: Array, fields: Mapping[str, Array]) -> list[Document]:
        if len(ids) and self._text_field not in fields:
            raise InvalidArgumentError(
                f"text_field must be one of the fields {list(fields)}, got {self._text_field!r}"
            )
        columns = {name: column.tolist() for name, column in fields.items()}
        documents = []
        for at, key in enumerate(ids.tolist()):
            row = {name: column[at] for name, column in columns.items() if column[at] is not None}
            text, rest = row.pop(self._text_field, ""), json.loads(row.pop(_REST, "{}"))
            documents.append(Document(text, id=str(key), metadata=row | rest))
        return documents


def _fits_a_field(value: object) -> bool:
    if isinstance(value, list):
        return all(isinstance(item, str) for item in value)
    return isinstance(value, _SCALARS)


def _where(filter: Mapping[str, Any] | None = None, **others: Any) -> Mapping[str, Any] | None:
    """A misspelled filter must not pass for none, and so return or delete the wrong documents."""
    if others:
        raise InvalidArgumentError(f"the only option here is filter, got {', '.join(others)}")
    return filter or None
