"""A real file system of a few megabytes, for tests that fill one."""

import errno
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

_MOUNT = 'mount -t tmpfs -o "size=$1" small "$2" && echo mounted && exec cat'


@contextmanager
def small_disk(empty_folder, nbytes):
    """Gives the path of a new disk, which this process and its children can use.

    It is mounted in a namespace of its own, so it needs no root and never outlives this process.
    """
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", _MOUNT, "sh"]
    if sys.platform != "linux":
        pytest.skip("a small disk needs Linux's namespaces")
    with subprocess.Popen(
        [*command, str(nbytes), empty_folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        if holder.stdout.readline() != b"mounted\n":
            pytest.skip("this system lets no user mount a disk in a namespace")
        yield Path(f"/proc/{holder.pid}/root{empty_folder}")


def fill(disk):
    """Takes the last byte, as another program might. Gives the file to remove for room again."""
    path = disk / "filler"
    with path.open("ab", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
    assert os.statvfs(disk).f_bavail == 0
    return path
