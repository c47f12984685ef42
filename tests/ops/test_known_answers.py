"""Answers recorded from Paddle's kernels, Paddle 3.3.1 and PyTorch 2.13."""

import json
from pathlib import Path

import numpy as np
import pytest

from tensorwire import CustomCode, SimpleCode

FILES = sorted((Path(__file__).parents[1] / "known_answers").glob("*.jsonl"))
CASES = [json.loads(line) for file in FILES for line in file.read_text().splitlines()]
# What Paddle does unasked. Its cross product takes the first axis of length 3.
PADDLE_DEFAULTS = {
    "quantize": {"strict": False},
    **{op: {"min_squared_norm": 1e-8} for op in ("cos_sim", "cos_sim_grad")},
    **{op: {"axis": 0} for op in ("cross", "cross_grad")},
}


def argument(name, value):
    if name == "code":
        fields = {field: argument(field, item) for field, item in value.items()}
        return SimpleCode(**fields) if "labels" in fields else CustomCode(**fields)
    if isinstance(value, dict):
        # Non-finite values are text, and float("-nan") keeps its sign bit.
        values = [float(item) if isinstance(item, str) else item for item in value["values"]]
        return np.array(values, value["dtype"]).reshape(value["shape"])
    return float(value) if name == "p" else value


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['op']}: {case['name']}")
def test_known_answer(ops, case):
    given = {name: argument(name, value) for name, value in case["args"].items()}
    stated = {name: value for name, value in given.items() if value is not None}
    result = getattr(ops, case["op"])(**given | PADDLE_DEFAULTS.get(case["op"], {}) | stated)
    for field, recorded in case["expect"].items():
        actual = result if field == "result" else getattr(result, field)
        expected = argument(field, recorded)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), field
        np.testing.assert_allclose(actual, expected, rtol=case["rtol"], atol=case["rtol"])
