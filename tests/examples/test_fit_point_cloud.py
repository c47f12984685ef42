"""The Chamfer example, run as a user would run it."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

SCRIPT = Path(__file__).parents[2] / "client" / "examples" / "fit_point_cloud.py"


@pytest.mark.slow
def test_the_sphere_becomes_a_torus(tmp_path):
    command = [sys.executable, SCRIPT, "--points=512", "--steps=100", "--output=fitted.npy"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    losses = [float(loss) for loss in re.findall(r"Chamfer loss ([\d.]+)", run.stdout)]
    assert losses[-1] < losses[0] / 5

    x, y, z = np.load(tmp_path / "fitted.npy").T
    off_the_surface = abs(np.hypot(np.hypot(x, y) - 1, z) - 0.3)
    assert np.median(off_the_surface) < 0.05
    assert np.histogram(np.arctan2(y, x), bins=8)[0].min() > 512 / 16
