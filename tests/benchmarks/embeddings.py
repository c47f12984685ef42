"""Embeds lines of prose from the source of the installed Python with all-MiniLM-L6-v2."""

import importlib.util
import random
import re
import sysconfig
from pathlib import Path

import numpy as np

MODEL = "Xenova/all-MiniLM-L6-v2"  # The ONNX form of sentence-transformers/all-MiniLM-L6-v2.
COUNT = 100_000
# The first rows are queries, and the rest the corpus.
HELD_OUT = 256
BATCH = 64
# Installed with the `bench` extra. They make up what the standard library lacks.
PACKAGES = ("numpy", "scipy", "sklearn", "matplotlib", "torch")

# 4 to 16 plain words, as in a docstring or a comment.
_PROSE = re.compile(r"(?m)^[ \t#]*([A-Za-z][a-z']*,?(?: [A-Za-z][A-Za-z'-]*[,.]?){3,15})$")


def cache_file():
    import platformdirs

    return platformdirs.user_cache_path("tensorwire") / "benchmarks" / f"minilm-{COUNT}.npy"


def require_packages():
    for name in ("huggingface_hub", "onnxruntime", "tokenizers"):
        if importlib.util.find_spec(name) is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def _source_files():
    library = Path(sysconfig.get_path("stdlib"))
    yield from sorted(path for path in library.rglob("*.py") if "site-packages" not in path.parts)
    for spec in filter(None, map(importlib.util.find_spec, PACKAGES)):
        yield from sorted(Path(spec.origin).parent.rglob("*.py"))


def prose():
    found = {}
    for path in _source_files():
        for line in _PROSE.findall(path.read_text("utf-8", errors="replace")):
            found.setdefault(line.lower(), line)  # The model ignores case.
        if len(found) >= COUNT:
            return random.Random(0).sample(list(found.values()), COUNT)
    raise RuntimeError(f"found only {len(found)} of {COUNT} lines; install the bench extra")


def embed(texts):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
    tokens = [tokenizer.encode(text, padding=None).ids for text in texts]
    lengths = np.array([len(ids) for ids in tokens])
    vectors = np.empty((len(texts), 384), np.float32)
    for length in np.unique(lengths):  # Batches of one length need no padding.
        rows = np.flatnonzero(lengths == length)
        for batch in np.split(rows, range(BATCH, len(rows), BATCH)):
            ids = np.array([tokens[row] for row in batch], np.int64)
            inputs = {
                "input_ids": ids,
                "attention_mask": np.ones_like(ids),
                "token_type_ids": np.zeros_like(ids),
            }
            vectors[batch] = model.run(None, inputs)[0].mean(axis=1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


if __name__ == "__main__":
    target = cache_file()
    target.parent.mkdir(parents=True, exist_ok=True)
    unfinished = target.with_suffix(".partial.npy")
    np.save(unfinished, embed(prose()))
    unfinished.replace(target)
