"""No emulated kernel reads or writes out of bounds, and the sanitizers would see it."""

import os
import subprocess
import sys

import pytest

from tests.backends.cuda import sanitizers

pytestmark = pytest.mark.slow

PLANT = """
import numpy as np
from tests.backends.cuda.test_emulator import COPY, READ_SHARED, context
ctx = context("emulated")
x, out = ctx.xp.zeros(8, np.float32), ctx.xp.empty(9, np.float32)
"""


def python(pytestconfig, environment, *arguments):
    command = [sys.executable, *arguments]
    folder = pytestconfig.rootpath
    return subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("launch", "report"),
    [
        ("COPY(ctx, 1, 32, x, out, 9, 0)", "READ of size 4"),
        ("COPY(ctx, 1, 32, x, out, 8, 2)", "WRITE of size 4"),
        ("READ_SHARED(ctx, 1, 1, out, 2)", "index 2 out of bounds"),
    ],
)
def test_planted_faults_are_reported(pytestconfig, launch, report):
    done = python(pytestconfig, sanitizers.environment(), "-c", PLANT + launch)
    assert done.returncode != 0
    assert report in done.stderr


@pytest.mark.timeout(3600)
def test_the_op_tests_pass(pytestconfig):
    selection = ["tests/ops", "-k", "emulated and not reversed", "-m", "not slow"]
    environment = os.environ | {sanitizers.VARIABLE: "1"}
    done = python(pytestconfig, environment, "-m", "pytest", "-q", *selection)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[:4000]
