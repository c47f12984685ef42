"""What a GPU row is, and what the rows share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

# The rows of a result that are checked, where all would take too long.
CHECKED = 8
# The host's target in a short call.
HOST_SECONDS = 1e-4
MILLION = (10**6, 384)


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
    # Whether ``ours`` takes an embedded client and PyTorch's own tensors.
    embedded: bool = False
    # Another row's name, a label for it, and our target as a ratio to our time there.
    beside: tuple[str, str, float] | None = None
    # The target for the time of a call that is not in kernels.
    host_seconds: float | None = None


class Draw:
    """Seeded inputs. A trial of the harness sets ``most`` to cut every long axis."""

    def __init__(self, device, most=math.inf):
        self._most = most
        self._options = {"device": device, "generator": torch.Generator(device).manual_seed(0)}

    def normal(self, *shape):
        return torch.randn([min(n, self._most) for n in shape], **self._options)

    def with_head(self, *shape):
        """Normal rows whose spread falls off along some axes. A third of those have 93% of it."""
        rows = self.normal(*shape)
        features, device = rows.shape[-1], rows.device
        spreads = torch.exp(-4 * torch.arange(features, device=device) / features)
        axes = torch.randn(features, features, generator=torch.Generator().manual_seed(0))
        return rows * spreads @ torch.linalg.qr(axes).Q.to(device)

    def integers(self, below, *shape):
        return torch.randint(below, [min(n, self._most) for n in shape], **self._options)


def normwise(got, expected):
    return float((got - expected).abs().max() / expected.abs().max())


def exact_distances(x, y, p=2):
    return torch.cdist(x.double(), y.double(), p, compute_mode="donot_use_mm_for_euclid_dist")
