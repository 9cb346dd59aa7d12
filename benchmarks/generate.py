"""Writes a Qwen3-MoE checkpoint of random weights in block FP8, with REAP-style observations and made-up text."""

import argparse
import json
import random
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = 8192
HEAD = 128
TILE = 128


def matrix(name: str, rows: int, columns: int) -> dict[str, torch.Tensor]:
    # Random bytes are the quickest random FP8. Clearing one exponent bit leaves no NaN, and an RMS of about 45.
    words = torch.empty(rows * columns // 8, dtype=torch.int64).random_(-(2**63), None)
    codes = (words.view(torch.uint8) & 0b1110_1111).view(torch.float8_e4m3fn).view(rows, columns)
    scales = torch.full((rows // TILE, columns // TILE), 1 / 45 / columns**0.5)
    return {f"{name}.weight": codes, f"{name}.weight_scale_inv": scales}


def layer(prefix: str, hidden: int, experts: int, width: int) -> dict[str, torch.Tensor]:
    norms = {
        "input_layernorm": hidden,
        "post_attention_layernorm": hidden,
        "self_attn.q_norm": HEAD,
        "self_attn.k_norm": HEAD,
    }
    tensors = {f"{prefix}.{name}.weight": torch.ones(size, dtype=torch.bfloat16) for name, size in norms.items()}
    tensors[f"{prefix}.mlp.gate.weight"] = (torch.randn(experts, hidden) / hidden**0.5).bfloat16()
    for name, rows in {"q_proj": hidden, "k_proj": HEAD, "v_proj": HEAD, "o_proj": hidden}.items():
        tensors |= matrix(f"{prefix}.self_attn.{name}", rows, hidden)
    for expert in range(experts):
        for name, shape in {
            "gate_proj": (width, hidden),
            "up_proj": (width, hidden),
            "down_proj": (hidden, width),
        }.items():
            tensors |= matrix(f"{prefix}.mlp.experts.{expert}.{name}", *shape)
    return tensors


def generate(folder: Path, layers: int, hidden: int, experts: int, width: int) -> None:
    torch.manual_seed(0)
    model = folder / "model"
    files = {}
    model.mkdir(parents=True)
    for index in range(layers + 1):
        if index < layers:
            tensors = layer(f"model.layers.{index}", hidden, experts, width)
        else:
            embedding = torch.randn(VOCABULARY, hidden).bfloat16()
            tensors = {
                "model.embed_tokens.weight": embedding,
                "model.norm.weight": torch.full((hidden,), 0.02).bfloat16(),
            }
        save_file(tensors, model / f"model-{index}.safetensors")
        files |= dict.fromkeys(tensors, f"model-{index}.safetensors")
    config = {
        **{
            "model_type": "qwen3_moe",
            "vocab_size": VOCABULARY,
            "tie_word_embeddings": True,
            "num_hidden_layers": layers,
        },
        **{"hidden_size": hidden, "num_attention_heads": hidden // HEAD, "num_key_value_heads": 1, "head_dim": HEAD},
        **{"num_experts": experts, "num_experts_per_tok": 4, "moe_intermediate_size": width, "norm_topk_prob": True},
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [TILE, TILE]},
    }
    (model / "config.json").write_text(json.dumps(config))
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    words = [f"w{number}" for number in range(VOCABULARY)]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token=words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(model / "tokenizer.json"))
    (folder / "text.txt").write_text(" ".join(random.Random(0).choices(words, k=400_000)))
    torch.save({index: {"reap": torch.rand(experts)} for index in range(layers)}, folder / "observations.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for size in ("layers", "hidden", "experts", "width"):
        parser.add_argument(size, type=int)
    generate(**vars(parser.parse_args()))
