"""The Go, Node and C++ examples, built from the protos alone and run against a real server."""

import shutil

import numpy as np
import pytest

from tests.shipping.commands import ROOT, attempt, run
from tests.support.servers import Server

pytestmark = pytest.mark.slow

TOKEN = "example-token"
CORPUS = (np.arange(20_000 * 64) ** 2 % 1_000_003 / 1_000_003).astype(np.float32).reshape(-1, 64)
DISTANCES = np.linalg.norm(CORPUS.astype(np.float64) - CORPUS[-1], axis=1)
NEAREST = np.argsort(DISTANCES)[:3]


def build_go(folder):
    """In GOPATH mode, from Debian's sources of gRPC, so that no module proxy is needed."""
    env = {"GO111MODULE": "off", "GOPATH": f"{folder.parents[1]}:/usr/share/gocode"}
    assert run("gofmt", "-l", folder) == ""
    run("go", "generate", cwd=folder, env=env)
    run("go", "build", "-o", "example", cwd=folder, env=env)
    return [folder / "example"]


def build_node(folder):
    run("npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", cwd=folder)
    return ["node", folder / "main.js"]


def build_cpp(folder):
    run("make", "CXXFLAGS=-Werror", cwd=folder)
    return [folder / "build/example"]


BUILDERS = {"go": build_go, "node": build_node, "cpp": build_cpp}


def expected_lines(language):
    yield f"similarity {24 / 25:.4f}"
    yield "stored 20000 x 64"
    for row in NEAREST:
        yield f"row {row} at {DISTANCES[row]:.4f}"
    yield "status 5, reason TENSOR_NOT_FOUND"
    if language == "node":
        yield f"transposed 64 x 20000, last column {CORPUS[-1, 0]:.4f} to {CORPUS[-1, -1]:.4f}"
        yield f"stored centre, of rows within {DISTANCES[NEAREST[-1]]:.4f}"


@pytest.mark.parametrize("language", BUILDERS)
def test_example(language, tmp_path):
    # As far below the protos as in the checkout, and where Go looks for the package.
    folder = tmp_path / "work/src/tensorwire"
    shutil.copytree(ROOT / "client/examples" / language, folder)
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    command = BUILDERS[language](folder)

    with Server(env={"TENSORWIRE_TOKEN": TOKEN}) as server, server.client(token=TOKEN) as client:
        refused = attempt(*command, server.address, env={"TENSORWIRE_TOKEN": "another"})
        assert refused.returncode == 1
        assert "the token is wrong" in refused.stderr

        output = run(*command, server.address, env={"TENSORWIRE_TOKEN": TOKEN})
        assert output.splitlines() == list(expected_lines(language))
        assert CORPUS.nbytes > 4 << 20
        np.testing.assert_array_equal(client.get("corpus"), CORPUS, strict=True)
        if language == "node":
            np.testing.assert_allclose(client.get("centre"), CORPUS[NEAREST].mean(axis=0), 1e-6)
