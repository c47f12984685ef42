"""An embedded engine is a guest in its process."""

import ast
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

import tensorwire
from tensorwire_server import ops
from tests.support.servers import clean_environment
from tests.support.service import PATIENCE, ROOT


@pytest.mark.parametrize(
    ("program", "printed"),
    [
        *((program, "done ") for program in ("manners", "interrupts", "own_handlers", "forks")),
        ("outlives_the_main_thread", "done 400.0 "),
    ],
)
def test_in_a_process_of_its_own(program, printed, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.client.guests", program, tmp_path],
        env=clean_environment(TENSORWIRE_BACKEND="numpy"),
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert (done.stderr, done.stdout, done.returncode) == ("", printed, 0)


def test_blas_has_one_thread_from_the_first_product_to_the_last_and_at_no_other_time(monkeypatch):
    controller = ThreadpoolController().select(user_api="blas")
    (numpys,) = [each for each in controller.lib_controllers if "numpy" in each.filepath]
    inside, go_on, seen = threading.Event(), threading.Event(), []

    def watched(function):
        def watching(*arguments, **options):
            if threading.current_thread() is not threading.main_thread():
                inside.set()
                go_on.wait(PATIENCE)
            seen.append(numpys.get_num_threads())
            return function(*arguments, **options)

        return watching

    x = np.ones((3, 3))
    with controller.limit(limits=2), tensorwire.embedded(backend="numpy") as client:
        monkeypatch.setattr(np, "matmul", watched(np.matmul))
        monkeypatch.setattr(np, "einsum", watched(np.einsum))
        client.cos_sim(x, x)
        assert set(seen) == {2}
        seen.clear()
        (other := threading.Thread(target=client.matmul, args=(x, x))).start()
        assert inside.wait(PATIENCE)
        client.matmul(x, x)
        go_on.set()
        other.join()
        assert (seen, numpys.get_num_threads()) == ([1, 1], 2)


def test_ops_reach_blas_only_through_its_guard():
    def is_product(node):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "np":
            return node.attr in ("matmul", "dot", "inner", "tensordot", "vecdot", "linalg")
        return isinstance(getattr(node, "op", None), ast.MatMult)

    unguarded = [
        f"{path.name}:{node.lineno}"
        for path in Path(ops.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if is_product(node)
    ]
    assert unguarded == []


def test_a_handler_of_ctrl_c_that_was_set_from_c_stays():
    """faulthandler sets one behind the back of `signal`, as Polars does."""
    program = """
import faulthandler, signal, sys, tensorwire
faulthandler.register(signal.SIGINT, sys.stdout)
with tensorwire.embedded(backend="numpy") as client:
    client.max_abs([1.0])
signal.raise_signal(signal.SIGINT)
"""
    assert "most recent call" in subprocess.check_output([sys.executable, "-c", program], text=True)
