"""Runs the emulated kernels under AddressSanitizer and UndefinedBehaviorSanitizer.

``TENSORWIRE_TEST_SANITIZE=1 pytest ...`` does it for any tests. ASan has to be loaded before
Python starts, so tests/conftest.py calls `restart` first.
"""

import os
import subprocess
import sys

VARIABLE = "TENSORWIRE_TEST_SANITIZE"
SANITIZED = os.environ.get(VARIABLE) == "1"


def environment():
    """This process's environment, with the sanitizers on."""
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        # ASan looks for the C++ library at start, and Python would load it too late.
        for name in ("libasan.so", "libubsan.so", "libstdc++.so")
    ]
    return os.environ | {
        VARIABLE: "1",
        "LD_PRELOAD": " ".join(libraries),
        # Python never frees everything, and a fiber's stack cannot be moved to the heap.
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:abort_on_error=1",
        "UBSAN_OPTIONS": "abort_on_error=1",
    }


def restart(config):
    """Starts pytest afresh with the sanitizers loaded, if they are wanted and are not."""
    if SANITIZED and "libasan" not in os.environ.get("LD_PRELOAD", ""):
        config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        # A report goes straight to the file descriptor, and then the process ends.
        command = [sys.executable, "-m", "pytest", "--capture=sys", *config.invocation_params.args]
        os.execve(sys.executable, command, environment())
