"""`shrink --effort best` against version 0.1.0 at `normal`, and any rivals' files. Prints JSON lines.

    python benchmarks/effort.py MODEL 125MB --old old/src --calibration data/gsm8k-calibration.jsonl \\
        --heldout data/gsm8k-heldout.jsonl data/wikitext2-heldout.txt --solve 300 --work FOLDER

`speedup.py` says how to build the old version. Files that are already in the work folder are not made again, and a
stopped run resumes.
"""

import argparse
from pathlib import Path

from quantize import add_flags, figures_of, make
from runs import referee, report


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("size")
    parser.add_argument("--old", type=Path, help="the src folder of 3238f32")
    parser.add_argument("--rivals", type=Path, nargs="*", default=[], help="GGUFs, such as the original's in Q8_0")
    parser.add_argument("--solve", type=int, default=0, help="problems of the first held-out file")
    add_flags(parser)
    parser.set_defaults(tokens=None)
    args = parser.parse_args()

    rivals = args.rivals
    if args.old:
        rivals = [make(args, f"{args.size}-old", "shrink", "--size", args.size, source=args.old.resolve()), *rivals]
    best = make(args, f"{args.size}-best", "shrink", "--size", args.size, "--effort", "best")
    report(**{key: figures_of(best)[key] for key in ("seconds", "cpu_seconds", "peak_bytes")})
    for place, heldout in enumerate(args.heldout):
        ours, *theirs = referee(args.model, [best, *rivals], heldout, 0 if place else args.solve)
        report(heldout=heldout.name, **ours)
        for rival in theirs:
            report(heldout=heldout.name, **rival, ratio=ours["kl"] / rival["kl"])


if __name__ == "__main__":
    main()
