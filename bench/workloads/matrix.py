"""`transpose` and `matmul`."""

import math

import numpy as np

from bench.data import gaussian
from bench.tensors import torch_tensors
from bench.workload import Workload, absolute, normwise
from tensorwire import Quantized
from tests.ops.quantization import reference as quantiser

SAMPLE = slice(None, None, 97)


def transpose(label, shape, axes, *, target=1, **options):
    def pytorch(d):
        (x,) = torch_tensors(d, "x")
        return lambda: x.permute(axes).contiguous()

    def numpy(d):
        return lambda: np.ascontiguousarray(d.x.transpose(axes))

    return Workload(
        name=f"transpose, {label}",
        section="Memory-bound ops",
        data=lambda scale: {"x": gaussian(shape[0] * scale, *shape[1:])},
        ours=lambda ops, d: ops.transpose(d.x, axes=axes),
        peers={"PyTorch": pytorch, "NumPy": numpy},
        target=target,
        reference=lambda d: d.x.transpose(axes)[SAMPLE],
        sample=lambda result, d: result[SAMPLE],
        error=absolute,
        tolerance=0,
        reads=4 * math.prod(shape),
        writes=4 * math.prod(shape),
        **options,
    )


def product(name, x_shape, y_shape, **fields):
    def data(scale):
        return {"x": gaussian(x_shape[0] * scale, *x_shape[1:]), "y": gaussian(*y_shape, seed=1)}

    return Workload(
        name=name,
        section="Matrix products",
        data=data,
        target=1,
        sample=lambda result, d: result[SAMPLE],
        error=normwise,
        reads=4 * (math.prod(x_shape) + math.prod(y_shape)),
        writes=4 * math.prod(x_shape[:-1]) * y_shape[-1],
        **fields,
    )


def matmul(label, x_shape, y_shape, **options):
    def pytorch(d):
        x, y = torch_tensors(d, "x y")
        return lambda: x @ y

    return product(
        f"matmul, {label}",
        x_shape,
        y_shape,
        ours=lambda ops, d: ops.matmul(d.x, d.y),
        peers={"PyTorch": pytorch, "NumPy": lambda d: lambda: d.x @ d.y},
        handicap="A large `matmul` calls the same BLAS as NumPy, so it can only be level.",
        reference=lambda d: d.x[SAMPLE].astype(float) @ (d.y[SAMPLE] if d.y.ndim > 2 else d.y),
        tolerance=1e-5,
        flops=2 * math.prod(x_shape) * y_shape[-1],
        **options,
    )


def quantized(codes, side):
    """The peers' shortest way to exact sums at this depth: float32 for int8, else float64."""
    top, wide = quantiser.TOP[codes], "float32" if codes == "int8" else "float64"

    def numpy(d):
        def call():
            x_max, y_max = np.abs(d.x).max(), np.abs(d.y).max()
            x, y = (np.rint(a * (top / m)) for a, m in [(d.x, x_max), (d.y, y_max)])
            sums = x.astype(wide, copy=False) @ y.astype(wide, copy=False)
            sums *= (float(x_max) / top) * (float(y_max) / top)
            return sums.astype(np.float32, copy=False)

        return call

    def pytorch(d):
        import torch

        def call():
            x_max, y_max = (a.abs().max().item() for a in (x, y))
            pair = [(x, x_max), (y, y_max)]
            left, right = ((a * (top / m)).round_().to(getattr(torch, wide)) for a, m in pair)
            return (left @ right).mul_((x_max / top) * (y_max / top)).float()

        x, y = torch_tensors(d, "x y")
        return call

    def pytorch_integers(d):
        import torch

        def call():
            x_max, y_max = (a.abs().max().item() for a in (x, y))
            pair = [(x, x_max), (y, y_max)]
            left, right = ((a * (top / m)).round_().to(torch.int8) for a, m in pair)
            return torch._int_mm(left, right) * ((x_max / top) * (y_max / top))

        x, y = torch_tensors(d, "x y")
        return call

    def reference(d):
        x_max, y_max = quantiser.max_abs(d.x), quantiser.max_abs(d.y)
        x, y = (quantiser.quantize(a, codes, m) for a, m in [(d.x[SAMPLE], x_max), (d.y, y_max)])
        sums = x.astype(np.int64) @ y
        return (sums * ((float(x_max) / top) * (float(y_max) / top))).astype(np.float32)

    return product(
        f"matmul, {side}³, {codes}",
        (side, side),
        (side, side),
        ours=lambda ops, d: ops.matmul(d.x, d.y, quantize=codes),
        peers={"NumPy": numpy, "PyTorch": pytorch}
        | ({"PyTorch, _int_mm": pytorch_integers} if codes == "int8" else {}),
        reference=reference,
        tolerance=0,
    )


def layer(side, transposed, rows=1):
    """Floats times int8 weights, against the same layer in float32."""
    axis = 0 if transposed else 1

    def data(scale):
        weight = gaussian(side, side, seed=1)
        max_abs = np.abs(weight).max(axis=1 - axis)
        codes = np.rint(weight * np.expand_dims(127 / max_abs, 1 - axis)).astype(np.int8)
        return {"x": gaussian(rows, side), "weight": weight, "codes": codes, "max_abs": max_abs}

    def pytorch(d):
        x, weight = torch_tensors(d, "x weight")
        return lambda: x @ (weight.T if transposed else weight)

    def reference(d):
        codes = d.codes[SAMPLE].T if transposed else d.codes[:, SAMPLE]
        return d.x[0].astype(float) @ codes * d.max_abs[SAMPLE] / 127

    def ours(ops, d):
        weights = Quantized(d.codes, d.max_abs, channel_axis=axis)
        return ops.matmul(d.x, weights, transpose_y=transposed)

    return Workload(
        name=f"matmul, {rows} × {side} by int8 weights of {side}²{', transposed' * transposed}",
        section="Matrix products",
        data=data,
        stored=("codes", "max_abs"),
        ours=ours,
        peers={"PyTorch": pytorch},
        target=2,
        reference=reference,
        sample=lambda result, d: result[0, SAMPLE],
        error=normwise,
        tolerance=1e-5,
        reads=side * side,
    )


WORKLOADS = [
    transpose("4096²", (4096, 4096), (1, 0), target=4, grows=True, chart=True),
    transpose("4001 × 4099", (4001, 4099), (1, 0)),
    transpose("64 × 224² × 3 to channels first", (64, 224, 224, 3), (0, 3, 1, 2)),
    layer(8192, transposed=False),
    layer(8192, transposed=True),
    matmul("2048³", (2048, 2048), (2048, 2048)),
    matmul("64 of 128³", (64, 128, 128), (64, 128, 128)),
    matmul("500k of 4³", (500_000, 4, 4), (500_000, 4, 4)),
    quantized("int8", 1024),
    quantized("int16", 1024),
]
