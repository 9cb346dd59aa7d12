"""`shrink --to mlx` against `mlx_lm.convert`, at the same bytes.

    python benchmarks/against_mlx.py MODEL 4 3 --calibration data/gsm8k-calibration.jsonl \\
        --heldout data/gsm8k-heldout.jsonl --work FOLDER

Folders that are already in the work folder are not made again. The referee scores both sides in mlx-lm.
"""

import argparse
from pathlib import Path

from mlx_lm import convert
from quantize import add_flags, make
from referee import weight_bytes
from runs import referee, report


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("bits", type=int, nargs="+")
    add_flags(parser)
    args = parser.parse_args()
    for bits in args.bits:
        theirs = args.work / f"{Path(args.model).name}-mlx-{bits}-theirs"
        if not theirs.exists():
            convert(args.model, str(theirs), quantize=True, q_bits=bits)
        ours = make(args, f"mlx-{bits}", "shrink", "--to", "mlx", "--size", f"{weight_bytes(theirs)}B", suffix="")
        for heldout in args.heldout:
            our_figures, their_figures = referee(args.model, [ours, theirs], heldout)
            ratio = our_figures["kl"] / their_figures["kl"]
            report(bits=bits, heldout=heldout.name, ours=our_figures, theirs=their_figures, ratio=ratio)


if __name__ == "__main__":
    main()
