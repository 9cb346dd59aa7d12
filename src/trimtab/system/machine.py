"""The cores and memory that this process may use, within a container's limits."""

import ctypes
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
DEVICES = Path("/sys/devices")
MEMBERSHIP = Path("/proc/self/cgroup")


def cores() -> int:
    """Count the usable physical performance cores.

    A second thread on a core reads memory no faster, and all the others would wait for one on an efficiency core.
    """
    quotas = [
        _read(group, "cpu.max") or _read(group, "cpu.cfs_quota_us") + _read(group, "cpu.cfs_period_us")
        for group in _groups("cpu")
    ]
    shares = [int(quota) // int(period) for quota, period in filter(None, quotas) if quota.isdigit()]
    return max(1, min([_mac_cores() if sys.platform == "darwin" else _linux_cores(), *shares]))


def _mac_cores() -> int:
    count = ctypes.c_int()
    size = ctypes.c_size_t(ctypes.sizeof(count))
    ctypes.CDLL(None).sysctlbyname(b"hw.perflevel0.physicalcpu", ctypes.byref(count), ctypes.byref(size), None, None)
    return count.value or psutil.cpu_count(logical=False) or 1


def _linux_cores() -> int:
    allowed = os.sched_getaffinity(0)
    allowed = allowed & _listed_cpus(_read(DEVICES, "cpu_core/cpus")) or allowed  # Intel lists its performance cores
    folders = [DEVICES / f"system/cpu/cpu{number}" for number in allowed]
    capacities = {folder: int("".join(_read(folder, "cpu_capacity")) or 0) for folder in folders}  # as ARM rates its
    fast = (folder for folder in folders if 2 * capacities[folder] >= max(capacities.values()))
    return len({"".join(_read(folder, "topology/thread_siblings_list")) or folder for folder in fast})


def _listed_cpus(words: list[str]) -> set[int]:
    """Read the kernel's form of a list, like 0-3,8."""
    spans = [span.split("-") for word in words for span in word.split(",")]
    return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}


def free_memory(*, without_us: bool = False) -> int:
    """Return the bytes that could still be taken; or, `without_us`, that could be if this process were gone."""
    free = psutil.virtual_memory().available
    for group in _groups("memory"):
        limit = "".join(_read(group, "memory.max") or _read(group, "memory.limit_in_bytes"))
        words = _read(group, "memory.stat")
        used = dict(zip(words[::2], words[1::2], strict=True))  # cached files are left out: they give way
        if limit.isdigit():
            free = min(free, int(limit) - int(used.get("anon") or used.get("total_rss") or 0))
    return max(free, 0) + psutil.Process().memory_info().rss * without_us


def peak_memory() -> int:
    status = Path("/proc/self/status")
    for line in status.read_text().splitlines() if status.exists() else ():
        if line.startswith("VmHWM:"):  # getrusage would count the process that started this one
            return int(line.split()[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def return_freed_memory() -> None:
    """Hand freed memory back to the system. glibc keeps it otherwise, and a run of large tensors creeps upward."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(0)


def _groups(controller: str) -> Iterator[Path]:
    """Yield this process's control group and those above it, in either version's tree."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / group for group in (own, *own.parents))


def _read(group: Path, name: str) -> list[str]:
    return (group / name).read_text().split() if (group / name).exists() else []
