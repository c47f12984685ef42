"""What the back ends share of the walk down the tree to its likeliest classes: sizes and state.

A vertex's score is the log-probability of reaching it, summed in float64 from the root down. Each
step subtracts a softplus, which is never negative, and rounding is monotone. So no class scores
above an ancestor, and a subtree that starts below the k-th best class so far can be skipped
without changing the answer. One that starts level with it cannot, since it may hold a lower label.
Classes are ranked by their scores as rounded to the result's type, with NaN last.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array
from tensorwire_server.ops import sorting
from tensorwire_server.ops.hsigmoid.tree import Tree

# With a score of NaN it fills the places that no class has taken yet, and loses to every class.
NO_CLASS = (1 << 63) - 1
# The nodes that a kernel expands together: two vectors of softplus, or a node for each lane.
CPU_BATCH = 8
GPU_BATCH = 32
# The pairs of a sample and a node that array code expands together.
FRONTIER = 4096
# The elements of weights that it gathers at a time.
GATHERED = 1 << 18
# The walks that a thread takes at a time. Their rows of x stay in the nearest cache.
CPU_SAMPLES = 16
# The fewest walks that gain by reading rows together.
MIN_GROUP = 4
# The state of the walks that a GPU runs at once.
GPU_STATE_BYTES = 128 << 20
# What visiting a node costs besides its features, counted like them.
VISIT_COST = 128


class Model(NamedTuple):
    """A tree and its parameters, in the types that they came in."""

    tree: Tree
    weight: Array
    bias: Array | None


@dataclass(frozen=True)
class TopkSize:
    samples: int
    features: int
    classes: int
    depth: int
    k: int

    def stack(self, batch: int) -> int:
        """The most nodes that wait in one walk.

        Deeper nodes lie higher on the stack, so a batch that takes a node has taken all below
        that depth. Those that wait at one depth are therefore the children of a single batch.
        """
        return min(2 * batch * self.depth, self.classes)

    def sample_bytes(self, batch: int) -> int:
        """A stack, a row in float64, and the best classes with what sorting them takes."""
        return 16 * self.stack(batch) + 8 * self.features + 192 * self.k

    @property
    def cpu_tile(self) -> int:
        return min(self.samples, CPU_SAMPLES, max(1, FRONTIER // self.k))

    def cpu_scratch(self, divisor: int) -> int:
        """Also covers array code: a frontier at each depth, and the rows of one of them."""
        pairs = min(FRONTIER, self.cpu_tile * self.classes)
        waiting = min(2 * pairs * self.depth, 2 * self.cpu_tile * self.classes)
        rows = min(max(pairs, self.k) * self.features, max(GATHERED // divisor, self.features))
        return self.cpu_tile * self.sample_bytes(CPU_BATCH) + 24 * (waiting + rows) + 512 * pairs

    @property
    def gpu_tile(self) -> int:
        return min(self.samples, max(1, GPU_STATE_BYTES // self.sample_bytes(GPU_BATCH)))

    @property
    def gpu_scratch(self) -> int:
        return self.gpu_tile * self.sample_bytes(GPU_BATCH)


class Walks(NamedTuple):
    """Depth-first walks, a row for each sample, which a kernel can leave and take up again."""

    # Stacks of the nodes that wait, with their scores. A walk ends when its height is 0.
    heights: Array
    nodes: Array
    scores: Array
    # Heaps of the best k classes so far, with the worst of them first.
    best: Array
    labels: Array


def walk_in_rounds(
    ctx: Context,
    advance: Callable[[Walks], None],
    root: int,
    stack: int,
    log_probs: Array,
    labels: Array,
) -> None:
    """Calls ``advance`` until every walk has ended, and puts the classes found in order."""
    xp, samples = ctx.xp, len(labels)
    walks = Walks(
        xp.ones(samples, np.int64),
        xp.empty((samples, stack), np.int64),
        xp.empty((samples, stack), np.float64),
        xp.full(labels.shape, np.nan, np.float64),
        xp.full(labels.shape, NO_CLASS, np.int64),
    )
    walks.nodes[:, 0], walks.scores[:, 0] = root, 0
    advance(walks)
    while walks.heights.any():
        ctx.check()
        advance(walks)

    if labels.shape[1] <= sorting.TILE:
        rows = xp.arange(samples)[:, None]
        by_label = xp.argsort(walks.labels, axis=1)
        order = by_label[rows, xp.argsort(-walks.best[rows, by_label], axis=1, kind="stable")]
        log_probs[...], labels[...] = walks.best[rows, order], walks.labels[rows, order]
        return
    for sample in range(samples):
        found, by_label = sorting.stable_sort(ctx, walks.labels[sample])
        best = walks.best[sample][by_label]
        _, order = sorting.stable_sort(ctx, sorting.sort_keys(xp, best, descending=True))
        log_probs[sample], labels[sample] = best[order], found[order]
