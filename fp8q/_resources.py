"""How many cores this process may really use."""

import os
from contextlib import suppress
from math import ceil
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The affinity mask, capped by a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    groups = ["/"]
    with suppress(OSError):
        groups += [line.split(":", 2)[2] for line in (root / "proc/self/cgroup").read_text().splitlines()]
    for group in {level for path in map(Path, groups) for level in (path, *path.parents)}:
        for mount, names in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
            with suppress(OSError, ValueError):  # absent, or "max"
                folder = root / "sys/fs/cgroup" / mount / group.relative_to("/")
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                cores = min(cores, ceil(quota / period)) if quota > 0 else cores
    return cores
