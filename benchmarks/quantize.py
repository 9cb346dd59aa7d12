"""`export --size` against llama-quantize with an importance matrix from the same tokens, at the same bytes.

    python benchmarks/quantize.py MODEL IQ3_XXS Q4_K_M --calibration data/gsm8k-calibration.jsonl \\
        --heldout data/gsm8k-heldout.jsonl data/wikitext2-heldout.txt --llama-cpp FOLDER --work FOLDER

Files that are already in the work folder are not made again. The referee scores both sides.
"""

import argparse
import json
import resource
import subprocess
from pathlib import Path

from runs import python, referee, report

from trimtab.data.calibration import calibration_rows
from trimtab.data.files import read_data
from trimtab.data.rows import RowMaker
from trimtab.data.splits import split_records
from trimtab.models.source import find_model
from trimtab.system.machine import cores
from trimtab.text.tokenizer import Tokenizer


def calibration_ids(args):
    """Return the rows that trimtab calibrates on, as lists of token ids."""
    source = find_model(args.model)
    maker = RowMaker(Tokenizer(source), source.config["max_position_embeddings"], source.config["vocab_size"])
    rows = calibration_rows(split_records(read_data([str(args.calibration)])), maker, args.tokens).rows
    return [[int(token) for token in row.ids] for row in rows]


def calibration_text(args):
    tokenizer = Tokenizer(find_model(args.model))
    return "".join(tokenizer.decode(ids) for ids in calibration_ids(args))


def llama_cpp(args, tool, *arguments):
    """Run one of llama.cpp's programs, and return its CPU seconds."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([args.llama_cpp / tool, *map(str, arguments)], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def figures_path(file):
    return file.with_name(f"{file.name.removesuffix('.gguf')}.json")


def keep_figures(file, **figures):
    figures_path(file).write_text(json.dumps(figures))
    report(made=file.name, **figures)


def figures_of(file):
    """Return what was measured when the file was made."""
    return json.loads(figures_path(file).read_text())


def add_flags(parser):
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--heldout", type=Path, nargs="*", default=[])
    parser.add_argument("--tokens", type=int, default=16_384)
    parser.add_argument("--llama-cpp", type=Path, default=".tools/llama.cpp/bin", help="the folder of its programs")
    parser.add_argument("--work", type=Path, required=True)


def path_for(args, ending, suffix=".gguf"):
    args.work.mkdir(parents=True, exist_ok=True)
    return args.work / f"{Path(args.model).name}-{args.calibration.stem}-{ending}{suffix}"


def rival(args, preset):
    """Return llama-quantize's file, with an importance matrix from the tokens that trimtab calibrates on."""
    exact = args.work / f"{Path(args.model).name}-f16.gguf"
    imatrix = path_for(args, "imatrix")
    if not exact.exists():
        python("-m", "trimtab", "export", args.model, "--json", "--quant", "f16", "--out", exact)
    if not imatrix.exists():
        text = imatrix.with_suffix(".txt")
        text.write_text(calibration_text(args))
        flags = ("--process-output", "--parse-special", "--no-ppl", "-t", cores())
        seconds = llama_cpp(args, "llama-imatrix", "-m", exact, "-f", text, "-o", imatrix, *flags)
        keep_figures(imatrix, cpu_seconds=seconds)
    theirs = path_for(args, f"{preset}-theirs")
    if not theirs.exists():
        seconds = llama_cpp(args, "llama-quantize", "--imatrix", imatrix, exact, theirs, preset, cores())
        keep_figures(theirs, bytes=theirs.stat().st_size, cpu_seconds=seconds + figures_of(imatrix)["cpu_seconds"])
    return theirs


def make(args, name, command, *flags, source=None, suffix=".gguf"):
    """Return the file that a command of trimtab's makes from the calibration. `source` is that of version 0.1.0."""
    out = path_for(args, f"{name}-ours", suffix)
    if not out.exists():
        data = ["--data", args.calibration]
        if args.tokens:
            data += ["--tokens", args.tokens]
        gating = () if source else ("--task", "none", "--force")  # as 0.1.0 does by default
        run = python(
            "-m", "trimtab", command, args.model, *flags, *data, *gating, "--json", "--out", out, source=source
        )
        figures = {key: run.lines[0].get(key) for key in ("bytes", "estimated_kl", "kl", "plan")}
        keep_figures(out, seconds=run.seconds, cpu_seconds=run.cpu_seconds, peak_bytes=run.peak_bytes, **figures)
    return out


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("presets", nargs="+")
    add_flags(parser)
    args = parser.parse_args()
    for preset in args.presets:
        theirs = rival(args, preset)
        ours = make(args, preset, "export", "--size", f"{theirs.stat().st_size}B")
        report(preset=preset, cpu_time_ratio=figures_of(ours)["cpu_seconds"] / figures_of(theirs)["cpu_seconds"])
        for heldout in args.heldout:
            our_kl, their_kl = (line["kl"] for line in referee(args.model, [ours, theirs], heldout))
            report(preset=preset, heldout=heldout.name, ours=our_kl, theirs=their_kl, ratio=our_kl / their_kl)


if __name__ == "__main__":
    main()
