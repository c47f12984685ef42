"""How one call's time and memory are read."""

import ctypes
import re
import sys
import time
from pathlib import Path

import psutil


class HostMeter:
    def seconds(self, call):
        start = time.perf_counter()
        result = call()  # Held, so that freeing it is not timed.
        elapsed = time.perf_counter() - start
        del result
        return elapsed

    def peak(self, call):
        """How far resident memory rises during the call: its outputs and its scratch."""
        if sys.platform != "linux":
            return None
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):  # Or the call would reuse pages from the last one.
            libc.malloc_trim(0)
        _reset_peak("self")
        before = _status("self", "VmRSS")
        call()
        return _status("self", "VmHWM") - before

    def once(self, call):
        """The result, the seconds and the `peak` of one call."""
        made = []

        def timed():
            start = time.perf_counter()
            made.extend([call(), time.perf_counter() - start])

        if (peak := self.peak(timed)) is None and not made:
            timed()
        return *made, peak


class ServerMeter(HostMeter):
    def peak(self, call):
        """All that the server holds at the call's peak, stored tensors and Python included."""
        if sys.platform != "linux":
            return None
        servers = [child.pid for child in psutil.Process().children()]
        for pid in servers:
            _reset_peak(pid)
        call()
        return max((_status(pid, "VmHWM") for pid in servers), default=None)


def _reset_peak(pid):
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def _status(pid, field):
    return 1024 * int(
        re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]
    )
