"""cdist and cdist_grad."""

import math

import numpy as np

from bench.data import gaussian, shifted
from bench.tensors import torch_backward, torch_tensors
from bench.workload import Workload, normwise, relative
from tests.ops.distance import reference

# The rows of the first matrix that are checked.
CHECKED = 4
SCIPY_NAMES = {0: "hamming", 1: "cityblock", 2: "euclidean", math.inf: "chebyshev"}
DIFFERENCES = (
    "We centre the rows and check each distance, or else subtract coordinates. The peers take one "
    "plain matrix product, which is wrong far from the origin, and FAISS's time leaves out the "
    "roots."
)


def label(op, p, shape):
    *batch, rows, columns, features = shape
    metric = p if isinstance(p, str) else f"p = {'infinity' if p == math.inf else p}"
    pairs = f"{rows}²" if rows == columns else f"{rows} by {columns}"
    return f"{op} {metric}, {''.join(f'{n} batches of ' for n in batch)}{pairs} × {features}"


def options(p):
    return {"metric": p} if isinstance(p, str) else {"p": p}


def operands(shape, scale, draw=gaussian):
    *batch, rows, columns, features = shape
    return {"x": draw(*batch, rows * scale, features), "y": draw(*batch, columns, features, seed=1)}


def first(array):
    return array[(0,) * (array.ndim - 2)]


def in_torch(x, y, p):
    import torch

    if p == "cosine":
        x, y = (torch.nn.functional.normalize(rows, dim=-1) for rows in (x, y))
        return torch.addmm(x.new_ones(()), x, y.T, alpha=-1)
    return torch.cdist(x, y, p)


def torch_cdist(p):
    def peer(d):
        x, y = torch_tensors(d, "x y")
        return lambda: in_torch(x, y, p)

    return peer


def scipy_cdist(p):
    def peer(d):
        from scipy.spatial.distance import cdist

        name = p if isinstance(p, str) else SCIPY_NAMES.get(p, "minkowski")
        extra = {"p": p} if name == "minkowski" else {}
        # SciPy gives the share of coordinates that differ.
        scale = d.x.shape[1] if p == 0 else 1
        return lambda: cdist(d.x, d.y, name, **extra), lambda result: result * scale

    return peer


def faiss_cdist(p):
    def peer(d):
        import faiss

        metric = {1: faiss.METRIC_L1, 2: faiss.METRIC_L2}[p]
        # FAISS stops at the squares, and its time leaves out their roots.
        root = (lambda squares: np.sqrt(abs(squares))) if p == 2 else np.asarray
        return lambda: faiss.pairwise_distances(d.x, d.y, metric), root

    return peer


def peers_for(p, shape):
    peers = {"PyTorch": torch_cdist(p)}
    if len(shape) == 3 and math.prod(shape) < 2**30:  # Past that, SciPy takes too long to time.
        peers["SciPy"] = scipy_cdist(p)
    if len(shape) == 3 and p in (1, 2):
        peers["FAISS"] = faiss_cdist(p)
    return peers


def cdist_row(p, shape, target=None, *, draw=gaussian, **fields):
    *batch, rows, columns, features = shape
    defaults = {
        "name": label("cdist", p, shape) + ("" if draw is gaussian else f", {draw.__name__}"),
        "peers": peers_for(p, shape),
        "handicap": DIFFERENCES if p == 2 else "",
    }
    return Workload(
        section="Distances",
        data=lambda scale: operands(shape, scale, draw),
        ours=lambda ops, d: ops.cdist(d.x, d.y, **options(p)),
        target=target,
        reference=lambda d: reference.cdist(first(d.x)[:CHECKED], first(d.y), **options(p)),
        sample=lambda result, d: first(result)[:CHECKED],
        error=normwise if p == "cosine" else relative,
        tolerance=1e-5,
        reads=4 * math.prod(batch) * (rows + columns) * features,
        writes=4 * math.prod(shape[:-1]),
        flops=2 * math.prod(shape),
        **defaults | fields,
    )


def grad_row(p, shape, target=None, **fields):
    def data(scale):
        *batch, rows, columns, _ = shape
        return {**operands(shape, scale), "grad": gaussian(*batch, rows * scale, columns, seed=2)}

    def exact(d):
        x, y, grad = first(d.x), first(d.y), first(d.grad)
        dx = reference.cdist_grad(x[:CHECKED], y, grad[:CHECKED], **options(p))[0]
        return dx, reference.cdist_grad(x, y[:CHECKED], grad[:, :CHECKED], **options(p))[1]

    return Workload(
        name=label("cdist_grad", p, shape),
        section="Distances",
        data=data,
        ours=lambda ops, d: ops.cdist_grad(d.x, d.y, d.grad, **options(p)),
        peers={"PyTorch": lambda d: torch_backward(lambda x, y: in_torch(x, y, p), d)},
        handicap="PyTorch's backward pass is given the distances. Ours computes them again.",
        target=target,
        reference=exact,
        sample=lambda result, d: (first(result[0])[:CHECKED], first(result[1])[:CHECKED]),
        error=normwise,
        tolerance=1e-5,
        reads=4 * math.prod(shape[:-1]),
        flops=4 * math.prod(shape),
        **fields,
    )


USUAL, SMALL, BATCHES = (2048, 2048, 128), (512, 512, 128), (20_000, 8, 8, 16)

WORKLOADS = [
    cdist_row(2, USUAL, 1, grows=True, chart=True),
    cdist_row(2, USUAL, draw=shifted),
    cdist_row(2, (4096, 4096, 3), 3),
    cdist_row(1, USUAL, 2, chart=True),
    cdist_row(math.inf, USUAL, 10, chart=True),
    cdist_row(0, USUAL, 10),
    cdist_row(3, SMALL, 20),
    cdist_row(1.7, SMALL, 3),
    cdist_row("cosine", USUAL, 1),
    cdist_row(1, (1001, 997, 37)),
    cdist_row(2, (512, 512, 4096)),
    cdist_row(2, (1, 50_000, 384)),
    cdist_row(2, BATCHES),
    grad_row(1, USUAL, 4, chart=True),
    grad_row(2, USUAL, 1, grows=True),
    grad_row(1.7, SMALL),
    grad_row("cosine", USUAL),
    grad_row(2, BATCHES),
]
