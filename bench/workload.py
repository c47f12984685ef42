"""How a benchmark row is declared. A module under ``workloads/`` lists its rows in ``WORKLOADS``::

    def torch_cdist(d):
        import torch  # Imported here, so that a missing peer is only named as missing.

        x, y = torch.from_numpy(d.x), torch.from_numpy(d.y)
        return lambda: torch.cdist(x, y, p=1)

    WORKLOADS = [
        Workload(
            name="cdist p = 1, 2048² × 128",
            section="Distances",
            data=lambda scale: {
                "x": gaussian(2048 * scale, 128), "y": gaussian(2048, 128, seed=1)
            },
            ours=lambda ops, d: ops.cdist(d.x, d.y, p=1),
            peers={"PyTorch": torch_cdist},
            target=2,
            reference=lambda d: abs(d.x[:8, None].astype(float) - d.y).sum(-1),
            sample=lambda result, d: result[:8],
            tolerance=1e-5,
            flops=2 * 2048 * 2048 * 128,
        )
    ]

Each contender runs in a process of its own, forked once the data is built. So ``data`` and
``reference`` use NumPy alone, and the module imports no peer at its top.
"""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorwire_server.backends.cpu import machine

# What every contender gets. OpenMP and BLAS are set to it; pass it to a peer that has to be told.
THREADS = machine.cpu_count()

Data = SimpleNamespace
# A peer of this name is our own call on an idle server.
ALONE = "alone"

ONE_CALL_EMBEDDED, ONE_CALL_SERVED = "One call, embedded", "One call, served"
# The order of a run and of the page, by how a section's heading starts. Others come after these.
SECTIONS = (
    *(ONE_CALL_EMBEDDED, ONE_CALL_SERVED, "Distances", "Matrix", "What the wire adds"),
    *(
        "Memory-bound",
        "Search",
        "All pairs",
        "Hierarchical",
        "Training",
        "Small ops",
        "Collections",
        "Ranking",
    ),
    *("The wire", "The data folder", "Latency", "Beyond memory", "Shards"),
)


def absolute(got, expected):
    """The largest difference. With a tolerance of 0 this asks for equal values."""
    return np.max(np.abs(got - expected))


def relative(got, expected):
    """The largest difference as a share of its own expected value. A 0 has to be exact."""
    wrong = got != expected
    return np.max(np.abs(got - expected)[wrong] / np.abs(expected[wrong]), initial=0.0)


def normwise(got, expected):
    """The largest difference as a share of the largest expected value, for sums that cancel."""
    return absolute(got, expected) / np.max(np.abs(expected))


class Timed(NamedTuple):
    """What a peer's set-up gives. It may also give the call alone, or a plain tuple."""

    # The call to time. Where a library has several ways to do the job, a mapping from their names
    # to their calls: each is tried, and the fastest runs the race.
    call: Callable[[], Any] | Mapping[str, Callable[[], Any]]
    # Untimed work that makes the result look like ours.
    convert: Callable[[Any], Any] = lambda result: result
    # Shown beside its time.
    note: str = ""
    # For work that is too long to repeat: the time that it took. ``call`` then only checks it.
    seconds: float | None = None
    # And its peak memory.
    peak: int | None = None


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One row. ``d`` is what ``data`` gave, with its keys as attributes."""

    # Unique. `--against` pairs rows by it.
    name: str
    # The heading of the row's table.
    section: str
    # The inputs, as host arrays. ``scale`` is 1, or 10 for ten times the work if ``grows``.
    data: Callable[[int], Mapping[str, Any]]

    # The timed call, ``ours(ops, d)``, on the client's typed methods.
    ours: Callable[[Any, Data], Any]
    # What ``ops`` is: the client that `tensorwire.embedded` gives, for a row that faces libraries;
    # that of a `tensorwire.local` server; or None, where ``prepare`` starts its own servers.
    on: Literal["embedded", "server", "own"] = "embedded"
    # Keys of ``data`` to store first. ``ours`` then finds the stored tensors in ``d``.
    stored: tuple[str, ...] = ()
    # Any other untimed set-up, ``prepare(ops, d)``. It may add attributes to ``d``, and may
    # yield once to clean up afterwards.
    prepare: Callable[[Any, Data], Any] = lambda ops, d: None
    # Runs untimed before each of our calls.
    before: Callable[[Any, Data], Any] = lambda ops, d: None
    # How many of our calls it takes to reach a steady state. They are not timed, and after each
    # but the last, whatever it started in the background is left to finish.
    warm_ups: int = 1
    # For calls that take many seconds. Ours is timed once, after ``prepare`` has warmed it up, and
    # the contenders are set up one at a time, so that a peer can time itself then.
    once: bool = False

    # By library name. ``peer(d)`` imports, sets up, and returns a `Timed`. A peer that has to
    # clean up yields it instead.
    peers: Mapping[str, Callable[[Data], Any]] = field(default_factory=dict)
    # Whether they are other ways to call Tensorwire, so that the row is neither won nor lost.
    peers_are_ours: bool = False
    # How many times as fast as the fastest peer, or as the one named ``against``, we mean to be.
    target: float | None = None
    against: str | None = None
    # Targets of other kinds: at most so many seconds, and at least this share of the floor.
    target_seconds: float | None = None
    target_share: float | None = None
    # At most this many times the seconds of the peer `ALONE`, plus these seconds.
    target_slowdown: tuple[float, float] | None = None
    # At most so many Python calls and kernel launches in one call. They vary with no machine.
    target_counts: tuple[int, int] | None = None
    # The name of a smaller row, and at most so many times its seconds and its peak memory.
    target_growth: tuple[str, float, float] | None = None
    # What works against us in this row on any machine. The page gives it if the row is lost.
    handicap: str = ""

    # Float64 or exact values for a sample of the result: an array, or a tuple of arrays.
    reference: Callable[[Data], Any]
    # ``sample(result, d)`` picks the same entries from anyone's result. By then every tensor is a
    # NumPy array, and a peer's tuple is a plain one, so index it by position.
    sample: Callable[[Any, Data], Any] = lambda result, d: result
    # Applied to each array, in float64. If ours is off by more than ``tolerance`` the row fails.
    error: Callable[[np.ndarray, np.ndarray], float] = relative
    tolerance: float

    # The least that a plain implementation must do, in bytes and operations. This sets the floor.
    reads: int = 0
    writes: int = 0
    flops: int = 0

    # Also time ``ours`` on ``data(10)``.
    grows: bool = False
    # Show the row in the README's chart, which has room for about 20.
    chart: bool = False

    def __post_init__(self):
        if self.against is not None and self.against not in self.peers:
            raise ValueError(f"{self.name}: against={self.against!r} is not one of the peers")


def discover():
    """Every workload by its name, in the order of a run, with the module that declares it."""
    package = importlib.import_module("bench.workloads")
    found = {}
    for module in pkgutil.iter_modules(package.__path__):
        for workload in importlib.import_module(f"{package.__name__}.{module.name}").WORKLOADS:
            if workload.name in found:
                raise ValueError(f"two workloads are named {workload.name!r}")
            found[workload.name] = module.name, workload
    return dict(sorted(found.items(), key=lambda item: _place(item[1][1].section)))


def _place(section):
    return [not section.startswith(start) for start in SECTIONS], section
