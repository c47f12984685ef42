"""Times one row's contenders on the same inputs, and checks what they give."""

import collections
import statistics
import time
from types import SimpleNamespace

import torch

from tensorwire.arguments import resolve
from tensorwire.methods.sync_ops import SyncOps
from tensorwire_server.core.budget import Budget
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import DevicePart, Location
from tensorwire_server.ops import direct, registry
from tensorwire_server.store.attachments import Attachments

OURS = "ours"
# Turns in rotation spread any drift of the card's clock evenly over the contenders.
ROUNDS, TURN_SECONDS = 3, 0.04


class Stored(SyncOps):
    """The typed methods on ``arrays`` as stored tensors. Results stay on the device."""

    def __init__(self, backend, arrays):
        self.backend = backend
        budget = Budget(backend.device_memory)
        self._stored = {_identity(x): Operand.of(x, Attachments(budget)) for x in arrays}

    def close(self):
        for operand in self._stored.values():
            operand.part.attachments.close()

    def chain(self, steps):
        """Runs ``steps(step)`` as a pipeline would: in one call, with its values on the device."""

        def step(op, **fields):
            plan = registry.plan(op, self._with_stored(fields))
            return [on_device(array) for array in plan.run(ctx).values()]

        def on_device(array):
            parts = [DevicePart(array, self.backend)]
            return Operand(array.shape, array.dtype, location=Location.DEVICE, parts=parts)

        with direct.running(ctx := Context(self.backend, 1)):
            return steps(step).load(ctx)

    def _compute(self, op, timeout, /, **fields):
        plan = registry.plan(op, direct.with_operands(self._with_stored(resolve(op, fields))))
        with direct.running(ctx := Context(self.backend, 1)):
            return dict(plan.run(ctx))

    def _with_stored(self, value):
        if isinstance(value, dict):
            return {name: self._with_stored(item) for name, item in value.items()}
        return self._stored.get(_identity(value), value) if hasattr(value, "ctypes") else value


def _identity(array):
    return array.ctypes.data, array.shape


def seconds(call):
    """By the host's clock, from an idle card to an idle card."""
    start = time.perf_counter()
    result = call()  # Held, so that freeing it is not timed.
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def race(calls, rounds=ROUNDS):
    """The median time of each call."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            end = time.perf_counter() + TURN_SECONDS
            times[name].append(seconds(call))
            while time.perf_counter() < end:
                times[name].append(seconds(call))
    return {name: statistics.median(taken) for name, taken in times.items()}


def kernels(call):
    """The count and the seconds of each kernel and copy in one call."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds(call)
    found = collections.defaultdict(lambda: [0, 0.0])
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            entry = found[event.name.removeprefix("void ").partition("(")[0][:60]]
            entry[0] += 1
            entry[1] += event.device_time / 1e6
    return dict(found)


def floors(draw):
    """Bytes a second of a copy, counting both ways, and float32 operations of a matrix product."""
    source, matrix = draw.normal(1 << 28), draw.normal(8192, 8192)
    target = torch.empty_like(source)
    times = race({"copy": lambda: target.copy_(source), "product": lambda: matrix @ matrix})
    return {
        "copy": 2 * source.nbytes / times["copy"],
        "flops": 2 * len(matrix) ** 3 / times["product"],
    }


def run(row, backend, draw, *, rounds=ROUNDS, profile=False):
    """The row's figures, as plain data."""
    tensors = row.data(draw)
    first_input = next(iter(tensors.values()))
    d = SimpleNamespace(**tensors)
    stored = SimpleNamespace(**{name: x.cpu().numpy() for name, x in tensors.items()})
    ops = Stored(backend, vars(stored).values())
    calls = {OURS: lambda: row.ours(ops, stored)}
    calls |= {name: prepare(d) for name, (prepare, _) in row.peers.items()}

    def error(name):
        result = calls[name]()
        outputs = result if isinstance(result, tuple | list) else [result]
        if name == OURS:
            outputs = [torch.from_numpy(backend.to_host(x)).to(first_input.device) for x in outputs]
        return row.error(d, *outputs)

    try:
        return {
            # It uploads the inputs, derives what is kept of them, and compiles.
            "first call": seconds(calls[OURS]),
            "errors": {name: error(name) for name in calls},
            "seconds": race(calls, rounds),
            "targets": {name: target for name, (_, target) in row.peers.items()},
            "bytes": row.traffic and row.traffic * first_input.nbytes,
            "kernels": kernels(calls[OURS]) if profile else {},
        }
    finally:
        ops.close()
