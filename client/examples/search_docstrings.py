"""Searches the docstrings of Python's standard library, and checks each answer by brute force.

Its vectors are scikit-learn's latent semantic analysis, so there is nothing to download.
Arguments limit it to some modules, as in ``search_docstrings.py email json logging``.
"""

import ast
import math
import re
import sys
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np

import tensorwire

Passage = dict[str, Any]
Embed = Callable[[list[str]], np.ndarray]

K = 5
MATCH_WEIGHT = 0.5
LEFT_OUT = {"site-packages", "dist-packages", "test", "idlelib", "lib2to3", "encodings"}


def passages(modules: list[str]) -> Iterator[Passage]:
    """The first paragraph on each public class, function and method. No module is imported."""
    root = Path(sysconfig.get_path("stdlib"))
    for top in sorted(root.iterdir()):
        if top.stem in LEFT_OUT or top.stem[0] == "_" or (modules and top.stem not in modules):
            continue
        for path in sorted(top.rglob("*.py")) if top.is_dir() else [top] * (top.suffix == ".py"):
            parts = path.relative_to(root).with_suffix("").parts
            if LEFT_OUT.isdisjoint(parts) and "tests" not in parts:
                name = ".".join(parts).removesuffix(".__init__")
                for passage in documented(ast.parse(path.read_bytes()), name):
                    yield passage | {"module": top.stem}


def documented(parent: ast.Module | ast.ClassDef, prefix: str) -> Iterator[Passage]:
    for node in parent.body:
        if not isinstance(node, ast.ClassDef | ast.FunctionDef) or node.name[0] == "_":
            continue
        name, is_class = f"{prefix}.{node.name}", isinstance(node, ast.ClassDef)
        text = " ".join((ast.get_docstring(node) or "").split("\n\n")[0].split())
        if text.isascii() and len(words(text)) >= 4:
            kind = "function" if isinstance(parent, ast.Module) else "method"
            yield {"name": name, "kind": "class" if is_class else kind, "text": text}
        if isinstance(node, ast.ClassDef):
            yield from documented(node, name)


def words(text: str) -> list[str]:
    """As a collection splits ASCII text."""
    return re.findall("[a-z0-9]+", text.lower())


def latent_semantics(texts: list[str]) -> Embed:
    from sklearn.decomposition import TruncatedSVD
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline

    weights = TfidfVectorizer(stop_words="english", sublinear_tf=True)
    return make_pipeline(weights, TruncatedSVD(256, random_state=0)).fit(texts).transform


def bm25(texts: list[str], query: str) -> np.ndarray:
    counts = [Counter(words(text)) for text in texts]
    lengths = np.array([each.total() for each in counts])
    scores = np.zeros(len(texts))
    for word in set(words(query)):
        often = np.array([each[word] for each in counts])
        holders = np.count_nonzero(often)
        rarity = math.log(1 + (len(texts) - holders + 0.5) / (holders + 0.5))
        scores += rarity * often / (often + 1.2 * (0.25 + 0.75 * lengths / lengths.mean()))
    return scores


def main(fit: Callable[[list[str]], Embed]) -> None:
    """``fit`` is given all the texts, and returns what turns texts into vectors."""
    if not (rows := list(passages(sys.argv[1:]))):
        raise SystemExit("found no docstrings in the standard library's files")
    texts = [row["text"] for row in rows]
    modules = np.array([row["module"] for row in rows])
    embed = fit(texts)
    vectors = embed(texts).astype(np.float32)

    def closeness(query: str) -> np.ndarray:
        """Less the cosine distance of each row, in float64."""
        x, y = vectors.astype(float), embed([query])[0].astype(np.float32).astype(float)
        # A text of only stop words has a vector of zeros, and a cosine of 0.
        return x @ y / np.maximum(np.linalg.norm(x, axis=1) * np.linalg.norm(y), 1e-300) - 1

    def search(title: str, query: str, scores: np.ndarray, **options: Any) -> bool:
        """Whether it finds the best rows by ``scores``. Rows that tie may stand for each other."""
        hits = docs.search(embed([query])[0], K, fields=["name", "text"], **options)
        print(f"\n{title}: {query!r}")
        for hit in hits.records():
            score = hit.get("score", -hit["distance"])
            print(f"  {score:6.3f}  {hit['name']:42}  {shorten(hit['text'], 60)}")
        groups = modules if "group_by" in options else np.arange(len(rows))
        tops = {groups[row]: scores[row] for row in np.argsort(scores)}  # The last is the best.
        best = sorted(filter(math.isfinite, tops.values()), reverse=True)[:K]
        is_whole = len(hits.ids) == len(set(groups[hits.ids])) == len(best)
        is_exact = is_whole and np.allclose(scores[hits.ids], best, rtol=0, atol=1e-6)
        print(f"  same as brute force in float64: {'yes' if is_exact else 'NO'}")
        return is_exact

    with tensorwire.embedded() as client:
        docs = client.create_collection("docstrings", vectors.shape[1], metric="cosine")
        docs.upsert(np.arange(len(rows)), vectors, fields=rows)
        print(f"{docs.count():,} docstrings of {len(set(modules))} modules: {docs.facet('kind')}")
        answers = []

        query = "delete a whole directory tree"
        is_function = np.array([row["kind"] == "function" for row in rows])
        scores = np.where(is_function, closeness(query), -np.inf)
        answers.append(search("Functions only", query, scores, where={"kind": "function"}))

        query = "decode base64 text to bytes"
        scores = closeness(query) + MATCH_WEIGHT * (match := bm25(texts, query)) / match.max()
        boost = {"field": "text", "match": query, "weight": MATCH_WEIGHT}
        answers.append(search("Hybrid", query, scores, boost=boost))

        query = "wait until it has finished, with a timeout"
        answers.append(search("Best of each module", query, closeness(query), group_by="module"))
    raise SystemExit(not all(answers))


if __name__ == "__main__":
    main(latent_semantics)
