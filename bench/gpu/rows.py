"""The GPU rows. Inputs are drawn on the device, and references are PyTorch's ops in float64."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from tensorwire import SimpleCode

# The rows of a result that are checked, where all would take too long.
CHECKED = 8
K = 10
# A peer's block of queries has this many scores, which is 4 GiB of float32.
PEER_SCORES = 1 << 30


@dataclass(frozen=True, kw_only=True)
class Row:
    """``d`` has what ``data`` gave as attributes: PyTorch tensors, or for ``ours`` stored ones."""

    name: str
    # ``data(draw)``, where ``draw`` is a `Draw`.
    data: Callable[["Draw"], Mapping[str, torch.Tensor]]
    ours: Callable[[Any, Any], Any]
    # ``peer(d)`` sets up, and gives the call to time. With it goes our target ratio, or None.
    peers: Mapping[str, tuple[Callable[[Any], Callable[[], Any]], float | None]]
    # The error of a result, ``error(d, *outputs)``. Ours may not exceed ``tolerance``.
    error: Callable[..., float]
    tolerance: float
    # The bytes that a memory-bound op must read and write, as a multiple of its first input's.
    traffic: float | None = None


class Draw:
    """Seeded inputs. A trial of the harness sets ``most`` to cut every long axis."""

    def __init__(self, device, most=math.inf):
        self._most = most
        self._options = {"device": device, "generator": torch.Generator(device).manual_seed(0)}

    def normal(self, *shape):
        return torch.randn([min(n, self._most) for n in shape], **self._options)

    def integers(self, below, *shape):
        return torch.randint(below, [min(n, self._most) for n in shape], **self._options)


def normwise(got, expected):
    return float((got - expected).abs().max() / expected.abs().max())


def backward(forward, d):
    """Autograd's backward pass alone, though ours has no forward pass to lean on."""
    x, y = d.x.clone().requires_grad_(), d.y.clone().requires_grad_()
    result = forward(x, y)
    return lambda: torch.autograd.grad(result, (x, y), d.grad, retain_graph=True)


def dx_error(forward):
    """For ops whose first rows of dx depend only on the first rows of x and grad."""

    def error(d, dx, *rest):
        x = d.x[:CHECKED].double().requires_grad_()
        (expected,) = torch.autograd.grad(forward(x, d.y), x, d.grad[:CHECKED].double())
        return normwise(dx[:CHECKED], expected)

    return error


def memory_bound(name, data, ours, peer, error, traffic, tolerance=1e-6):
    peers = {"PyTorch": (peer, 1)}
    return Row(
        name=name, data=data, ours=ours, peers=peers, error=error, tolerance=tolerance,
        traffic=traffic,
    )  # fmt: skip


def row_by_row(op, label, shape, grad_shape, forward, traffic, grad_traffic):
    def data(draw):
        return {
            "x": draw.normal(*shape),
            "y": draw.normal(*shape),
            "grad": draw.normal(*grad_shape),
        }

    def exact(x, y):
        return forward(x[:CHECKED].double(), y[:CHECKED].double())

    yield memory_bound(
        f"{op}, {label}",
        data,
        lambda ops, d: getattr(ops, op)(d.x, d.y),
        lambda d: lambda: forward(d.x, d.y),
        lambda d, result, *rest: normwise(result[:CHECKED], exact(d.x, d.y)),
        traffic,
    )
    yield memory_bound(
        f"{op}_grad, {label}",
        data,
        lambda ops, d: getattr(ops, f"{op}_grad")(d.x, d.y, d.grad),
        lambda d: backward(forward, d),
        dx_error(exact),
        grad_traffic,
    )


def quantization():
    def largest(x):
        low, high = x.aminmax()
        return high.maximum(-low)

    def values(draw):
        return {"x": draw.normal(65_536, 4096)}

    def code_error(d, codes, *rest):
        exact = d.x[:CHECKED].double() * 32767 / largest(d.x).double()
        return float((codes[:CHECKED] - exact).abs().max())

    yield memory_bound(
        "max_abs, 256M",
        values,
        lambda ops, d: ops.max_abs(d.x),
        lambda d: lambda: largest(d.x),
        lambda d, result: normwise(result, largest(d.x)),
        traffic=1,
    )
    yield memory_bound(
        "quantize, 256M",
        values,
        lambda ops, d: ops.quantize(d.x),
        lambda d: lambda: (d.x * (32767 / largest(d.x))).round_().short(),
        code_error,
        traffic=2.5,
        tolerance=0.51,
    )
    yield memory_bound(
        "dequantize, 256M",
        lambda draw: {"x": draw.integers(32768, 65_536, 4096).short()},
        lambda ops, d: ops.dequantize(d.x, 3.0),
        lambda d: lambda: d.x * (3 / 32767),
        lambda d, result: normwise(result[:CHECKED], d.x[:CHECKED].double() * 3 / 32767),
        traffic=3,
    )


def matrices():
    yield memory_bound(
        "transpose, 16384²",
        lambda draw: {"x": draw.normal(16_384, 16_384)},
        lambda ops, d: ops.transpose(d.x),
        lambda d: lambda: d.x.T.contiguous(),
        lambda d, result: normwise(result, d.x.T),
        traffic=2,
        tolerance=0,
    )
    yield Row(
        name="matmul, 4096³, y transposed",
        data=lambda draw: {"x": draw.normal(4096, 4096), "y": draw.normal(4096, 4096)},
        ours=lambda ops, d: ops.matmul(d.x, d.y, transpose_y=True),
        peers={"PyTorch": (lambda d: lambda: d.x @ d.y.T, None)},
        error=lambda d, z: normwise(z[:CHECKED], d.x[:CHECKED].double() @ d.y.double().T),
        tolerance=1e-5,
    )


def exact_distances(x, y, p=2):
    return torch.cdist(x.double(), y.double(), p, compute_mode="donot_use_mm_for_euclid_dist")


def cdist(p):
    def peer(**mode):
        return lambda d: lambda: torch.cdist(d.x, d.y, p, **mode)

    peers = {"PyTorch": (peer(), 0.8 if p == 2 else 10)}
    if p == 2:
        peers["PyTorch, exact"] = (peer(compute_mode="donot_use_mm_for_euclid_dist"), 10)
    return Row(
        name=f"cdist p = {p}, 8192² × 128",
        data=lambda draw: {"x": draw.normal(8192, 128), "y": draw.normal(8192, 128)},
        ours=lambda ops, d: ops.cdist(d.x, d.y, p=p),
        peers=peers,
        error=lambda d, z: normwise(z[:CHECKED], exact_distances(d.x[:CHECKED], d.y, p)),
        tolerance=1e-5,
    )


def cdist_grad(p):
    shapes = {"x": (2048, 128), "y": (2048, 128), "grad": (2048, 2048)}
    return Row(
        name=f"cdist_grad p = {p}, 2048² × 128",
        data=lambda draw: {name: draw.normal(*shape) for name, shape in shapes.items()},
        ours=lambda ops, d: ops.cdist_grad(d.x, d.y, d.grad, p=p),
        peers={"PyTorch": (lambda d: backward(lambda x, y: torch.cdist(x, y, p), d), None)},
        error=dx_error(lambda x, y: exact_distances(x, y, p)),
        tolerance=1e-5,
    )


def hsigmoid(samples=131_072):
    def data(draw):
        weight = draw.normal(99_999, 128) / math.sqrt(128)
        labels = draw.integers(len(weight) + 1, samples)
        x, bias = draw.normal(samples, 128), draw.normal(99_999) / 10
        return {"x": x, "labels": labels, "weight": weight, "bias": bias}

    def in_torch(labels, x, weight, bias):
        shifts = torch.arange(len(weight).bit_length(), device=x.device)
        below = (labels[:, None] + len(weight) + 1) >> shifts
        live = below > 1
        nodes, bits = ((below >> 1) - 1).clamp(min=0), below & live
        logits = (x[:, None] @ functional.embedding(nodes, weight).mT)[:, 0] + bias[nodes]
        loss = ((functional.softplus(logits) - bits * logits) * live).sum(1)
        slopes = (logits.sigmoid() - bits) * live
        dx = functional.embedding_bag(nodes, weight, per_sample_weights=slopes, mode="sum")
        products = (slopes[:, :, None] * x[:, None]).flatten(0, 1)
        dweight = torch.zeros_like(weight).index_add_(0, nodes.ravel(), products)
        return (
            loss,
            dx,
            dweight,
            torch.zeros_like(bias).index_add_(0, nodes.ravel(), slopes.ravel()),
        )

    def ours(ops, d):
        code = SimpleCode(d.labels, len(d.weight) + 1)
        found = ops.hsigmoid_loss_grad(d.x, code, d.weight, d.bias)
        return found.loss, found.dx, found.dweight, found.dbias

    def error(d, *outputs):
        expected = in_torch(d.labels, d.x.double(), d.weight.double(), d.bias.double())
        return max(map(normwise, outputs, expected))

    return Row(
        name=f"hsigmoid loss and gradient, {samples:,} × 128, 100k classes",
        data=data,
        ours=ours,
        peers={"PyTorch": (lambda d: lambda: in_torch(d.labels, d.x, d.weight, d.bias), 3)},
        error=error,
        tolerance=1e-5,
    )


def scorer(d, dtype, metric):
    """Scores that order as the distances do, block by block. The corpus's side is ready."""
    corpus = functional.normalize(d.corpus, dim=-1) if metric == "cosine" else d.corpus
    halves = (corpus.square().sum(-1) / 2).to(dtype)
    corpus, queries = corpus.to(dtype), d.queries.to(dtype)

    def scores(block):
        if metric == "cosine":
            return block @ corpus.T
        if corpus.ndim == 3:
            return torch.baddbmm(halves[:, None], block, corpus.mT, beta=-1)
        return torch.addmm(halves, block, corpus.T, beta=-1)

    blocks = queries.split(max(PEER_SCORES // halves.numel(), 1), dim=-2)
    return lambda: ((block, scores(block)) for block in blocks)


def first_distances(d, metric):
    """From the first queries of the first corpus, to all its rows."""
    queries, corpus = (x[0] if x.ndim == 3 else x for x in (d.queries, d.corpus))
    queries = queries[:CHECKED].double()
    if metric == "cosine":
        return 1 - functional.normalize(queries) @ functional.normalize(corpus.double()).T
    return torch.cat([exact_distances(queries, rows) for rows in corpus.split(1 << 20)], dim=1)


def search_data(count, shape):
    *batch, _, features = shape
    return lambda draw: {
        "corpus": draw.normal(*shape),
        "queries": draw.normal(*batch, count, features),
    }


def knn(count, shape, label, *, k=K, metric="minkowski", targets=(None, None)):
    def peer(dtype):
        def prepare(d):
            blocks = scorer(d, dtype, metric)

            def call():
                found = [scores.topk(min(k, scores.shape[-1])) for _, scores in blocks()]
                return (
                    found[0]
                    if len(found) == 1
                    else [torch.cat(x) for x in zip(*found, strict=True)]
                )

            return call

        return prepare

    def missed(d, _, indices):
        """The share of the rows found that are farther than the true kth, beyond rounding."""
        distances = first_distances(d, metric)
        indices = indices.flatten(0, -2)[: len(distances)]
        kth = distances.topk(indices.shape[1], largest=False).values[:, -1:]
        return float((distances.gather(1, indices) > kth * (1 + 2**-22)).double().mean())

    return Row(
        name=f"knn, {count:,} {'query' if count == 1 else 'queries'}, {label}",
        data=search_data(count, shape),
        ours=lambda ops, d: ops.knn(d.queries, d.corpus, k, metric=metric),
        peers={
            "PyTorch": (peer(torch.float32), targets[0]),
            "PyTorch, float16": (peer(torch.float16), targets[1]),
        },
        error=missed,
        tolerance=0,
    )


def radius_search(count, shape, label, radius):
    def peer(d):
        blocks = scorer(d, torch.float32, "minkowski")

        def call():
            ((queries, scores),) = blocks()
            least = (queries.square().sum(1, keepdim=True) - radius**2) / 2
            owners, rows = (scores >= least).nonzero(as_tuple=True)
            firsts = torch.arange(len(queries) + 1, device=rows.device)
            return scores[owners, rows], rows, torch.searchsorted(owners.contiguous(), firsts)

        return call

    def wrong(d, _, indices, offsets):
        """The number of rows that are on the wrong side of the radius."""
        inside = first_distances(d, "minkowski").float() <= radius
        for query, row in enumerate(inside):
            row[indices[offsets[query] : offsets[query + 1]]] ^= True
        return float(inside.sum())

    def ours(ops, d):
        found = ops.radius_search(d.queries, d.corpus, radius)
        return found.distances, found.indices, found.offsets

    return Row(
        name=f"radius_search, {count:,} queries, {label}",
        data=search_data(count, shape),
        ours=ours,
        peers={"PyTorch": (peer, None)},
        error=wrong,
        tolerance=0,
    )


def chamfer():
    def data(draw):
        return {"x": draw.normal(8, 2048, 3), "y": draw.normal(8, 2048, 3)}

    def in_torch(x, y):
        squares = torch.cdist(x, y).square()
        return squares.amin(1).mean() + squares.amin(2).mean()

    def ours(ops, d):
        def one_way(step, queries, corpus):
            squares, _ = step("knn", queries=queries, corpus=corpus, k=1, metric="sqeuclidean")
            return step("reduce", x=squares, how="mean")[0]

        def steps(step):
            there, back = one_way(step, d.x, d.y), one_way(step, d.y, d.x)
            return step("combine", x=there, y=back, how="add")[0]

        return ops.chain(steps)

    return Row(
        name="Chamfer loss as the five steps of a pipeline, 8 × 2,048 × 3",
        data=data,
        ours=ours,
        peers={"PyTorch": (lambda d: lambda: in_torch(d.x, d.y), None)},
        error=lambda d, loss: normwise(loss, in_torch(d.x.double(), d.y.double())),
        tolerance=1e-6,
    )


MILLION = (10**6, 384)

ROWS = [
    *(knn(count, MILLION, "1M × 384", targets=(3, 1)) for count in (1, 16, 256, 4096)),
    knn(256, MILLION, "1M × 384, cosine", metric="cosine"),
    knn(1, MILLION, "1M × 384, k = 20,000", k=20_000),
    *(knn(count, (10**7, 128), "10M × 128") for count in (1, 1024)),
    knn(30_000, (300_000, 3), "300k × 3, k = 8", k=8),
    knn(2048, (16, 2048, 3), "in each of 16 clouds of 2,048 × 3, k = 1", k=1),
    chamfer(),
    radius_search(256, MILLION, "1M × 384", 24.5),
    *row_by_row("cos_sim", "1M × 384", MILLION, MILLION[:1], torch.cosine_similarity, 2, 4),
    *row_by_row("cross", "64M × 3", (64 * 10**6, 3), (64 * 10**6, 3), torch.linalg.cross, 3, 5),
    *quantization(),
    *matrices(),
    *map(cdist, (0, 1, 1.7, 2, 3, math.inf)),
    *map(cdist_grad, (1, 2)),
    hsigmoid(),
]
