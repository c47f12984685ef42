"""Embeds lines from the source of the installed Python."""

import importlib.util
import random
import re
import sysconfig
from functools import cache, partial
from pathlib import Path

import numpy as np

from bench import bert

MODEL = "Xenova/all-MiniLM-L6-v2"  # The ONNX form of sentence-transformers/all-MiniLM-L6-v2.
SECOND_MODEL = "intfloat/e5-small-v2"
# The rows of each set.
SETS = {"minilm": 100_000, "e5": 50_000, "static": 1_000_000}
# The first rows are queries, and the rest the corpus.
HELD_OUT = 256
BATCH = 64
# Installed with the `bench` extra. They make up what the standard library lacks.
PACKAGES = ("numpy", "scipy", "sklearn", "matplotlib", "torch")

# 4 to 16 plain words, as in a docstring or a comment.
_PROSE = re.compile(r"(?m)^[ \t#]*([A-Za-z][a-z']*,?(?: [A-Za-z][A-Za-z'-]*[,.]?){3,15})$")
# Code too, since there is not enough prose for a million.
_ANY_LINE = re.compile(r"(?m)^[ \t]*([A-Za-z#][ -~]{19,99})$")


def cache_file(name):
    import platformdirs

    return platformdirs.user_cache_path("tensorwire") / "benchmarks" / f"{name}-{SETS[name]}.npy"


def _source_files():
    library = Path(sysconfig.get_path("stdlib"))
    yield from sorted(path for path in library.rglob("*.py") if "site-packages" not in path.parts)
    for spec in filter(None, map(importlib.util.find_spec, PACKAGES)):
        yield from sorted(Path(spec.origin).parent.rglob("*.py"))


def lines(pattern, count):
    found = {}
    for path in _source_files():
        for line in pattern.findall(path.read_text("utf-8", errors="replace")):
            found.setdefault(line.lower(), line)  # The models ignore case.
        if len(found) >= count:
            return random.Random(0).sample(list(found.values()), count)
    raise RuntimeError(f"found only {len(found)} of {count} lines; install the bench extra")


@cache
def sentences():
    """The lines of the set "minilm"."""
    return lines(_PROSE, SETS["minilm"])


def embed(model, texts, token_vectors):
    """The mean of each text's ``token_vectors(ids)``, at length 1."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")).compile()
    tokens = [tokenizer.encode(text, padding=None).ids for text in texts]
    lengths = np.array([len(ids) for ids in tokens])
    vectors = np.empty((len(texts), 384), np.float32)
    for length in np.unique(lengths):  # Batches of one length need no padding.
        rows = np.flatnonzero(lengths == length)
        for some in np.split(rows, range(BATCH, len(rows), BATCH)):
            means = token_vectors(np.array([tokens[row] for row in some], np.int64)).mean(axis=1)
            vectors[some] = means / np.linalg.norm(means, axis=1, keepdims=True)
    return vectors


def minilm(count):
    import onnxruntime
    from huggingface_hub import hf_hub_download

    model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))

    def run(ids):
        masks = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return model.run(None, {"input_ids": ids, **masks})[0]

    return embed(MODEL, lines(_PROSE, count), run)


def e5(count):
    """Its vectors all lie in a narrow cone, so their distances are far closer together."""
    texts = [f"query: {line}" for line in lines(_PROSE, count)]
    return embed(SECOND_MODEL, texts, partial(bert.token_vectors, bert.load(SECOND_MODEL)))


def static(count):
    """The mean of a model's input vectors for the tokens, which is quick enough for a million."""
    table = bert.load(SECOND_MODEL)["embeddings.word_embeddings.weight"].numpy()
    return embed(SECOND_MODEL, lines(_ANY_LINE, count), lambda ids: table[ids[:, 1:-1]])


def save(name):
    """Computes one of `SETS` into its cache file."""
    target = cache_file(name)
    target.parent.mkdir(parents=True, exist_ok=True)
    unfinished = target.with_suffix(".partial.npy")
    np.save(unfinished, {"minilm": minilm, "e5": e5, "static": static}[name](SETS[name]))
    unfinished.replace(target)
