"""Binary inputs, and every kind of output."""

import io
import json
import shutil
import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

from tensorwire.cli.inputs import Inputs

X = np.array([[0.1, -2e-30, 3], [500012.25, 5, 6e20]], np.float32)


class Touches:
    def __reduce__(self):
        return Path("unpickled").touch, ()


def test_each_format_in_any_letter_case():
    with Path("x.NPY").open("wb") as file:
        np.save(file, np.asfortranarray(X.astype(">f4")))
    with Path("one.Npz").open("wb") as file:
        np.savez_compressed(file, X)
    np.savez("two.npz", a=-X, b=X)
    safetensors.numpy.save_file({"a": -X, "layer:0.b": X}, "two.SafeTensors")
    for argument in ("x.NPY", "one.Npz", "two.npz:b", "two.SafeTensors:layer:0.b"):
        array = Inputs().contents(argument).vectors
        assert (array.dtype.name, array.tolist()) == ("float32", X.tolist()), argument


def test_bfloat16_widens_exactly():
    header = json.dumps({"w": {"dtype": "BF16", "shape": [1, 3], "data_offsets": [0, 6]}}).encode()
    data = struct.pack("<3H", 0x3F80, 0xC049, 0x7F80)
    Path("w.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + data)
    array = Inputs().contents("w.safetensors").vectors
    assert (array.dtype, array.tolist()) == (np.float32, [[1, -3.140625, np.inf]])


def test_nothing_is_unpickled(cli):
    objects = np.array([Touches()], object)
    np.save("x.npy", objects)
    np.savez("x.npz", objects)
    objects.dump("pickle.npy")
    for name in ("x.npy", "x.npz", "pickle.npy"):
        assert cli.error(f"transpose {name}").startswith(f"{name}: it cannot be read as")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("kind", [".npy", ".npz", ".safetensors"])
def test_a_file_cut_short_anywhere_is_refused_by_name(cli, kind):
    np.save("x.npy", X)
    np.savez("x.npz", X)
    safetensors.numpy.save_file({"x": X}, "x.safetensors")
    whole = Path(f"x{kind}").read_bytes()
    for length in (0, 3, 20, len(whole) // 2, len(whole) - 1):
        Path(f"cut{kind}").write_bytes(whole[:length])
        assert cli.error(f"transpose cut{kind}").startswith(f"cut{kind}: it cannot be read as")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("transpose two.npz", "two.npz: it holds 'a', 'b'; pick one, as in two.npz:a"),
        ("transpose two.npz:c", "two.npz:c: it holds no tensor named 'c', only 'a', 'b'"),
        ("transpose gone.npy", "gone.npy: no such file"),
        ("transpose docs", "docs: no such file; a stored tensor is written @docs"),
        ("transpose .", ".: it is a folder with no Parquet file"),
        ("transpose complex.npy", "complex.npy: it must hold booleans, integers or floats"),
        ("transpose @docs", "pass --server ADDRESS or --data-dir FOLDER"),
        ("transpose two.npz:a -o out.xlsx", "out.xlsx: an output's name must end in one of .npy"),
        ("transpose two.npz:a -o no/out.npy", "no/out.npy: it cannot be written: No such file"),
        ("knn two.npz:a -o out.npy", "out.npy: a .npy file holds one tensor"),
        ("knn two.npz:a -k many", "'many' is not a valid integer. See 'tensorwire knn --help'."),
        ("transpose - --encoding hex", "'hex' is not a text encoding"),
        (["transpose", "two\nlines\x1b[2J.npy"], r"two\nlines\x1b[2J.npy: no such file"),
    ],
)
def test_bad_arguments_are_refused_before_a_server_starts(files, cli, monkeypatch, line, message):
    monkeypatch.setattr("tensorwire.embedded", None)
    np.savez("two.npz", a=X, b=X)
    np.save("complex.npy", X.astype(complex))
    assert message in cli.error(line)
    assert files() == ["complex.npy", "two.npz"]


@pytest.mark.parametrize(
    "name", ["t.npy", "t.NPZ", "t.safetensors", "t.csv", "t.tsv", "t.txt", "t.parquet"]
)
def test_each_output_reads_back_with_the_same_bits(files, cli, served, name):
    np.save("x.npy", X)
    assert cli.ok(f"transpose x.npy -o {name}") == ""
    np.testing.assert_array_equal(Inputs().contents(name).vectors.astype(np.float32), X.T)
    assert files() == [name, "x.npy"]


def test_a_pipe_in_and_out(cli, served, monkeypatch):
    table = "\ufeffa;b\n4200031,123456;2\n".encode()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(table)))
    assert cli.ok("transpose -") == "4200031.123456\n2.0\n"


def test_a_failure_keeps_the_old_output_and_success_keeps_its_mode(files, cli, served):
    np.save("x.npy", X)
    Path("x.npy").chmod(0o600)
    assert "axes" in cli.error("transpose x.npy --axes 0,0 -o x.npy")
    np.testing.assert_array_equal(np.load("x.npy"), X)
    cli.ok("transpose x.npy -o x.npy")
    np.testing.assert_array_equal(np.load("x.npy"), X.T)
    assert (files(), Path("x.npy").stat().st_mode & 0o777) == (["x.npy"], 0o600)


def test_a_result_too_large_for_the_disk_is_refused(files, cli, served, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10))
    np.save("x.npy", X)
    assert cli.error("transpose x.npy -o t.npy") == "t.npy: it needs 24 bytes, and 10 are free"
    assert files() == ["x.npy"]
