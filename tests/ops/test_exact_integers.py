"""No op changes an integer unasked: it is kept, or the call is refused."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensorwire import InvalidArgumentError, SimpleCode

ODD = 2**53 + 1
CODE, ONES = SimpleCode([0, 1], 4), np.ones((2, 2))
WEIGHT = np.ones((3, 2))

# Each takes a 2 × 2 tensor, as the operand that is named.
CALLS = {
    "cdist: x": lambda ops, t: ops.cdist(t, ONES, p=0),
    "cdist: y": lambda ops, t: ops.cdist(ONES, t),
    "cdist_grad: x": lambda ops, t: ops.cdist_grad(t, ONES, ONES),
    "cdist_grad: grad": lambda ops, t: ops.cdist_grad(ONES, ONES, t),
    "knn: corpus": lambda ops, t: ops.knn(None, t, 1, p=0),
    "knn: queries": lambda ops, t: ops.knn(t, ONES.astype(np.float32), 1),
    "knn: corpus, in a batch": lambda ops, t: ops.knn(ONES[None], t[None], 1),
    "radius_search: corpus": lambda ops, t: ops.radius_search(ONES, t, 0),
    "radius_search: queries": lambda ops, t: ops.radius_search(t, ONES, 0, max_neighbors=1),
    "cos_sim: x": lambda ops, t: ops.cos_sim(t, ONES),
    "cos_sim: y, broadcast": lambda ops, t: ops.cos_sim(ONES, t[:, None]),
    "cos_sim_grad: y": lambda ops, t: ops.cos_sim_grad(ONES, t, [1, 1]),
    "cos_sim_grad: x, broadcast": lambda ops, t: ops.cos_sim_grad(t[:, None], ONES, ONES),
    "cross: x": lambda ops, t: ops.cross(t.ravel()[1:], np.ones(3)),
    "cross_grad: y": lambda ops, t: ops.cross_grad(WEIGHT.T, t.ravel()[1:], WEIGHT.T),
    "matmul: y": lambda ops, t: ops.matmul(ONES, t),
    "reduce: x": lambda ops, t: ops.reduce(t, "mean"),
    "combine: x": lambda ops, t: ops.combine(t, 1, "divide"),
    "combine: y": lambda ops, t: ops.combine(ONES, t, "maximum"),
    "bit_code_add: tmat": lambda ops, t: ops.bit_code_add(CODE, t, np.ones(3)),
    "bit_code_add_grad: vec": lambda ops, t: ops.bit_code_add_grad(CODE, ONES, t.ravel()),
    "bit_code_sum: tmat": lambda ops, t: ops.bit_code_sum(CODE, t),
    "bit_code_sub: tmat": lambda ops, t: ops.bit_code_sub(CODE, t),
    "bit_code_mul: x": lambda ops, t: ops.bit_code_mul(CODE, ONES, WEIGHT, t),
    "bit_code_mul_grad_weight: x": lambda ops, t: ops.bit_code_mul_grad_weight(
        CODE, ONES, WEIGHT, t
    ),
    "bit_code_mul_grad_weight_sparse: x": lambda ops, t: ops.bit_code_mul_grad_weight_sparse(
        CODE, ONES, t
    ),
    "hsigmoid_loss: x": lambda ops, t: ops.hsigmoid_loss(t, CODE, WEIGHT),
    "hsigmoid_loss_grad: x": lambda ops, t: ops.hsigmoid_loss_grad(t, CODE, WEIGHT),
    "hsigmoid_topk: weight": lambda ops, t: ops.hsigmoid_topk(ONES, 3, t),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_float_op_refuses_an_integer_that_it_would_round(ops, call):
    message = f"{call.split(',')[0]} must be exact in float64, .* got {ODD};"
    with pytest.raises(InvalidArgumentError, match=message):
        CALLS[call](ops, np.array([[1, 2], [3, ODD]]))


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_only_integers_that_change_are_refused(cpu_ops, rng, dtype):
    ends = np.iinfo(dtype)
    values = [ends.min, ends.max, 0, 2**53, 2**53 + 2, 2**62, 2**63 - 1024, 2**63 - 512]
    for bits in rng.integers(50, 58, 40).tolist():
        values.append(int(rng.integers(2 ** (bits - 1), 2**bits)) << int(rng.integers(6)))
    values += [-value for value in values[3:]] if ends.min else [2**63, 2**63 + 1, 2**64 - 2048]
    for value in values:
        x = np.array([0, value, 2**60], dtype)
        if int(float(value)) == value:
            assert cpu_ops.combine(x, 1.0, "multiply")[1] == float(value)
        else:
            with pytest.raises(InvalidArgumentError, match=f"got {value};"):
                cpu_ops.combine(x, 1.0, "multiply")


def test_every_row_of_a_large_operand_is_checked(cpu_ops):
    x = np.full((50_000, 3), 2**60)
    x[-1, -1] += 1
    with pytest.raises(InvalidArgumentError, match=f"got {2**60 + 1};"):
        cpu_ops.reduce(x, "mean")


def test_a_stored_corpus_is_checked_after_each_write(client):
    client.put("hashes", np.uint64([[1], [2**63]]))
    try:
        assert client.knn([1], "hashes", 2, p=0).distances.tolist() == [0, 1]
        for write in (
            lambda rows: client.append("hashes", rows),
            lambda rows: client.set_rows("hashes", [2], rows),
        ):
            write(np.uint64([[2**63 + 1]]))
            for _ in range(2):
                with pytest.raises(InvalidArgumentError, match="corpus must be exact in float64"):
                    client.knn([1], "hashes", 2, p=0)
            client.set_rows("hashes", [2], np.uint64([[1]]))
            assert client.knn([1], "hashes", 2, p=0).indices.tolist() == [0, 2]
    finally:
        client.delete("hashes")


def test_integer_ops_keep_every_digit(ops):
    x = np.array([ODD + 2, ODD - 1, ODD])
    assert ops.topk(x, 2).values.tolist() == [ODD - 1, ODD]
    assert ops.reduce(x, "max") == ODD + 2
    assert ops.reduce(x, "sum") == 3 * ODD + 1
    assert ops.combine(x, ODD, "subtract").tolist() == [2, -1, 0]
    assert ops.combine(x.astype(np.uint64), x[::-1], "minimum").tolist() == [ODD, ODD - 1, ODD]
    assert ops.cross(x, [0, 0, 1]).tolist() == [ODD - 1, -ODD - 2, 0]


def test_cast_and_the_quantiser_round_as_asked(ops):
    assert ops.cast([ODD], "float64").tolist() == [2**53]
    assert ops.quantize([ODD]).max_abs == 2**53
    assert ops.matmul([ODD], [1], quantize="int8") == pytest.approx(2**53)


def test_a_plain_integer_is_not_rounded_to_the_float32_beside_it(ops):
    result = ops.combine(np.float32([2**24]), 2**24 + 1, "subtract")
    assert_array_equal(result, np.float32([-1]), strict=True)


@pytest.mark.parametrize(("dtype", "n"), [("i2", 30_000), ("u4", 2**32 - 2), ("u8", 2**62)])
@pytest.mark.parametrize("y_shape", [(3,), (1, 3)])
def test_the_products_of_integers_cancel_exactly_in_cross(ops, dtype, n, y_shape):
    x, y = np.array([[n + 1, n, 0], [n, n - 1, 0]], dtype)
    assert ops.cross(x, y.reshape(y_shape)).ravel().tolist() == [0, 0, -1]


def test_cross_refuses_a_uint64_past_int64(ops):
    with pytest.raises(InvalidArgumentError, match=f"x must be exact in int64, .* got {2**63};"):
        ops.cross(np.uint64([2**63, 0, 0]), np.uint64([0, 1, 0]))


@pytest.mark.parametrize("width", [3, 32])
def test_packed_bits_may_be_int8(ops, rng, width):
    x, y = (rng.integers(-128, 128, (rows, width), np.int8) for rows in (3, 40))
    expected = np.unpackbits((x[:, None] ^ y).view(np.uint8), axis=-1).sum(-1)
    assert_array_equal(ops.cdist(x, y, metric="bit_hamming"), expected)
    for found in (
        ops.knn(x, y, 5, metric="bit_hamming"),
        ops.knn(x[None], y[None], 5, metric="bit_hamming"),
    ):
        assert_array_equal(found.distances.reshape(3, 5), np.sort(expected)[:, :5])
    with pytest.raises(InvalidArgumentError, match=r"same type .* got int8 and uint8"):
        ops.cdist(x, y.view(np.uint8), metric="bit_hamming")


def test_a_count_of_bits_is_never_rounded(cpu_ops):
    x, y = np.zeros((2, 1, 2**21 + 4), np.uint8)
    y[0, : 2**21], y[0, -1] = 255, 1
    with pytest.raises(InvalidArgumentError, match="a row of x may have 2097152 bytes of uint8"):
        cpu_ops.cdist(x, y, metric="bit_hamming")
    assert cpu_ops.cdist(x.view("u4"), y.view("u4"), metric="bit_hamming").item() == 2**24 + 1
