"""A collection as a LangChain vector store."""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import VectorStore
from langchain_core.vectorstores.utils import maximal_marginal_relevance

from tensorwire.arguments import as_array
from tensorwire.client import Client
from tensorwire.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from tensorwire.langchain_metadata import Filter, from_fields, seeing_json, to_fields
from tensorwire.methods.collections import Collection
from tensorwire.options import Metric, metric_fields
from tensorwire.results import Array

__all__ = ["TensorwireVectorStore"]


class TensorwireVectorStore(VectorStore):
    """Keeps documents in a collection, which the first write creates.

    Without a ``metric``, that is cosine for a new collection, and its own for one that exists.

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
        metric: Metric | None = None,
        text_field: str = "page_content",
    ) -> None:
        if not isinstance(client, Client):
            raise InvalidArgumentError(
                f"client must be a tensorwire.Client, also for the async methods, got {client!r}"
            )
        if metric is not None:
            metric_fields(type(self).__name__, metric, None)
        self.collection = Collection(client, collection_name)
        self._client = client
        self._embedding = embedding
        self._metric = metric
        self._metric_agrees = False
        self._text_field = text_field

    @classmethod
    def from_texts(
        cls,
        texts: list[str],
        embedding: Embeddings,
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: list[str] | None = None,
        batch_size: int | None = None,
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
        batch_size: int | None = None,
        **kwargs: Any,
    ) -> list[str]:
        """One atomic upsert, whatever the ``batch_size``, which LangChain's indexing passes.

        A text whose id is None or empty gets a random one.
        """
        _refuse_options("ids", kwargs)
        texts = list(texts)
        for name, given in (("metadatas", metadatas), ("ids", ids)):
            if given is not None and len(given) != len(texts):
                raise InvalidArgumentError(
                    f"{name} must have an entry for each of {len(texts)} texts, got {len(given)}"
                )
        if not texts:
            return []
        keys = [
            str(uuid.uuid4()) if key is None or key == "" else key
            for key in ids or [""] * len(texts)
        ]
        rows = [to_fields(each, self._text_field) for each in metadatas or [{}] * len(texts)]
        names = dict.fromkeys(name for row in rows for name in row)
        fields = {self._text_field: texts} | {n: [row.get(n) for row in rows] for n in names}
        vectors = as_array("add_texts", "embeddings", self._embedding.embed_documents(texts))
        try:
            self._check_metric()
            self.collection.upsert(keys, vectors, fields=fields)
        except NotFoundError:
            name, dim = self.collection.name, vectors.shape[-1]
            self._client.create_collection(
                name, dim, metric=self._metric or "cosine", exist_ok=True
            )
            self.collection.upsert(keys, vectors, fields=fields)
        return keys

    def delete(self, ids: list[str] | None = None, **kwargs: Any) -> bool:
        """Deletes the documents with ``ids``, or those that match ``filter``. It needs either.

        It gives False if the collection does not exist.
        """
        if ids is None and kwargs in ({}, {"filter": None}, {"filter": {}}):
            raise InvalidArgumentError("delete needs ids or a filter")
        try:
            self.collection.delete(ids, where=self._where(**kwargs))
        except NotFoundError:
            return False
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
        try:
            where = self._where(**kwargs)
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
        try:
            where = self._where(**kwargs)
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

    def _where(self, filter: Filter | None = None, **others: Any) -> Filter | None:
        """Every search and delete starts here, so it also checks the metric."""
        _refuse_options("filter", others)
        self._check_metric()
        if filter is None or filter == {}:
            return None
        return seeing_json(self.collection, filter, self._text_field)

    def _check_metric(self) -> None:
        """A collection that exists must have the metric that was asked for, if one was."""
        if self._metric is None or self._metric_agrees:
            return
        info, asked = self.collection.info(), metric_fields("", self._metric, None)
        own_p, asked_p = (2 if p is None else p for p in (info.p, asked.get("p")))
        if (info.metric, own_p) != (asked["metric"], asked_p):
            own = f"minkowski with p={own_p:g}" if info.metric == "minkowski" else info.metric
            raise FailedPreconditionError(
                f"the collection {info.name!r} has the metric {own}, and not {self._metric}"
            )
        self._metric_agrees = True

    def _documents(self, ids: Array, fields: Mapping[str, Array]) -> list[Document]:
        if len(ids) and self._text_field not in fields:
            raise InvalidArgumentError(
                f"text_field must be one of the fields {list(fields)}, got {self._text_field!r}"
            )
        columns = {name: column.tolist() for name, column in fields.items()}
        documents = []
        for at, key in enumerate(ids.tolist()):
            row = {name: column[at] for name, column in columns.items() if column[at] is not None}
            text = row.pop(self._text_field, "")
            documents.append(Document(text, id=str(key), metadata=from_fields(row)))
        return documents


def _refuse_options(known: str, others: Mapping[str, Any]) -> None:
    """A misspelled filter or ids must not pass for none, and so touch the wrong documents."""
    if others:
        raise InvalidArgumentError(f"the only option here is {known}, got {', '.join(others)}")
