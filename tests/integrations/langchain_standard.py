"""LangChain's standard tests. `test_langchain.py` runs them in a pytest of their own."""

import pytest
from langchain_tests.integration_tests import VectorStoreIntegrationTests

from tensorwire.langchain import TensorwireVectorStore


class TestStandard(VectorStoreIntegrationTests):
    @pytest.fixture(params=["absent", "created"])
    def vectorstore(self, client, request):
        embeddings = self.get_embeddings()
        if request.param == "created":
            client.create_collection("standard", embeddings.size, metric="cosine")
        yield TensorwireVectorStore(client, "standard", embeddings)
        client.delete_collection("standard")
