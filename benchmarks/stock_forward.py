"""Times one float32 forward pass of stock transformers over the rows that trimtab calibrates on.

    stock_forward.py MODEL DATA TOKENS

The rows are batched by length as trimtab batches them. Loading is not timed.
"""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM

from trimtab.data.calibration import calibration_rows
from trimtab.data.files import read_data
from trimtab.data.splits import split_records
from trimtab.layerwise.batches import chunk_rows
from trimtab.layerwise.loading import open_model


def main(name: str, data: str, tokens: str) -> None:
    rows = calibration_rows(split_records(read_data([data])), open_model(name, "cpu").row_maker, int(tokens)).rows
    chunks = chunk_rows(sorted(rows, key=lambda row: len(row.ids)), torch.device("cpu"))
    batches = [batch.ids for chunk in chunks for batch in chunk.batches]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.inference_mode():
        model(batches[-1][:1, :32])
        started = time.monotonic()
        for batch in batches:
            model(batch, use_cache=False)
    print(json.dumps({"seconds": time.monotonic() - started}))


if __name__ == "__main__":
    main(*sys.argv[1:])
