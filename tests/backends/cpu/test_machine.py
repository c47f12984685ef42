"""A container's limits, read from fake control groups."""

import os

import psutil
import pytest

from tensorwire_server.backends.cpu import machine

V1 = "5:memory:/pod/app\n3:cpu,cpuacct:/pod/app\n1:name=systemd:/pod/app\n"
V2 = "0::/pod/app\n"
PHYSICAL = psutil.virtual_memory().total


@pytest.fixture
def container(tmp_path):
    def make(membership, files):
        files = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
        for name, text in {"proc/self/cgroup": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {"memory.max": 7000}, 7000),
        (V2, {"pod/app/memory.max": "max", "pod/memory.max": 5000}, 5000),
        (V2, {"pod/app/memory.max": 3000, "pod/memory.max": 5000, "other/memory.max": 1}, 3000),
        (V2, {"pod/app/memory.max": "max"}, PHYSICAL),
        (V1, {"memory/pod/app/memory.limit_in_bytes": 4000}, 4000),
        # Docker mounts the container's own group at the root, under the host's name for it.
        (V1, {"memory/memory.limit_in_bytes": 6000}, 6000),
        (V1, {"memory/pod/app/memory.limit_in_bytes": 2**63 - 4096}, PHYSICAL),
        (V1 + V2, {"memory/pod/memory.limit_in_bytes": 2000}, 2000),
    ],
)
def test_memory_is_the_tightest_limit(container, membership, files, expected):
    assert machine.memory_bytes(container(membership, files)) == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (V2, {"pod/app/cpu.max": "250000 100000"}, 3),
        (V2, {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "10000 100000"}, 1),
        (V2, {"pod/app/cpu.max": "6400000 100000"}, 8),
        (V1, {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_threads_follow_the_quota(container, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    assert machine.cpu_count(container(membership, files)) == expected


def test_without_control_groups_it_is_the_whole_machine(tmp_path):
    assert machine.memory_bytes(tmp_path) == PHYSICAL
    assert machine.cpu_count(tmp_path) == len(psutil.Process().cpu_affinity())
