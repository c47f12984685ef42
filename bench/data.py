"""Seeded float32 inputs. Rows drawn with different seeds come from the same distribution."""

import functools
import math

import numpy as np

from bench import embeddings

# Far enough from the origin that |x|² + |y|² - 2<x, y> loses most of its digits in float32.
SHIFT = 100.0
# By their share of the rows.
TENANTS = {0.5: "large", 0.01: "small"}
# Neighbouring workloads share their data, so the last few arrays up to this size are kept.
_KEPT_VALUES = 100_000_000


class NotPreparedError(Exception):
    """A row needs what `bench.prepare` has not made yet."""


def gaussian(*shape, seed=0):
    """Rows share the array, so only a contender, in its own process, may write to it."""
    if math.prod(shape) > _KEPT_VALUES:
        return _drawn.__wrapped__(shape, seed)
    return _drawn(shape, seed)


@functools.lru_cache(maxsize=24)
def _drawn(shape, seed):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def shifted(*shape, seed=0):
    """Gaussian data around a point far from the origin."""
    return gaussian(*shape, seed=seed) + SHIFT


def clustered(rows, features, *, seed=0, clusters=10, spread=0.01):
    """Rows in tight clusters, whose Gaussian centres are the same for every seed."""
    centres = np.random.default_rng([clusters, features]).standard_normal((clusters, features))
    members = np.random.default_rng([seed, rows]).integers(clusters, size=rows)
    data = gaussian(rows, features, seed=seed) * spread
    for cluster, centre in enumerate(centres.astype(np.float32)):
        data[members == cluster] += centre
    return data


@functools.cache
def tenants(rows):
    """A string for each row. Each of `TENANTS` has its share of them, at random places."""
    shares = {name: share for share, name in TENANTS.items()}
    others = 49
    shares |= {f"other{n}": (1 - sum(TENANTS)) / others for n in range(others)}
    return np.random.default_rng(2).choice(list(shares), rows, p=list(shares.values()))


@functools.lru_cache(maxsize=2)
def sentence_embeddings(name="minilm"):
    """Unit vectors of 384 features for distinct lines of real text, in random order.

    The first `embeddings.HELD_OUT` are for queries.
    """
    path = embeddings.cache_file(name)
    if not path.exists():
        raise NotPreparedError(f"run `python -m bench.prepare {name}` first")
    return np.load(path)
