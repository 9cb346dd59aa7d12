"""Measures calibrated Q4_0 against llama-quantize's plain Q4_0. llama.cpp runs both, and the F16 file. Prints JSON."""

import argparse
import subprocess
import tempfile
from pathlib import Path

from engine import PREFILL, kl, log_probs
from engines import Peer
from runs import python, report

from trimtab.gguf.header import read_gguf
from trimtab.text.gguf_tokenizer import GgufTokenizer

TOKENS, HELDOUT_ROWS = 16_384, 6


def measure(args: argparse.Namespace, work: Path) -> None:
    exact, plain, ours = (work / f"{name}.gguf" for name in ("f16", "plain", "calibrated"))
    export = ("-m", "trimtab", "export", args.model, "--json")
    python(*export, "--quant", "f16", "--out", exact)
    subprocess.run([args.llama_quantize, exact, plain, "Q4_0"], check=True, capture_output=True)
    run = python(*export, "--quant", "q4_0", "--data", args.calibration, "--tokens", TOKENS, "--out", ours)
    sizes = [sum(tensor.size for tensor in read_gguf(file).tensors.values()) for file in (ours, plain)]
    report(model=args.model, seconds=run.seconds, peak_bytes=run.peak_bytes, size_ratio=sizes[0] / sizes[1])
    for heldout in args.heldout:
        ids = GgufTokenizer(read_gguf(exact)).encode(heldout.read_text()[: 8 * HELDOUT_ROWS * PREFILL])
        expected = log_probs(Peer(exact), ids, HELDOUT_ROWS)
        calibrated, theirs = (kl(expected, log_probs(Peer(file), ids, HELDOUT_ROWS)) for file in (ours, plain))
        report(heldout=heldout.name, calibrated=calibrated, plain=theirs, ratio=calibrated / theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--heldout", type=Path, nargs="+", required=True, help="text files")
    parser.add_argument("--llama-quantize", default="llama-quantize")
    parser.add_argument("--keep-in", type=Path, help="a new folder in which to leave the files")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(args, args.keep_in or Path(scratch))


if __name__ == "__main__":
    main()
