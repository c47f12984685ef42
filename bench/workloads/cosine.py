"""`cos_sim` and its gradient."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bench.data import gaussian
from bench.tensors import torch_backward, torch_tensors
from bench.workload import THREADS, Workload, absolute, normwise

SECTION = "Memory-bound ops"
SAMPLE = slice(None, None, 997)


def pairs(rows, width, shared):
    return lambda scale: {
        "x": gaussian(rows * scale, width),
        "y": gaussian(1 if shared else rows * scale, width, seed=1),
        "grad": gaussian(rows * scale, seed=2),
    }


def exact(d):
    """The similarity and dx of the sampled rows."""
    x, y = d.x[SAMPLE].astype(float), d.y[SAMPLE].astype(float)
    x_norm, y_norm = (np.linalg.norm(v, axis=1, keepdims=True) for v in (x, y))
    cosine = (x * y).sum(1, keepdims=True) / (x_norm * y_norm)
    return cosine[:, 0], d.grad[SAMPLE, None] * (y / y_norm - cosine * x / x_norm) / x_norm


def torch_forward(d):
    import torch

    x, y = torch_tensors(d, "x y")
    return lambda: torch.cosine_similarity(x, y)


def torch_gradient(d):
    import torch

    return torch_backward(torch.cosine_similarity, d)


def simsimd_cosine(d):
    import simsimd

    pool, out = ThreadPoolExecutor(THREADS), np.empty(len(d.x))
    ends = np.linspace(0, len(out), THREADS + 1).astype(int)
    shared = len(d.y) == 1

    def part(rows):
        simsimd.cosine(d.x[rows], d.y if shared else d.y[rows], out=out[rows])

    def split():
        """`cosine` has one thread, but releases the GIL."""
        list(pool.map(part, map(slice, ends, ends[1:])))
        return out

    forms = {"a part to each thread": split}
    if shared:
        forms["its own threads"] = lambda: simsimd.cdist(d.x, d.y, "cosine", threads=THREADS)
    return forms, lambda distances: (1 - np.asarray(distances).ravel(),)


def forward(label, rows, width, *, shared=False, target=1, **options):
    peers = {"PyTorch": lambda d: (torch_forward(d), lambda similarity: (similarity,))}
    return Workload(
        name=f"cos_sim, {label}",
        section=SECTION,
        data=pairs(rows, width, shared),
        ours=lambda ops, d: ops.cos_sim(d.x, d.y),
        peers=peers | {"SimSIMD": simsimd_cosine},
        target=target,
        reference=lambda d: exact(d)[0],
        sample=lambda result, d: result[0][SAMPLE],
        error=absolute,
        tolerance=1e-6,
        handicap="`cos_sim` sums in float64, and also returns the norms.",
        reads=4 * rows * width * (2 - shared),
        writes=4 * rows * (3 - shared),
        **options,
    )


def backward(label, rows, width, *, shared=False, **options):
    return Workload(
        name=f"cos_sim_grad, {label}",
        section=SECTION,
        data=pairs(rows, width, shared),
        ours=lambda ops, d: ops.cos_sim_grad(d.x, d.y, d.grad),
        peers={"PyTorch": torch_gradient},
        target=1,
        reference=lambda d: exact(d)[1],
        sample=lambda result, d: result[0][SAMPLE],
        error=normwise,
        tolerance=1e-6,
        reads=4 * rows * width * (2 - shared),
        writes=4 * rows * width * (2 - shared),
        **options,
    )


WORKLOADS = [
    forward("100k × 384", 100_000, 384, target=1.3, grows=True, chart=True),
    forward("100k × 384, shared y", 100_000, 384, shared=True),
    forward("4M × 3", 4_000_000, 3),
    backward("100k × 384", 100_000, 384),
    backward("100k × 384, shared y", 100_000, 384, shared=True),
]
