"""Each type's kernel, in billions of weights a second times the rows, on a matrix that no cache holds."""

import argparse

from runs import report

from trimtab.engine.model import kernel_sets
from trimtab.engine.speeds import measure_bandwidth, measure_types
from trimtab.formats.gguf.types import NATIVE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", default=list(NATIVE))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 4, 16, 256])
    parser.add_argument("--kernels", nargs="+", default=kernel_sets()[:-1], choices=kernel_sets())
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    report(gigabytes_per_second=round(measure_bandwidth(args.threads) / 1e9, 1))
    for kernels in args.kernels:
        for rows in args.rows:
            speeds = measure_types(args.types, args.threads, rows, kernels)
            report(kernels=kernels, rows=rows, **{type: round(rows * one / 1e9, 1) for type, one in speeds.items()})


if __name__ == "__main__":
    main()
