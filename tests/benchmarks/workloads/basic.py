"""`take`, `topk`, `reduce`, `combine` and `cast`. `reshape` moves no data."""

import numpy as np

from tests.benchmarks.data import gaussian
from tests.benchmarks.workload import Workload, absolute, normwise

SAMPLE = slice(None, None, 97)
SIDE = 4096


def row(name, on, data, ours, numpy, pytorch, reference=None, **fields):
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
        on=on,
        data=lambda scale: {key: make() for key, make in data.items()},
        stored=("x",) if on == "server" else (),
        ours=ours,
        peers={"PyTorch": on_pytorch, "NumPy": on_numpy},
        reference=lambda d: sample((reference or numpy)(*(getattr(d, key) for key in data)), d),
        sample=sample,
        **{"error": absolute, "tolerance": 0} | fields,
    )


def take(samples, on="process", **options):
    moved = 4 * samples * 8 * 128
    return row(
        f"take, {samples} × 8 rows of 100k × 128",
        on,
        {
            "x": lambda: gaussian(100_000, 128),
            "indices": lambda: np.random.default_rng(1).integers(0, 100_000, (samples, 8)),
        },
        lambda ops, d: ops.take(d.x, d.indices),
        lambda x, indices: x.take(indices, 0),
        lambda x, indices: x.index_select(0, indices.view(-1)).view(samples, 8, 128),
        reads=moved,
        writes=moved,
        **options,
    )


def reduce(how, shape, axis, on="process", **options):
    size = int(np.prod(shape))
    where = "" if axis is None else f" along axis {axis}"
    return row(
        f"reduce, {how} of {' × '.join(map(str, shape))}{where}{', stored' * (on == 'server')}",
        on,
        {"x": lambda: gaussian(*shape)},
        lambda ops, d: ops.reduce(d.x, how, axis=axis),
        lambda x: getattr(x, how)(axis),
        lambda x: getattr(x, "amax" if how == "max" else how)(axis),
        lambda x: getattr(x.astype(float), how)(axis),
        error=normwise,
        tolerance=1e-7,
        reads=4 * size,
        writes=0 if axis is None else 4 * size // shape[axis],
        **options,
    )


def topk(side, on="process", **options):
    def numpy(x):
        chosen = np.argpartition(x, 9)[:, :10]
        indices = np.take_along_axis(chosen, np.take_along_axis(x, chosen, 1).argsort(), 1)
        return np.take_along_axis(x, indices, 1), indices

    def reference(x):
        indices = np.zeros((len(x), 10), np.int64)
        indices[SAMPLE] = x[SAMPLE].argsort(kind="stable")[:, :10]
        return np.take_along_axis(x, indices, 1), indices

    return row(
        f"topk, 10 in each row of {side}²{', stored' * (on == 'server')}",
        on,
        {"x": lambda: gaussian(side, side)},
        lambda ops, d: ops.topk(d.x, 10),
        numpy,
        lambda x: tuple(x.topk(10, largest=False)),
        reference,
        reads=4 * side * side,
        **options,
    )


def combine(side, on="process", **options):
    return row(
        f"combine, {side}² plus a row",
        on,
        {"x": lambda: gaussian(side, side), "y": lambda: gaussian(side, seed=1)},
        lambda ops, d: ops.combine(d.x, d.y, "add"),
        lambda x, y: x + y,
        lambda x, y: x + y,
        reads=4 * side * side,
        writes=4 * side * side,
        **options,
    )


def cast(side, on="process", **options):
    """The peers do not look for overflow."""
    return row(
        f"cast, {side}² to float16",
        on,
        {"x": lambda: gaussian(side, side)},
        lambda ops, d: ops.cast(d.x, "float16"),
        lambda x: x.astype(np.float16),
        lambda x: x.half(),
        reads=4 * side * side,
        writes=2 * side * side,
        **options,
    )


WORKLOADS = [
    take(2048),
    reduce("mean", (2048, 8, 128), 1),
    reduce("sum", (SIDE, SIDE), None),
    reduce("sum", (SIDE, SIDE), 0),
    reduce("max", (SIDE, SIDE), 1),
    reduce("sum", (SIDE, SIDE), 0, on="server"),
    topk(SIDE),
    topk(SIDE, on="server"),
    combine(SIDE),
    cast(SIDE),
]
