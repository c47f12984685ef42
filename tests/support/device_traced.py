"""Holds calls on the emulator to their plans' device memory."""

import tracemalloc

import numpy as np

from tests.support.in_process import InProcess, most


class DeviceTraced(InProcess):
    """The emulator's arrays are NumPy's, so tracemalloc sees them. ``scratch`` is the last peak."""

    # Python's own objects, and the guard bytes around arrays.
    SLACK = 96 << 10

    def _run(self, op, planned):
        outputs = super()._run(op, planned)  # Compiling is not scratch.
        usual = np.setbufsize(256)  # A device has nothing like the buffers in which NumPy converts.
        tracemalloc.start()
        try:
            planned.run(self.backend)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            np.setbufsize(usual)
        operands = sum(part.nbytes for part in planned.values)
        self.scratch = peak - operands - planned.plan.output_bytes - self.reserved
        allowed = most(planned.plan, self.backend).nbytes
        assert self.scratch <= allowed + self.SLACK, f"{op} took {self.scratch}, not {allowed}"
        return outputs
