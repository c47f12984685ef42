"""Times the CUDA back end beside PyTorch, checks the results, and saves them after each row."""

import argparse
import json
import platform
import re
import sys
import traceback
from pathlib import Path

import numpy as np
import torch

from bench.gpu import timing
from bench.gpu.row import Draw
from bench.gpu.rows import ROWS

# In a trial, no axis is longer than this.
TRIAL_LENGTH = 24


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("-k", metavar="PATTERN", default="", help="only the rows that match")
    parser.add_argument("--results", type=Path, default=Path("build/gpu-check/benchmark.json"))
    parser.add_argument("--profile", action="store_true", help="also time each of our kernels")
    parser.add_argument("--trial", action="store_true", help="tiny sizes on the emulator: no GPU")
    return parser.parse_args(arguments)


def start(trial):
    """The back end, the source of inputs, and the versions in use."""
    versions = {"Python": platform.python_version(), "NumPy": np.__version__}
    versions["PyTorch"] = str(torch.__version__)
    if trial:
        from tests.backends.cuda.emulator.backend import EmulatedBackend

        return EmulatedBackend(reverse=False), Draw("cpu", TRIAL_LENGTH), versions
    from tensorwire_server.backends.cuda.cupy_backend import CupyBackend

    backend = CupyBackend(threads=8)
    major, minor = divmod(backend.xp.cuda.runtime.driverGetVersion() // 10, 100)
    versions |= {"CuPy": backend.xp.__version__, "CUDA driver": f"{major}.{minor}"}
    return backend, Draw("cuda"), versions


def main(arguments=None):
    options = parse(arguments)
    backend, draw, versions = start(options.trial)
    results = {"card": backend.device, "versions": versions, "floors": timing.floors(draw)}
    print(results, flush=True)
    results["rows"], failed = {}, []
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for row in (row for row in ROWS if re.search(options.k, row.name)):
        try:
            rounds = 1 if options.trial else timing.ROUNDS
            figures = timing.run(row, backend, draw, rounds=rounds, profile=options.profile)
            if not (error := figures["errors"][timing.OURS]) <= row.tolerance:
                raise ArithmeticError(f"the error is {error}, and the tolerance {row.tolerance}")
        except Exception:
            figures = {"failure": traceback.format_exc()}
            failed.append(row.name)
        times = (f"{name} {1000 * s:.3f} ms" for name, s in figures.get("seconds", {}).items())
        print(f"{row.name}: {figures.get('failure') or '; '.join(times)}", flush=True)
        results["rows"][row.name] = figures
        options.results.write_text(json.dumps(results, indent=1), encoding="utf-8")
        torch.cuda.empty_cache()
    return f"Failed: {'; '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
