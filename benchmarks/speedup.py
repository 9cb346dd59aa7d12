"""The CPU time and the KL of `shrink --size`, over those of version 0.1.0 with as many calibration tokens.

    git worktree add old 3238f32 && (cd old && python setup.py build_ext --inplace) && pip install chardet
    python benchmarks/speedup.py MODEL 130MB --old old/src --calibration data/gsm8k-calibration.jsonl \\
        --heldout data/gsm8k-heldout.jsonl --work FOLDER

Files that are already in the work folder are not made again.
"""

import argparse
from pathlib import Path

from quantize import add_flags, figures_of, make
from runs import referee, report


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("size")
    parser.add_argument("--old", type=Path, required=True, help="the src folder of 3238f32")
    add_flags(parser)
    args = parser.parse_args()
    old = make(args, f"{args.size}-old", "shrink", "--size", args.size, source=args.old.resolve())
    new = make(args, args.size, "shrink", "--size", args.size)
    report(cpu_time_ratio=figures_of(new)["cpu_seconds"] / figures_of(old)["cpu_seconds"])
    for heldout in args.heldout:
        new_kl, old_kl = (line["kl"] for line in referee(args.model, [new, old], heldout))
        report(heldout=heldout.name, new=new_kl, old=old_kl, ratio=new_kl / old_kl)


if __name__ == "__main__":
    main()
