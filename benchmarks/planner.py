"""The KL of `shrink --size` over that of `export --size`, which quantizes alone, on the same tokens.

    python benchmarks/tool_chats.py 300 > tool-chats.jsonl
    python benchmarks/planner.py MODEL 125MB 170MB --calibration tool-chats.jsonl --work FOLDER

Both gates hold out the same records. The referee, which reads no tool calls, also scores both files on any `--heldout`.
Files that are already in the work folder are not made again.
"""

import argparse

from quantize import add_flags, figures_of, make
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
        report(size=size, gate_ratio=figures_of(planned)["kl"] / figures_of(alone)["kl"])
        for heldout in args.heldout:
            planned_kl, alone_kl = (line["kl"] for line in referee(args.model, [planned, alone], heldout))
            report(size=size, heldout=heldout.name, planned=planned_kl, alone=alone_kl, ratio=planned_kl / alone_kl)


if __name__ == "__main__":
    main()
