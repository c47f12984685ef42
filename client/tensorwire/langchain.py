"""A collection as a LangChain vector store."""

import functools
import math
import re
import secrets
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.runnables.config import run_in_executor
from langchain_core.vectorstores import VectorStore
from langchain_core.vectorstores.utils import maximal_marginal_relevance

from tensorwire.arguments import as_array
from tensorwire.client import Client
from tensorwire.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from tensorwire.langchain_filters import Filter, Filters
from tensorwire.langchain_metadata import JSON_FIELD, Layout, from_fields, upgrade
from tensorwire.methods.collections import Collection
from tensorwire.options import Metric, metric_fields
from tensorwire.results import CollectionInfo, Hits, Rows

__all__ = ["TensorwireVectorStore"]

# The options of a search that are the collection's own.
_RANKING = ("boost", "group_by", "per_group", "offset", "max_distance")
# What `hybrid=True` lets the best match of the words add to a score.
_HYBRID_WEIGHT = 0.5
_INTEGER = re.compile(r"0|-?[1-9][0-9]{,18}")


class TensorwireVectorStore(VectorStore):
    """Keeps documents in a collection, which the first write creates.

    Without a ``metric``, that is cosine for a new collection, and its own for one that exists.

    The text is the field ``text_field``, and each key of the metadata is a field where it fits.
    ``filter`` is written as a collection's ``where``, and a search is exact under it. Searches also
    take ``hybrid``, ``score_threshold``, and the ranking options of `Collection.search`.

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
        ids: Sequence[str | int | None] | None = None,
        replace_where: Filter | None = None,
        batch_size: int | None = None,
        **kwargs: Any,
    ) -> list[str]:
        """One atomic upsert, whatever the ``batch_size``, which LangChain's indexing passes.

        A text whose id is None or empty gets a random one. The same commit deletes the other
        documents that match the filter ``replace_where``.
        """
        _refuse_options(kwargs, "ids", "replace_where")
        texts = _entries("texts", texts)
        keys = _entries("ids", [None] * len(texts) if ids is None else ids)
        rows = _entries("metadatas", [None] * len(texts) if metadatas is None else metadatas)
        rows = [{} if each is None else each for each in rows]
        for name, given in (("metadatas", rows), ("ids", keys)):
            if len(given) != len(texts):
                raise InvalidArgumentError(
                    f"{name} must have an entry for each of {len(texts)} texts, got {len(given)}"
                )
        _check_each("texts", texts, str, "strings")
        _check_each("metadatas", rows, Mapping, "dictionaries")
        if replace_where == {}:
            raise InvalidArgumentError("replace_where must have a condition")
        if not texts:
            if replace_where is not None:
                self.delete(filter=replace_where)
            return []
        vectors = as_array("add_texts", "embeddings", self._embedding.embed_documents(texts))
        return self._upsert(keys, texts, rows, vectors, replace_where)

    def _upsert(
        self,
        keys: Sequence[Any],
        texts: list[str],
        metadatas: list[dict[str, Any]],
        vectors: Any,
        replace_where: Filter | None,
        widens: bool = True,
    ) -> list[str]:
        info = self._info()
        ids = [_new_id(info) if key is None or key == "" else _as_id(info, key) for key in keys]
        types = info.fields if info else {JSON_FIELD: "json"}
        layout = Layout(types, self._text_field, zip(ids, metadatas, strict=True), widens)
        fields = {self._text_field: texts} | layout.columns()
        if info is None:  # Only now, so that metadata which is refused creates nothing.
            name, dim, metric = self.collection.name, vectors.shape[-1], self._metric or "cosine"
            self._client.create_collection(name, dim, metric=metric, exist_ok=True, fields=types)
            return self._upsert(keys, texts, metadatas, vectors, replace_where, widens)
        if JSON_FIELD in fields and types.get(JSON_FIELD) == "string":
            upgrade(self.collection)
            layout.types[JSON_FIELD] = "json"
        where = self._filters(info, layout.types).rewritten(replace_where)
        try:
            self.collection.upsert(ids, vectors, fields=fields, replace_where=where)
        except InvalidArgumentError:
            if not widens:
                raise
            # A field may not take a fraction, or another writer may just have given it a type.
            return self._upsert(keys, texts, metadatas, vectors, replace_where, widens=False)
        return list(map(str, ids))

    def delete(self, ids: Sequence[str | int] | None = None, **kwargs: Any) -> bool:
        """Deletes the documents with ``ids``, or those that match ``filter``. It needs either.

        It gives False if the collection does not exist.
        """
        _refuse_options(kwargs, "filter")
        if ids is None and kwargs.get("filter") in (None, {}):
            raise InvalidArgumentError("delete needs ids or a filter")
        if (info := self._info()) is None:
            return False
        where = self._filters(info).rewritten(kwargs.get("filter"))
        self.collection.delete(None if ids is None else _possible_ids(info, ids), where=where)
        return True

    def get_by_ids(self, ids: Sequence[str | int], /) -> list[Document]:
        info = self._info()
        return self._documents(self.collection.get(_possible_ids(info, ids))) if info else []

    def similarity_search(self, query: str, k: int = 4, **kwargs: Any) -> list[Document]:
        return [document for document, _ in self.similarity_search_with_score(query, k, **kwargs)]

    def similarity_search_by_vector(
        self, embedding: list[float], k: int = 4, **kwargs: Any
    ) -> list[Document]:
        found = self.similarity_search_with_score_by_vector(embedding, k, **kwargs)
        return [document for document, _ in found]

    def similarity_search_with_score(
        self, query: str, k: int = 4, **kwargs: Any
    ) -> list[tuple[Document, float]]:
        embedding, options = self._embedding.embed_query(query), self._with_words(query, **kwargs)
        return self.similarity_search_with_score_by_vector(embedding, k, **options)

    def similarity_search_with_score_by_vector(
        self, embedding: list[float], k: int = 4, **kwargs: Any
    ) -> list[tuple[Document, float]]:
        """The best documents that match ``filter``, each with its distance less its boosts."""
        if (hits := self._search(embedding, k, kwargs)) is None:
            return []
        scores = hits.distances if hits.scores is None else 0 - hits.scores
        return list(zip(self._documents(hits), scores.tolist(), strict=True))

    def similarity_search_with_relevance_scores(
        self, query: str, k: int = 4, **kwargs: Any
    ) -> list[tuple[Document, float]]:
        """Boosts change the order, and not the relevance. A threshold comes before the ranking."""
        embedding, options = self._embedding.embed_query(query), self._with_words(query, **kwargs)
        if (hits := self._search(embedding, k, options)) is None:
            return []
        scores = map(self._select_relevance_score_fn(), hits.distances.tolist())
        return list(zip(self._documents(hits), scores, strict=True))

    async def asimilarity_search_with_relevance_scores(
        self, query: str, k: int = 4, **kwargs: Any
    ) -> list[tuple[Document, float]]:
        search = self.similarity_search_with_relevance_scores
        return await run_in_executor(None, search, query, k, **kwargs)

    def keyword_search(
        self, query: str, k: int = 4, *, filter: Filter | None = None
    ) -> list[tuple[Document, float]]:
        """The best documents by BM25 alone, each with that score. Nothing is embedded."""
        if not ((info := self._info()) and info.count):
            return []
        where = self._filters(info).rewritten(filter)
        hits = self.collection.keyword_search(self._text_field, query, k, where=where, fields=None)
        assert hits.scores is not None
        return list(zip(self._documents(hits), hits.scores.tolist(), strict=True))

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **kwargs: Any
    ) -> list[Document]:
        embedding, options = self._embedding.embed_query(query), self._with_words(query, **kwargs)
        return self.max_marginal_relevance_search_by_vector(
            embedding, k, fetch_k, lambda_mult, **options
        )

    def max_marginal_relevance_search_by_vector(
        self,
        embedding: list[float],
        k: int = 4,
        fetch_k: int = 20,
        lambda_mult: float = 0.5,
        **kwargs: Any,
    ) -> list[Document]:
        if (hits := self._search(embedding, max(k, fetch_k), kwargs, vectors=True)) is None:
            return []
        assert hits.vectors is not None
        documents, query = self._documents(hits), np.asarray(embedding)
        picked = maximal_marginal_relevance(query, hits.vectors.tolist(), lambda_mult, k)
        return [documents[at] for at in picked]

    def _with_words(self, query: str, hybrid: Any = None, **options: Any) -> dict[str, Any]:
        """A search's options, with ``hybrid`` as one more boost."""
        if hybrid is None or hybrid is False:
            return options
        weight = _HYBRID_WEIGHT if hybrid is True else hybrid
        words = {"field": self._text_field, "match": query, "weight": weight}
        return options | {"boost": [*_listed(options.get("boost")), words]}

    def _search(
        self, embedding: list[float], k: int, options: Mapping[str, Any], vectors: bool = False
    ) -> Hits | None:
        """None if there is no document."""
        if (hybrid := options.get("hybrid")) is not None and hybrid is not False:
            raise InvalidArgumentError("hybrid needs the query's text, and not only its embedding")
        _refuse_options(options, "filter", "hybrid", "score_threshold", *_RANKING)
        if not ((info := self._info()) and info.count):
            return None
        filters = self._filters(info)
        where = filters.rewritten(options.get("filter"))
        filters.check_groups(options.get("group_by"), where)
        ranking = {name: options[name] for name in _RANKING if options.get(name) is not None}
        if "boost" in ranking:
            ranking["boost"] = [
                {**each, "where": filters.rewritten(each["where"]) or {}}
                if isinstance(each, Mapping) and each.get("where") is not None
                else each
                for each in _listed(ranking["boost"])
            ]
        if (least := options.get("score_threshold")) is not None:
            if not isinstance(least, int | float | np.number):
                raise InvalidArgumentError(f"score_threshold must be a number, got {least!r:.100}")
            # Less a rounding error, so that a document passes a threshold of its own relevance.
            farthest = _relevance(info)[1](least - 1e-12)
            if farthest < 0 and info.metric != "neg_dot":
                return None
            ranking["max_distance"] = min(farthest, ranking.get("max_distance", math.inf))
        return self.collection.search(
            embedding, k, where=where, fields=None, vectors=vectors, **ranking
        )

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        info = self._info()
        return _relevance(info)[0] if info else float

    def _info(self) -> CollectionInfo | None:
        """None if the collection does not exist. It must have any metric that was asked for."""
        try:
            info = self.collection.info()
        except NotFoundError:
            return None
        if self._metric is not None:
            asked = metric_fields("", self._metric, None)
            own_p, asked_p = (2 if p is None else p for p in (info.p, asked.get("p")))
            if (info.metric, own_p) != (asked["metric"], asked_p):
                own = f"minkowski with p={own_p:g}" if info.metric == "minkowski" else info.metric
                raise FailedPreconditionError(
                    f"the collection {info.name!r} has the metric {own}, and not {self._metric}"
                )
        return info

    def _filters(self, info: CollectionInfo, types: Mapping[str, str] | None = None) -> Filters:
        as_id = functools.partial(_as_id, info)
        return Filters(self.collection, types or info.fields, self._text_field, as_id)

    def _documents(self, found: Rows | Hits) -> list[Document]:
        if len(found.ids) and self._text_field not in found.fields:
            raise InvalidArgumentError(
                f"text_field must be one of the fields {list(found.fields)}, "
                f"got {self._text_field!r}"
            )
        columns = {name: column.tolist() for name, column in found.fields.items()}
        documents = []
        for at, key in enumerate(found.ids.tolist()):
            row = {name: column[at] for name, column in columns.items() if column[at] is not None}
            text = row.pop(self._text_field, "")
            documents.append(Document(text, id=str(key), metadata=from_fields(row)))
        return documents


def _relevance(info: CollectionInfo) -> tuple[Callable[[float], float], Callable[[float], float]]:
    """From a distance to the cosine similarity of vectors of length 1, and back."""
    match info.metric, info.p:
        case "cosine", _:
            return lambda distance: 1 - distance, lambda score: 1 - score
        case "neg_dot", _:
            return lambda distance: -distance, lambda score: -score
        case "sqeuclidean", _:
            return lambda distance: 1 - distance / 2, lambda score: 2 - 2 * score
        case "minkowski", None | 2:
            return (
                lambda distance: 1 - distance**2 / 2,
                lambda score: math.sqrt(2 - 2 * score) if score <= 1 else -1,
            )
    raise InvalidArgumentError(
        "relevance scores need the metric cosine, neg_dot, euclidean or sqeuclidean"
    )


def _as_id(info: CollectionInfo | None, key: Any) -> Any:
    """A document's id is text, so 7 and "7" are one. They are stored as the collection has them."""
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        key = str(key)
    is_integer = info and info.id_type == "int" and isinstance(key, str) and _INTEGER.fullmatch(key)
    return int(key) if is_integer and -(2**63) <= int(key) < 2**63 else key


def _possible_ids(info: CollectionInfo, keys: Sequence[Any]) -> list[Any]:
    """No document has a word for its id where the ids are integers."""
    ids = [_as_id(info, key) for key in _entries("ids", keys)]
    return [each for each in ids if info.id_type != "int" or not isinstance(each, str)]


def _new_id(info: CollectionInfo | None) -> str | int:
    return secrets.randbits(63) if info and info.id_type == "int" else str(uuid.uuid4())


def _entries(name: str, given: Any) -> list[Any]:
    """A lone string would otherwise be its letters, and a lone dictionary its keys."""
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise InvalidArgumentError(f"{name} must be a list, got {given!r:.100}")
    return list(given)


def _check_each(name: str, entries: list[Any], kind: type, word: str) -> None:
    for row, each in enumerate(entries):
        if not isinstance(each, kind):
            raise InvalidArgumentError(f"{name} must be {word}, got {each!r:.100} at row {row}")


def _listed(boost: Any) -> list[Any]:
    return list(boost) if isinstance(boost, list | tuple) else [boost] * (boost is not None)


def _refuse_options(given: Mapping[str, Any], *known: str) -> None:
    """A misspelled filter or ids must not pass for none, and so touch the wrong documents."""
    if others := [name for name in given if name not in known]:
        raise InvalidArgumentError(
            f"the options here are {', '.join(known)}, got {', '.join(others)}"
        )
