"""What this process may use of its machine: a container's limits count, not the host's size."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

# glibc gives each chunk of a stream fresh pages unless it may keep a few: faulting them in costs
# more than the copy. Anything larger still goes straight back to the system.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
# Not even a trim takes those pages back from a second arena, so a small budget keeps fewer.
_KEEP_FREE_BYTES, _KEEP_FREE_SHARE = 32 << 20, 1 / 32
_LARGEST_FROM_HEAP = 8 << 20
# Each arena keeps free memory of its own, and calls come on ever other threads.
_ARENAS = 2


def _cgroup_words(root: Path, controller: str, file: str) -> Iterator[list[str]]:
    """The contents of ``file`` in this process's control group, and in those above it."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            folder = Path(group.lstrip("/"))
            for level in (folder, *folder.parents):
                path = root / "sys/fs/cgroup" / controller / level / file
                if path.exists():
                    yield path.read_text().split()


def memory_bytes(root: Path = Path("/")) -> int:
    limits = [
        *_cgroup_words(root, "", "memory.max"),
        *_cgroup_words(root, "memory", "memory.limit_in_bytes"),
    ]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for (limit,) in limits if limit != "max")])


def cpu_count(root: Path = Path("/")) -> int:
    quotas = _cgroup_words(root, "cpu", "cpu.cfs_quota_us")
    periods = _cgroup_words(root, "cpu", "cpu.cfs_period_us")
    shares = [
        *_cgroup_words(root, "", "cpu.max"),
        *(quota + period for quota, period in zip(quotas, periods, strict=True)),
    ]
    allowed = [math.ceil(int(q) / int(period)) for q, period in shares if q not in ("max", "-1")]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *allowed])


def tune_allocator(memory_limit: int | None) -> None:
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        share = int(_KEEP_FREE_SHARE * (memory_limit or memory_bytes()))
        mallopt(_M_TRIM_THRESHOLD, min(_KEEP_FREE_BYTES, share))
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)
        mallopt(_M_ARENA_MAX, _ARENAS)
