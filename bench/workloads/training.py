"""Whole steps of training, against PyTorch."""

import functools
import warnings

import numpy as np

import tensorwire
from bench.data import gaussian
from bench.workload import ONE_CALL_EMBEDDED, Data, Workload, normwise

WORD2VEC = "a word2vec step, 2048 samples of 8 words, 128 features, 100k classes"
SAMPLES, CONTEXT, FEATURES, CLASSES = 2048, 8, 128, 100_000
RATE = 1e-3
# The columns of the tables that are checked.
COLUMNS = 4
MODEL = "embeddings", "weight", "bias"
CLOUDS, POINTS = 8, 2048


@functools.cache
def text(scale):
    """Words as frequent as Zipf's law has them, their Huffman tree, and a model."""
    counts = 1 / np.arange(1, CLASSES + 1)
    words = np.random.default_rng(0).choice(
        CLASSES, (SAMPLES, CONTEXT + 1), p=counts / counts.sum()
    )
    return {
        **tensorwire.huffman_paths(counts)._asdict(),
        "labels": words[:, 0].copy(),
        "context": words[:, 1:].copy(),
        "embeddings": gaussian(CLASSES, FEATURES, seed=1),
        "weight": gaussian(CLASSES - 1, FEATURES, seed=2) / FEATURES**0.5,
        "bias": gaussian(CLASSES - 1, seed=3) / 10,
    }


def word2vec(client, d):
    p = client.pipeline()
    x = p.reduce(p.take(d.embeddings, d.context), "mean", axis=1)
    code = tensorwire.ClassCode(d.labels, tensorwire.Paths(d.path_table, d.path_code))
    g = p.hsigmoid_loss_grad(x, code, d.weight, d.bias, sparse=True)
    p.add_to_rows(d.weight, g.rows, g.dweight, scale=-RATE)
    p.add_to_rows(d.bias, g.rows, g.dbias, scale=-RATE)
    p.add_to_rows(
        d.embeddings, d.context, p.reshape(g.dx, (-1, 1, FEATURES)), scale=-RATE / CONTEXT
    )
    return p.run(p.reduce(g.loss, "mean"))


class Word2vecInTorch:
    """The step with its gradients written by hand, in two forms. Neither pads a path."""

    def __init__(self, d):
        import torch

        self.torch, self.bag = torch, torch.nn.functional.embedding_bag
        self.d = Data(**{name: torch.from_numpy(array.copy()) for name, array in vars(d).items()})
        self.d.path_code = self.d.path_code.float()

    def forward(self, dots):
        torch, d = self.torch, self.d
        x = self.bag(d.context, d.embeddings, mode="mean")
        table = d.path_table.index_select(0, d.labels)
        samples, places = (table >= 0).nonzero(as_tuple=True)
        nodes, bits = table[samples, places], d.path_code[d.labels[samples], places]
        starts = torch.searchsorted(samples, torch.arange(SAMPLES + 1))
        logits = dots(x, starts, samples, nodes) + d.bias[nodes]
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, bits, reduction="sum")
        slopes = logits.sigmoid_().sub_(bits)
        dx = self.bag(nodes, d.weight, starts[:-1], mode="sum", per_sample_weights=slopes)
        d.bias.index_add_(0, nodes, slopes, alpha=-RATE)
        return loss / SAMPLES, x, dx, samples, nodes, slopes

    def dense(self):
        """A row for each step of a path, as most would write it."""
        d = self.d

        def dots(x, starts, samples, nodes):
            return d.weight.index_select(0, nodes).mul_(x.index_select(0, samples)).sum(1)

        loss, x, dx, samples, nodes, slopes = self.forward(dots)
        d.weight.index_add_(0, nodes, x.index_select(0, samples).mul_(slopes[:, None] * -RATE))
        shares = dx.mul_(-RATE / CONTEXT).repeat_interleave(CONTEXT, dim=0)
        d.embeddings.index_add_(0, d.context.ravel(), shares)
        return loss

    def fused(self):
        """Sparse products and bags, which never make those rows."""
        torch, d = self.torch, self.d

        def dots(x, starts, samples, nodes):
            shape, zeros = (SAMPLES, CLASSES - 1), torch.zeros(len(nodes))
            pattern = torch.sparse_csr_tensor(starts, nodes, zeros, shape, check_invariants=False)
            return torch.sparse.sampled_addmm(pattern, x, d.weight.T).values()

        def add(table, targets, matrix, sources, factors):
            targets, order = targets.sort()
            rows, counts = targets.unique_consecutive(return_counts=True)
            starts, factors = counts.cumsum(0) - counts, factors[order]
            sums = self.bag(sources[order], matrix, starts, mode="sum", per_sample_weights=factors)
            table.index_add_(0, rows, sums)

        loss, x, dx, samples, nodes, slopes = self.forward(dots)
        add(d.weight, nodes, x, samples, slopes * -RATE)
        owners = torch.arange(SAMPLES).repeat_interleave(CONTEXT)
        add(d.embeddings, d.context.ravel(), dx, owners, torch.full(owners.shape, -RATE / CONTEXT))
        return loss


def word2vec_in_torch(d, form):
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    model = Word2vecInTorch(d)
    return getattr(model, form), lambda loss: (loss, *(vars(model.d)[name] for name in MODEL))


def word2vec_checked(client, d):
    """The first call is the one that is checked, so only that also fetches the model."""
    loss, first, d.trained = word2vec(client, d), not hasattr(d, "trained"), True
    return (loss, *map(client.get, MODEL)) if first else loss


def loss_and_changes(result, d):
    loss, embeddings, weight, bias = result
    tables = (embeddings, d.embeddings), (weight, d.weight)
    return loss, *(new[:, :COLUMNS] - old[:, :COLUMNS] for new, old in tables), bias - d.bias


def word2vec_exactly(d):
    x = d.embeddings[d.context].mean(axis=1, dtype=np.float64)
    samples, places = np.nonzero(d.path_table[d.labels] >= 0)
    nodes, bits = (table[d.labels[samples], places] for table in (d.path_table, d.path_code))
    logits = (d.weight[nodes] * x[samples]).sum(axis=1) + d.bias[nodes]
    slopes = -RATE * (1 / (1 + np.exp(-logits)) - bits)
    dx, dembeddings, dweight = (np.zeros((n, COLUMNS)) for n in (SAMPLES, CLASSES, CLASSES - 1))
    np.add.at(dx, samples, slopes[:, None] * d.weight[nodes, :COLUMNS])
    np.add.at(dembeddings, d.context, dx[:, None] / CONTEXT)
    np.add.at(dweight, nodes, slopes[:, None] * x[samples, :COLUMNS])
    loss = (np.logaddexp(0, logits) - bits * logits).sum() / SAMPLES
    return loss, dembeddings, dweight, np.bincount(nodes, slopes, CLASSES - 1)


def clouds(scale):
    return {"x": gaussian(CLOUDS, POINTS, 3), "y": gaussian(CLOUDS, POINTS, 3, seed=1)}


def with_gradients(chamfer, d):
    """A call that gives ``chamfer(x, y)`` and its gradients."""
    import torch

    x, y = (torch.from_numpy(cloud).requires_grad_() for cloud in (d.x, d.y))

    def call():
        loss = chamfer(x, y)
        return loss, *torch.autograd.grad(loss, (x, y))

    return call


def prepare_chamfer(client, d):
    import torch

    import tensorwire.torch

    def one_way(x, y):
        return tensorwire.torch.knn(client, x, y, 1, metric="sqeuclidean")[0].mean()

    torch.set_num_threads(1)  # Idle ones spin, on the cores that our threads need.
    d.call = with_gradients(lambda x, y: one_way(x, y) + one_way(y, x), d)


def chamfer_through_cdist(x, y):
    import torch

    distances = torch.cdist(x, y)
    return sum(distances.min(dim=axis).values.square().mean() for axis in (1, 2))


def chamfer_by_gathering(x, y):
    """Searches outside the graph, in blocks that fit the cache, and differentiates the pairs."""
    import torch

    def nearest(queries, corpus):
        norms = corpus.square().sum(dim=1)
        blocks = (torch.addmm(norms, block, corpus.T, alpha=-2) for block in queries.split(256))
        return torch.cat([block.min(dim=1).indices for block in blocks])

    def one_way(x, y):
        indices = torch.stack(list(map(nearest, x.detach(), y.detach())))
        return (x - y.take_along_dim(indices[..., None], dim=1)).square().sum(dim=2).mean()

    return one_way(x, y) + one_way(y, x)


def chamfer_exactly(d):
    x, y = d.x.astype(np.float64), d.y.astype(np.float64)
    loss, dx, dy = 0.0, np.zeros_like(x), np.zeros_like(y)
    for arrays in ((x, y, dx, dy), (y, x, dy, dx)):
        for queries, corpus, dqueries, dcorpus in zip(*arrays, strict=True):
            nearest = (np.square(corpus).sum(axis=1) - 2 * queries @ corpus.T).argmin(axis=1)
            gaps = queries - corpus[nearest]
            loss += np.square(gaps).sum()
            dqueries += 2 * gaps
            np.add.at(dcorpus, nearest, -2 * gaps)
    return tuple(total / (CLOUDS * POINTS) for total in (loss, dx, dy))


WORKLOADS = [
    Workload(
        name=WORD2VEC,
        section=ONE_CALL_EMBEDDED,
        chart=True,
        data=text,
        stored=(*MODEL, "path_table", "path_code"),
        ours=word2vec_checked,
        peers={
            "PyTorch": functools.partial(word2vec_in_torch, form="dense"),
            "PyTorch, sparse products": functools.partial(word2vec_in_torch, form="fused"),
        },
        target=2,
        handicap="A word2vec step sums its row updates in float64, and commits them as one. "
        "PyTorch adds float32 in place.",
        reference=word2vec_exactly,
        sample=loss_and_changes,
        error=normwise,
        # A change is small beside the float32 value that it is read from.
        tolerance=1e-4,
    ),
    Workload(
        name="Chamfer loss and gradients, 8 × 2048 × 3",
        section="Training",
        data=clouds,
        prepare=prepare_chamfer,
        ours=lambda client, d: d.call(),
        peers={
            "PyTorch, through cdist": functools.partial(with_gradients, chamfer_through_cdist),
            "PyTorch, searching apart": functools.partial(with_gradients, chamfer_by_gathering),
        },
        target=10,
        against="PyTorch, through cdist",
        reference=chamfer_exactly,
        error=normwise,
        tolerance=1e-5,
    ),
]
