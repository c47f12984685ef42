"""Semantic search and de-duplication over a changing set of texts.

Needs the extra [examples]. The first run downloads all-MiniLM-L6-v2 (90 MB) from Hugging Face.
"""

import tempfile

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tensorwire

MODEL = "Xenova/all-MiniLM-L6-v2"  # The ONNX form of sentence-transformers/all-MiniLM-L6-v2.
# Texts within this cosine distance say the same thing.
SAME = 0.15

FIRST = [
    ("food", "Knead the dough and let it rise overnight before baking."),
    ("food", "Simmer the tomatoes with garlic for a quick pasta sauce."),
    ("pets", "Puppies need short walks several times a day."),
    ("pets", "Cats should never be fed chocolate or onions."),
    ("tech", "Restart the router if the wireless connection keeps dropping."),
]
LATER = [
    ("tech", "If the wireless connection keeps dropping, reboot your router."),
    ("tech", "An old network cable can make your internet slow."),
    ("food", "A sourdough loaf needs a very hot oven."),
]

tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))


def embed(text: str) -> np.ndarray:
    ids = np.array([tokenizer.encode(text, padding=None).ids], np.int64)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    return model.run(None, feed)[0][0].mean(axis=0)


# Row i of the stored tensor is documents[i], for good: row numbers never shift.
documents: list[tuple[str, str]] = []


def add(client: tensorwire.Client, batch: list[tuple[str, str]]) -> None:
    """Appends each text that says something new."""
    for topic, text in batch:
        vector = embed(text)
        twins = client.radius_search(vector, "texts", SAME, metric="cosine", exclude="deleted")
        if len(twins.indices):
            print(f"duplicate: {text}\n       of: {documents[twins.indices[0]][1]}")
        else:
            client.append("texts", vector[None])
            documents.append((topic, text))


def search(client: tensorwire.Client, question: str, topic: str | None = None) -> int:
    mask = None if topic is None else [own == topic for own, _ in documents]
    found = client.knn(embed(question), "texts", 1, metric="cosine", mask=mask, exclude="deleted")
    row = int(found.indices[0])
    print(f"{question} [{topic or 'any topic'}]\n  {found.distances[0]:.2f}  {documents[row][1]}")
    return row


with tempfile.TemporaryDirectory() as folder:
    with tensorwire.local(data_dir=folder) as client:
        client.put("texts", np.empty((0, 384), np.float32), persistent=True)
        client.put("deleted", np.empty(0, np.int64), persistent=True)
        add(client, FIRST)
        add(client, LATER)
        search(client, "How do I make bread?")
        search(client, "Which foods are dangerous?", topic="pets")
        best = search(client, "My wifi disconnects all the time.")
        client.append("deleted", [best])
        print("Deleted that answer. Restarting the server.")

    with tensorwire.local(data_dir=folder) as client:
        search(client, "My wifi disconnects all the time.")
