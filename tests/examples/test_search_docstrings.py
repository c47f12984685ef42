"""The demo, and the same searches with the real model, run as a user would run them."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import tensorwire

EXAMPLES = Path(__file__).parents[2] / "client" / "examples"
MODULES = ["base64", "queue", "shutil", "subprocess", "threading", "zipfile"]


@pytest.mark.slow
@pytest.mark.parametrize("script", ["search_docstrings.py", "semantic_search.py"])
def test_it_finds_what_a_reader_would_and_agrees_with_brute_force(tmp_path, script):
    command = [sys.executable, EXAMPLES / script, *MODULES]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("same as brute force in float64: yes") == 3
    _, *searches = run.stdout.split("\n\n")
    filtered, hybrid, grouped = (re.findall(r"\d\.\d{3}  (\w+)\.", each) for each in searches)
    assert (filtered[0], hybrid[0], len(set(grouped))) == ("shutil", "base64", 5)


@pytest.mark.slow
def test_its_checks_fail_for_a_search_that_ignores_its_options(monkeypatch, capsys):
    def plain(self, vector, k, fields, **options):
        return search(self, vector, k, fields=fields)

    search = tensorwire.Collection.search
    monkeypatch.setattr(tensorwire.Collection, "search", plain)
    monkeypatch.setattr(sys, "argv", ["", *MODULES])
    with pytest.raises(SystemExit, match="True"):
        runpy.run_path(str(EXAMPLES / "search_docstrings.py"), run_name="__main__")
    assert capsys.readouterr().out.count("same as brute force in float64: NO") == 3
