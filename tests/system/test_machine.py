import os
import sys

import pytest

from trimtab.system import machine

SIBLINGS = "system/cpu/cpu{}/topology/thread_siblings_list"
CAPACITY = "system/cpu/cpu{}/cpu_capacity"
PAIRED = {SIBLINGS.format(cpu): f"{cpu // 2 * 2}-{cpu // 2 * 2 + 1}" for cpu in range(8)}
HYBRID = PAIRED | {"cpu_core/cpus": "0-5,6,7"} | {SIBLINGS.format(cpu): str(cpu) for cpu in range(8, 12)}
BIG_LITTLE = {CAPACITY.format(cpu): str(capacity) for cpu, capacity in enumerate([400] * 4 + [870] * 3 + [1024])}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's files")
@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        ({}, range(6), 6),
        (PAIRED, range(8), 4),
        (PAIRED, [0, 1, 2], 2),
        (HYBRID, range(12), 4),
        (HYBRID, [9, 10, 11], 3),
        (BIG_LITTLE, range(8), 4),
        (PAIRED | {"self": "0::/", "cpu.max": "250000 100000"}, range(8), 2),
    ],
)
def test_the_default_threads_are_the_performance_cores(tmp_path, monkeypatch, files, allowed, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "DEVICES", tmp_path)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    assert machine.cores() == expected
