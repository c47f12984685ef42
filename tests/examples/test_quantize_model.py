"""The int8 example, with the real model, run as a user would run it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "client" / "examples" / "quantize_model.py"


@pytest.mark.slow
def test_a_quarter_of_the_size_and_nearly_the_same_embeddings(tmp_path):
    run = subprocess.run([sys.executable, SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    before, after = map(float, re.search(r"size: (\S+) MB -> (\S+) MB", run.stdout).groups())
    assert 0.25 < after / before < 0.26
    cosines, texts, nearest = zip(
        *re.findall(r"(\d\.\d{5})  (.*)\n +-> (.*)", run.stdout), strict=True
    )
    assert all(0.999 < float(cosine) < 1 for cosine in cosines)
    assert [texts.index(text) for text in nearest] == [1, 0, 3, 2, 5, 4]  # They come in pairs.
