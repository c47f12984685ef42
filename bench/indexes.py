"""Peers' approximate indexes of the sentence embeddings. Each is built once, and kept on disk."""

import functools
import json
from contextlib import suppress

import numpy as np

from bench import data
from bench.embeddings import HELD_OUT
from bench.process import FailedError, Forked, MissingError

RECALL = 0.99
# How many candidates a search of a graph keeps, up to the most that pgvector allows.
EFFORTS = [round(1000 / 1.125**step) for step in reversed(range(36))]
BUILD_LIMIT_SECONDS = 600


class Index:
    """``build(path())`` makes it, and gives a record of what that took."""

    def __init__(self, path, build):
        self._path, self._build = path, build
        self._tried, self._failure = False, None

    def ensure_built(self, afresh=False):
        """Call it while nothing else runs. If it fails, only the peer is lost, not the row."""
        data.sentence_embeddings()
        with suppress(ModuleNotFoundError):  # The peer says so when it is imported.
            if not self._tried and (afresh or not self._record_file().exists()):
                self._tried = True
                self._record_file().unlink(missing_ok=True)
                self._build_apart()

    def record(self):
        if self._failure:
            raise self._failure
        return json.loads(self._record_file().read_text())

    def _record_file(self):
        return self._path().with_suffix(".json")

    def _build_apart(self):
        """So that the library's threads are not in the process that contenders fork from."""

        def build(cleanup):
            self._record_file().write_text(json.dumps(self._build(self._path())))

        print(f"  building {self._path()}", flush=True)
        try:
            with Forked(build, BUILD_LIMIT_SECONDS) as builder:
                builder.wait()
        except (FailedError, MissingError) as error:
            print(f"  the build failed: {error}", flush=True)
            self._failure = error


def true_neighbors(k, tenant=None):
    """The held-out queries, and for each the ``k`` nearest rows of the corpus, or of a tenant."""
    probes, corpus = np.split(data.sentence_embeddings(), [HELD_OUT])
    if tenant is None:
        return probes, np.argpartition(-probes @ corpus.T, k)[:, :k]
    eligible = np.flatnonzero(data.tenants(len(corpus)) == tenant)
    return probes, eligible[np.argpartition(-probes @ corpus[eligible].T, k)[:, :k]]


def recall(found, true):
    """The share of the true neighbours that were found."""
    return np.mean([np.isin(wanted, row) for row, wanted in zip(found, true, strict=True)])


def least_effort(reached, efforts=EFFORTS):
    """The first of ``efforts`` whose ``reached(effort)`` is RECALL, and that recall.

    If none is, it gives the last, which favours the peer. It bisects, since a try is slow.
    """
    reached, low, high = functools.cache(reached), 0, len(efforts) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if reached(efforts[middle]) >= RECALL else (middle + 1, high)
    return efforts[low], reached(efforts[low])
