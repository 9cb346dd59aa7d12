"""Measures what sharing a prefix gains on the chats of `tool_chats.py`, against a version that shares none.

    python benchmarks/prefixes.py ibm-granite/granite-4.0-350m --peer CHECKOUT/src --work FOLDER

CHECKOUT is this repository at 3238f32, with its engine built. Files that are in FOLDER already are kept.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from runs import peak_bytes, report
from tool_chats import tool_chats

LONG_TOKENS = 32_768
SHALLOW_LAYERS = 2


def trimtab(*arguments, peer=None):
    """Run a command with an empty cache, and return its result and its seconds."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TRIMTAB_CACHE": cache} | ({"PYTHONPATH": str(peer)} if peer else {})
        command = [sys.executable, "-m", "trimtab", *map(str, arguments), "--json"]
        started = time.monotonic()
        printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
        return json.loads(printed), time.monotonic() - started


def write_chats(path, chats):
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    return path


def gate_time(args, data):
    file = args.work / "q8_0.gguf"
    if not file.exists():
        trimtab("export", args.model, "--quant", "q8_0", "--out", file, peer=args.peer)
    gate = ["gate", args.model, file, "--data", data, "--tokens", 2000]
    theirs, their_seconds = trimtab(*gate, peer=args.peer)
    ours, our_seconds = trimtab(*gate, "--task", "none")
    report(tokens=[ours["tokens"], theirs["tokens"]], seconds=[our_seconds, their_seconds])
    report(gate_time_ratio=our_seconds / their_seconds)


def heldout_kl(args, data):
    """Both files are scored by one gate, on chats whose messages are not in the data."""
    known = {chat["messages"][1]["content"] for chat in tool_chats(300)}
    fresh = [chat for chat in tool_chats(400, seed=1) if chat["messages"][1]["content"] not in known]
    holdout = write_chats(args.work / "fresh.jsonl", fresh)
    kls = []
    for name, peer, flags in (("ours", None, ["--task", "none"]), ("peer", args.peer, [])):
        file = args.work / f"{name}.gguf"
        if not file.exists():
            export = ["export", args.model, "--data", data, "--size", "170MB", "--tokens", 4096, "--out", file]
            result, seconds = trimtab(*export, *flags, peer=peer)
            report(file=name, records=result.get("calibration_records"), seconds=seconds)
        result, _ = trimtab("gate", args.model, file, "--data", holdout, "--tokens", 4096, "--task", "none")
        report(file=name, bytes=file.stat().st_size, kl=result["kl"], tokens=result["tokens"])
        kls.append(result["kl"])
    report(kl_ratio=kls[0] / kls[1])


def long_prompt_memory(args, data):
    """Prune and repair on chats that share a system prompt of random digits, each of which is a token.

    One layer runs at a time, so a copy with only the first few needs as much memory, and far less time.
    """
    shallow = args.work / "shallow"
    if not shallow.exists():
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        config = AutoConfig.from_pretrained(args.model)
        config.num_hidden_layers = SHALLOW_LAYERS
        config.layer_types = config.layer_types[:SHALLOW_LAYERS]
        AutoModelForCausalLM.from_pretrained(args.model, config=config).save_pretrained(shallow)
        AutoTokenizer.from_pretrained(args.model).save_pretrained(shallow)
    rng = random.Random(0)
    for tokens in (LONG_TOKENS // 16, LONG_TOKENS):
        system = "".join(rng.choice("0123456789") + "," for _ in range((tokens - 800) // 2))
        chats = tool_chats(40)
        for chat in chats:
            chat["messages"][0] = {"role": "system", "content": system}
        long = write_chats(args.work / "long.jsonl", chats)
        with tempfile.TemporaryDirectory(dir=args.work) as folder:
            shrink = ["shrink", shallow, "--neurons", "75%", "--data", long, "--tokens", 1024, "--task", "none"]
            shrink += ["--force", "--out", Path(folder, "small"), "--json"]
            report(prompt_tokens=tokens, peak_bytes=peak_bytes("-m", "trimtab", *shrink))


def main():
    parts = {part.__name__: part for part in (gate_time, heldout_kl, long_prompt_memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--peer", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    data = write_chats(args.work / "tool-chats.jsonl", tool_chats(300))
    for name in args.parts:
        parts[name](args, data)


if __name__ == "__main__":
    main()
