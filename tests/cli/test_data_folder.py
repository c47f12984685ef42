"""Commands on a private server's data folder, and what they must leave alone."""

from pathlib import Path

import numpy as np
import pytest

from tensorwire.cli import store


@pytest.mark.parametrize("command", ["list", "get a", "delete a", "transpose @a"])
def test_a_mistyped_folder_is_named_and_not_made(cli, files, command):
    assert cli.error(f"{command} --data-dir typo") == "typo: no such data folder"
    assert files() == []


def test_a_command_that_stores_nothing_makes_no_folder(cli, files, monkeypatch):
    monkeypatch.setenv("TENSORWIRE_DATA_DIR", "later")
    assert "backend: numpy" in cli.ok("info")
    assert files() == []


def test_a_damaged_tensor_is_not_called_missing(cli):
    Path("d").mkdir()
    Path("d/a.npy").write_bytes(b"\x93NUMPY")
    status, _, err = cli.call("get a --data-dir d")
    assert status == 1
    assert "tensorwire: error: stat: 'a' is not loaded: a.npy has no valid .npy header" in err


def test_a_tilde_is_the_home_folder(cli, files, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HOME", str(home := tmp_path_factory.mktemp("home")))
    (home / "x.csv").write_text("1,2\n")
    cli.ok("put a ~/x.csv --data-dir=~/d")
    cli.ok("get a --data-dir=~/d --output=~/a.npy")
    assert np.load(home / "a.npy").tolist() == np.load(home / "d/a.npy").tolist() == [[1, 2]]
    assert files() == []


def test_casting_a_tensor_in_place_loses_no_write_that_comes_meanwhile(cli, served, monkeypatch):
    def cast(name, values, dtype):
        served.append("a", [3])
        return values.astype(dtype)

    served.put("a", [1, 2])
    monkeypatch.setattr(store, "cast", cast)
    assert "version" in cli.error("put a @a --dtype int8")
    assert served.get("a").tolist() == [1, 2, 3]
