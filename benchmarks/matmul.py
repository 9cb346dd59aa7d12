"""Each type's kernel, in billions of weights a second times the rows, on a matrix that no cache holds."""

import argparse

from runs import report

from trimtab.engine.codebooks import COMPACT, LATTICES
from trimtab.engine.model import kernel_sets
from trimtab.engine.parts import Kernel
from trimtab.engine.speeds import measure_bandwidth, measure_kernels
from trimtab.formats.gguf.types import NATIVE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", default=list(NATIVE))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 4, 16, 256])
    parser.add_argument("--kernels", nargs="+", default=kernel_sets()[:-1], choices=kernel_sets())
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    report(gigabytes_per_second=round(measure_bandwidth(args.threads) / 1e9, 1))
    named = {type: Kernel(type) for type in args.types}
    named |= {f"{type} expanded": Kernel(type, "expanded") for type in args.types if type in LATTICES}
    named |= {f"{type} compact": Kernel(type, "compact") for type in args.types if type in COMPACT}
    for kernels in args.kernels:
        for rows in args.rows:
            speeds = measure_kernels(named.values(), args.threads, rows, kernels)
            report(
                kernels=kernels,
                rows=rows,
                **{name: round(rows * speeds[kernel] / 1e9, 1) for name, kernel in named.items()},
            )


if __name__ == "__main__":
    main()
