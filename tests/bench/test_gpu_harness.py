"""The GPU's benchmark and checks, run without a GPU so that they do not fail on the day."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import tensorwire
from bench.gpu import page, stages


def test_each_stage_leaves_its_log_and_a_failed_one_stops_no_other(tmp_path, monkeypatch):
    python = [sys.executable, "-c"]
    commands = {
        "fails": [*python, "print('half'); raise SystemExit(3)"],
        "missing": [str(tmp_path / "tool")],
        "passes": [*python, "import tensorwire_server; print('whole')"],
    }
    monkeypatch.setattr(stages, "commands", lambda folder: commands)
    assert stages.main(["--folder", str(tmp_path)]) == 1
    outcomes = json.loads((tmp_path / "summary.json").read_text())["stages"]
    assert list(outcomes.values()) == [
        "failed",
        f"failed: {tmp_path}/tool is not installed",
        "passed",
    ]
    assert [(tmp_path / f"{name}.log").read_text() for name in commands] == [
        "half\n",
        "",
        "whole\n",
    ]
    assert stages.main(["passes", "--folder", str(tmp_path)]) == 0


def test_a_stage_that_hangs_is_ended(tmp_path):
    command = [sys.executable, "-c", "import time; time.sleep(600)"]
    assert stages.run(command, tmp_path / "log", 0.1) == "failed: not done in 0.1 s"


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["check", "server", "benchmark"])
def test_finding_no_gpu_is_a_failure(tmp_path, stage):
    command = [sys.executable, "-m", stages.__name__, stage, "--folder", tmp_path]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.run(command, env=hidden, cwd=stages.ROOT, capture_output=True).returncode == 1
    assert "cu" in (tmp_path / f"{stage}.log").read_text().splitlines()[-1]


@pytest.mark.slow
def test_every_row_on_the_emulator_and_the_page(tmp_path, monkeypatch):
    from bench.gpu import __main__ as benchmark
    from bench.gpu import timing

    monkeypatch.setattr(timing, "TURN_SECONDS", 0)
    assert benchmark.main(["--trial", "--results", str(tmp_path / "benchmark.json")]) == 0
    (tmp_path / "summary.json").write_text('{"commit": "abc"}')
    (copy := tmp_path / "page.md").write_bytes(page.PAGE.read_bytes())
    page.main(tmp_path, copy)
    text = copy.read_text("utf-8")
    assert "One emulated GPU" in text
    assert all(text.count(f"| {row.name} |") == 1 for row in benchmark.ROWS)


@pytest.mark.slow
def test_a_wrong_result_fails_its_row_and_writes_no_page(tmp_path, monkeypatch):
    from bench.gpu import __main__ as benchmark
    from tests.backends.cuda.emulator.backend import EmulatedBackend

    monkeypatch.setattr(EmulatedBackend, "to_host", lambda self, array: array.memory[::-1].copy())
    results = tmp_path / "benchmark.json"
    chosen = "16 queries|cos_sim,"
    failure = benchmark.main(["--trial", "-k", chosen, "--results", str(results)])
    assert failure.count(";") == 1
    with pytest.raises(SystemExit, match="No page is written"):
        page.figures(json.loads(results.read_text()), "abc")


@pytest.mark.slow
def test_the_server_stage_on_the_cpu(tmp_path):
    from bench.gpu import server

    results = tmp_path / "server.json"
    small = ["--backend=numpy", "--rows=2000", "--features=64", "--calls=1", f"--results={results}"]
    # Without a card there is no device memory to run out of.
    parts = [name for name in server.PARTS if name != "out_of_memory"]
    assert server.main([*parts, *small, "--stop-seconds=60"]) == 0
    assert all(json.loads(results.read_text())[name] for name in parts)
    found = tensorwire.Neighbors(np.float32([1, 2]), np.array([4, 5]))
    for wrong in (found._replace(indices=np.array([5, 4])), found._replace(distances=[1, 2.001])):
        with pytest.raises(AssertionError):
            server.assert_same(wrong, found)
