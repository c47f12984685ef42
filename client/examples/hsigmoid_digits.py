"""Trains a hierarchical-sigmoid classifier of handwritten digits, with its model in the store.

    pip install "tensorwire[cpu,sklearn]"
    python hsigmoid_digits.py

The tree and the weights are stored once. Each step sends a batch, gets gradients for only the
nodes on its paths, and applies those, so a step would cost the same with a million classes.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tensorwire

FEATURES = 512
EPOCHS = 6
BATCH = 64
LEARNING_RATE = 0.2


def describe(pixels):
    """A fixed random hidden layer. No line through the pixels parts five digits from the rest."""
    mixing = np.random.default_rng(0).standard_normal((pixels.shape[1], FEATURES))
    return np.maximum((pixels / 16 - 0.3) @ mixing, 0).astype(np.float32) / FEATURES**0.5


def train(client, tree, images, labels):
    rng = np.random.default_rng(0)
    for epoch in range(1, EPOCHS + 1):
        total = 0.0
        for batch in np.array_split(rng.permutation(len(labels)), len(labels) // BATCH):
            code = tensorwire.ClassCode(labels[batch], tree)
            grads = client.hsigmoid_loss_grad(images[batch], code, "weight", "bias", sparse=True)
            client.add_to_rows("weight", grads.rows, grads.dweight, scale=-LEARNING_RATE)
            client.add_to_rows("bias", grads.rows, grads.dbias, scale=-LEARNING_RATE)
            total += grads.loss.sum()
        print(f"epoch {epoch}: mean loss {total / len(labels):.3f}")


def main():
    pixels, labels = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        describe(pixels), labels, test_size=0.25, random_state=0
    )
    centre = images.mean(axis=0)
    counts = np.bincount(labels)
    nodes = len(counts) - 1

    with tensorwire.embedded() as client:
        paths = tensorwire.huffman_paths(counts)
        tree = tensorwire.Paths(
            client.put("path_table", paths.path_table), client.put("path_code", paths.path_code)
        )
        client.put("weight", np.zeros((nodes, FEATURES), np.float32), persistent=False)
        client.put("bias", np.zeros(nodes, np.float32), persistent=False)

        train(client, tree, images - centre, labels)
        log_probs, guesses = client.hsigmoid_topk(test_images - centre, tree, "weight", "bias", k=3)

    first = zip(guesses[0], np.exp(log_probs[0]), strict=True)
    print(f"a {test_labels[0]} is read as", ", ".join(f"{digit} ({p:.1%})" for digit, p in first))
    right = guesses == test_labels[:, None]
    print(f"held-out accuracy: {right[:, 0].mean():.1%} (top 3: {right.any(axis=1).mean():.1%})")


if __name__ == "__main__":
    main()
