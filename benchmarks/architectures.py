"""Times each architecture beside llama-bench, on random weights at a real model's shape. Prints JSON lines.

The two take turns. In each round llama.cpp runs with flash attention and without, and the faster counts. Both decode
random tokens from an empty cache, with each token's logits and no sampling.
"""

import argparse
import itertools
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from runs import report
from shapes import SHAPES, VOCABULARY, write

from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.model import Engine
from trimtab.formats.gguf.header import read_gguf

WORK = {"decode": ("-n", 16), "prefill": ("-p", 128)}  # llama-bench's flag, and the tokens
REPEATS = 3  # within a round. The fastest counts on both sides, since other programs only ever slow one down


def ours(engine: Engine, work: str, cpu_time: bool) -> float:
    ids = np.random.default_rng(0).integers(VOCABULARY, size=WORK[work][1]).tolist()
    seconds = []
    clock = time.process_time if cpu_time else time.perf_counter
    for _ in range(REPEATS):
        engine.cache.rewind(0)
        started = clock()
        for step in [ids] if work == "prefill" else [[token] for token in ids]:
            engine.logits(engine.feed(step)[-1:])
        seconds.append(clock() - started)
    return len(ids) / min(seconds)


def peer(program: Path, file: Path, threads: int, work: str, cpu_time: bool) -> float:
    """Return llama-bench's own figure, or with `cpu_time` that from its CPU clock as each of its runs starts."""
    flags = {"-m": file, "-t": threads, "-r": REPEATS + cpu_time, "-fa": "0,1", "-p": 0, "-n": 0, "-o": "json"}
    command = [program, "--progress", *map(str, itertools.chain(*(flags | dict([WORK[work]])).items()))]
    starts = defaultdict(list)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if cpu_time and (test := re.search(r"benchmark (\d+)/.* run \d", line)):
                starts[test[1]].append(time.clock_gettime(~process.pid << 3 | 2))  # Linux's number for that clock
        tests = json.load(process.stdout)
    if cpu_time:
        return WORK[work][1] / min(b - a for one in starts.values() for a, b in itertools.pairwise(one))
    return max(speed for test in tests for speed in test["samples_ts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("--models", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--work", nargs="+", default=["decode"], choices=WORK)
    parser.add_argument("--rounds", type=int, default=5)
    timing = parser.add_mutually_exclusive_group()
    timing.add_argument("--threads", type=int, default=2)
    timing.add_argument("--cpu-time", action="store_true", help="One thread by its CPU time, for a busy Linux machine.")
    args = parser.parse_args()
    threads = 1 if args.cpu_time else args.threads
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            file = write(SHAPES[name], Path(folder) / "random.gguf")
            engine = Engine(GgufModel(read_gguf(file)), threads, context=512)
            for work in args.work:
                pairs = [
                    (ours(engine, work, args.cpu_time), peer(args.llama_bench, file, threads, work, args.cpu_time))
                    for _ in range(args.rounds)
                ]
                ratios = sorted(one / other for one, other in pairs)
                medians = map(statistics.median, (*zip(*pairs, strict=True), ratios))
                figures = dict(
                    zip(("ours", "peer", "ratio"), medians, strict=True), ratio_range=[ratios[0], ratios[-1]]
                )
                report(model=name, layers=len(SHAPES[name].layers), threads=threads, work=work, **figures)


if __name__ == "__main__":
    main()
