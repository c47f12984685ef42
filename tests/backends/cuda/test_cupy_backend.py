"""`CupyBackend`'s transfers, streams and errors: on lazy mock streams, and on a GPU."""

import importlib.util
import logging
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from tensorwire.errors import ResourceExhaustedError
from tensorwire_server.core.backend import BackendBrokenError
from tensorwire_server.core.budget import Budget
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.ops import cuda_kernels, direct
from tensorwire_server.ops.hsigmoid.tree import TabledTree
from tensorwire_server.store.attachments import Attachments
from tests.backends.cuda import lazy_cupy
from tests.backends.cuda.backends import cuda_backend
from tests.backends.cuda.test_emulator import COPY

STAGE = 1000


@pytest.fixture
def lazy(monkeypatch):
    """The back end on a private copy of its module, with small buffers."""
    for name, module in lazy_cupy.modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    spec = importlib.util.find_spec("tensorwire_server.backends.cuda.cupy_backend")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.STAGE_BYTES, module.COPY_PIECE_BYTES, module.UNSTAGED_BYTES = STAGE, 300, 100
    with mock.patch.dict(os.environ, CUPY_TF32="1"):
        yield module.CupyBackend(threads=2)


@pytest.fixture(params=["lazy", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    return cuda_backend("gpu") if request.param == "gpu" else request.getfixturevalue("lazy")


def queue(backend, function, *arguments):
    backend.launch(COPY[()], (1, 1, 1), (1, 1, 1), (function, *arguments))


@pytest.mark.parametrize("shape", [(), (0, 3), (100,), (101,), (STAGE,), (3, STAGE + 1)])
def test_round_trip(backend, rng, shape):
    sent = rng.integers(0, 256, shape, np.uint8)
    with backend.running():
        received = backend.to_host(backend.to_device(sent))
    np.testing.assert_array_equal(received, sent, strict=True)


@pytest.mark.gpu
def test_concurrent_round_trips_of_many_buffers():
    backend = cuda_backend("gpu")

    def round_trip(seed):
        sent = np.random.default_rng(seed).random(5_000_001)
        with backend.running():
            return np.array_equal(backend.to_host(backend.to_device(sent) * 2), sent * 2)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(round_trip, range(16)))


def test_a_tile_has_arrived_for_the_work_queued_after_it(lazy, rng):
    host, seen = rng.random((9, 100)), []
    with lazy.running():
        device = lazy.xp.empty(host.shape, host.dtype)
        queue(lazy, device.fill, 0)  # The memory's last owner is not done with it.
        for tile in lazy.upload(host, device, [slice(0, 4), slice(4, 9)]):
            queue(lazy, lambda rows: seen.append(rows.copy()), device[tile])
        assert not seen, "the upload waited for the work"
    np.testing.assert_array_equal(np.concatenate(seen), host)


def test_little_is_left_queued(lazy, caplog):
    done = []
    with caplog.at_level(logging.INFO), lazy.running():
        for number in range(100):
            queue(lazy, done.append, number)
            assert number - len(done) < 16
        lazy.synchronize()
        assert len(done) == 100
    assert len([line for line in caplog.messages if "compiling the kernel copy" in line]) == 1


def test_concurrent_calls_have_streams_of_their_own_and_later_calls_reuse_them(lazy):
    def stream_of_a_call():
        with lazy.running():
            return lazy.xp.cuda.get_current_stream()

    with ThreadPoolExecutor(1) as pool, lazy.running():
        first, second = stream_of_a_call(), pool.submit(stream_of_a_call).result()
    assert first is not second
    assert stream_of_a_call() is first


def stored(array):
    operand = Operand.of(array)
    operand.stored, operand.part.attachments = "name", Attachments(Budget(1 << 20))
    return operand


def test_a_deleted_tensor_outlives_the_work_that_reads_it(lazy):
    """Its memory goes back on the stream that took it, which does not wait for this call's."""
    operand, alive = stored(np.arange(9)), []
    with direct.running(ctx := Context(lazy, 1)):
        memory = weakref.ref(operand.load(ctx).base)
        queue(lazy, lambda: alive.append(memory() is not None))
        operand.part.attachments.close()
    assert alive == [True]
    assert memory() is None


def test_what_other_calls_can_see_has_arrived(lazy):
    """Their streams do not wait for this call's."""
    paths = {"path_table": stored(np.array([[0], [0]])), "path_code": stored(np.array([[1], [0]]))}
    with direct.running(ctx := Context(lazy, 1)):
        assert TabledTree(paths, 1).load(ctx).children.tolist() == [1, 0]


def test_cupy_is_given_ascii(lazy):
    """It writes the source to a file, in the locale's encoding."""
    for variant in cuda_kernels.variants():
        lazy.compile(variant)
    assert all(call.kwargs["code"].isascii() for call in lazy.xp.RawModule.call_args_list)


def test_warming_compiles_every_kernel(lazy, monkeypatch):
    from tensorwire_server.engine import selection

    monkeypatch.setattr(selection.registry, "examples", list)
    selection.warm(lazy, lambda: False)
    compiled = [call.kwargs["name_expressions"][0] for call in lazy.xp.RawModule.call_args_list]
    assert compiled == [variant.expression for variant in cuda_kernels.variants()]
    assert "screen_codes" in compiled


def test_tf32_is_off(backend):
    assert os.environ["CUPY_TF32"] == "0"


def run_and_raise(backend, error, *work):
    with backend.running():
        queue(backend, *work)
        raise error


@pytest.mark.parametrize(
    ("error", "reported"),
    [
        (MemoryError("allocating 9 bytes"), ResourceExhaustedError),
        (lazy_cupy.CUDARuntimeError("cudaErrorMemoryAllocation: no"), ResourceExhaustedError),
        (RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), ResourceExhaustedError),
        (lazy_cupy.CUDARuntimeError("cudaErrorInvalidValue: no"), lazy_cupy.CUDARuntimeError),
    ],
)
def test_a_failed_call_leaves_nothing_in_flight(lazy, error, reported):
    done = []
    with pytest.raises(reported, match=str(error)):
        run_and_raise(lazy, error, done.append, 1)
    assert done == [1]


def test_a_sticky_error_breaks_the_back_end(lazy):
    fault = mock.Mock(side_effect=lazy_cupy.CUDARuntimeError("cudaErrorIllegalAddress"))
    with pytest.raises(BackendBrokenError, match="cudaErrorIllegalAddress"):
        run_and_raise(lazy, ValueError("whatever it caused"), fault)


@pytest.mark.gpu
def test_running_out_of_device_memory():
    backend = cuda_backend("gpu")
    with pytest.raises(ResourceExhaustedError), backend.running():
        backend.xp.empty(4 * backend.device_memory, np.uint8)
    assert backend.to_host(backend.to_device(np.arange(3))).tolist() == [0, 1, 2]
