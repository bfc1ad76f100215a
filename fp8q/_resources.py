"""How many cores and how much memory this process may really use, in a container or not."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from math import ceil
from pathlib import Path
from typing import NamedTuple


class _MemoryFiles(NamedTuple):
    """What one version of cgroups calls its memory figures."""

    controller: str  # its folder in /sys/fs/cgroup
    limit: str
    usage: str
    page_cache: tuple[str, ...]  # the rows of memory.stat that count as usage, though the kernel can drop them


_MEMORY_FILES = (
    _MemoryFiles("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    _MemoryFiles("", "memory.high", "memory.current", ("active_file", "inactive_file")),
    _MemoryFiles(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
)
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}  # by controller: v2, then v1


def usable_cores(root: Path = Path("/")) -> int:
    """The affinity mask, capped by a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for controller, names in _QUOTA_FILES.items():
        for folder in _cgroups(root, controller):
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    cores = min(cores, ceil(quota / period))
    return cores


def free_memory(root: Path = Path("/")) -> int:
    """The bytes that the machine has available, capped by what each enclosing cgroup has left under its limit."""
    import psutil

    free = psutil.virtual_memory().available
    for files in _MEMORY_FILES:
        for folder in _cgroups(root, files.controller):
            with suppress(OSError, ValueError):  # absent, or "max"
                limit = int((folder / files.limit).read_text())
                free = min(free, limit - _memory_in_use(folder, files))
    return max(0, free)


def release_freed_memory() -> None:
    """Have glibc return its free pages to the system. Small allocations among large freed ones otherwise keep them."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _memory_in_use(folder: Path, files: _MemoryFiles) -> int:
    used = 0
    with suppress(OSError, ValueError):  # some sandboxes show a limit and nothing else
        used = int((folder / files.usage).read_text())
        rows = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        used -= sum(int(rows.get(name, 0)) for name in files.page_cache)
    return max(0, used)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those that enclose it. In a container, only some of them exist."""
    groups = [Path("/")]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in controllers.split(","):
                groups += [Path(group), *Path(group).parents]
    return (root / "sys/fs/cgroup" / controller / group.relative_to("/") for group in set(groups))
