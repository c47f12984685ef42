"""`cross` and its gradient."""

import functools
import math

import numpy as np

from bench.data import gaussian
from bench.tensors import torch_backward, torch_tensors
from bench.workload import ONE_CALL_EMBEDDED, Workload, normwise

SECTION = "Memory-bound ops"


def some(vectors):
    """About 4,000 vectors, as rows in float64."""
    rows = np.moveaxis(vectors, vectors.shape.index(3), -1)
    return rows[:: len(rows) // 4001 + 1].astype(float)


def row(label, shape, *, gradient=False, target=1, section=SECTION, **options):
    axis, nbytes = shape.index(3), 4 * math.prod(shape)
    names = ["x", "y", "grad"][: 2 + gradient]

    def data(scale):
        scaled = [n if n == 3 else n * scale for n in shape]
        return {name: gaussian(*scaled, seed=seed) for seed, name in enumerate(names)}

    def pytorch(d):
        import torch

        cross = functools.partial(torch.linalg.cross, dim=axis)
        if gradient:
            return torch_backward(cross, d)
        return functools.partial(cross, *torch_tensors(d, "x y"))

    def reference(d):
        if gradient:
            return np.cross(some(d.y), some(d.grad)), np.cross(some(d.grad), some(d.x))
        return np.cross(some(d.x), some(d.y))

    peers = {"PyTorch": pytorch}
    if not gradient:
        peers["NumPy"] = lambda d: lambda: np.cross(d.x, d.y, axis=axis)
    return Workload(
        name=f"{'cross_grad' if gradient else 'cross'}, {label}",
        section=section,
        data=data,
        ours=lambda ops, d: ops.cross_grad(d.x, d.y, d.grad) if gradient else ops.cross(d.x, d.y),
        peers=peers,
        target=target,
        reference=reference,
        sample=lambda result, d: tuple(map(some, result)) if gradient else some(result),
        error=normwise,
        tolerance=1e-6,
        reads=nbytes * len(names),
        writes=nbytes * (len(names) - 1),
        **options,
    )


WORKLOADS = [
    row("200 × 3", (200, 3), target=0.5, against="NumPy", section=ONE_CALL_EMBEDDED),
    row("4M × 3", (4_000_000, 3), target=3, grows=True, chart=True),
    row("3 × 4M", (3, 4_000_000)),
    row("4M × 3", (4_000_000, 3), gradient=True),
]
