"""`trimtab train`: what it teaches, how much of a cut it heals, and its speed beside a plain peft loop.

    python benchmarks/train.py topics speed heal --data data --work FOLDER

Models that are already in the work folder are not made again. Prints JSON lines.
"""

import argparse
import json
import random
import re
import time
from pathlib import Path

from runs import python, referee, report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 8
TIMED_BATCHES = 8
ROUNDS = 2


def trimtab(*arguments):
    run = python("-m", "trimtab", *arguments, "--json")
    return run.lines[0] | {"seconds": run.seconds, "peak_bytes": run.peak_bytes}


def passages(args):
    """Write each tagged passage as a prompt whose answer is its topic, and return the train and the test file."""
    splits = {"train": {}, "test": {}}
    for line in map(json.loads, (args.data / "topics.jsonl").read_bytes().splitlines()):
        for topic, text in re.findall(r"<(\w+)>(.*?)</\1>", " ".join(line["record"].values()), re.DOTALL):
            splits[line["split"]][text] = json.dumps({"prompt": text, "response": topic})
    for name, records in splits.items():
        (args.work / f"topics-{name}.jsonl").write_text("\n".join(records.values()) + "\n")
    return [args.work / f"topics-{name}.jsonl" for name in splits]


def topics(args):
    train, test = passages(args)
    gate = ("--holdout", test, "--task", "exact", "--problems", 500, "--max-tokens", 8, "--epochs", 1)
    model = MODEL
    for seed in range(2):  # a second epoch goes on from the first one's result
        out = args.work / f"topics-{seed}"
        result = trimtab("train", model, "--data", train, *gate, "--seed", seed, "--out", out)
        model = out
        figures = {key: result["training"][key] for key in ("tokens", "seconds", "validation_loss")}
        report(work="topics", task=result["task"], training=figures, seconds=result["seconds"])


def speed(args):
    """Time both loops in turn on the same rows, with the same LoRA, batch size, optimizer and precision."""
    import peft
    import torch
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForCausalLM

    from trimtab.data.files import read_data
    from trimtab.data.splits import distinct
    from trimtab.layerwise.loading import open_model
    from trimtab.training.finetuning import FineTuning, Hyperparameters
    from trimtab.training.next_token import supervised

    model = open_model(MODEL, "cpu")
    rows = model.row_maker.take(distinct(read_data([str(passages(args)[0])])), 100_000)
    rows = random.Random(0).sample(rows, BATCH * TIMED_BATCHES)
    dtype = model.layerwise.dtype

    def ours():
        return FineTuning(model, Hyperparameters(1, BATCH, 16, 5e-4, 0)).fit(supervised(rows), [], None).seconds

    def plain(attention):
        stock = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, attn_implementation=attention)
        adapted = peft.get_peft_model(stock, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
        optimizer = torch.optim.AdamW([one for one in adapted.parameters() if one.requires_grad], 5e-4, fused=True)
        started = time.monotonic()
        for batch in (rows[first : first + BATCH] for first in range(0, len(rows), BATCH)):
            ids = pad_sequence([torch.tensor(row.ids) for row in batch], batch_first=True)
            scored = pad_sequence([torch.tensor(row.scored) for row in batch], batch_first=True)
            with torch.autocast("cpu", torch.bfloat16, dtype == torch.bfloat16):
                loss = adapted(input_ids=ids, labels=ids.where(scored, -100), use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return time.monotonic() - started

    tokens = sum(len(row.ids) for row in rows)
    for _ in range(ROUNDS):
        own = ours()
        peers = {attention: plain(attention) for attention in ("sdpa", "eager")}
        report(work="speed", tokens_per_second=tokens / own, over={name: one / own for name, one in peers.items()})


def heal(args):
    calibration, heldout = (args.data / f"gsm8k-{name}.jsonl" for name in ("calibration", "heldout"))
    data = ("--data", calibration, "--holdout", heldout, "--task", "none", "--force")
    cut = args.work / "cut"
    healed = args.work / "healed"
    if not cut.exists():
        report(work="shrink", seconds=trimtab("shrink", MODEL, *data, "--keep", "70%", "--out", cut)["seconds"])
    if not healed.exists():
        result = trimtab("train", cut, "--teacher", MODEL, *data, "--tokens", 65_536, "--epochs", 1, "--out", healed)
        report(work="train", seconds=result["seconds"], peak_bytes=result["peak_bytes"])
    before, after = referee(MODEL, [cut, healed], heldout)
    report(work="heal", repaired=before["kl"], healed=after["kl"], ratio=after["kl"] / before["kl"])


def main():
    works = {work.__name__: work for work in (topics, speed, heal)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="+", choices=works)
    parser.add_argument("--data", type=Path, required=True, help="the folder that data.py wrote")
    parser.add_argument("--work", type=Path, required=True)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    for name in args.works:
        works[name](args)


if __name__ == "__main__":
    main()
