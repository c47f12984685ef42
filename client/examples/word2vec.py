"""Learns word vectors from a text, with the model on a server and one call for each step.

    pip install "tensorwire[cpu]"
    python word2vec.py                              # on the prose of Python's own help()
    python word2vec.py book.txt --words king ship

This is word2vec's continuous bag of words: the mean vector of a word's neighbours in the text
predicts the word, through a Huffman tree. A step sends word numbers, and gets back one number.
"""

import argparse
import re
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import tensorwire

FEATURES = 64
# The context is this many words on each side.
WINDOW = 2
BATCH = 256
LEARNING_RATE = 0.05
# Rarer words are left out.
MIN_COUNT = 5


def read(text):
    """The vocabulary, its counts, and a row of word numbers around each place in the text."""
    words = re.findall(r"[^\W\d_]+", text.lower())
    counts = {word: count for word, count in Counter(words).most_common() if count >= MIN_COUNT}
    if len(counts) < 2:
        raise SystemExit(f"the text must have two words that occur {MIN_COUNT} times or more")
    numbers = {word: number for number, word in enumerate(counts)}
    tokens = np.array([numbers[word] for word in words if word in numbers])
    windows = np.lib.stride_tricks.sliding_window_view(tokens, 2 * WINDOW + 1)
    return list(counts), list(counts.values()), windows


def batches(windows, rng):
    """One epoch of ``(context, labels)``."""
    order = rng.permutation(len(windows))
    for start in range(0, len(order), BATCH):
        batch = windows[order[start : start + BATCH]]
        yield np.delete(batch, WINDOW, axis=1), batch[:, WINDOW]


def store_model(client, counts, rng):
    """Gives the tree, whose tables are stored beside the parameters."""
    paths = tensorwire.huffman_paths(counts)
    embeddings = rng.standard_normal((len(counts), FEATURES), np.float32) / FEATURES
    # Rows can be updated only in a tensor that is kept in memory alone.
    client.put("embeddings", embeddings, persistent=False)
    client.put("weight", np.zeros((len(counts) - 1, FEATURES), np.float32), persistent=False)
    client.put("bias", np.zeros(len(counts) - 1, np.float32), persistent=False)
    return tensorwire.Paths(
        client.put("path_table", paths.path_table), client.put("path_code", paths.path_code)
    )


def step(client, tree, context, labels, rate):
    """One step of gradient descent on the batch's summed loss. Gives the mean loss before it."""
    p = client.pipeline()
    x = p.reduce(p.take("embeddings", context), "mean", axis=1)
    g = p.hsigmoid_loss_grad(x, tensorwire.ClassCode(labels, tree), "weight", "bias", sparse=True)
    p.add_to_rows("weight", g.rows, g.dweight, scale=-rate)
    p.add_to_rows("bias", g.rows, g.dbias, scale=-rate)
    # Each word of a context gets an equal share of its sample's gradient.
    dx = p.reshape(g.dx, (-1, 1, FEATURES))
    p.add_to_rows("embeddings", context, dx, scale=-rate / context.shape[1])
    return float(p.run(p.reduce(g.loss, "mean")))


def neighbors(client, numbers, k):
    p = client.pipeline()
    found = p.knn(p.take("embeddings", numbers), "embeddings", k + 1, metric="cosine")
    return p.run(found.indices)[:, 1:]  # Each word is nearest to itself.


def main():
    parser = argparse.ArgumentParser(description="Learns word vectors from a text.")
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--words", nargs="+", default=["list", "integer", "two", "raised", "left"])
    options = parser.parse_args()
    text = options.text.read_text("utf-8") if options.text else " ".join(topics.values())
    vocabulary, counts, windows = read(text)
    print(f"{sum(counts):,} words, {len(vocabulary):,} of them distinct")

    rng = np.random.default_rng(0)
    with tensorwire.local() as client:
        tree = store_model(client, counts, rng)
        for epoch in range(options.epochs):
            rate = LEARNING_RATE * (1 - epoch / options.epochs)
            losses = [step(client, tree, *batch, rate) for batch in batches(windows, rng)]
            print(f"epoch {epoch + 1}: mean loss {np.mean(losses):.3f}")
        for word in options.words:
            if word.lower() in vocabulary:
                (nearest,) = neighbors(client, [vocabulary.index(word.lower())], k=5)
                print(f"{word}:", ", ".join(vocabulary[number] for number in nearest))
            else:
                print(f"{word}: occurs fewer than {MIN_COUNT} times")


if __name__ == "__main__":
    main()
