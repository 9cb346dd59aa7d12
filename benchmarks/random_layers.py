"""Writes a checkpoint with a real model's widths, a few layers of random weights, and a tokenizer of bytes.

python benchmarks/random_layers.py llama-3-8b FOLDER --layers 2
"""

import argparse
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SHAPES = {
    "llama-3-8b": {
        **{"model_type": "llama", "num_hidden_layers": 32, "vocab_size": 128_256, "hidden_size": 4096},
        **{"num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14_336},
    },
    "qwen3-30b-a3b": {
        **{"model_type": "qwen3_moe", "num_hidden_layers": 48, "vocab_size": 151_936, "hidden_size": 2048},
        **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
        **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    },
}
SHARED = {"max_position_embeddings": 8192, "bos_token_id": 0, "eos_token_id": 0, "dtype": "bfloat16"}
NARROW = {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 256}
NARROW |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
SPREAD = 0.02


def write_config(folder, shape, **changes):
    """Write all but the weights, which is what the hub gives first."""
    config = AutoConfig.for_model(**SHAPES[shape] | SHARED | changes)
    config.save_pretrained(folder)
    tokens = ["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, [("t", "h")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>").save_pretrained(folder)
    return config


def write_weights(folder, config):
    torch.manual_seed(0)
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config).state_dict()
    tensors = {}
    for name, tensor in empty.items():
        values = torch.ones(tensor.shape) if tensor.ndim == 1 else torch.empty(tensor.shape).normal_(0, SPREAD)
        tensors[name] = values.bfloat16()
    save_file(tensors, folder / "model.safetensors")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--vocabulary", type=int, help="by default the real model's")
    parser.add_argument("--narrow", action="store_true", help="small widths, with all the experts")
    args = parser.parse_args()
    widths = NARROW if args.narrow else {}
    vocabulary = args.vocabulary or SHAPES[args.shape]["vocab_size"]
    config = write_config(args.folder, args.shape, num_hidden_layers=args.layers, vocab_size=vocabulary, **widths)
    write_weights(args.folder, config)


if __name__ == "__main__":
    main()
