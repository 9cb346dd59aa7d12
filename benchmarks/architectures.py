"""Times each architecture beside llama-bench, on random weights at a real model's shape. Prints JSON lines.

The two take turns. In each round llama.cpp runs with flash attention and without, and the faster counts. Both decode
random tokens from an empty cache, with a token's logits and no sampling.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from runs import report
from shapes import SHAPES, VOCABULARY, write

from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.model import Engine
from trimtab.gguf.header import read_gguf

WORK = {"decode": ("-n", 32), "prefill": ("-p", 256)}  # llama-bench's flag, and the tokens
REPEATS = 3  # within a round. The fastest counts on both sides, since other programs only ever slow one down


def ours(engine: Engine, work: str) -> float:
    ids, seconds = np.random.default_rng(0).integers(VOCABULARY, size=WORK[work][1]).tolist(), []
    for _ in range(REPEATS):
        engine.cache.rewind(0)
        started = time.perf_counter()
        for step in [ids] if work == "prefill" else [[token] for token in ids]:
            engine.logits(engine.feed(step)[-1:])
        seconds.append(time.perf_counter() - started)
    return len(ids) / min(seconds)


def peer(program: Path, file: Path, threads: int, work: str) -> float:
    flags = {"-m": file, "-t": threads, "-r": REPEATS, "-fa": "0,1", "-p": 0, "-n": 0, "-o": "json"} | dict(
        [WORK[work]]
    )
    done = subprocess.run([program, *(str(one) for pair in flags.items() for one in pair)], capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode(errors="replace"))
    return max(speed for test in json.loads(done.stdout) for speed in test["samples_ts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("--models", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--work", nargs="+", default=["decode"], choices=WORK)
    parser.add_argument("--threads", nargs="+", type=int, default=[2])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            file = write(SHAPES[name], Path(folder) / "random.gguf")
            for threads in args.threads:
                engine = Engine(GgufModel(read_gguf(file)), threads, context=512)
                for work in args.work:
                    pairs = [
                        (ours(engine, work), peer(args.llama_bench, file, threads, work)) for _ in range(args.rounds)
                    ]
                    ratios = sorted(one / other for one, other in pairs)
                    medians = map(statistics.median, (*zip(*pairs, strict=True), ratios))
                    figures = dict(zip(("ours", "peer", "ratio"), medians, strict=True))
                    facts = {"model": name, "layers": len(SHAPES[name].layers), "threads": threads, "work": work}
                    report(**facts, **figures, ratio_range=[ratios[0], ratios[-1]])


if __name__ == "__main__":
    main()
