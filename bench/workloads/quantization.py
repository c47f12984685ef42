"""The quantiser. Peers do the plain arithmetic, without its rules for NaN and subnormal numbers."""

import numpy as np

from bench.data import gaussian
from bench.tensors import torch_tensors
from bench.workload import Workload, absolute
from tests.ops.quantization import reference

SECTION = "Memory-bound ops"
WIDTH = 4096
TOP = np.float32(32767)
SAMPLE = slice(None, None, 97)


def numpy_max_abs(x, over):
    return np.maximum(x.max(over, keepdims=True), -x.min(over, keepdims=True))


def numpy_quantize(x, over):
    scaled = x * (TOP / numpy_max_abs(x, over))
    return (np.rint(scaled, out=scaled).astype(np.int16),)


def torch_max_abs(x, over):
    low, high = x.aminmax(dim=over, keepdim=True)
    return high.maximum(-low)


def torch_quantize(x, over):
    return ((x * (float(TOP) / torch_max_abs(x, over))).round_().short(),)


def peers(numpy_call, torch_call, name, *arguments):
    def pytorch(d):
        (x,) = torch_tensors(d, name)
        return lambda: torch_call(x, *arguments)

    return {"NumPy": lambda d: lambda: numpy_call(getattr(d, name), *arguments), "PyTorch": pytorch}


def row(name, target=1, **fields):
    return Workload(
        name=name, section=SECTION, target=target, error=absolute, tolerance=0, **fields
    )


def values(rows):
    return lambda scale: {"x": gaussian(rows * scale, WIDTH)}


def max_abs(label, rows):
    return row(
        f"max_abs, {label}",
        data=values(rows),
        ours=lambda ops, d: ops.max_abs(d.x),
        peers=peers(numpy_max_abs, torch_max_abs, "x", None),
        reference=lambda d: np.abs(d.x).max().reshape(1),
        sample=lambda result, d: result.reshape(1),
        reads=4 * rows * WIDTH,
    )


def quantize(label, rows, axis=None, **options):
    def codes(d):
        limits = numpy_max_abs(d.x, over).ravel()
        return reference.quantize(
            d.x[SAMPLE], "int16", limits[SAMPLE] if axis == 0 else limits, axis
        )

    over = None if axis is None else 1 - axis
    return row(
        f"quantize, {label}",
        data=values(rows),
        ours=lambda ops, d: ops.quantize(d.x, channel_axis=axis),
        peers=peers(numpy_quantize, torch_quantize, "x", over),
        reference=codes,
        sample=lambda result, d: result[0][SAMPLE],
        reads=2 * 4 * rows * WIDTH,  # Once for max_abs, and once for the codes.
        writes=2 * rows * WIDTH,
        **options,
    )


def dequantize(label, rows):
    limit = np.array(3, np.float32)

    def data(scale):
        codes = np.random.default_rng(0).integers(-32767, 32768, (rows * scale, WIDTH), np.int16)
        return {"codes": codes}

    return row(
        f"dequantize, {label}",
        data=data,
        ours=lambda ops, d: ops.dequantize(d.codes, limit),
        peers=peers(np.multiply, lambda x, step: x * float(step), "codes", limit / TOP),
        reference=lambda d: reference.dequantize(d.codes[SAMPLE], limit),
        sample=lambda result, d: result[SAMPLE],
        reads=2 * rows * WIDTH,
        writes=4 * rows * WIDTH,
    )


WORKLOADS = [
    max_abs("16M", 4096),
    quantize("16M", 4096, target=4, grows=True, chart=True),
    quantize("4096², by row", 4096, axis=0),
    quantize("4096², by column", 4096, axis=1),
    dequantize("16M", 4096),
]
