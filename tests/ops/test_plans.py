"""What plans promise a pipeline and a small budget, for ops of several families."""

import numpy as np
import pytest

from tensorwire import ClassCode, Paths, Quantized, SimpleCode, huffman_paths
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.parts import DevicePart
from tensorwire_server.ops import sorting
from tests.support.in_process import InProcess, Traced, least

RNG = np.random.default_rng(7)
X, WEIGHT = RNG.standard_normal((600, 128), np.float32), RNG.standard_normal((999, 128), np.float32)
LABELS, PATHS = RNG.integers(0, 1000, 600), huffman_paths(RNG.integers(1, 99, 1000))
CODE, TMAT = SimpleCode(LABELS, 1000), RNG.standard_normal((600, 10), np.float32)
LAYER = Quantized((WEIGHT * 20).astype(np.int8), np.ones(999, np.float32))
CALLS = {
    "take": lambda ops: ops.take(WEIGHT, LABELS.astype(np.int16) % 999),
    "topk": lambda ops: ops.topk(WEIGHT.astype(np.float16), 3, axis=0),
    "reduce": lambda ops: ops.reduce(WEIGHT.astype(np.float64), "mean", axis=0),
    "integer sum": lambda ops: ops.reduce(LABELS, "sum"),
    "combine": lambda ops: ops.combine(LABELS.astype(np.uint64)[:, None], LABELS, "multiply"),
    "cast": lambda ops: ops.cast(WEIGHT.round(), "int8"),
    "strict": lambda ops: ops.quantize(WEIGHT, channel_axis=0, strict=True),
    # Whole numbers, whose sums BLAS cannot round differently for smaller tiles.
    "layer": lambda ops: ops.matmul(X.round(), LAYER, transpose_y=True),
    "layer of codes": lambda ops: ops.matmul(X, LAYER, transpose_y=True, quantize="int8"),
    "thin layer": lambda ops: ops.matmul(X[0], LAYER, transpose_y=True),
    "quantised product": lambda ops: ops.matmul(X[:90], WEIGHT.T, quantize="int16"),
    "sparse sums": lambda ops: ops.bit_code_mul_grad_weight_sparse(CODE, TMAT, X),
    "sparse loss": lambda ops: ops.hsigmoid_loss_grad(
        X[:99], ClassCode(LABELS[:99], PATHS), WEIGHT, WEIGHT[:, 0], sparse=True
    ),
    "likeliest": lambda ops: ops.hsigmoid_topk(X[:2], Paths(*PATHS), WEIGHT, k=2),
}


def arrays(result):
    fields = vars(result).values() if hasattr(result, "loss") else result
    return [result] if isinstance(result, np.ndarray) else list(fields)


def assert_same_bits(result, expected):
    for got, wanted in zip(arrays(result), arrays(expected), strict=True):
        assert (got.shape, got.tobytes()) == (wanted.shape, wanted.tobytes())


class Squeezed(Traced):
    """Runs each call with the least scratch that its plan offers."""

    SLACK = 256 << 10

    def _workspace(self, plan):
        self.plan = plan
        return least(plan, self.backend)


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("name", CALLS)
def test_a_small_call_fits_a_small_budget(backend, name):
    ops = Squeezed(Backend(backend, 16))
    result = CALLS[name](ops)
    assert least(ops.plan, ops.backend).nbytes < 4 << 20
    assert_same_bits(result, CALLS[name](InProcess(ops.backend)))
    shapes = sorted(array.shape for array in arrays(result))
    exact = shapes == sorted(spec.shape for spec in ops.plan.outputs.values())
    assert exact != bool(ops.plan.bounded)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    "ops", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
def test_operands_on_the_device_stay_there(ops, monkeypatch, name):
    expected = CALLS[name](ops)

    class OnDevice(DevicePart):
        def read(self, rows=None):
            raise AssertionError("an earlier step's result was downloaded")

    def from_an_earlier_step(array):
        return OnDevice(ops.backend.to_device(array), ops.backend)

    monkeypatch.setattr("tests.support.in_process.HostPart", from_an_earlier_step)
    assert_same_bits(CALLS[name](ops), expected)


@pytest.mark.parametrize("name", ["sparse sums", "sparse loss", "likeliest"])
def test_long_sorts_change_no_bit(cpu_ops, monkeypatch, name):
    expected = CALLS[name](cpu_ops)
    monkeypatch.setattr(sorting, "TILE", 1 if name == "likeliest" else 500)
    assert_same_bits(CALLS[name](cpu_ops), expected)
