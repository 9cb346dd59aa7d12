"""Makes llm-compressor's W4A16 checkpoint with GPTQ at its defaults. It runs in llm-compressor's own environment.

    python benchmarks/llm_compressor_gptq.py MODEL ROWS.json OUT

ROWS.json has a list of token ids for each row. The model is calibrated in float32, since bfloat16 is very slow on many
CPUs, and is saved in bfloat16.
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer


def main():
    name, rows_file, out = sys.argv[1:]
    rows = json.loads(Path(rows_file).read_text())
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_list([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in rows]),
        recipe=GPTQModifier(targets="Linear", scheme="W4A16", ignore=["lm_head"]),
        max_seq_length=max(map(len, rows)),
        num_calibration_samples=len(rows),
    )
    model.to(torch.bfloat16).save_pretrained(out, save_compressed=True)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    main()
