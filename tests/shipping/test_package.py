"""The distribution, installed as a user would: into an empty environment, far from the checkout."""

import functools
import shutil
import sys
import zipfile
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pytest

import tensorwire
from tests.shipping.commands import ROOT, run
from tests.support import manual

MAIN_JOB = """
import importlib.metadata, sys, tensorwire

assert tensorwire.__file__.startswith(sys.prefix)
with tensorwire.local() as client:
    client.put("points", [[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]])
    distances, indices = client.knn([6.0, 8.0], "points", k=2)
    info = client.info()
print(info.backend, indices.tolist(), distances.tolist())
print(info.version, importlib.metadata.version("tensorwire"))
"""


def test_the_client_loads_no_back_end_and_no_server():
    program = "import sys; from tensorwire import *; print(*sys.modules)"
    loaded = {name.split(".")[0] for name in run(sys.executable, "-c", program).split()}
    assert {"tensorwire", "grpc"} <= loaded
    assert not loaded & {"numba", "llvmlite", "cupy", "torch", "dask", "tensorwire_server"}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The wheel is built from the sdist. The git URL gives the last commit."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    git = f"git+file://localhost{ROOT}"  # Before version 24, pip wants a host here.
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": git}


@pytest.fixture(scope="module")
def installed(sources, tmp_path_factory):
    """Gives the ``bin`` folder of a new environment that has one requirement installed."""
    parent = tmp_path_factory.mktemp("environments")

    @functools.cache
    def install(source, extra):
        folder = parent / f"{source}{extra}".replace("[", "-").rstrip("]")
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        pip = (sys.executable, "-m", "pip", "--python", folder / "bin/python")
        run(*pip, "install", "--no-compile", f"tensorwire{extra} @ {sources[source]}", cwd=parent)
        return folder / "bin"

    yield install
    shutil.rmtree(parent)


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_packages_and_no_other(sources):
    folders = ("client/tensorwire", "protos/tensorwire", "server/tensorwire_server")
    files = run("git", "ls-files", "--cached", "--others", "--exclude-standard", *folders, cwd=ROOT)
    with zipfile.ZipFile(url2pathname(urlsplit(sources["wheel"]).path)) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == {path.split("/", 1)[1] for path in files.splitlines()}
    assert {".cu", ".cuh", ".proto", ".pyi", ".typed"} <= {Path(name).suffix for name in packed}


@pytest.mark.slow
@pytest.mark.parametrize(("extra", "backend"), [("", "numpy"), ("[cpu]", "numba")])
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_install_runs_the_main_job(installed, source, extra, backend, tmp_path):
    programs, version = installed(source, extra), tensorwire.__version__
    output = run(programs / "python", "-c", MAIN_JOB, cwd=tmp_path)
    assert output == f"{backend} [2, 1] [0.0, 5.0]\n{version} {version}\n"
    for command in ("tensorwire", "tensorwire-server", "tensorwire-store"):
        assert run(programs / command, "--version", cwd=tmp_path).split()[-1] == version


@pytest.mark.slow
@pytest.mark.parametrize(("source", "extra"), [("wheel", ""), ("git", "[cpu]")])
def test_an_install_runs_the_examples_of_the_readme(installed, source, extra, tmp_path):
    output = run(installed(source, extra) / "python", "-I", manual.__file__, cwd=tmp_path)
    assert output == f"{len(manual.readme_examples())} blocks ran\n"
    assert (tmp_path / "clean.parquet").exists()


@pytest.mark.slow
def test_a_users_program_has_precise_types(installed, tmp_path):
    python = installed("wheel", "") / "python"
    program = shutil.copy(Path(__file__).with_name("typed_program.py"), tmp_path)
    mypy = (sys.executable, "-m", "mypy", "--strict", "--config-file=")
    run(*mypy, "--python-executable", python, program, cwd=tmp_path)
    assert run(python, program, cwd=tmp_path) == "[2, 1] [3, 2]\n"
