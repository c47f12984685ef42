"""`take`, `topk`, `reduce`, `combine` and `cast`. `reshape` moves no data."""

import numpy as np

from bench.data import gaussian
from bench.workload import Workload, absolute, normwise

SAMPLE = slice(None, None, 97)
SIDE = 4096


def row(name, data, ours, numpy, pytorch, reference=None, **fields):
    """``numpy`` takes the arrays of ``data``, and ``pytorch`` the same as tensors."""

    def on_numpy(d):
        arrays = [getattr(d, key) for key in data]
        return lambda: numpy(*arrays)

    def on_pytorch(d):
        import torch

        tensors = [torch.from_numpy(getattr(d, key)) for key in data]
        return lambda: pytorch(*tensors)

    def sample(result, d):
        parts = result if isinstance(result, tuple) else (result,)
        return tuple(np.atleast_1d(part)[SAMPLE] for part in parts)

    return Workload(
        name=name,
        section="Small ops",
        data=lambda scale: {key: make() for key, make in data.items()},
        ours=ours,
        peers={"PyTorch": on_pytorch, "NumPy": on_numpy},
        reference=lambda d: sample((reference or numpy)(*(getattr(d, key) for key in data)), d),
        sample=sample,
        **{"error": absolute, "tolerance": 0} | fields,
    )


def take(samples):
    moved = 4 * samples * 8 * 128
    return row(
        f"take, {samples} × 8 rows of 100k × 128",
        {
            "x": lambda: gaussian(100_000, 128),
            "indices": lambda: np.random.default_rng(1).integers(0, 100_000, (samples, 8)),
        },
        lambda ops, d: ops.take(d.x, d.indices),
        lambda x, indices: x.take(indices, 0),
        lambda x, indices: x.index_select(0, indices.view(-1)).view(samples, 8, 128),
        reads=moved,
        writes=moved,
    )


def reduce(how, shape, axis, stored=()):
    size = int(np.prod(shape))
    where = "" if axis is None else f" along axis {axis}"
    return row(
        f"reduce, {how} of {' × '.join(map(str, shape))}{where}{', stored' * bool(stored)}",
        {"x": lambda: gaussian(*shape)},
        lambda ops, d: ops.reduce(d.x, how, axis=axis),
        lambda x: getattr(x, how)(axis),
        lambda x: getattr(x, "amax" if how == "max" else how)(axis),
        lambda x: getattr(x.astype(float), how)(axis),
        error=normwise,
        tolerance=1e-7,
        reads=4 * size,
        writes=0 if axis is None else 4 * size // shape[axis],
        stored=stored,
    )


def topk(side, stored=()):
    def numpy(x):
        chosen = np.argpartition(x, 9)[:, :10]
        indices = np.take_along_axis(chosen, np.take_along_axis(x, chosen, 1).argsort(), 1)
        return np.take_along_axis(x, indices, 1), indices

    def reference(x):
        indices = np.zeros((len(x), 10), np.int64)
        indices[SAMPLE] = x[SAMPLE].argsort(kind="stable")[:, :10]
        return np.take_along_axis(x, indices, 1), indices

    return row(
        f"topk, 10 in each row of {side}²{', stored' * bool(stored)}",
        {"x": lambda: gaussian(side, side)},
        lambda ops, d: ops.topk(d.x, 10),
        numpy,
        lambda x: tuple(x.topk(10, largest=False)),
        reference,
        reads=4 * side * side,
        stored=stored,
    )


def combine(side):
    return row(
        f"combine, {side}² plus a row",
        {"x": lambda: gaussian(side, side), "y": lambda: gaussian(side, seed=1)},
        lambda ops, d: ops.combine(d.x, d.y, "add"),
        lambda x, y: x + y,
        lambda x, y: x + y,
        reads=4 * side * side,
        writes=4 * side * side,
    )


def cast(side):
    """The peers do not look for overflow."""
    return row(
        f"cast, {side}² to float16",
        {"x": lambda: gaussian(side, side)},
        lambda ops, d: ops.cast(d.x, "float16"),
        lambda x: x.astype(np.float16),
        lambda x: x.half(),
        reads=4 * side * side,
        writes=2 * side * side,
    )


WORKLOADS = [
    take(2048),
    reduce("mean", (2048, 8, 128), 1),
    reduce("sum", (SIDE, SIDE), None),
    reduce("sum", (SIDE, SIDE), 0),
    reduce("max", (SIDE, SIDE), 1),
    reduce("sum", (SIDE, SIDE), 0, stored=("x",)),
    topk(SIDE),
    topk(SIDE, stored=("x",)),
    combine(SIDE),
    cast(SIDE),
]
