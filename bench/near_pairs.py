"""The true pairs of near rows, by NumPy, and the checks of the ops on all pairs against them."""

import functools
from typing import NamedTuple

import numpy as np

from bench import data, embeddings

# By set of embeddings: the cosine distance out to which pairs are kept, and the step between the
# probes, which are the rows whose pairs are known. All pairs of a million would take an hour.
KNOWN = {"minilm": (0.2, 1), "static": (0.05, 500)}
_BLOCK_ROWS = 500
# Far more than the error of a float32 product of unit vectors.
_SLACK = 1e-4


class Pairs(NamedTuple):
    """Each probe with each earlier row that is near it, and their distance in float64."""

    probes: np.ndarray
    rows: np.ndarray
    distances: np.ndarray

    def at(self, where):
        return Pairs(*(each[where] for each in self))


def probes(name, count):
    step = KNOWN[name][1]
    return np.arange(step - 1, count, step)


@functools.cache
def of(name):
    """They are computed once, and kept beside the embeddings."""
    vectors, (radius, step) = data.sentence_embeddings(name), KNOWN[name]
    path = embeddings.cache_file(name).with_suffix(f".pairs-{radius}-{step}.npz")
    if not path.exists():
        print(f"  computing {path}", flush=True)
        np.savez(unfinished := path.with_suffix(".partial.npz"), *_compute(name, vectors, radius))
        unfinished.replace(path)
    return Pairs(*np.load(path).values())


def _compute(name, vectors, radius):
    found, asking = [], probes(name, len(vectors))
    for block in np.split(asking, range(_BLOCK_ROWS, len(asking), _BLOCK_ROWS)):
        similar = vectors[block] @ vectors[: block[-1]].T >= 1 - radius - _SLACK
        places, rows = np.nonzero(similar)
        pairs = Pairs(block[places], rows, rows).at(rows < block[places])
        x, y = (vectors[each].astype(float) for each in pairs[:2])
        cosines = (x * y).sum(axis=1) / np.sqrt((x * x).sum(axis=1) * (y * y).sum(axis=1))
        found.append(pairs._replace(distances=1 - cosines).at(1 - cosines <= radius))
    return map(np.concatenate, zip(*found, strict=True))


def wrong_duplicates(found, pairs, asked, count):
    """The share of the probes ``asked`` whose verdict, or distance, does not follow from theirs.

    Given which earlier rows stay, a probe's pairs tell whether it is a duplicate, and how near.
    """
    given, true = np.full((2, count), np.inf)
    given[found[0]] = found[2]
    staying = pairs.at(np.isinf(given[pairs.rows]))
    np.minimum.at(true, staying.probes, staying.distances)
    return 1 - np.isclose(given[asked], true[asked], rtol=0, atol=1e-6).mean()


def wrong_clusters(found, pairs, asked, min_samples):
    """The share of the probes ``asked`` whose label or kind does not fit their neighbours'.

    Here ``pairs`` has all the other rows that are near a probe, the later ones too.
    """
    labels, core = found
    is_core = np.bincount(pairs.probes, minlength=len(labels)) + 1 >= min_samples
    reaching = pairs.at(core[pairs.rows])
    lowest = np.where(core, labels, len(labels))
    np.minimum.at(lowest, reaching.probes, labels[reaching.rows])
    wrong = (core != is_core) | (labels != np.where(lowest < len(labels), lowest, -1))
    return wrong[asked].mean()
