"""The real server on a disk that fails on cue: ``python -m tests.store.faulty_disk``.

There is a step before and after each system call that changes the disk, and one in the middle of
each write longer than a sector. Steps are listed in the file ``journal`` of ``FAULTS_FOLDER``, and
the file ``cue`` there says what happens at which.
"""

import errno
import os
import signal
import stat
import threading
import time
from pathlib import Path

from tensorwire_server.main import main

SECTOR = 512
# A write and a compaction take steps at once, and each step must get a number of its own.
_counting = threading.Lock()


def step(what):
    if threading.current_thread() is threading.main_thread():  # Starting up.
        return
    folder = Path(os.environ["FAULTS_FOLDER"])
    with _counting:
        with (folder / "journal").open("a") as journal:
            journal.write(what + "\n")
        taken = len((folder / "journal").read_text().splitlines()) - 1
    cue = folder / "cue"
    action, _, number = cue.read_text().partition(" ")
    # A compaction may have passed that step before the cue was written.
    if action == "kill" and taken >= int(number):
        os.kill(os.getpid(), signal.SIGKILL)
    if action and taken == int(number):
        while action == "hold" and cue.read_text():
            time.sleep(0.01)
        if code := getattr(errno, action, None):
            raise OSError(code, os.strerror(code))


def watch(name, describe):
    call = getattr(os, name)

    def watched(*arguments, **options):
        what = describe(*arguments)
        step(what)
        if name == "pwrite" and len(arguments[1]) > SECTOR:
            fd, data, at = arguments
            call(fd, data[: len(data) // 3], at)
            step("in the middle")
        result = call(*arguments, **options)
        step("done")
        return result

    setattr(os, name, watched)


def written(fd, data, at):
    if bytes(data[8:10]) == b" {":
        return "write log"
    return "write rows" if at else "write header"


if __name__ == "__main__":
    watch("pwrite", written)
    watch("fsync", lambda fd: "sync folder" if stat.S_ISDIR(os.fstat(fd).st_mode) else "sync file")
    watch("ftruncate", lambda *_: "truncate")
    watch("replace", lambda *_: "rename")
    watch("unlink", lambda *_: "remove")
    main()
