"""Times one row's contenders on the same inputs, and checks what they give."""

import collections
import functools
import statistics
import time
from dataclasses import replace
from types import SimpleNamespace

import torch

from bench.gpu.kernels import Kernels
from tensorwire.autograd import as_tensor
from tensorwire.call import Call, Output, Step, as_arguments

OURS = "ours"
# Turns in rotation spread any drift of the card's clock evenly over the contenders.
ROUNDS, TURN_SECONDS = 3, 0.04


# The outputs of the steps that `Recording.chain` can take, if they are not one "result".
_OUTPUTS = {"knn": ("distances", "indices")}


class Recording(Kernels):
    """Keeps the calls that it makes, to make them again with their results left on the device."""

    def __init__(self, backend, arrays):
        super().__init__(backend, arrays)
        self.calls = []

    def chain(self, build):
        """Runs the steps that ``build(step)`` adds as one pipeline, for the output it gives."""
        steps, inputs = [], []

        def step(op, **fields):
            steps.append(Step(op, as_arguments(self._with_stored(fields), inputs)))
            return [Output(len(steps) - 1, name) for name in _OUTPUTS.get(op, ("result",))]

        last = build(step)
        return self._run(Call("pipeline", tuple(steps), inputs, (last,)))[last.step][last.name]

    def replay(self):
        for call in self.calls:
            self.engine.run(call)

    def _run(self, call):
        self.calls.append(replace(call, wanted=()))
        return super()._run(call)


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
    on_host = {} if row.embedded else {name: x.cpu().numpy() for name, x in tensors.items()}
    stored = SimpleNamespace(**on_host)
    ops, results = Recording(backend, vars(stored).values()), []
    first = functools.partial(row.ours, *((ops.embedded(), d) if row.embedded else (ops, stored)))
    calls = {OURS: first if row.embedded else ops.replay}
    calls |= {name: prepare(d) for name, (prepare, _) in row.peers.items()}

    def error(name):
        result = results[0] if name == OURS else calls[name]()
        outputs = result if isinstance(result, tuple | list) else [result]
        if name == OURS:
            outputs = [as_tensor(x).to(first_input.device) for x in outputs]
        return row.error(d, *outputs)

    try:
        return {
            # It uploads the inputs, derives what is kept of them, and compiles.
            "first call": seconds(lambda: results.append(first())),
            "errors": {name: error(name) for name in calls},
            "seconds": race(calls, rounds),
            "targets": {name: target for name, (_, target) in row.peers.items()},
            "beside": row.beside,
            "host target": row.host_seconds,
            "bytes": row.traffic and row.traffic * first_input.nbytes,
            "kernels": kernels(calls[OURS]) if profile else {},
        }
    finally:
        ops.close()
