"""Tiny random models with a real tokenizer, and made-up text for them."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from trimtab.corpus.rows import Row

WORDS = ["the", "a", "river", "stone", "lamp", "counts", "carries", "finds", "seven", "old", "quiet", "near", "under"]
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
WINDOWED = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 3}
ROUTED = SIZES | {"num_experts_per_tok": 2}
QWEN3_MOE = ROUTED | {"num_experts": 8, "moe_intermediate_size": 64, "head_dim": 8}
# Name: model type, and config.
MODELS = {
    "llama": ("llama", SIZES | {"tie_word_embeddings": True}),
    "llama-biased": ("llama", SIZES | {"mlp_bias": True, "attention_bias": True}),
    "mistral": ("mistral", SIZES | {"sliding_window": 8}),
    "qwen2": ("qwen2", SIZES | WINDOWED),
    "qwen3": ("qwen3", SIZES | WINDOWED | {"head_dim": 16}),
    "granite": ("granite", SIZES | {"residual_multiplier": 0.5, "logits_scaling": 2.0}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 6, "n_head": 4, "n_positions": 256}),
    "qwen3_moe": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3_moe-mixed": ("qwen3_moe", QWEN3_MOE | {"decoder_sparse_step": 2, "output_router_logits": True}),
    "granitemoe": (
        "granitemoe",
        ROUTED
        | {"num_local_experts": 8, "residual_multiplier": 0.5, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
    ),
}


def sentence(rng, words):
    return " ".join(rng.choices(WORDS, k=words)) + "."


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def chats(count, seed=0):
    rng = random.Random(seed)
    return [
        {"question": sentence(rng, rng.randint(3, 9)), "answer": sentence(rng, rng.randint(8, 30))}
        for _ in range(count)
    ]


def random_rows(lengths, seed=0):
    rng = random.Random(seed)
    return [
        Row(tuple(rng.choices(range(2, 300), k=length)), (False,) + (True,) * (length - 1), "test", str(number))
        for number, length in enumerate(lengths)
    ]


def save_tokenizer(folder):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=310,
        special_tokens=["<|end|>", "<|turn|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([sentence(random.Random(0), 500), "user\nassistant\n" * 50], trainer)
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", chat_template=TEMPLATE).save_pretrained(
        folder
    )


def save_model(name, folder, dtype=torch.float32, **saving):
    model_type, settings = MODELS[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        model_type, vocab_size=320, bos_token_id=0, eos_token_id=0, initializer_range=0.1, **settings
    )
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start as constants, which would hide a mix-up
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, **saving)
    save_tokenizer(folder)
    (folder / "LICENSE").write_text("A licence.\n")
    return folder


def load_stock(folder):
    model, loading = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values()), loading
    return model.requires_grad_(False)


def stock_log_probs(model, rows):
    """[scored tokens, vocabulary], computed a row at a time."""
    logits = [model(torch.tensor([row.ids]), use_cache=False).logits[0, :-1][list(row.scored[1:])] for row in rows]
    return torch.cat(logits).log_softmax(-1)


def stock_kl(original, candidate, rows):
    p, q = (stock_log_probs(load_stock(folder), rows) for folder in (original, candidate))
    return float((p.exp() * (p - q)).sum(-1).mean())
