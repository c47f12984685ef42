"""A program of the release gets today what it got then, once it has taken the changelog's steps."""

import subprocess
import sys

import numpy as np
import pytest

from tests.release import RECORDED, ROOT, program
from tests.support.servers import Server, clean_environment


def run_program(data_dir, output, edition, package):
    # With messages this small, every op on many rows goes as a stream.
    limits = "--max-message-size", "64KiB", "--memory-limit", "1GiB"
    with Server("--data-dir", data_dir, *limits) as server:
        imported = subprocess.check_output(
            [sys.executable, "-m", "tests.release.program", server.address, output, edition],
            cwd=ROOT,
            env=clean_environment(PYTHONPATH=str(package)),
            text=True,
        )
    assert imported.startswith(str(package))


@pytest.mark.parametrize(
    ("edition", "package"),
    [("upgraded", ROOT / "client"), ("server-upgraded", RECORDED / "client.zip")],
    ids=["today's client", "the released client"],
)
def test_every_method_against_todays_server(tmp_path, edition, package):
    run_program(tmp_path / "data", tmp_path / "results.npz", edition, package)
    with np.load(tmp_path / "results.npz") as now, np.load(RECORDED / "results.npz") as then:
        left_out = () if edition == "upgraded" else program.NEEDS_NEW_CLIENT
        assert list(now) == [name for name in then if not name.startswith(left_out)]
        for name, got in now.items():
            expected = then[name]
            assert got.dtype == expected.dtype, name
            if expected.dtype.kind == "f":  # Only searches promise their bits.
                error = 1e-6 if expected.dtype == np.float32 else 1e-10
                np.testing.assert_allclose(got, expected, error, error, err_msg=name)
            else:
                np.testing.assert_array_equal(got, expected, name)


@pytest.mark.parametrize("step", program.STEPS)
def test_the_changelog_gives_each_step_that_the_program_takes(step):
    rows = [line for line in (ROOT / "CHANGELOG.md").read_text().splitlines() if line[:1] == "|"]
    assert any(step in row.partition(" | ")[2] for row in rows)
