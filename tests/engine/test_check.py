"""``tensorwire-server --check``."""

import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from tensorwire_server.core.backend import Backend
from tensorwire_server.engine import selection
from tensorwire_server.engine.engine import Engine
from tensorwire_server.main import main
from tensorwire_server.ops import registry, sized_calls


def checked(monkeypatch, spoil):
    spoilt, run = Backend("numpy", 2), Engine.run

    def spoiling(engine, call):
        (outputs,) = run(engine, call)
        return [{n: spoil(a) for n, a in outputs.items()} if engine.backend is spoilt else outputs]

    monkeypatch.setattr(Engine, "run", spoiling)
    monkeypatch.setattr(sized_calls, "calls", lambda on_gpu: [])
    monkeypatch.setattr("tensorwire_server.logs.configure", lambda *arguments: None)
    monkeypatch.setattr(selection, "select", lambda name, threads: spoilt)
    done = CliRunner().invoke(main, ["--check"])
    return done.exit_code, dict(line.split(": ", 1) for line in done.stdout.splitlines()[1:])


def test_a_line_for_each_op(monkeypatch):
    status, lines = checked(monkeypatch, lambda array: array)
    assert (status, lines.keys()) == (0, registry.planners().keys())
    assert all(line.startswith("ok in ") for line in lines.values())


@pytest.mark.parametrize(
    ("spoil", "op", "problem"),
    [
        (lambda a: a + 1 if a.dtype == np.int64 else a, "knn", "element 0 of indices is"),
        (lambda a: a * 1.0001 if a.dtype == np.float32 else a, "cdist", "for x=float32 (32, 24)"),
        (lambda a: a * np.nan if a.dtype == np.float64 else a, "cross", "is nan, not"),
        (lambda a: a.reshape(-1), "transpose", "(18200,), not uint8 (140, 130)"),
        (lambda a: 1 / 0, "matmul", "ZeroDivisionError"),
    ],
)
def test_any_difference_fails(monkeypatch, spoil, op, problem):
    examples = [example for example in registry.examples() if example[0] == op]
    monkeypatch.setattr(registry, "examples", lambda: examples)
    planners = {op: registry.planners()[op]}
    monkeypatch.setattr(registry, "planners", lambda: planners)
    status, lines = checked(monkeypatch, spoil)
    assert status == 1
    assert lines[op].startswith("FAILED")
    assert problem in lines[op]


@pytest.mark.slow
def test_numba_passes():
    command = [sys.executable, "-m", "tensorwire_server", "--check", "--backend=numba"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    assert done.stdout.count(": ok in ") == len(registry.planners())
