"""`combine` and `cast`."""

import itertools
import re

import numpy as np
import pytest

from tensorwire import InvalidArgumentError, casting
from tensorwire.arguments import WIRE_TYPES

HOWS = ("add", "subtract", "multiply", "divide", "minimum", "maximum")
TOP = 2**63 - 1


@pytest.mark.parametrize("how", HOWS)
def test_shapes_broadcast(ops, rng, how):
    for shapes in [((), ()), ((5,), ()), ((4, 1, 3), (2, 1)), ((0, 3), (1, 3)), ((9, 1), (4000,))]:
        x, y = (np.array(rng.standard_normal(shape), np.float32) for shape in shapes)
        expected = getattr(np, how)(x.astype(np.float64), y.astype(np.float64)).astype(np.float32)
        np.testing.assert_array_equal(ops.combine(x, y, how), expected, strict=True)


@pytest.mark.parametrize(
    ("x", "y", "sum_type", "quotient_type", "minimum_type"),
    [
        ("float16", "float16", "float32", "float32", "float16"),
        ("float16", "int8", "float32", "float32", "float32"),
        ("float32", "float64", "float64", "float64", "float64"),
        ("float32", "int32", "float64", "float64", "float64"),
        ("uint8", "uint8", "int64", "float32", "uint8"),
        ("uint8", "int8", "int64", "float32", "int16"),
        ("uint64", "int8", "int64", "float64", "int64"),
        ("bool", "bool", "int64", "float32", "bool"),
        ("float32", 0.1, "float32", "float32", "float32"),
        ("float32", 3, "float32", "float32", "float32"),
        ("float16", 0.5, "float32", "float32", "float16"),
        ("int8", 3, "int64", "float32", "int8"),
        ("int8", 0.5, "float32", "float32", "float32"),
        ("int64", 0.5, "float64", "float64", "float64"),
        ("bool", 3, "int64", "float32", "int64"),
        ("float32", np.float64(3), "float64", "float64", "float64"),
        (2, 3, "int64", "float64", "int64"),
        (2, 0.5, "float64", "float64", "float64"),
    ],
)
def test_result_types(ops, x, y, sum_type, quotient_type, minimum_type):
    x, y = (np.array([1, 100]).astype(v) if isinstance(v, str) else v for v in (x, y))
    types = [sum_type] * 3 + [quotient_type] + [minimum_type] * 2
    for (how, dtype), (a, b) in itertools.product(zip(HOWS, types, strict=True), [(x, y), (y, x)]):
        expected = getattr(np, how)(np.array(a, dtype), np.array(b, dtype))
        np.testing.assert_array_equal(ops.combine(a, b, how), expected, strict=True)


def test_nan_wins_and_division_by_zero_is_a_result(ops):
    x, y = np.float32([np.nan, 1, 0, -1]), np.float32([1, np.nan, 0, 0])
    np.testing.assert_array_equal(ops.combine(x, y, "maximum"), [np.nan, np.nan, 0, 0])
    np.testing.assert_array_equal(ops.combine(x, y, "minimum"), [np.nan, np.nan, 0, -1])
    np.testing.assert_array_equal(ops.combine([1, 0], 0, "divide"), [np.inf, np.nan])


@pytest.mark.parametrize(
    ("how", "x", "fits", "overflows"),
    [("add", TOP - 1, 1, 2), ("subtract", -TOP, 1, 2), ("multiply", 2**32, -(2**31), 2**31),
     ("multiply", -TOP - 1, 1, -1), ("multiply", TOP, -1, TOP)],
)  # fmt: skip
def test_integers_are_exact_to_the_edge(ops, how, x, fits, overflows):
    assert ops.combine([x], [fits], how).tolist() == [getattr(np, how)(x, fits, dtype=object)]
    with pytest.raises(InvalidArgumentError, match="of integers must fit int64, got about"):
        ops.combine([0, x], [0, overflows], how)


@pytest.mark.parametrize(
    ("x", "y", "how", "message"),
    [
        ([1, 2], [1, 2, 3], "add", "the shapes of x and y must broadcast, got (2,) and (3,)"),
        (np.uint8([1]), -1, "maximum", "combine: y must fit uint8, got -1"),
        (1e300, np.float32([1]), "add", "combine: x must fit float32, got 1e+300"),
        (np.uint64([2**63]), 1, "subtract", f"x must fit int64, got {2**63}"),
    ],
)
def test_refusals(ops, x, y, how, message):
    with pytest.raises(InvalidArgumentError, match=re.escape(message)):
        ops.combine(x, y, how)


def test_words_are_checked_by_the_client(client):
    with pytest.raises(InvalidArgumentError, match="how must be one of add, subtract, multiply"):
        client.combine(1, 2, "power")
    with pytest.raises(
        InvalidArgumentError, match=r"dtype must be one of bool, .* got 'complex64'"
    ):
        client.cast([1], np.complex64)
    assert client.cast([1], float).dtype == np.float64


def edges(dtype):
    """The values of ``dtype`` nearest to where any type ends."""
    powers = [sign * 2**bits for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1)]
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.unique(np.array([*powers, 0, 0.5, 65519, 1e39, np.inf, np.nan]).astype(dtype))
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array(sorted({v for p in powers for v in (p - 1, p) if low <= v <= high}), dtype)


@pytest.mark.parametrize(
    "ops", ["numba", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
def test_cast_follows_the_rule_of_the_store(ops):
    for source, target in itertools.product(map(np.dtype, WIRE_TYPES), repeat=2):
        for value in edges(source):
            x = np.array([0, value], source)
            try:
                expected = casting.cast("x", x, target)
            except InvalidArgumentError as error:
                with pytest.raises(InvalidArgumentError, match=re.escape(f"cast: {error}")):
                    ops.cast(x, target)
            else:
                np.testing.assert_array_equal(ops.cast(x, target), expected, strict=True)


def test_cast_in_many_tiles(ops, rng):
    x = rng.integers(-100, 100, (300, 300)).astype(np.float32)
    np.testing.assert_array_equal(ops.cast(x, "int8"), x.astype(np.int8), strict=True)
    x[-1, -1] = 0.5
    with pytest.raises(InvalidArgumentError, match=r"x must fit int8, got 0\.5"):
        ops.cast(x, "int8")


@pytest.mark.parametrize(("source", "target"), [*itertools.permutations(["f2", "f4", "f8"], 2)])
def test_floats_round_once_and_overflow_at_the_right_place(ops, rng, source, target):
    ties = 1 + 2.0**-11 + np.array([0, 2.0**-40, -(2.0**-40)])
    x = np.concatenate([rng.standard_normal(30), ties, [np.inf, np.nan, 1e-7]]).astype(source)
    np.testing.assert_array_equal(ops.cast(x, target), x.astype(target), strict=True)
    if source > target:
        largest = np.finfo(target).max
        x[0] = float(largest) + float(largest - np.nextafter(largest, largest.dtype.type(0))) / 2
        with pytest.raises(InvalidArgumentError, match="x must fit"):
            ops.cast(x, target)
        x[:1] = np.nextafter(x[:1], np.zeros(1, source))
        assert ops.cast(x, target)[0] == largest
