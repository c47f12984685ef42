"""Runs the tools that build and check what ships."""

import shutil
import subprocess
from pathlib import Path

from tests.support.servers import clean_environment

ROOT = Path(__file__).parents[2]
# Against hanging. It times nothing.
PATIENCE = 850


def attempt(*command, env=None, **options):
    """The finished process, whatever its status. It cannot see the checkout's packages."""
    environment = clean_environment(**(env or {}))
    environment.pop("PYTHONPATH", None)
    assert shutil.which(command[0]), f"{command[0]} is missing: .ci/install-tools installs it"
    return subprocess.run(
        list(map(str, command)),
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        **options,
    )


def run(*command, **options):
    """The standard output of a command that must succeed."""
    done = attempt(*command, **options)
    assert done.returncode == 0, f"{done.args} failed:\n{done.stdout}\n{done.stderr}"
    return done.stdout
