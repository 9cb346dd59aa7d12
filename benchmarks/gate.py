"""The gate's task accuracy against batched llama.cpp, on the same GGUF and the same GSM8K problems.

    python benchmarks/gate.py ORIGINAL MODEL.gguf --data data/gsm8k-heldout.jsonl

Both sides are timed from opening the file to the last mark. Ours also scores a few tokens, and starts from an empty
cache.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from referee import count_solved, load_tokenizer, read_problems
from referee_llama import Gguf
from runs import report

import trimtab
from trimtab.system.machine import cores


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("original")
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--problems", type=int, default=200)
    args = parser.parse_args()
    tokenizer = load_tokenizer(args.original)

    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRIMTAB_CACHE"] = folder
        data = Path(folder, "problems.jsonl")
        data.write_text("\n".join(args.data.read_text().splitlines()[-args.problems :]))
        options = {"data": data, "task": "number", "problems": args.problems, "max_tokens": 384, "tokens": 1}
        started = time.perf_counter()
        task = trimtab.gate(trimtab.GateOptions(original=args.gguf, candidate=args.gguf, **options)).task
        ours = time.perf_counter() - started

    started = time.perf_counter()
    peer = Gguf(args.gguf, tokenizer, len(tokenizer), cores())
    solved = count_solved(peer, read_problems(args.data)[-args.problems :], tokenizer)
    theirs = time.perf_counter() - started
    report(
        model=args.gguf.name,
        solved=round(task.candidate * task.problems),
        solved_by_llama_cpp=solved,
        problems_per_minute=60 * task.problems / ours,
        speed_ratio=theirs / ours,
    )


if __name__ == "__main__":
    main()
