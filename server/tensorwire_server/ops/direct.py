"""Runs ops on the calling thread. The engine builds on this; self-checks use it as it is."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorwire.arguments import Fields
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array
from tensorwire_server.ops import registry
from tensorwire_server.ops.plan import Outputs, Plan


@contextmanager
def running(ctx: Context) -> Iterator[None]:
    """Surrounds a plan's ``run``. NaN and infinity are results here, not events to warn of."""
    with ctx.cleanup, ctx.backend.running(), np.errstate(all="ignore"):
        ctx.check()
        yield


def to_host(backend: Backend, outputs: Outputs) -> dict[str, Array]:
    return dict(zip(outputs, backend.all_to_host([*outputs.values()]), strict=True))


def with_operands(fields: Fields) -> dict[str, Any]:
    """``fields`` with each array, at any depth, as an `Operand`."""

    def convert(value: Any) -> Any:
        if isinstance(value, dict):
            return with_operands(value)
        return Operand.of(value) if isinstance(value, np.ndarray) else value

    return {name: convert(value) for name, value in fields.items()}


def run(
    plan: Plan, backend: Backend, claims: Sequence[Claim], cancelled: Callable[[], bool]
) -> dict[str, Array]:
    """Runs a plan, and grows ``claims`` for results whose size only the values tell."""
    ctx = Context(backend, plan.threads_on(backend), cancelled).claiming(claims)
    with running(ctx):
        return to_host(backend, plan.run(ctx))


def call(backend: Backend, op: str, fields: Fields) -> dict[str, Array]:
    """Plans and runs ``op`` on host arrays, with no memory budget."""
    return run(registry.plan(op, with_operands(fields)), backend, (), lambda: False)
