"""The digits example, run as a user would run it."""

import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "client" / "examples" / "hsigmoid_digits.py"


def test_learns_to_read_held_out_digits(tmp_path):
    run = subprocess.run(
        [sys.executable, SCRIPT], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 0, run.stderr
    losses = [float(loss) for loss in re.findall(r"mean loss ([\d.]+)", run.stdout)]
    assert losses[-1] < losses[0] / 2
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", run.stdout)[1]) >= 90
