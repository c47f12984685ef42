"""`CupyBackend`'s transfers, streams and errors: on lazy mock streams, and on a GPU."""

import importlib.util
import itertools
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
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.ops import cuda_kernels
from tensorwire_server.ops.hsigmoid.tree import TabledTree
from tests.backends.cuda import lazy_cupy
from tests.backends.cuda.backends import cuda_backend
from tests.backends.cuda.test_emulator import COPY
from tests.support.in_process import running
from tests.support.stored import stored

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
    """As a kernel that calls ``function``."""
    backend.xp.cuda.get_current_stream().queue.append(lambda: function(*arguments))
    backend.launch(COPY[()], (1, 1, 1), (1, 1, 1), (None, None, 0, 0))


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


def test_an_upload_has_arrived_for_the_work_queued_after_it(lazy, rng, monkeypatch):
    host, seen = rng.random(STAGE // 4), []
    with lazy.running():
        device = lazy.xp.empty(host.shape, host.dtype)
        queue(lazy, device.fill, 0)  # The memory's last owner is not done with it.
        monkeypatch.setattr(lazy.xp, "empty", lambda shape, dtype: device)
        queue(lazy, lambda rows: seen.append(rows.copy()), lazy.to_device(host))
        assert not seen, "the upload waited for the work"
    np.testing.assert_array_equal(seen[0], host)


def test_small_outputs_come_down_after_one_wait(lazy, rng, monkeypatch):
    sent = [rng.random(3), np.zeros((0, 2), np.int8), rng.integers(0, 9, (2, 5), np.int16)]
    waits, run_until = [], lazy_cupy.Stream.run_until
    with lazy.running():
        on_device = [lazy.to_device(array) for array in sent]
        monkeypatch.setattr(
            lazy_cupy.Stream, "run_until", lambda *call: waits.append(run_until(*call))
        )
        np.testing.assert_equal(lazy.all_to_host(on_device), sent)
        assert len(waits) == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("batches", [(1, 1), (3, 3), (1, 3), (3, 1)])
@pytest.mark.parametrize("shape", [(5, 7, 4), (1, 7, 4), (5, 1, 4), (5, 7, 1)])
def test_products_of_views(cuda_ops, rng, dtype, batches, shape):
    backend, (rows, depth, columns) = cuda_ops.backend, shape
    x, y = (rng.integers(-9, 9, (count, 9, 9)).astype(dtype) for count in batches)

    def views(x, y, flips):
        x, y = (a.swapaxes(1, 2) if flip else a for a, flip in zip((x, y), flips, strict=True))
        return x[:, 1 : 1 + rows, :depth], y[:, :depth, 2 : 2 + columns]

    for flips in itertools.product([False, True], repeat=2):
        expected = np.ones((max(batches), 9, 9), dtype)
        with backend.running():
            out, operands = backend.to_device(expected), map(backend.to_device, (x, y))
            backend.multiply(*views(*operands, flips), out[:, :rows, :columns], add=True)
            expected[:, :rows, :columns] += np.matmul(*views(x, y, flips))
            np.testing.assert_array_equal(backend.to_host(out), expected)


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


def test_a_deleted_tensor_outlives_the_work_that_reads_it(lazy):
    """Its memory goes back on the stream that took it, which does not wait for this call's."""
    part, alive = stored(np.arange(9)), []
    with running(ctx := Context(lazy, 1)):
        memory = weakref.ref(part.load(ctx).base)
        queue(lazy, lambda: alive.append(memory() is not None))
        part.attachments.close()
    assert alive == [True]
    assert memory() is None


def test_what_other_calls_can_see_has_arrived(lazy):
    """Their streams do not wait for this call's."""
    values = [stored(np.array([[0], [0]])), stored(np.array([[1], [0]]))]
    paths = {
        name: Operand((2, 1), values[slot].dtype, slot, stored=name)
        for slot, name in enumerate(("path_table", "path_code"))
    }
    with running(ctx := Context(lazy, 1, values)):
        assert TabledTree(paths, 1).load(ctx).children.tolist() == [1, 0]


def test_cupy_is_given_ascii(lazy):
    """It writes the source to a file, in the locale's encoding."""
    for variant in cuda_kernels.variants():
        lazy.compile(variant)
    assert all(call.kwargs["code"].isascii() for call in lazy.xp.RawModule.call_args_list)


def test_warming_compiles_every_kernel(lazy, monkeypatch):
    from tensorwire_server.engine import selection

    monkeypatch.setattr(selection.registry, "examples", list)
    monkeypatch.setattr(selection.sized_calls, "calls", list)
    monkeypatch.setattr(selection, "_warm_conversions", lambda backend: None)
    selection.warm(lazy, lambda: False)
    compiled = [call.kwargs["name_expressions"][0] for call in lazy.xp.RawModule.call_args_list]
    assert compiled == [variant.expression for variant in cuda_kernels.variants()]
    assert "screen_codes<64>" in compiled


def test_tf32_and_cub_are_off_only_while_a_call_computes(backend):
    core, cuda = backend.xp._core, backend.xp.cuda

    def settings():
        accelerators = core.get_reduction_accelerators(), core.get_routine_accelerators()
        return core.get_compute_type(np.float32), *map(list, accelerators), cuda.get_allocator()

    kinds, usual = core._routines_linalg, core.get_compute_type(np.float32)
    core.set_compute_type(np.float32, kinds.COMPUTE_TYPE_TF32)
    try:
        before = settings()
        with backend.running():
            assert settings() == (kinds.COMPUTE_TYPE_DEFAULT, [], [], backend._allocator())
        assert settings() == before
    finally:
        core.set_compute_type(np.float32, usual)


def test_it_leaves_the_environment_and_the_allocator_as_they_were(lazy):
    assert os.environ["CUPY_TF32"] == "1"
    lazy.xp.cuda.set_allocator.assert_not_called()
    lazy.close()
    thresholds = lazy.xp.cuda.runtime.memPoolSetAttribute.call_args_list
    assert [call.args[-1] for call in thresholds] == [2**64 - 1, 0]


def test_a_thread_on_another_device_gets_it_back(lazy):
    runtime = lazy.xp.cuda.runtime
    runtime.getDevice.return_value = 3
    with lazy.running():
        runtime.setDevice.assert_called_with(0)
    runtime.setDevice.assert_called_with(3)


def test_only_small_arrays_are_pooled_and_only_so_many(lazy):
    cuda, pool = lazy.xp.cuda, lazy.xp.cuda.MemoryPool.return_value
    with lazy.running():
        assert cuda.get_allocator()(1 << 20) is pool.malloc.return_value
        assert cuda.get_allocator()((1 << 20) + 1) is cuda.malloc_async.return_value
    pool.total_bytes.return_value = 65 << 20
    with lazy.running():
        assert cuda.get_allocator() is cuda.malloc_async
    pool.free_all_blocks.assert_called_once()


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
