"""The released client, in a process of its own, gets from today's server what it got then."""

import subprocess
import sys

import numpy as np

from tests.release import RECORDED
from tests.support.servers import Server, clean_environment


def run_program(data_dir, output):
    package = RECORDED / "client.zip"
    # With messages this small, every op on many rows goes as a stream.
    limits = "--max-message-size", "64KiB", "--memory-limit", "1GiB"
    with Server("--data-dir", data_dir, *limits) as server:
        imported = subprocess.check_output(
            [sys.executable, "-m", "tests.release.program", server.address, output],
            cwd=RECORDED.parents[2],
            env=clean_environment(PYTHONPATH=str(package)),
            text=True,
        )
    assert imported.startswith(str(package))


def test_every_method_of_the_released_client(tmp_path):
    run_program(tmp_path / "data", tmp_path / "results.npz")
    with np.load(tmp_path / "results.npz") as now, np.load(RECORDED / "results.npz") as then:
        assert list(now) == list(then)
        for name, expected in then.items():
            assert now[name].dtype == expected.dtype, name
            if expected.dtype.kind == "f":  # Only searches promise their bits.
                error = 1e-6 if expected.dtype == np.float32 else 1e-10
                np.testing.assert_allclose(now[name], expected, error, error, err_msg=name)
            else:
                np.testing.assert_array_equal(now[name], expected, name)
