"""The cores and memory that this process may use, within a container's limits."""

import math
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cores() -> int:
    """Physical ones: a second thread on a core reads memory no faster."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [
        *(limit.split() for limit in _limits("cpu.max")),
        *zip(_limits("cpu/cpu.cfs_quota_us"), _limits("cpu/cpu.cfs_period_us"), strict=False),
    ]
    shares = (math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit())
    return min(allowed, psutil.cpu_count(logical=False) or allowed, *shares)


def free_memory(*, without_us: bool = False) -> int:
    """Bytes that could still be taken; or `without_us`, that could be if this process were gone."""
    own = psutil.Process().memory_info().rss
    limits = (*_limits("memory.max"), *_limits("memory/memory.limit_in_bytes"))
    room = min([psutil.virtual_memory().available + own, *(int(limit) for limit in limits if limit.isdigit())])
    return room if without_us else room - own


def peak_memory() -> int:
    status = Path("/proc/self/status")
    for line in status.read_text().splitlines() if status.exists() else ():
        if line.startswith("VmHWM:"):  # getrusage would count the process that started this one
            return int(line.split()[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _limits(name: str) -> Iterator[str]:
    """The file's content in this process's control group and in those above it."""
    lines = MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []
    own = Path(next((line[4:] for line in lines if line.startswith("0::/")), ""))
    for group in (own, *own.parents):
        if (path := CGROUPS / group / name).exists():
            yield path.read_text().strip()
