"""The semantic-search example, with the real model, run as a user would run it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "client" / "examples" / "semantic_search.py"


@pytest.mark.slow
def test_finds_filters_deduplicates_and_remembers_a_deletion(tmp_path):
    run = subprocess.run([sys.executable, SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    (duplicate,) = re.findall(r"duplicate: (.*)", run.stdout)
    assert "reboot your router" in duplicate
    bread, danger, before, after = re.findall(r"^  \d\.\d\d  (.*)", run.stdout, re.MULTILINE)
    assert "dough" in bread
    assert "chocolate" in danger
    assert "Restart the router" in before
    assert "network cable" in after
