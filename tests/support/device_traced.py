"""Holds calls on the emulator to their plans' device memory."""

import tracemalloc

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.ops import direct
from tests.support.in_process import InProcess


class DeviceTraced(InProcess):
    """The emulator's arrays are NumPy's, so tracemalloc sees them. ``scratch`` is the last peak."""

    # Python's own objects, and the guard bytes around arrays.
    SLACK = 96 << 10

    def _plan(self, op, fields):
        arrays = [getattr(value, "value", None) for value in fields.values()]
        self._operand_bytes = sum(getattr(array, "nbytes", 0) for array in arrays)
        return super()._plan(op, fields)

    def _run(self, op, plan):
        outputs = super()._run(op, plan)  # Compiling is not scratch.
        usual = np.setbufsize(256)  # A device has nothing like the buffers in which NumPy converts.
        tracemalloc.start()
        try:
            with direct.running(ctx := Context(self.backend, 1)):
                plan.run(ctx)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            np.setbufsize(usual)
        self.scratch = peak - self._operand_bytes - plan.output_bytes - self.reserved
        allowed = plan.scratch_on(self.backend)
        assert self.scratch <= allowed + self.SLACK, f"{op} took {self.scratch}, not {allowed}"
        return outputs
