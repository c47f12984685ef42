"""Choosing a back end, warming it, and the two budgets of a GPU."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import grpc
import numpy as np
import pytest

import tensorwire
from tensorwire_server.core.operand import Operand
from tensorwire_server.engine import selection
from tensorwire_server.ops import registry
from tests.support.servers import eventually
from tests.support.service import (
    MIB,
    NOT_SERVING,
    SERVING,
    Rigged,
    Upload,
    Watched,
    health,
    plaintext,
    refused_start,
)


def without(folder, *modules):
    """Variables that hide ``modules`` from a child process."""
    for module in modules:
        (folder / f"{module}.py").write_text(f"raise ModuleNotFoundError('no {module} here')")
    return {"PYTHONPATH": str(folder)}


def serves_with(server, backend):
    with server.client() as client:
        assert client.info().backend == backend
        assert client.cos_sim([[3.0, 4.0]], [[4.0, 3.0]]).similarity == pytest.approx([0.96])
    assert f"with {backend} (" in server.log


def test_auto_falls_back_to_numba_which_compiles_aloud_and_needs_no_cache(tmp_path):
    (tmp_path / "file").touch()  # Not even root can make a folder in it.
    env = without(tmp_path, "cupy") | {"NUMBA_CACHE_DIR": str(tmp_path / "file/cache")}
    with Watched(backend="auto", env=env) as server, server.client() as client:
        (line,) = (line for line in server.lines if "does not work" in line)
        assert "cuda back end" in line
        assert "no cupy here" in line
        assert "[cuda12]" in line
        assert client.info().backend == "numba"

        def compiled():
            return server.log.count("compiling the kernel tensorwire_server.ops.geometry")

        assert not compiled()
        assert client.cross([1.0, 0, 0], [0, 1.0, 0]).tolist() == [0, 0, 1]
        eventually(compiled)
        assert server.log.count("set NUMBA_CACHE_DIR") == 1


def test_auto_passes_over_wrong_answers_and_a_missing_numba(tmp_path):
    env = without(tmp_path, "numba") | {"RIG_CUDA": "wrong"}
    with Rigged(tmp_path, backend="auto", env=env) as server:
        with server.client() as client:
            assert client.cos_sim([[3.0, 4.0]], [[4.0, 3.0]]).similarity == pytest.approx([0.96])
            info = client.info()
        assert info.backend == "numpy"
        labels = {"backend": "numpy", "device": info.device, "gpu_failure": info.gpu_failure}
        assert server.metric("backend_info", **labels) == 1
    cuda, numba = (line for line in server.lines if "does not work" in line)
    assert "cuda back end does not work (ArithmeticError: cos_sim disagrees with NumPy)" in cuda
    assert "warning" in cuda.lower()
    assert "cos_sim disagrees with NumPy" in info.gpu_failure
    assert "no numba here); it needs the extra [cpu]" in numba


@pytest.mark.parametrize(
    ("error", "device_file", "warns"),
    [
        (ModuleNotFoundError("No module named 'cupy'"), "null", False),
        (RuntimeError("cudaErrorInsufficientDriver: no driver"), "null", False),
        (RuntimeError("cudaErrorNoDevice: none"), "nvidiactl", False),
        (RuntimeError("cudaErrorInsufficientDriver: no driver"), "nvidia3", True),
        (ImportError("libcublas.so.13: cannot open"), "null", True),
    ],
)
def test_only_a_gpu_that_is_there_is_warned_of(
    monkeypatch, caplog, tmp_path, error, device_file, warns
):
    (tmp_path / device_file).touch()
    monkeypatch.setattr(selection, "DEVICE_FILES", tmp_path)
    candidates = {
        "cuda": (mock.Mock(side_effect=error), ""),
        "numpy": selection.CANDIDATES["numpy"],
    }
    monkeypatch.setattr(selection, "CANDIDATES", candidates)
    assert (str(error) in selection.select("auto", 1).gpu_failure) == warns
    assert any(record.levelname == "WARNING" for record in caplog.records) == warns


@pytest.mark.parametrize(("backend", "module"), [("cuda", "cupy"), ("numba", "numba")])
def test_a_named_back_end_that_does_not_work_is_a_start_up_error(tmp_path, backend, module):
    message = refused_start("--backend", backend, **without(tmp_path, module))
    assert f"Error: the {backend} back end does not work" in message


def test_health_turns_to_serving_only_after_warming(tmp_path):
    def status():
        with plaintext(address) as channel:
            try:
                return health(channel)
            except grpc.RpcError:
                return None

    address = f"unix:{tmp_path / 'socket'}"
    (tmp_path / "hold").touch()
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(Rigged, tmp_path, "--warm", listen=address)
        try:
            meanwhile = eventually(status, 120)
        finally:
            (tmp_path / "hold").unlink()
        with starting.result() as server:
            assert (meanwhile, status()) == (NOT_SERVING, SERVING)
            assert server.passes == len(list(registry.examples()))
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(60) == 0


@pytest.mark.slow
def test_kernels_come_from_the_cache_at_the_next_start(tmp_path):
    logs = []
    for _ in range(2):
        with Watched(backend="numba", env={"NUMBA_CACHE_DIR": str(tmp_path)}) as server:
            serves_with(server, "numba")
        logs.append("compiling the kernel" in server.log)
    assert logs == [True, False]


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    if shutil.which("g++") is None:
        pytest.skip("the emulator needs g++")
    flags = "--memory-limit=128MiB", "--device-memory-limit=48MiB"
    folder = tmp_path_factory.mktemp("gpu")
    with Rigged(folder, *flags, backend="auto", env={"RIG_CUDA": "emulated"}) as server:
        yield server
        server.settle()


def used(server):
    return [server.metric("memory_used_bytes", memory=kind) for kind in ("host", "device")]


def filling_the_device():
    """The MiB of the largest upload that fits."""

    def need(mib):
        plan = registry.plan("max_abs", {"x": Operand((mib * MIB // 4,), np.dtype(np.float32))})
        return mib * MIB + plan.output_bytes + plan.scratch + plan.gpu_scratch

    return max(mib for mib in range(48) if need(mib) <= 48 * MIB)


def test_auto_takes_a_gpu_that_works(gpu):
    serves_with(gpu, "cuda")
    with gpu.client() as client:
        assert client.info().memory_limit == (128 + 48) * MIB


def test_each_budget_refuses_in_its_own_name(gpu):
    with gpu.client() as client:
        with pytest.raises(tensorwire.ResourceExhaustedError, match=r"device memory.* 50,331,648"):
            client.max_abs(np.zeros(50 * MIB, np.uint8))
        with pytest.raises(tensorwire.ResourceExhaustedError, match=r"of memory.* 134,217,728"):
            client.put("large", np.zeros(130 * MIB, np.uint8))
        # The host could not hold this twice, but it is the device that lacks the room.
        client.put("large", np.zeros((18, MIB), np.float32))
        with pytest.raises(tensorwire.ResourceExhaustedError, match="device memory"):
            client.cos_sim("large", "large")
        client.delete("large")


def test_a_call_waits_for_the_device_and_takes_both_budgets_or_neither(gpu):
    mib = filling_the_device()
    first = Upload(gpu.compute, mib).admitted()
    held = used(gpu)
    assert 2 * held[0] <= 128 * MIB
    assert min(held) >= mib * MIB
    second = Upload(gpu.compute, mib)
    gpu.until("queued_calls", 1)
    assert used(gpu) == held
    first.call.cancel()
    second.admitted().call.cancel()
    gpu.settle()


def test_a_stored_tensor_stays_on_the_device_until_a_call_needs_the_room(gpu, rng):
    x = rng.standard_normal((16, 1 << 16), np.float32)
    with gpu.client() as client:
        client.put("x", x)
        host, device = used(gpu)
        assert (host >= x.nbytes, device) == (True, 0)
        assert client.cos_sim("x", "x").similarity == pytest.approx(1)
        gpu.until("open_calls", 0)
        assert used(gpu)[0] == host
        assert used(gpu)[1] >= x.nbytes
        Upload(gpu.compute, filling_the_device()).admitted().call.cancel()
        gpu.settle(used=host)
        client.delete("x")
