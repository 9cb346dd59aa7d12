"""Runs a Python program in a process of its own, and measures it."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Run:
    lines: list[dict]
    seconds: float
    cpu_seconds: float  # of all its threads, the kernel's share too
    first_seconds: float  # until it printed
    peak_bytes: int


def python(*arguments: object, source: Path | None = None) -> Run:
    """`source` is the `src` folder of another version of trimtab, with its C core built."""
    environment = os.environ | ({"PYTHONPATH": f"{source}:{os.environ.get('PYTHONPATH', '')}"} if source else {})
    started = time.monotonic()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, env=environment) as process:
        process.stdout.peek(1)
        printed = time.monotonic()
        lines = [json.loads(line) for line in process.stdout]
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {arguments}")
    return Run(
        lines,
        time.monotonic() - started,
        usage.ru_utime + usage.ru_stime,
        printed - started,
        usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    )


def referee(original: object, candidates: list, data: object, solve: int = 0) -> list[dict]:
    """Return the referee's figures for each candidate."""
    return python(Path(__file__).with_name("referee.py"), original, *candidates, "--data", data, "--solve", solve).lines


def report(**figures: object) -> None:
    print(json.dumps(figures), flush=True)


def report_ratios(original: object, ours: Path, rivals: list[Path], heldouts: list[Path]) -> None:
    """Report our KL over each rival's, on each held-out file."""
    for heldout in heldouts:
        our_figures, *others = referee(original, [ours, *rivals], heldout)
        for figures in others:
            report(heldout=heldout.name, ours=our_figures, theirs=figures, ratio=our_figures["kl"] / figures["kl"])


def peak_bytes(*arguments: object) -> int:
    """Return a program's peak memory. That counts its parent's, so it is measured through a small process."""
    return python(__file__, *arguments).lines[0]["peak_bytes"]


if __name__ == "__main__":
    report(peak_bytes=python(*sys.argv[1:]).peak_bytes)
