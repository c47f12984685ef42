import os
import shlex
from types import SimpleNamespace

import pytest

import tensorwire
from tensorwire.cli import app, upsert


@pytest.fixture(autouse=True)
def scratch_folder(monkeypatch, tmp_path):
    """Each test works in an empty folder, with no setting from outside and nothing to compile."""
    for name in list(os.environ):
        if name.startswith("TENSORWIRE_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TENSORWIRE_BACKEND", "numpy")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def files(tmp_path):
    """Lists the test's folder, hidden files too."""
    return lambda: sorted(path.name for path in tmp_path.iterdir())


@pytest.fixture(scope="session")
def numpy_server():
    with tensorwire.local(backend="numpy") as client:
        yield client


@pytest.fixture
def served(numpy_server, monkeypatch):
    """Points the commands at a running server with an empty store, and gives its client."""
    monkeypatch.setenv("TENSORWIRE_SERVER", numpy_server.address)
    yield numpy_server
    for tensor in numpy_server.list_tensors():
        numpy_server.delete(tensor)
    for info in numpy_server.list_collections():
        numpy_server.delete_collection(info.name)


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process. ``cli.ok`` gives its output, ``cli.error`` its error."""

    def call(line):
        status = app.run(line.split() if isinstance(line, str) else line)
        return status, *capsys.readouterr()

    def ok(line):
        status, out, err = call(line)
        assert (status, err) == (0, ""), err
        return out

    def error(line):
        status, out, err = call(line)
        assert status in (1, 2)
        assert out == ""
        assert err.startswith("tensorwire: error: ")
        assert err.count("\n") == 1
        return err.removeprefix("tensorwire: error: ").strip()

    return SimpleNamespace(call=call, ok=ok, error=error)


@pytest.fixture
def docs(served, monkeypatch):
    monkeypatch.setattr(upsert, "BATCH_BYTES", 1)  # A batch for each row.
    return served.create_collection("docs", 2)


@pytest.fixture
def run(cli, docs):
    return lambda line: cli.ok(["collection", *shlex.split(line)])


@pytest.fixture
def refusal(cli, docs):
    return lambda line: cli.error(["collection", *shlex.split(line)])
