"""The kernel cache after a crash, on a full disk, and shared by two processes."""

import errno
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tensorwire_server.backends.cpu import jit
from tests.support.servers import clean_environment


def double(x):
    return x + x


@pytest.fixture
def restart(tmp_path, monkeypatch):
    """Calls the kernel as a new process would. Gives its result, and whether it was cached."""
    monkeypatch.setattr(jit, "_cache_folder", lambda: tmp_path)

    def call(x):
        kernel = jit.jit(double)
        return kernel(x), bool(kernel.stats.cache_hits)

    return call


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "a hole": lambda data: data[:1000] + bytes(500) + data[1500:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_replaced(restart, tmp_path, damage):
    assert [restart(2), restart(2)] == [(4, False), (4, True)]
    for file in files(tmp_path):
        file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert [restart(2), restart(2)] == [(4, False), (4, True)]


def test_the_kernel_of_another_signature_is_never_run(restart, tmp_path):
    restart(2), restart(0.25)
    first, second = files(tmp_path)
    second.write_bytes(first.read_bytes())
    assert [restart(2)[0], restart(0.25)[0]] == [4, 0.5]
    assert [restart(2), restart(0.25)] == [(4, True), (0.5, True)]


def test_a_full_disk_fails_no_call_and_leaves_no_file(restart, tmp_path, monkeypatch):
    def write_bytes(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    assert restart(2) == (4, False)
    assert files(tmp_path) == []


SOURCE = """
def helper(x, step={default}):
    return x * {literal} + FACTOR + step + TABLE[1]
helper, FACTOR, TABLE = inline(helper), {constant}, np.array([0, {entry}])
def beside():
    return {unrelated}
def kernel(x):
    return helper(x)
"""


@pytest.mark.parametrize("edited", ["default", "literal", "constant", "entry", "unrelated"])
def test_a_kernel_compiles_again_after_just_the_edits_that_reach_it(tmp_path, monkeypatch, edited):
    def run(**edit):
        numbers = {"default": 1, "literal": 1, "constant": 1, "entry": 1, "unrelated": 1} | edit
        exec(SOURCE.format(**numbers), module := {"inline": jit.inline, "np": np, "__name__": "m"})
        kernel = jit.jit(module["kernel"])
        return kernel(1), bool(kernel.stats.cache_hits)

    monkeypatch.setattr(jit, "_cache_folder", lambda: tmp_path)
    monkeypatch.setitem(sys.modules, "m", sys.modules[__name__])
    assert [run(), run()] == [(4, False), (4, True)]
    assert run(**{edited: 2}) == ((4, True) if edited == "unrelated" else (5, False))


def test_the_same_source_in_another_folder_finds_its_kernels(tmp_path):
    program = (
        "from tensorwire_server.backends.cpu.jit import jit\n"
        "double = jit(lambda x: x + x)\n"
        "print(double(2), len(double.stats.cache_hits))\n"
    )
    variables, printed = clean_environment(NUMBA_CACHE_DIR=str(tmp_path / "kernels")), []
    for name in ("one", "other"):
        (tmp_path / name).mkdir()
        (script := tmp_path / name / "program.py").write_text(program)
        printed.append(subprocess.check_output([sys.executable, script], env=variables, text=True))
    assert printed == ["4 0\n", "4 1\n"]


# Stops before it first renames a file into the cache, until its standard input is closed.
PAUSING = """
import sys
from tensorwire_server.backends.cpu.jit import jit

@jit
def double(x):
    return x + x

def pause(event, arguments):
    if event == "os.rename" and "kernels" in str(arguments[1]) and not sys.stdin.closed:
        print("saving", flush=True)
        sys.stdin.read()
        sys.stdin.close()

sys.addaudithook(pause)
print(*(double(eval(x)) for x in sys.argv[1:]), sum(double.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_two_processes_fill_a_cold_cache_at_the_same_moment(tmp_path):
    (script := tmp_path / "program.py").write_text(PAUSING)

    def start(*values):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        variables = clean_environment(NUMBA_CACHE_DIR=str(tmp_path / "kernels"))
        return subprocess.Popen([sys.executable, script, *values], env=variables, **pipes)

    with start("2") as first, start("0.25") as second:
        assert [first.stdout.readline(), second.stdout.readline()] == ["saving\n"] * 2
        assert [first.communicate()[0], second.communicate()[0]] == ["4 0\n", "0.5 0\n"]
    assert start("2", "0.25").communicate()[0] == "4 0.5 2\n"
