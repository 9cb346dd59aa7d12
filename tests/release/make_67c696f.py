"""Makes the files that 67c696f stored. Only `make.py` imports this, with that release's tests on the path."""

import csv
import os
import random
import shutil
import subprocess
from datetime import date
from pathlib import Path
from unittest.mock import patch

import deciders
import ggufs
import saes
import tiny
import torch

from tests.release.usage import ALL, CHAT, REQUESTS, TOOLS, command, served, write_json

PLAIN = "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}" + tiny.TEMPLATE
DATED = "{{ strftime_now('%d %b %Y') }}\n" + PLAIN
DAY = date(2025, 3, 14)  # of the receipts: neither today, nor the date that calibration gives a template
SMALL = {"num_hidden_layers": 2, "intermediate_size": 32, "max_position_embeddings": 512}
ONE_LAYER = SMALL | {"num_hidden_layers": 1}


def make_data():
    Path("data").mkdir()
    rng = random.Random(0)

    def turns(number):
        pair = tiny.chats(1, seed=number)[0]
        return [{"role": "user", "content": pair["question"]}, {"role": "assistant", "content": pair["answer"]}]

    def uneven(number):
        question = {"type": "noul", "instructions": "river", "label": number % 2 == 0}
        state = {"note": f"old {number}"} if number % 2 else f"é {number}"
        return {"state": state, "questions": {f"q{one}": question for one in range(number + 1)}}

    system = {"role": "system", "content": 'Be "brief", café.'}
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "time", "arguments": "{}"}}]}
    called = [call, {"role": "tool", "content": "seven", "tool_call_id": "1", "name": "time"}]
    chats = [{"messages": [system] * (number % 2) + turns(number)} for number in range(12)]
    chats += [{"messages": [turns(number)[0], *called, turns(number)[1]]} for number in range(12, 16)]
    chats += [{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": word}]} for word in "éb"]
    texts = [
        {"text": tiny.sentence(rng, 12) + " é石\n"[number % 4], "domain": "ab"[number % 2]} for number in range(20)
    ]
    pairs = [{"prompt": one["question"], "response": one["answer"]} for one in tiny.chats(8, seed=2)]
    pairs += [{"instruction": "counts", "input": word, "output": "seven"} for word in tiny.WORDS[:4]]
    for name, records in {
        "text": texts + texts[:1],
        "chats": chats,
        "pairs": tiny.chats(6, seed=1) + pairs,
        "tools": [{"messages": turns(100 + number), "tools": TOOLS} for number in range(15)],
        "tagged": saes.tagged(30),
        "requests": [deciders.every_kind() | {"state": "old river"}, *deciders.requests(3)],
        "uneven": map(uneven, range(15)),
    }.items():
        tiny.write_lines(Path(f"data/{name}.jsonl"), records)
    with Path("data/pairs.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [one.values() for one in tiny.chats(16, seed=1)]
        csv.writer(file, lineterminator="\n").writerows([("Question", "Answer"), *rows, ('a "b", é', "c\nd")])


def checkpoint(family, folder, template=DATED, **changes):
    """Save in float16, which every CPU runs in float32. Some would run bfloat16 as it is, and give other figures."""
    tiny.save_model(family, Path(folder), torch.float16, changes)
    Path(folder, "chat_template.jinja").write_text(template)
    return Path(folder)


def make_models():
    checkpoint("llama", "dense", **SMALL)
    checkpoint("qwen3_moe", "moe", **SMALL, num_experts=4, moe_intermediate_size=16, tie_word_embeddings=True)
    data = f"--data data/tools.jsonl --tokens {ALL}"
    command(f"observe moe {data} --out observations.safetensors")
    command(f"shrink moe {data} --experts 2 --out shrunk")
    wide = {"hidden_size": 256, "num_hidden_layers": 1, "intermediate_size": 48}  # 48 is not whole blocks
    recipes = {}
    for family, more in {"llama": {}, "qwen3_moe": {"num_experts": 2}, "gemma3_text": {"num_hidden_layers": 3}}.items():
        folder = checkpoint(family, f"spare/{family}", **wide | more)
        shapes = {name: list(tensor.shape) for name, tensor in sorted(tiny.read_tensors(folder).items())}
        recipes[family] = {"config": tiny.read_json(folder) | {"dtype": "float32"}, "shapes": shapes}
    write_json(Path("wide.json"), recipes)


def make_ggufs():
    """Name each GGUF for a type that it has. Only `ffn_down` is wide enough for a K-quant."""
    Path("gguf").mkdir()
    command(f"export dense --quant q4_0 --data data/tools.jsonl --tokens {ALL} --out gguf/Q4_0.gguf")
    command("export dense --quant q8_0 --out spare/q8_0.gguf")
    with patch("trimtab.commands.tune.LEAST_GAIN", 0):  # a model this small gains no speed
        lossy = "--sparsity 30% --shortlist 64 --max-kl 9 --tokens 256 --threads 1"
        command(f"tune spare/q8_0.gguf --data data/text.jsonl {lossy} --out gguf/Q8_0.gguf")
    for name, template, width in (("plain", PLAIN, 32), ("narrow", DATED, 32), ("broad", DATED, 256)):
        checkpoint("llama", f"spare/{name}", template, **ONE_LAYER | {"intermediate_size": width})
        command(f"export spare/{name} --quant f16 --out spare/{name}.gguf")
    shutil.copy("spare/plain.gguf", "gguf/F16.gguf")
    quantize = Path(os.environ["LLAMA_CPP"], "bin/llama-quantize")
    for type in ("F32", "BF16", "Q5_0", "Q4_K", "Q6_K", "Q5_K"):
        out = f"gguf/{type}.gguf"
        in_part = ["--tensor-type", f"ffn_down={type.lower()}", "spare/broad.gguf", out, "Q4_0"]
        arguments = in_part if type.endswith("K") else ["--pure", "spare/narrow.gguf", out, type]
        subprocess.run([quantize, *arguments, "1"], check=True, capture_output=True)
        assert type in {one.tensor_type.name for one in ggufs.tensors_of(out).values()}


def make_receipts():
    Path("receipts").mkdir()
    long = {"chat": ("/v1/chat/completions", CHAT | {"max_tokens": 40, "ignore_eos": True})}
    runs = {path.stem: (path, long, {"exact": True}) for path in Path("gguf").glob("*.gguf")}
    runs["tuned"] = "gguf/Q8_0.gguf", long, {}
    runs["sparse"] = "gguf/Q4_0.gguf", long, {"sparsity": "40%"}
    runs["routes"] = "gguf/Q4_0.gguf", REQUESTS, {}
    for name, (model, requests, options) in runs.items():
        with patch("trimtab.server.app.date") as clock:
            clock.today.return_value = DAY
            answers = served(model, requests, toploc_verification=True, toploc_verification_topk=4, **options)
        lines = [line for one in answers.values() for line in (one if isinstance(one, list) else [one])]
        tiny.write_lines(Path(f"receipts/{name}.jsonl"), lines)
    for name, requests in (("request", long), ("routes-requests", REQUESTS)):
        tiny.write_lines(Path(f"receipts/{name}.jsonl"), [body for _, body in requests.values()])


def make_features():
    saes.save_saelens(
        Path("sae"), "blocks.1.hook_resid_post", saes.random_tensors(features=32) | {"threshold": torch.full([32], 0.1)}
    )
    command("features cache dense --sae sae --data data/tagged.jsonl --top-k 3 --out cache")
    command("features probe cache --out probe")
    for path in (Path("cache/cache.json"), Path("probe/probe.json")):  # they store absolute paths
        path.write_text(path.read_text().replace(str(Path.cwd()), "/moved"))


def make_deciders():
    deciders.with_head(checkpoint("llama", "spare/base", **ONE_LAYER), Path("decider"))
    command("export decider --quant q8_0 --out decider.gguf")
    command("export decider --to litert --lengths 64 --out bundle")
    command("device rows bundle --data data/requests.jsonl --out rows")
    command("device run bundle --data rows --threads 1 --out results.json")


def make_files():
    make_data()
    make_models()
    make_ggufs()
    make_receipts()
    make_features()
    make_deciders()
