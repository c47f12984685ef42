"""The CUDA back ends that the op tests run on."""

import functools
import os
import shutil

import pytest

from tests.backends.cuda.emulator.backend import EmulatedBackend


def cuda_backend(target):
    """``target`` is "emulated", "emulated-reversed" or "gpu"."""
    if target == "gpu":
        if isinstance(gpu := _gpu(), Exception):
            if os.environ.get("TENSORWIRE_TEST_GPU") == "1":
                raise gpu
            pytest.skip(f"no usable GPU: {gpu}")
        return gpu
    if shutil.which("g++") is None:
        pytest.skip("the emulator needs g++")
    return EmulatedBackend(reverse={"emulated": False, "emulated-reversed": True}[target])


@functools.cache
def _gpu():
    try:
        from tensorwire_server.backends.cuda.cupy_backend import CupyBackend

        class Unpooled(CupyBackend):
            """Each array is an allocation of its own, so that a sanitizer sees its ends."""

            def _allocator(self):
                return self._allocate_large

        return Unpooled(threads=2)
    except Exception as error:
        return error
