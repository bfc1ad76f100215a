import os
import platform
from types import SimpleNamespace

import psutil
import pytest

from fp8q._resources import free_memory, release_freed_memory, usable_cores


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def v2(group, limit, usage, active=0, inactive=0, limit_file="memory.max"):
    stat = f"anon 1\nfile 999\nactive_file {active}\ninactive_file {inactive}"
    files = {limit_file: limit, "memory.current": usage, "memory.stat": stat}
    return {f"sys/fs/cgroup/{group}/{name}": text for name, text in files.items()}


def v1(group, limit, usage, cached=0):
    stat = f"inactive_file 1\ntotal_inactive_file {cached}\ntotal_active_file 0"
    files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": usage, "memory.stat": stat}
    return {f"sys/fs/cgroup/memory/{group}/{name}": text for name, text in files.items()}


IN_POD = {"proc/self/cgroup": "0::/pod/app"}
IN_JOB = {"proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/slurm/job\n0::/"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param({}, 1000, id="no cgroups"),
        pytest.param(v2("", "max", 700), 1000, id="no limit"),
        pytest.param(v2("", 800, 700), 100, id="usage is not free"),
        pytest.param(v2("", 800, 700, active=100, inactive=300), 500, id="page cache is free"),
        pytest.param(v2("", 5000, 700), 1000, id="the machine has less"),
        pytest.param(v2("", 600, 700, limit_file="memory.high"), 0, id="throttled"),
        pytest.param({"sys/fs/cgroup/memory.max": 300}, 300, id="a limit alone"),
        pytest.param(IN_POD | v2("pod", 900, 850) | v2("pod/app", 400, 100), 50, id="siblings fill the parent"),
        pytest.param(IN_POD | v2("pod", "max", 850) | v2("pod/app", 400, 100), 300, id="nested v2"),
        pytest.param(IN_JOB | v1("", 2**63 - 4096, 5) | v1("slurm/job", 600, 500, 50), 150, id="nested v1"),
        pytest.param(IN_JOB | v1("other", 10, 5), 1000, id="another controller's group"),
        pytest.param(IN_JOB | v1("", 600, 200), 400, id="v1 in a container"),
    ],
)
def test_free_memory_is_the_least_that_any_cgroup_has_left(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    assert free_memory(machine(tmp_path, files)) == expected


@pytest.mark.parametrize(
    ("files", "expected_cores"),
    [
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ({"sys/fs/cgroup/cpu.max": "250000 100000"}, 3),
        ({"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/cpu.max": "400000 100000"}, 4),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cores_follow_a_containers_quota(tmp_path, monkeypatch, files, expected_cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    assert usable_cores(machine(tmp_path, files)) == expected_cores


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc keeps these pages")
def test_freed_memory_between_live_allocations_is_released():
    blocks = [b"x" * size for _ in range(1000) for size in (100_000, 30_000)]
    del blocks[::2]
    before = psutil.Process().memory_info().rss
    release_freed_memory()
    assert before - psutil.Process().memory_info().rss > 50_000_000
