"""Makes the files that 3238f32 stored. Only `make.py` imports this, with that release's tests on the path."""

import json
import os
import subprocess
from pathlib import Path
from unittest.mock import patch

import tiny

import trimtab
from tests.release.make_67c696f import ONE_LAYER, PLAIN, SMALL, checkpoint
from tests.release.usage import ALL, CHAT, TOOLS, command, served

CHATS = "/v1/chat/completions"
PARTS = [{"type": "text", "text": "the river"}, {"type": "text", "text": "stone"}]
# By file: its requests, and the formats that their receipts have.
RECEIPTS = {
    "Q2_K": [(2, CHATS, CHAT)],
    "MXFP4": [(3, CHATS, CHAT), (3, CHATS, CHAT | {"messages": [{"role": "user", "content": PARTS}]})],
    "large": [
        (3, CHATS, CHAT | {"repetition_penalty": 1.3}),
        (3, CHATS, CHAT | {"tools": TOOLS}),
        (3, CHATS, CHAT | {"reasoning_effort": "low", "reasoning_budget_tokens": 2}),
        (3, "/v1/completions", {"prompt": "the river", "max_tokens": 4, "seed": 3, "echo": True}),
        (1, "/v1/responses", {"input": "the river", "max_output_tokens": 4, "seed": 3}),
        (1, CHATS, CHAT | {"messages": [{"role": "user", "content": PARTS}]}),
    ],
}


def make_models():
    Path("data").mkdir()
    tiny.write_lines(Path("data/pairs.jsonl"), tiny.chats(60, seed=1))
    checkpoint("llama", "dense", PLAIN, **SMALL)
    checkpoint("qwen3_moe", "moe", PLAIN, **SMALL, num_experts=4, moe_intermediate_size=32, tie_word_embeddings=True)
    data = f"--data data/pairs.jsonl --tokens {ALL}"
    command(f"observe moe {data} --out observations.safetensors")
    command(f"shrink moe {data} --experts 3 --size 40KB --out small.gguf")
    command(f"shrink moe {data} --vocabulary 290 --out trimmed")
    command(f"train dense {data} --rank 2 --out trained")
    command(f"train dense {data} --rank 2 --adapter --out adapter")
    config = Path("adapter/adapter_config.json")  # which names its base by an absolute path
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "dense"}))


def make_ggufs():
    command("export dense --quant q8_0 --out large.gguf")
    with patch("trimtab.engine.tuning.search.LEAST_GAIN", 0):  # a model this small gains no speed
        command("tune large.gguf --data data/pairs.jsonl --sparsity 30% --max-kl 9 --threads 1 --out tuned.gguf")
    checkpoint("llama", "spare/broad", PLAIN, **ONE_LAYER | {"intermediate_size": 256})
    command("export spare/broad --quant q2_k_s --data data/pairs.jsonl --tokens 256 --out Q2_K.gguf")
    command("export dense --quant f16 --out spare/f16.gguf")
    quantize = Path(os.environ["LLAMA_CPP"], "bin/llama-quantize")
    arguments = ["--tensor-type", "ffn_down=mxfp4", "spare/f16.gguf", "MXFP4.gguf", "Q8_0", "1"]
    subprocess.run([quantize, *arguments], check=True, capture_output=True)


def make_route():
    command("export dense --quant q4_0 --out first.gguf")
    prompts = dict.fromkeys(chat["question"] for chat in tiny.chats(120, seed=3))
    tiny.write_lines(Path("spare/prompts.jsonl"), [{"prompt": prompt} for prompt in prompts])
    options = {"task": "exact", "max_tokens": 2, "max_drop": "15%", "threads": 1, "out": "route.json"}
    trimtab.route(trimtab.RouteOptions(small="first.gguf", large="large.gguf", data="spare/prompts.jsonl", **options))


def make_receipts():
    Path("receipts").mkdir()
    runs = {name: (f"{name}.gguf", sent, {}) for name, sent in RECEIPTS.items()}
    runs["int8"] = "large.gguf", [(2, CHATS, CHAT)], {"kv_cache": "int8"}
    for name, (model, sent, options) in runs.items():
        requests = {number: (path, body) for number, (_, path, body) in enumerate(sent)}
        answers = list(served(model, requests, toploc_verification=True, **options).values())
        assert [answer["receipt"]["format_version"] for answer in answers] == [version for version, _, _ in sent]
        tiny.write_lines(Path(f"receipts/{name}.jsonl"), answers)
        tiny.write_lines(Path(f"receipts/{name}-requests.jsonl"), [body for _, _, body in sent])


def make_cache():
    os.environ["TRIMTAB_CACHE"] = "trimtab-cache"
    command("gate dense first.gguf --data data/pairs.jsonl --tokens 64 --task exact --problems 2 --max-tokens 2")


def make_files():
    make_models()
    make_ggufs()
    make_route()
    make_receipts()
    make_cache()
