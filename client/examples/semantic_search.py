"""The searches of `search_docstrings.py`, with a real model. It takes the same arguments.

Needs the extra [examples]. The first run downloads all-MiniLM-L6-v2 (90 MB) from Hugging Face.
"""

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from search_docstrings import main
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"  # The ONNX form of sentence-transformers/all-MiniLM-L6-v2.

tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))


def embed(text: str) -> np.ndarray:
    ids = np.array([tokenizer.encode(text, padding=None).ids], np.int64)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    return model.run(None, feed)[0][0].mean(axis=0)


main(lambda all_texts: lambda texts: np.array(list(map(embed, texts))))
