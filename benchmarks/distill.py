"""What distillation adds to `shrink --effort normal`: the same file's KL before and after it. Prints JSON lines.

    python benchmarks/distill.py MODEL --size 430MB --data data --work FOLDER

`--effort best` also calibrates on more tokens and tries more scales, which this leaves out. A stopped run resumes.
"""

import argparse
import resource
import shutil
import time
from pathlib import Path
from unittest import mock

from runs import referee, report

import trimtab
from trimtab.pipeline.job import EFFORTS
from trimtab.pipeline.refine import refine


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--size", required=True)
    parser.add_argument("--data", type=Path, required=True, help="the folder that data.py wrote")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--times", type=int, default=EFFORTS["best"].distillation, help="the calibration's tokens")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    data, heldout = (args.data / f"gsm8k-{name}.jsonl" for name in ("calibration", "heldout"))
    normal = args.work / "normal.gguf"
    distilled = args.work / "distilled.gguf"

    def watched(inputs, text, target, recipe, model):
        shutil.copyfile(model.path, normal)
        started = time.monotonic()
        result = refine(inputs, text, target, recipe, model)
        report(work="distil", seconds=time.monotonic() - started)
        return result

    if not distilled.exists():
        effort = EFFORTS["normal"]._replace(distillation=args.times)
        options = trimtab.ShrinkOptions(
            model=args.model, data=data, holdout=heldout, size=args.size, task="none", force=True, out=distilled
        )
        with mock.patch.dict(EFFORTS, normal=effort), mock.patch("trimtab.pipeline.run.refine", watched):
            result = trimtab.shrink(options)
        figures = result.model_dump(mode="json", include={"plan", "training", "seconds_before_gate", "kl"})
        report(work="shrink", peak_kilobytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, **figures)
    before, after = referee(args.model, [normal, distilled], heldout)
    report(work="score", normal=before["kl"], distilled=after["kl"], ratio=after["kl"] / before["kl"])


if __name__ == "__main__":
    main()
