"""The documents that the release's LangChain store wrote to `langchain.zip`, by id."""

from datetime import datetime
from math import inf, nan

RESTRICTED = {
    "list": {"acl": [1, 2]},
    "dict": {"other": None, "acl": {"acl": None, "team": "red"}},
    "nested": {"box": {"acl": [1]}, 'x"acl': [1]},
    "null": {"acl": None},
    "field": {"acl": "staff"},
    "absent": {"n": 1},
}
COLLECTIONS = {
    "restricted": RESTRICTED,
    "plain": {"a": {"page": 3, "at": datetime(2026, 1, 2)}, "b": {"page": 4, "tags": ["x"]}},
    "not-json": {"a": {"box": {"x": [nan, inf], "y": 1}}, "b": {"box": {"x": "NaN", "y": 2}}},
    "numbered": {7: {}, 8: {}},
}


def write(client):
    from langchain_core.embeddings import DeterministicFakeEmbedding

    from tensorwire.langchain import TensorwireVectorStore

    for name, documents in COLLECTIONS.items():
        store = TensorwireVectorStore(client, name, DeterministicFakeEmbedding(size=16))
        store.add_texts([*map(str, documents)], [*documents.values()], ids=[*documents])
