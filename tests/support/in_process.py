"""The client's typed methods on one plan in this process, with no engine or gRPC in between."""

import itertools
import math
import threading
import tracemalloc
from contextlib import contextmanager

import numpy as np

from tensorwire.arguments import Number
from tensorwire.call import Arguments, Call, Input
from tensorwire.errors import TensorwireError
from tensorwire.methods.ops import Ops
from tensorwire.signatures import call_of
from tensorwire_server.core.cancellation import Cancellation
from tensorwire_server.core.context import Context
from tensorwire_server.core.gate import Gate
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import HostPart, Part
from tensorwire_server.engine.engine import Engine
from tensorwire_server.ops import registry


class Planned:
    """A plan with the values of one call. A `Part` that has attachments counts as stored."""

    def __init__(self, op, fields):
        self.values = []
        self.plan = registry.plan(op, self._with_operands(fields))

    def _with_operands(self, value):
        if isinstance(value, dict):
            return {name: self._with_operands(item) for name, item in value.items()}
        weak = isinstance(value, Number)
        if isinstance(value, np.ndarray):
            value = HostPart(np.require(value, value.dtype.newbyteorder("="), "CAWE"))
        if not isinstance(value, Part):
            return value
        slot, stored = len(self.values), value.attachments and "stored"
        self.values.append(value)
        return Operand(value.shape, value.dtype, slot, value.location, stored, weak)

    def context(self, backend, workspace=None, **options):
        workspace = workspace or most(self.plan, backend)
        ctx = Context(backend, workspace.threads, self.values.copy(), **options)
        ctx.tile_divisor = workspace.tile_divisor
        return ctx

    def run(self, backend, **options):
        with running(self.context(backend, **options)) as ctx:
            return self.plan.run(ctx)


def call_engine(backend, op, fields):
    """The outputs of one call, with its fields as any client may send them."""
    engine = Engine(backend)
    try:
        return engine.run(Call.of(op, fields))[0]
    finally:
        engine.close()


def most(plan, backend):
    return next(plan.workspaces(backend))


def least(plan, backend):
    return [*plan.workspaces(backend)][-1]


@contextmanager
def running(ctx):
    """What the engine puts around a plan's ``run``."""
    try:
        with ctx.backend.running(), np.errstate(all="ignore"):
            yield ctx
    finally:
        ctx.release_attachments()


def gate_asking(cancelled):
    """A gate whose call counts as cancelled once ``cancelled()``, asked at each check, is true."""

    class Asking(Gate):
        def pass_through(self):
            self.cancellation.deadline = -math.inf if cancelled() else math.inf
            super().pass_through()

    return Asking(Cancellation())


def gate_cancelled_after(checks):
    counter = itertools.count()
    return gate_asking(lambda: next(counter) >= checks)


def checked_fields(op, fields):
    """A method's fields as its call has them, with each input in its place."""

    def fill(value):
        if isinstance(value, Arguments):
            return {name: fill(item) for name, item in value}
        return call.inputs[value.number] if isinstance(value, Input) else value

    call = call_of(op, fields)
    return fill(call.steps[0].arguments)


class InProcess(Ops):
    """Also holds every call to what its plan promised about the outputs."""

    def __init__(self, backend):
        self.backend = backend

    def _perform(self, op, fields, answer, timeout, progress=None):
        fields = checked_fields(op, fields)
        try:
            planned = self._plan(op, fields)
            outputs = self._run(op, planned)
        except TensorwireError as error:
            raise type(error)(f"{op}: {error}", error.reason) from None
        assert outputs.keys() == planned.plan.outputs.keys()
        for name, array in outputs.items():
            spec = planned.plan.outputs[name]
            assert (array.dtype, array.ndim) == (spec.dtype, spec.ndim), name
            assert array.flags.c_contiguous, name
            assert array.nbytes <= spec.nbytes + self.reserved, name
        return answer(**outputs)

    def _plan(self, op, fields):
        return Planned(op, fields)

    def _workspace(self, plan):
        return most(plan, self.backend)

    def _run(self, op, planned):
        claims, ctx = [], planned.context(self.backend, self._workspace(planned.plan))
        ctx.reserve = ctx.reserve_scratch = claims.append
        borrowed = ctx.borrowed
        ctx.borrowed = lambda nbytes: (claims.append(nbytes), borrowed(nbytes))[1]
        try:
            with running(ctx):
                outputs = planned.plan.run(ctx)
                return dict(
                    zip(outputs, self.backend.all_to_host([*outputs.values()]), strict=True)
                )
        finally:
            self.reserved = sum(claims)
            del ctx.borrowed  # It is in a cycle with the context.


class Traced(InProcess):
    """Also holds a CPU back end to its workspace. ``scratch`` is the last call's peak."""

    # Python's own objects and NumPy's small buffers, which no plan counts.
    SLACK = 1 << 20

    def _run(self, op, planned):
        super()._run(op, planned)  # Compiling is not scratch.
        tracemalloc.start()
        try:
            outputs = super()._run(op, planned)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        self.scratch = peak - sum(array.nbytes for array in outputs.values())
        allowed = planned.plan.output_bytes + self._workspace(planned.plan).nbytes + self.reserved
        assert peak <= allowed + self.SLACK, f"{op} took {peak} bytes, and planned {allowed}"
        return outputs


BUILDER = "tensorwire-builder"


def wait_for_every_builder():
    for thread in threading.enumerate():
        if thread.name == BUILDER:
            thread.join()
