"""The GPU rows. Inputs are drawn on the device, and references are PyTorch's ops in float64."""

import functools
import math

import torch
from torch.nn import functional

import tensorwire.torch
from bench.gpu import searches
from bench.gpu.row import CHECKED, HOST_SECONDS, MILLION, Row, exact_distances, normwise
from tensorwire import SimpleCode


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


def torch_cdist():
    shapes = {"x": (2048, 128), "y": (2048, 128), "grad": (2048, 2048)}

    def both_passes(forward, d):
        x, y = d.x.detach().requires_grad_(), d.y.detach().requires_grad_()
        return torch.autograd.grad(forward(x, y, p=1), (x, y), d.grad)

    return Row(
        name="tensorwire.torch.cdist p = 1, forward and backward, 2048² × 128",
        data=lambda draw: {name: draw.normal(*shape) for name, shape in shapes.items()},
        ours=lambda client, d: both_passes(functools.partial(tensorwire.torch.cdist, client), d),
        embedded=True,
        peers={"PyTorch": (lambda d: lambda: both_passes(torch.cdist, d), 5)},
        error=dx_error(lambda x, y: exact_distances(x, y, 1)),
        tolerance=1e-5,
    )


def small_cross():
    return Row(
        name="cross, 200 × 3, embedded",
        data=lambda draw: {"x": draw.normal(200, 3), "y": draw.normal(200, 3)},
        ours=lambda client, d: client.cross(d.x, d.y),
        embedded=True,
        peers={"PyTorch": (lambda d: lambda: torch.linalg.cross(d.x, d.y), None)},
        error=lambda d, z: normwise(z, torch.linalg.cross(d.x.double(), d.y.double())),
        tolerance=1e-6,
        host_seconds=HOST_SECONDS,
    )


ROWS = [
    *searches.ROWS,
    small_cross(),
    *row_by_row("cos_sim", "1M × 384", MILLION, MILLION[:1], torch.cosine_similarity, 2, 4),
    *row_by_row("cross", "64M × 3", (64 * 10**6, 3), (64 * 10**6, 3), torch.linalg.cross, 3, 5),
    *quantization(),
    *matrices(),
    *map(cdist, (0, 1, 1.7, 2, 3, math.inf)),
    *map(cdist_grad, (1, 2)),
    torch_cdist(),
    hsigmoid(),
]
