"""``tensorwire-server --check``: every op on one back end, against the NumPy back end."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from tensorwire.arguments import Fields
from tensorwire.call import Call
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.spec import Array
from tensorwire_server.engine.engine import Engine
from tensorwire_server.ops import registry, sized_calls

# Floats may differ by this share of an output's largest value, by item size. Each back end is
# within 1e-5 of the truth in float32. Everything else must be equal.
TOLERANCES = {2: 0.0, 4: 2e-5, 8: 1e-11}


def check(backend: Backend, report: Callable[[str], object] = print) -> bool:
    """Reports a line for each op, and tells whether all agree."""
    engines = Engine(backend), Engine(Backend("numpy", backend.threads.count))
    calls: dict[str, list[Fields]] = defaultdict(list)
    sized = sized_calls.calls(on_gpu=backend.device_memory is not None)
    for op, fields in itertools.chain(registry.examples(), sized):
        calls[op].append(fields)
    report(f"checking {backend.name} ({backend.device}) against NumPy")
    agreed = True
    for op in sorted(registry.planners()):
        problems = [_problem(engines, op, fields) for fields in calls[op]]
        problem = next(filter(None, problems), None) if problems else "no call checks it"
        report(f"{op}: FAILED: {problem}" if problem else f"{op}: ok in {len(problems)} calls")
        agreed &= not problem
    return agreed


def _problem(engines: tuple[Engine, Engine], op: str, fields: Fields) -> str | None:
    try:
        found = _difference(*(engine.run(Call.of(op, fields))[0] for engine in engines))
    except Exception as error:
        found = f"{type(error).__name__}: {error}"
    return found and f"{found}, for {_described(fields)}"


def _difference(got: Mapping[str, Array], expected: Mapping[str, Array]) -> str | None:
    for name, right in expected.items():
        ours = got[name]
        if (ours.dtype, ours.shape) != (right.dtype, right.shape):
            return f"{name} is {ours.dtype} {ours.shape}, not {right.dtype} {right.shape}"
        if right.dtype.kind == "f":
            scale = float(np.abs(right[np.isfinite(right)]).max(initial=0))
            same = np.isclose(ours, right, 0, TOLERANCES[right.itemsize] * scale, equal_nan=True)
        else:
            same = ours == right
        if not same.all():
            at = int(np.argmin(same))
            return f"element {at} of {name} is {ours.flat[at]}, not {right.flat[at]}"
    return None


def _described(fields: Fields) -> str:
    def described(value: object) -> object:
        if isinstance(value, dict):
            return f"({_described(value)})"
        dtype, shape = getattr(value, "dtype", None), getattr(value, "shape", None)
        return value if shape is None else f"{dtype} {shape}"

    return ", ".join(f"{name}={described(value)}" for name, value in fields.items())
