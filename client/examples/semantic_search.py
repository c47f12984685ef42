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

# By id, the topic and the text.
FIRST = {
    "dough": ("food", "Knead the dough and let it rise overnight before baking."),
    "sauce": ("food", "Simmer the tomatoes with garlic for a quick pasta sauce."),
    "puppies": ("pets", "Puppies need short walks several times a day."),
    "cats": ("pets", "Cats should never be fed chocolate or onions."),
    "router": ("tech", "Restart the router if the wireless connection keeps dropping."),
}
LATER = {
    "reboot": ("tech", "If the wireless connection keeps dropping, reboot your router."),
    "cable": ("tech", "An old network cable can make your internet slow."),
    "oven": ("food", "A sourdough loaf needs a very hot oven."),
}

tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))


def embed(text: str) -> np.ndarray:
    ids = np.array([tokenizer.encode(text, padding=None).ids], np.int64)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    return model.run(None, feed)[0][0].mean(axis=0)


def add(texts: tensorwire.Collection, batch: dict[str, tuple[str, str]]) -> None:
    """Stores each text that says something new."""
    for key, (topic, text) in batch.items():
        vector = embed(text)
        twins = texts.radius_search(vector, SAME, fields=["text"])
        if len(twins.ids):
            print(f"duplicate: {text}\n       of: {twins.fields['text'][0]}")
        else:
            texts.upsert([key], [vector], fields={"topic": [topic], "text": [text]})


def search(texts: tensorwire.Collection, question: str, topic: str | None = None) -> str:
    """Prints the best answer, and gives its id."""
    where = None if topic is None else {"topic": topic}
    hits = texts.search(embed(question), k=1, where=where, fields=["text"])
    print(f"{question} [{topic or 'any topic'}]")
    print(f"  {hits.distances[0]:.2f}  {hits.fields['text'][0]}")
    return str(hits.ids[0])


with tempfile.TemporaryDirectory() as folder:
    with tensorwire.embedded(data_dir=folder) as client:
        texts = client.create_collection("texts", dim=384, metric="cosine")
        add(texts, FIRST)
        add(texts, LATER)
        search(texts, "How do I make bread?")
        search(texts, "Which foods are dangerous?", topic="pets")
        best = search(texts, "My wifi disconnects all the time.")
        texts.delete([best])
        print("Deleted that answer. Opening the folder again.")

    with tensorwire.embedded(data_dir=folder) as client:
        search(client.collection("texts"), "My wifi disconnects all the time.")
