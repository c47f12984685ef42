"""Exact search in scikit-learn's handwritten digits, with the embedded client."""

import time

import numpy as np
from sklearn.datasets import load_digits

import tensorwire

QUERIES, K = 297, 5

digits = load_digits()
images, labels = digits.data.astype(np.float32), digits.target
queries, corpus = images[:QUERIES], images[QUERIES:]

with tensorwire.embedded() as client:
    info = client.info()
    client.put("digits", corpus)
    client.knn(queries, "digits", K)  # The first search also prepares the corpus.
    start = time.perf_counter()
    distances, indices = client.knn(queries, "digits", K)
    seconds = time.perf_counter() - start

neighbours = labels[QUERIES:][indices]
print("\ndigit  its neighbours  their distances")
for label, found, how_far in zip(labels[:8], neighbours, distances, strict=False):
    print(f"{label:5}  {found!s:14}  {' '.join(f'{distance:5.2f}' for distance in how_far)}")

brute_force = np.array([np.linalg.norm(corpus - query.astype(float), axis=1) for query in queries])
exact = np.array_equal(indices, np.argsort(brute_force, axis=1, kind="stable")[:, :K])
print(f"\nback end: {info.backend} ({info.device})")
print(f"{QUERIES} queries in {len(corpus)} images: {seconds * 1e3:.1f} ms")
print(f"nearest image shows the same digit: {np.mean(neighbours[:, 0] == labels[:QUERIES]):.1%}")
print(f"same neighbours as brute force in float64: {'yes' if exact else 'NO'}")
raise SystemExit(not exact)
