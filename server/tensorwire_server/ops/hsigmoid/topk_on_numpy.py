"""The likeliest classes in array code: a beam search sets a floor, and all above it is visited."""

from typing import NamedTuple

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array, DType
from tensorwire_server.ops.hsigmoid.on_numpy import softplus
from tensorwire_server.ops.hsigmoid.topk import (
    FRONTIER,
    GATHERED,
    MIN_GROUP,
    NO_CLASS,
    Model,
    TopkSize,
)
from tensorwire_server.ops.hsigmoid.tree import ABSENT


class Reached(NamedTuple):
    """Vertices, each with the sample that reached it and its score."""

    samples: Array
    vertices: Array
    scores: Array

    def pick(self, which: slice | Array) -> "Reached":
        return Reached(*(array[which] for array in self))


@kernel(cuda=".topk_on_cuda")
def likeliest(
    ctx: Context, size: TopkSize, model: Model, x: Array, log_probs: Array, labels: Array
) -> None:
    """Fills each sample's row of ``log_probs`` and ``labels``."""

    def work(tile: slice) -> None:
        walk(ctx, size, model, x[tile].astype(np.float64), log_probs[tile], labels[tile])

    # Walks are independent, so the tiling may follow the threads.
    ctx.parallel(len(x), min(size.cpu_tile, max(MIN_GROUP, -(-len(x) // ctx.threads))), work)


@kernel(numba=".topk_on_numba")
def walk(
    ctx: Context, size: TopkSize, model: Model, x: Array, log_probs: Array, labels: Array
) -> None:
    """`likeliest` for one tile of samples, in float64."""
    walk_by_levels(ctx, model, x, log_probs, labels)


def walk_by_levels(ctx: Context, model: Model, x: Array, log_probs: Array, labels: Array) -> None:
    """Takes parameters of any type, and reads only the rows that it visits."""
    samples, k = labels.shape
    root = np.full(samples, model.tree.root - model.tree.nodes)
    waiting = [Reached(np.arange(samples), root, np.zeros(samples))]
    floors = _floor(_beam_search(ctx, model, x, waiting[0], k), log_probs.dtype)
    log_probs[...], labels[...] = np.nan, NO_CLASS
    found: list[Reached] = []
    unranked = 0
    while waiting:
        children = _expand(ctx, model, x, waiting.pop())
        floor = floors[children.samples]
        hopeful = ((children.scores >= floor) | np.isnan(floor)) & (children.vertices != ABSENT)
        nodes = children.pick(hopeful & (children.vertices < 0))
        starts = range(0, len(nodes.samples), FRONTIER)
        waiting += [nodes.pick(slice(start, start + FRONTIER)) for start in starts]
        if (leaves := np.flatnonzero(hopeful & (children.vertices >= 0))).size:
            found.append(children.pick(leaves))
            unranked += leaves.size
        # Ranking sorts the best so far again, so it waits for as many new classes.
        if unranked >= labels.size or not waiting:
            _rank(found, log_probs, labels)
            floors = np.fmax(floors, _floor(log_probs[:, -1], log_probs.dtype))
            found, unranked = [], 0


def _beam_search(ctx: Context, model: Model, x: Array, roots: Reached, k: int) -> Array:
    """For each sample, the lowest score among k good classes."""
    vertices, scores = roots.vertices[:, None], roots.scores[:, None]
    while (is_node := (vertices < 0) & (vertices != ABSENT)).any():
        parents = Reached(np.nonzero(is_node)[0], vertices[is_node], scores[is_node])
        children = _expand(ctx, model, x, parents)
        # Children by bit 0 replace their parents, and those by bit 1 go in new columns.
        places = np.hstack([is_node, is_node])
        order = np.argsort(children.samples, kind="stable")
        vertices = np.hstack([vertices, np.full_like(vertices, ABSENT)])
        scores = np.hstack([scores, scores])
        vertices[places], scores[places] = children.vertices[order], children.scores[order]
        kept = np.lexsort((-scores, vertices == ABSENT))[:, :k]
        vertices, scores = (np.take_along_axis(a, kept, axis=1) for a in (vertices, scores))
    return scores[:, -1]


def _floor(scores: Array, dtype: DType) -> Array:
    """Below all that rounds to these scores in ``dtype``, or to more."""
    rounded = scores.astype(dtype)
    below: Array = np.nextafter(rounded, np.full_like(rounded, -np.inf))
    return below.astype(np.float64)


def _expand(ctx: Context, model: Model, x: Array, parents: Reached) -> Reached:
    """The children of nodes: first all by bit 0, then all by bit 1."""
    tree, weight, bias = model
    nodes = parents.vertices + tree.nodes
    logits = np.empty(len(nodes))
    for tile in ctx.tiles(len(nodes), max(1, GATHERED // ctx.tile_divisor // max(x.shape[1], 1))):
        products = x[parents.samples[tile]]
        products *= weight[nodes[tile]]
        # Unlike BLAS, this gives a row the same sum whichever others are with it.
        logits[tile] = products.sum(axis=1)
    if bias is not None:
        logits += bias[nodes]
    bits = np.arange(2)[:, None]
    if len(tree.children):
        vertices = tree.children[2 * nodes + bits]
    else:
        vertices = parents.vertices + nodes + 1 + bits
    scores = parents.scores - softplus((1 - 2 * bits) * logits)
    return Reached(np.tile(parents.samples, 2), vertices.ravel(), scores.ravel())


def _rank(found: list[Reached], log_probs: Array, labels: Array) -> None:
    """Merges classes into each sample's best, which stay in order."""
    count, k = labels.shape
    best = Reached(np.arange(count).repeat(k), labels.ravel(), log_probs.ravel())
    samples, classes, scores = map(np.concatenate, zip(best, *found, strict=True))
    scores = scores.astype(log_probs.dtype)
    order = np.lexsort((classes, -scores, samples))
    kept = order[np.searchsorted(samples[order], np.arange(count))[:, None] + np.arange(k)]
    log_probs[...], labels[...] = scores[kept], classes[kept]
