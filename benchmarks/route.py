"""The share of GSM8K that a route sends on, against random routing's at the same accuracy. Prints a JSON line.

    python benchmarks/route.py SMALL.gguf LARGE.gguf --data data/gsm8k-calibration.jsonl \
        --holdout data/gsm8k-heldout.jsonl

The rule is fitted on the last `--fit` lines of the data, less any that a model was calibrated on, and reported on all
of the holdout. Answers are cached as `trimtab route` caches them; the timed ones never are.
"""

import argparse
import tempfile
from pathlib import Path

from runs import report

import trimtab


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("small")
    parser.add_argument("large")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--holdout", type=Path, required=True)
    parser.add_argument("--fit", type=int, default=150)
    parser.add_argument("--max-drop", default="2%")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "fit.jsonl")
        data.write_bytes(b"\n".join(args.data.read_bytes().splitlines()[-args.fit :]))
        given = {name: getattr(args, name) for name in ("small", "large", "holdout", "max_drop", "threads")}
        problems = max(args.fit, len(args.holdout.read_bytes().splitlines()))
        fixed = {"task": "number", "max_tokens": 384, "force": True, "out": Path(folder, "route.json")}
        result = trimtab.route(trimtab.RouteOptions(data=data, problems=problems, **given, **fixed))
    report(
        **result.model_dump(mode="json", exclude={"curve", "out", "report"}),
        time_ratio=result.timing.seconds / result.timing.seconds_large,
    )


if __name__ == "__main__":
    main()
