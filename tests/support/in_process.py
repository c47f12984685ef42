"""The client's typed methods on a back end in this process, with no gRPC in between."""

import tracemalloc

from tensorwire.arguments import resolve
from tensorwire.errors import TensorwireError
from tensorwire.methods.sync_ops import SyncOps
from tensorwire_server.core.context import Context
from tensorwire_server.ops import direct, registry


class InProcess(SyncOps):
    """Also holds every call to what its plan promised about the outputs."""

    def __init__(self, backend):
        self.backend = backend

    def _compute(self, op, timeout, /, **fields):
        plan = self._plan(op, fields)
        outputs = self._run(op, plan)
        assert outputs.keys() == plan.outputs.keys()
        for name, array in outputs.items():
            spec = plan.outputs[name]
            assert (array.dtype, array.ndim) == (spec.dtype, spec.ndim), name
            assert array.flags.c_contiguous, name
            assert array.nbytes <= spec.nbytes + self.reserved, name
        return outputs

    def _plan(self, op, fields):
        fields = direct.with_operands(resolve(op, fields))
        try:
            return registry.plan(op, fields)
        except TensorwireError as error:
            raise type(error)(f"{op}: {error}", error.reason) from None

    def _run(self, op, plan):
        claims = []
        ctx = Context(self.backend, plan.threads_on(self.backend), reserve=claims.append)
        try:
            with direct.running(ctx):
                return direct.to_host(self.backend, plan.run(ctx))
        except TensorwireError as error:
            raise type(error)(f"{op}: {error}", error.reason) from None
        finally:
            self.reserved = sum(claims)


class Traced(InProcess):
    """Also holds a CPU back end to its plan's scratch. ``scratch`` is the last call's peak."""

    # Python's own objects and NumPy's small buffers, which no plan counts.
    SLACK = 1 << 20

    def _run(self, op, plan):
        super()._run(op, plan)  # Compiling is not scratch.
        tracemalloc.start()
        try:
            outputs = super()._run(op, plan)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        self.scratch = peak - sum(array.nbytes for array in outputs.values())
        allowed = plan.output_bytes + plan.scratch_on(self.backend) + self.reserved
        assert peak <= allowed + self.SLACK, f"{op} took {peak} bytes, and planned {allowed}"
        return outputs
