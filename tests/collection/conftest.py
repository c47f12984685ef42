import pytest


@pytest.fixture
def docs(client):
    """Three rows on the shared server."""
    collection = client.create_collection("docs", 2)
    fields = {
        "n": [1, 2, None],
        "x": [0.5, None, 2],
        "s": ["p", None, "q"],
        "tags": [["t"], [], None],
    }
    collection.upsert(["a", "b", "c"], [[0, 0], [3, 4], [6, 8]], fields=fields)
    yield collection
    client.delete_collection("docs")
