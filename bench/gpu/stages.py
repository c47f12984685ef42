"""``make gpu-check``: all that a GPU can tell, most telling first, into one folder.

It needs NumPy, CuPy, PyTorch and pytest, and no network. pytest-xdist makes it quicker. The stages
``server`` and ``engine`` also need the project's own dependencies.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
STAGE_SECONDS = 8 * 60
# `tensorwire-server --check --backend cuda`, without the packages of the command line.
CHECK = """
from tensorwire_server.engine import check, selection
raise SystemExit(not check.check(selection.select("cuda", 8)))
"""
# Under the sanitizer a kernel is tens of times slower, so it gets the tests of sizes and edges.
SANITIZED = "edge or strips or chosen_rows or any_k or queue or tiles or layers or basic"
SANITIZED += " or selection or merges or join or heads"


def commands(folder):
    python = sys.executable
    pytest = [python, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider"]
    alone = pytest.copy()  # Each server counts on all of the card's memory.
    if importlib.util.find_spec("xdist"):
        pytest += ["-n", "auto", "--maxprocesses", "14"]
    results = ["--profile", "--results", str(folder / "benchmark.json")]
    memcheck = ["compute-sanitizer", "--tool", "memcheck", "--error-exitcode", "1"]
    return {
        "check": [python, "-c", CHECK],
        "server": [python, "-m", "bench.gpu.server", "--results", str(folder / "server.json")],
        "sanitizer": [*memcheck, "--target-processes=all", *pytest, "-k", SANITIZED, "tests/ops"],
        "tests": [*pytest, "tests/ops", "tests/backends/cuda"],
        "engine": [*alone, "tests/engine"],
        "benchmark": [python, "-m", "bench.gpu", *results],
    }


def run(command, log, seconds):
    """What became of a stage. One that runs out of time is ended with all that it started."""
    path = os.pathsep.join(str(ROOT / folder) for folder in ("client", "server"))
    variables = {"PYTHONPATH": path, "TENSORWIRE_TEST_GPU": "1", "PYTHONUNBUFFERED": "1"}
    with log.open("wb") as output:
        streams = {"stdout": output, "stderr": subprocess.STDOUT}
        try:
            process = subprocess.Popen(
                command, cwd=ROOT, env=os.environ | variables, process_group=0, **streams
            )
        except FileNotFoundError:
            return f"failed: {command[0]} is not installed"
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return f"failed: not done in {seconds:g} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def _commit():
    described = subprocess.getstatusoutput(f"git -C '{ROOT}' describe --always --dirty")
    return "unknown" if described[0] else described[1]


def main(arguments=None):
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"{', '.join(commands(ROOT))}; or all")
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--seconds", type=float, default=STAGE_SECONDS, help="for each stage")
    parser.add_argument("--commit", help="where the files are not a Git checkout")
    options = parser.parse_args(arguments)
    folder = options.folder.resolve()
    stages = commands(folder)
    if unknown := set(options.stages) - stages.keys():
        parser.error(f"there is no stage {unknown.pop()}")
    folder.mkdir(parents=True, exist_ok=True)
    summary = {"commit": options.commit or _commit(), "stages": {}}
    for name in options.stages or stages:
        start = time.monotonic()
        outcome = summary["stages"][name] = run(
            stages[name], folder / f"{name}.log", options.seconds
        )
        print(f"{name}: {outcome}, in {time.monotonic() - start:.0f} s; see {folder / name}.log")
        (folder / "summary.json").write_text(json.dumps(summary, indent=1), encoding="utf-8")
    return int(set(summary["stages"].values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
