"""An override that is missing, unnamed or takes other parameters is an error, not a fallback."""

import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tensorwire_server.core.backend import Backend
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel, overrides


def default(ctx, x, *, scale=1):
    return "default"


def test_each_back_end_runs_its_own_version():
    routine = kernel(numba=__name__)(default)
    overrides(routine)(lambda ctx, x, *, scale=1: "override")
    ran = [routine(Context(Backend(name, 1), 1), 0) for name in ("numpy", "numba")]
    assert ran == ["default", "override"]


SLOW_MODULE = """
from shared import overrides, registered, resume, routine

overrides(routine)(lambda ctx, x, *, scale=1: helper())
registered.set()
resume.wait()
helper = lambda: "override"
"""


def test_an_override_does_not_run_while_its_module_is_loading(tmp_path, monkeypatch):
    shared = types.SimpleNamespace(overrides=overrides, routine=kernel(numba="slow")(default))
    shared.registered, shared.resume = threading.Event(), threading.Event()
    (tmp_path / "slow.py").write_text(SLOW_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "shared", shared)
    ctx = Context(Backend("numba", 1), 1)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(shared.routine, ctx, 0)
        assert shared.registered.wait(30)
        second = pool.submit(shared.routine, ctx, 0)
        wait([second], timeout=0.1)
        shared.resume.set()
    del sys.modules["slow"]
    assert [first.result(), second.result()] == ["override", "override"]


def test_a_missing_override_is_an_error():
    with pytest.raises(LookupError, match=r"has no override of .*default"):
        kernel(numba="math")(default).version("numba")


def test_an_override_in_a_module_that_is_not_named_is_an_error():
    with pytest.raises(LookupError, match="does not name"):
        overrides(kernel(numba="math")(default))(default)


@pytest.mark.parametrize(
    "override", [lambda ctx, x: 0, lambda ctx, y, *, scale=1: 0, lambda ctx, x, *, scale=2: 0]
)
def test_other_parameters_are_an_error(override):
    with pytest.raises(TypeError, match="must take the parameters"):
        overrides(kernel(numba=__name__)(default))(override)
