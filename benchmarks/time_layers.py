"""Runs a command of trimtab's, and then prints the time of its loops over layers, which grows with a model's depth."""

import time
from collections import Counter

import torch
from runs import report

from trimtab.cli.main import main
from trimtab.layerwise import journal
from trimtab.system.progress import progress

times = Counter()


def timed(steps, label):
    started = time.monotonic()
    cpu_started = time.process_time()
    yield from progress(steps, label)
    times["seconds"] += time.monotonic() - started
    times["cpu_seconds"] += time.process_time() - cpu_started


if __name__ == "__main__":
    journal.progress = timed
    try:
        main()
    finally:
        report(**times, gpu_bytes=torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0)
