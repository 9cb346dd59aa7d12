"""Makes auto-round's GGUF from the text that trimtab calibrates on. It needs `pip install auto-round==0.16.1`.

    python benchmarks/auto_round_gguf.py MODEL Q2_K_S --calibration data/gsm8k-calibration.jsonl --work FOLDER

Its default batch, of 8 x 2,048 tokens, would take many hours on a CPU, so the batch is a flag.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from auto_round import AutoRound
from quantize import add_flags, calibration_text, keep_figures, path_for
from transformers import AutoTokenizer

SEQUENCE = 512


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("preset")
    parser.add_argument("--steps", type=int, default=200, help="for each layer")
    parser.add_argument("--batch", type=int, default=4, help=f"sequences of {SEQUENCE} tokens")
    add_flags(parser)
    parser.set_defaults(tokens=65_536)
    args = parser.parse_args()

    ids = AutoTokenizer.from_pretrained(args.model).encode(calibration_text(args), add_special_tokens=False)
    sequences = list(torch.tensor(ids[: len(ids) // SEQUENCE * SEQUENCE]).view(-1, 1, SEQUENCE))
    out = path_for(args, f"{args.preset}-auto-round")
    started = time.process_time()
    tuner = AutoRound(
        args.model,
        scheme=f"GGUF:{args.preset}",
        dataset=sequences,
        nsamples=len(sequences),
        seqlen=SEQUENCE,
        batch_size=args.batch,
        iters=args.steps,
        enable_alg_ext=True,  # SignRound's second version, which its docs advise for 2 bits
        device_map="cpu",
    )
    with tempfile.TemporaryDirectory(dir=args.work) as folder:
        tuner.quantize_and_save(folder, format=f"gguf:{args.preset.lower()}")
        [file] = Path(folder).rglob("*.gguf")
        file.rename(out)
    keep_figures(out, bytes=out.stat().st_size, cpu_seconds=time.process_time() - started)


if __name__ == "__main__":
    main()
