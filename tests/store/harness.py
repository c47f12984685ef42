"""Servers with a data folder, and checks that share no code with the store."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from tests.support.servers import Server

ROOT = Path(__file__).parents[2]
MIB = 1 << 20
OWN_FILES = {".tensorwire.lock", ".tensorwire.log", ".tensorwire.reserve"}


class OnFaultyDisk(Server):
    """See `tests.store.faulty_disk`. Its data folder is ``folder / "data"``."""

    module = "tests.store.faulty_disk"

    def __init__(self, folder, *flags):
        self.folder, self.data = folder, folder / "data"
        self.cue()
        env = {"FAULTS_FOLDER": str(folder)}
        super().__init__("--data-dir", self.data, *flags, env=env, cwd=ROOT)

    def cue(self, action="", step=0):
        """Starts a new journal. ``action`` is "kill", "hold" or an errno's name."""
        (self.folder / "journal").write_text("")
        (self.folder / "cue").write_text(f"{action} {step}" if action else "")

    @property
    def steps(self):
        return (self.folder / "journal").read_text().splitlines()


@contextmanager
def serving(*flags, **options):
    """A client of a new server, which is killed afterwards with no chance to tidy up."""
    with Server(*flags, **options) as server, server.client(timeout=60) as client:
        client.server = server
        yield client


@contextmanager
def refused(kind, text, reason=None):
    with pytest.raises(kind, match=text) as caught:
        yield
    assert caught.value.reason == (reason or kind.default_reason)


def assert_same(got, expected):
    expected = np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype.newbyteorder("="))
    assert got.tobytes() == expected.astype(got.dtype).tobytes()


def names(client):
    return [tensor.name for tensor in client.list_tensors()]


def contents(folder):
    """Each file's bytes by its name, less the lock, the log and the reserve."""
    files = [path for path in folder.iterdir() if path.is_file()]
    return {path.name: path.read_bytes() for path in files if path.name not in OWN_FILES}


def whole_numbers(rng, *shape):
    """Their squared distances are exact in float32, and often tie."""
    return rng.integers(-9, 10, shape).astype(np.float32)


def nearest(queries, corpus, k):
    """The squared distances and the indices, exact for whole numbers."""
    queries, corpus = queries.astype(np.float64), corpus.astype(np.float64)
    squares = np.array([((corpus - query) ** 2).sum(1) for query in queries])
    indices = np.argsort(squares, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(squares, indices, 1), indices


def assert_search(client, name, queries, corpus, k=5):
    found = client.knn(queries, name, k, metric="sqeuclidean")
    for got, expected in zip(found, nearest(queries, corpus, k), strict=True):
        np.testing.assert_array_equal(got, expected)
