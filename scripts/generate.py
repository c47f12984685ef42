"""Generates the Python code of the protos, into the folder given or else the client package.

Generated code refuses a runtime older than its generator, so `make generate` runs this in an
environment of its own, with the oldest supported tools: scripts/generator-requirements.txt.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def generate(target: Path) -> None:
    protos = sorted((ROOT / "protos").rglob("*.proto"))
    outputs = [f"--{plugin}_out={target}" for plugin in ("python", "grpc_python", "mypy_grpc")]
    subprocess.run(
        [
            *(sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={ROOT / 'protos'}"),
            *(*outputs, f"--mypy_out={target}", *protos),
        ],
        # The stub plug-ins are programs beside this interpreter.
        env={**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"},
        check=True,
    )


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT / "client")
