"""`shrink --to mlx` against `mlx_lm.convert` at the same bytes, and against mlx-lm's dynamic quantization.

    python benchmarks/against_mlx.py MODEL 4 3 --calibration data/gsm8k-calibration.jsonl \\
        --heldout data/gsm8k-heldout.jsonl --work FOLDER

Dynamic quantization mixes 4 and 5 bits, so it meets our file of 4, which is a tenth smaller. Folders that are already
in the work folder are not made again. The referee scores all in mlx-lm. On Linux, see `mlx_blas.py`.
"""

import argparse
from itertools import chain
from pathlib import Path

import mlx_blas  # noqa: F401

# isort: split
import mlx.core as mx
from mlx_lm import convert, load
from mlx_lm.quant.dynamic_quant import estimate_sensitivities, estimate_threshold
from quantize import add_flags, calibration_ids, make, path_for
from referee import weight_bytes
from runs import report_ratios

# The defaults of `mlx_lm.dynamic_quant`, whose command reads only a text that it downloads.
DYNAMIC = {"low_bits": 4, "low_group_size": 64, "high_bits": 5, "high_group_size": 64}
DYNAMIC_BITS = 5.0
SEQUENCE = 512


def converted(args, bits):
    out = args.work / f"{Path(args.model).name}-mlx-{bits}-theirs"
    if not out.exists():
        convert(args.model, str(out), quantize=True, q_bits=bits)
    return out


def sensitivities_of(args):
    ids = list(chain.from_iterable(calibration_ids(args)))
    sequences = mx.array(ids[: len(ids) // SEQUENCE * SEQUENCE]).reshape(-1, SEQUENCE)
    model, _ = load(args.model)
    model.set_dtype(mx.float32)  # bfloat16 is very slow on a CPU
    return dict(estimate_sensitivities(model, sequences, batch_size=1, **DYNAMIC))


def dynamic(args):
    out = path_for(args, "mlx-dynamic-theirs", suffix="")
    if not out.exists():
        sensitivities = sensitivities_of(args)
        threshold = estimate_threshold(load(args.model)[0], sensitivities, DYNAMIC_BITS, **DYNAMIC)

        def choose(path, _):
            level = "high" if sensitivities[path] > threshold else "low"
            return {"bits": DYNAMIC[f"{level}_bits"], "group_size": DYNAMIC[f"{level}_group_size"]}

        convert(args.model, str(out), quantize=True, q_bits=DYNAMIC["low_bits"], quant_predicate=choose)
    return out


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("bits", type=int, nargs="+")
    add_flags(parser)
    args = parser.parse_args()
    for bits in args.bits:
        rivals = [converted(args, bits)]
        if bits == DYNAMIC["low_bits"]:
            rivals.append(dynamic(args))
        ours = make(
            args,
            f"mlx-{bits}",
            "shrink",
            "--to",
            "mlx",
            "--no-prune",
            "--size",
            f"{weight_bytes(rivals[0])}B",
            suffix="",
        )
        report_ratios(args.model, ours, rivals, args.heldout)


if __name__ == "__main__":
    main()
