"""Measures what shrinking a large model takes, on random layers of its shape. It needs no network.

    python benchmarks/large.py cost llama-3-8b qwen3-30b-a3b --tokens 8192 --work FOLDER
    python benchmarks/large.py launches llama-3-8b qwen3-30b-a3b --tokens 2048 --old old/src --work FOLDER
    python benchmarks/large.py forecast llama-3-8b --work FOLDER

`cost` shrinks two layers, and extrapolates their time to the whole model. `launches` counts what `export --data` asks
of an emulated GPU, beside version 0.1.0, which `speedup.py` says how to build. `forecast` prints what `--dry-run` says
of the whole model on an emulated H100.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from random_layers import SHAPES, write_config
from runs import python, report

HERE = Path(__file__).parent
EMULATOR = ("-P", HERE.parent / "tests/support/emulated_gpu.py")  # its folder would hide `tokenizers`
H100_GIGABYTES = 85
LAYERS = 2
BITS = 3.2
SMALL_VOCABULARY = 512
GATING = ("--task", "none", "--force")
PRUNING = {"llama-3-8b": ("--neurons", "75%"), "qwen3-30b-a3b": ("--experts", "75%", "--neurons", "100%")}


def random_model(args, shape, layers, vocabulary):
    narrow = ["--narrow"] if args.narrow else []
    folder = args.work / "".join((f"{shape}-{layers}-{vocabulary}", *narrow))
    if not (folder / "model.safetensors").exists():
        python(HERE / "random_layers.py", shape, folder, "--layers", layers, "--vocabulary", vocabulary, *narrow)
    return folder


def data_flags(args):
    return ("--data", "sample:python", *(("--tokens", args.tokens) if args.tokens else ()))


def cost(args, shape, scratch):
    """A quarter of the neurons or experts is pruned, since repair takes the most memory."""
    model = random_model(args, shape, LAYERS, SHAPES[shape]["vocab_size"])
    size = int((model / "model.safetensors").stat().st_size * BITS / 16)
    target = ("--size", f"{size}B", "--layers", LAYERS, *PRUNING[shape])
    flags = (*target, *data_flags(args), *GATING, "--device", args.device, "--json", "--out", scratch / "small.gguf")
    run = python(HERE / "time_layers.py", "shrink", model, *flags)
    result, times = run.lines
    total = run.cpu_seconds if args.device == "cpu" else run.seconds
    in_layers = times["cpu_seconds" if args.device == "cpu" else "seconds"]
    whole = total + in_layers * (SHAPES[shape]["num_hidden_layers"] / LAYERS - 1)
    figures = {"tokens": result["calibration_tokens"], "peak_bytes": run.peak_bytes, "gpu_bytes": times["gpu_bytes"]}
    report(shape=shape, **figures, seconds=total, seconds_in_layers=in_layers, estimated_minutes_whole=whole / 60)


def launches(args, shape, scratch):
    model = random_model(args, shape, args.layers, SMALL_VOCABULARY)

    def counts(name, *flags, source=None):
        output = ("--device", "cuda", "--json", "--out", scratch / f"{name}.gguf")
        command = list(map(str, ("export", model, "--bits", BITS, *data_flags(args), *flags, *output)))
        found = python(*EMULATOR, H100_GIGABYTES, json.dumps([command]), source=source).lines[-1]
        report(shape=shape, version=name, **found)
        return found

    new = counts("new", *GATING)
    if args.old:
        old = counts("old", source=args.old.resolve())
        report(shape=shape, **{key: new[key] / old[key] for key in ("launches", "syncs", "uploaded_bytes")})


def forecast(args, shape, scratch):
    """The dry run then stops, since there are no weights."""
    write_config(scratch, shape)
    command = list(map(str, ("shrink", scratch, "--to", "gguf", "--size", args.size, *data_flags(args), "--dry-run")))
    subprocess.run([sys.executable, *EMULATOR, str(H100_GIGABYTES), json.dumps([command])], check=True)


def main():
    parts = {part.__name__: part for part in (cost, launches, forecast)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--work", type=Path, required=True, help="a folder in which the models stay")
    parser.add_argument("--tokens", type=int, help="by default trimtab's own budget")
    parser.add_argument("--device", default="cpu", help="for cost")
    parser.add_argument("--layers", type=int, default=LAYERS, help="for launches")
    parser.add_argument("--narrow", action="store_true", help="small widths, to count the syncs of many tokens")
    parser.add_argument("--old", type=Path, help="for launches: the src folder of 3238f32")
    parser.add_argument("--size", default="3.2GB", help="for forecast")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    for shape in args.shapes:
        with tempfile.TemporaryDirectory(dir=args.work) as scratch:
            os.environ["TRIMTAB_CACHE"] = f"{scratch}/cache"
            parts[args.part](args, shape, Path(scratch))


if __name__ == "__main__":
    main()
