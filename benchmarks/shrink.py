"""Measures pruning against the published methods, and its cost against a forward pass in transformers."""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

from runs import Run, python, referee, report

TOKENS = 16_384


@dataclass(frozen=True)
class Suite:
    model: str
    baseline: str
    targets: tuple[str, ...]


SUITES = {
    "granite": Suite("ibm-granite/granite-3.1-1b-a400m-instruct", "--experts 16 --score reap", ("--experts 16",)),
    "smollm": Suite(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "--layers 24 --score block-influence", ("--layers 24", "--keep 84.2%")
    ),
}


def measure(suite: Suite, args: argparse.Namespace, work: Path) -> None:
    def trimtab(command: str, out: Path, *flags: object, tokens: int = TOKENS) -> Run:
        shared = ("--data", args.calibration, "--tokens", tokens, "--out", out, "--json")
        gating = ("--task", "none", "--force") if command == "shrink" else ()
        return python("-m", "trimtab", command, suite.model, *shared, *gating, *flags)

    reuse = ("--observations", work / "observations")
    observed = trimtab("observe", work / "observations")
    if args.cost:
        stock = python(Path(__file__).with_name("stock_forward.py"), suite.model, args.calibration, TOKENS)
        one_pass = stock.lines[0]["seconds"]
        report(work="stock forward", seconds=one_pass, peak_bytes=stock.peak_bytes)
        report(work="observe", passes=observed.seconds / one_pass, peak_bytes=observed.peak_bytes)

    folders = [work / str(number) for number in range(len(suite.targets))]
    for target, folder in zip(suite.targets, folders, strict=True):
        run = trimtab("shrink", folder, *target.split(), *(() if args.cost else reuse))
        [result] = run.lines
        report(work=target, plan=result["plan"], gate_kl=result["kl"])
        if args.cost:
            report(work=target, passes=result["seconds_before_gate"] / one_pass, peak_bytes=run.peak_bytes)
    # The baseline's choice comes from the observations alone, so --tokens only shortens its own gate.
    trimtab("shrink", work / "baseline", *suite.baseline.split(), "--no-repair", *reuse, tokens=1024)

    baseline, *ours = referee(suite.model, [work / "baseline", *folders], args.heldout)
    report(work="baseline", **baseline)
    for target, scored in zip(suite.targets, ours, strict=True):
        if scored["parameters_kept"] > baseline["parameters_kept"]:
            raise SystemExit(f"{target} kept more parameters than the baseline")
        report(work=target, ratio=scored["kl"] / baseline["kl"], **scored)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    for flag in ("--calibration", "--heldout"):
        parser.add_argument(flag, type=Path, required=True)
    parser.add_argument("--cost", action="store_true", help="also measure time and memory; needs a quiet machine")
    parser.add_argument("--keep-in", type=Path, help="a new folder in which to leave the models")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(SUITES[args.suite], args, args.keep_in or Path(scratch))


if __name__ == "__main__":
    main()
