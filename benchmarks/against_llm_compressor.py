"""`shrink --scheme w4a16` against llm-compressor's GPTQ at W4A16, from the same tokens. The bytes are the same.

    python -m venv rival && rival/bin/pip install llmcompressor==0.15.0
    python benchmarks/against_llm_compressor.py MODEL --python rival/bin/python \\
        --calibration data/gsm8k-calibration.jsonl --heldout data/gsm8k-heldout.jsonl --work FOLDER

Folders that are already in the work folder are not made again. The referee scores both sides in transformers.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from quantize import add_flags, calibration_ids, make, path_for
from runs import report_ratios


def rival(args):
    theirs = path_for(args, "w4a16-theirs", suffix="")
    if not theirs.exists():
        rows = path_for(args, "rows", suffix=".json")
        rows.write_text(json.dumps(calibration_ids(args)))
        script = Path(__file__).with_name("llm_compressor_gptq.py")
        subprocess.run([args.python, script, args.model, rows, theirs], check=True, stdout=sys.stderr)
    return theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--python", type=Path, required=True, help="of an environment that has llm-compressor")
    add_flags(parser)
    args = parser.parse_args()
    theirs = rival(args)
    ours = make(args, "w4a16", "shrink", "--to", "compressed-tensors", "--scheme", "w4a16", suffix="")
    report_ratios(args.model, ours, [theirs], args.heldout)


if __name__ == "__main__":
    main()
