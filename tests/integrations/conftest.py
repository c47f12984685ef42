"""LangChain is imported inside fixtures and tests, since `make test` collects them without it."""

import numpy as np
import pytest


@pytest.fixture
def embeddings():
    from langchain_core.embeddings import DeterministicFakeEmbedding

    class OfLengthOne(DeterministicFakeEmbedding):
        def embed_query(self, text):
            vector = np.abs(super().embed_query(text))  # So that no cosine is negative.
            return (vector / np.linalg.norm(vector)).tolist()

        def embed_documents(self, texts):
            return [*map(self.embed_query, texts)]

    return OfLengthOne(size=16)


@pytest.fixture
def make(client, embeddings):
    """Adds texts, each its own id, to the collection "docs", and gives its LangChain store."""
    from tensorwire.langchain import TensorwireVectorStore

    def make(texts=(), metadatas=None, **options):
        options = {"client": client, "collection_name": "docs", "ids": list(texts)} | options
        return TensorwireVectorStore.from_texts(list(texts), embeddings, metadatas, **options)

    yield make
    client.delete_collection("docs")
