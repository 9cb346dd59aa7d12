"""The KL of `shrink --size` over that of `export --size`, which quantizes alone, on the same tokens.

    python benchmarks/tool_chats.py 300 > tool-chats.jsonl
    python benchmarks/planner.py MODEL 125MB 170MB --calibration tool-chats.jsonl --work FOLDER

It says whether the files are the same, and the referee scores both on any `--heldout`. That reads no tool calls, so
compare those with `trimtab gate`: the two commands' own gates score different numbers of tokens.
Files that are already in the work folder are not made again.
"""

import argparse
import filecmp

from quantize import add_flags, make
from runs import referee, report


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("sizes", nargs="+")
    add_flags(parser)
    args = parser.parse_args()
    for size in args.sizes:
        planned = make(args, size, "shrink", "--size", size)
        alone = make(args, f"{size}-alone", "export", "--size", size)
        report(size=size, same_file=filecmp.cmp(planned, alone, shallow=False))
        for heldout in args.heldout:
            planned_kl, alone_kl = (line["kl"] for line in referee(args.model, [planned, alone], heldout))
            report(size=size, heldout=heldout.name, planned=planned_kl, alone=alone_kl, ratio=planned_kl / alone_kl)


if __name__ == "__main__":
    main()
