"""Tiny random models with a real tokenizer, and made-up text for them."""

import copy
import json
import random
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from trimtab.data.rows import Row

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
GEMMA = SIZES | {"head_dim": 8, "sliding_window": 8, "query_pre_attn_scalar": 8}
LINEAR = {
    "head_dim": 16,
    "full_attention_interval": 2,
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
VISION = {"hidden_size": 16, "intermediate_size": 96}
QWEN_VISION = VISION | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
DEEPSTACK = QWEN_VISION | {"deepstack_visual_indexes": [0, 1]}
MROPE = {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2]}}
SIGLIP = VISION | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
ROUTED = SIZES | {"num_experts_per_tok": 2}
LOCAL = ROUTED | {"num_local_experts": 8, "head_dim": 8}
QWEN_MOE = ROUTED | {"num_experts": 8, "moe_intermediate_size": 64}
SHARING = QWEN_MOE | {"shared_expert_intermediate_size": 8}  # as many as there are experts, to invite a mix-up
DEEPSEEK = ROUTED | {"n_routed_experts": 8, "moe_intermediate_size": 64, "num_key_value_heads": 4}
GROUPED = DEEPSEEK | {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 2, "routed_scaling_factor": 1.5}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
MAMBA = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 16}
GRANITE_4 = SIZES | MAMBA | {"shared_intermediate_size": 64, "num_local_experts": 0, "num_experts_per_tok": 0}
GRANITE_4 |= {"residual_multiplier": 0.5, "embedding_multiplier": 3, "logits_scaling": 2, "attention_multiplier": 0.3}
HYBRID = GRANITE_4 | {"layer_types": ["linear_attention", "full_attention", "linear_attention"] * 2}
NEMOTRON = {key: value for key, value in SIZES.items() if key != "num_hidden_layers"} | {"head_dim": 16}
NEMOTRON |= {"mamba_num_heads": 6, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 16}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 32}
OLMO_YARN = YARN | {"attention_factor": 1.2079441541679836, "beta_fast": 32, "beta_slow": 1}
MSCALE = {"mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL = SIZES | {"head_dim": 16, "rope_parameters": YARN | MSCALE | {"llama_4_scaling_beta": 0.5}}
GEMMA_4 = SIZES | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 8, "final_logit_softcapping": 5.0}
GEMMA_4 |= {"layer_types": ["sliding_attention", "full_attention"] * 3, "pad_token_id": 1}
K_AS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LLAMA_4 = ROUTED | {"num_experts_per_tok": 1, "num_local_experts": 8, "head_dim": 16, "intermediate_size_mlp": 64}
CONVOLVING = {"layer_types": ["conv", "conv", "full_attention"] * 2}
# Name: config. The model type is the name up to any dash.
DENSE_MODELS = {
    "llama": SIZES | {"tie_word_embeddings": True},
    "llama-biased": SIZES | {"mlp_bias": True, "attention_bias": True},
    "mistral": SIZES | {"sliding_window": 8},
    "qwen2": SIZES | WINDOWED,
    "qwen3": SIZES | WINDOWED | {"head_dim": 16},
    "qwen3_5_text": SIZES | LINEAR,
    "qwen3_5": {"text_config": SIZES | LINEAR, "vision_config": QWEN_VISION},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {"sliding_window_pattern": 3},
    "gemma3": {
        "text_config": GEMMA | {"sliding_window_pattern": 3},
        "vision_config": VISION | {"num_hidden_layers": 6, "num_attention_heads": 2, "image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
    "phi3": SIZES,
    "smollm3": SIZES | {"no_rope_layer_interval": 4},
    "ministral3": MINISTRAL,
    "mistral3": {
        "text_config": MINISTRAL | {"model_type": "ministral3"},
        "vision_config": VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8, "patch_size": 4},
    },
    "granitemoehybrid": GRANITE_4 | {"layer_types": ["full_attention"] * 6, "position_embedding_type": "rope"},
    "granitemoehybrid-mamba": HYBRID,
    "lfm2": SIZES | CONVOLVING | {"block_multiple_of": 32},
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "M-*-M-"},
    "gemma4": {
        "text_config": GEMMA_4
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    },
    "gemma4_unified_text": GEMMA_4 | K_AS_V,
    "gemma4_unified": {"text_config": GEMMA_4 | K_AS_V},
    "olmo3": SIZES
    | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 3}
    | {
        "rope_parameters": {
            "full_attention": OLMO_YARN,
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        }
    },
    "idefics3": {"text_config": SIZES | {"model_type": "llama"}, "vision_config": SIGLIP, "scale_factor": 2},
    "smolvlm": {"text_config": SIZES | {"model_type": "llama"}, "vision_config": SIGLIP, "scale_factor": 2},
    "qwen3_vl": {"text_config": SIZES | MROPE, "vision_config": DEEPSTACK},
    "granite": SIZES | {"residual_multiplier": 0.5, "logits_scaling": 2.0},
    "gpt2": {"n_embd": 32, "n_layer": 6, "n_head": 4, "n_positions": 256},
}
ROUTED_MODELS = {
    "mixtral": LOCAL,
    "qwen2_moe": SHARING,
    "qwen2_moe-mixed": SHARING | {"mlp_only_layers": [2]},
    "qwen3_moe": QWEN_MOE | {"head_dim": 8, "norm_topk_prob": True},
    "qwen3_moe-mixed": QWEN_MOE | {"head_dim": 8, "decoder_sparse_step": 2, "output_router_logits": True},
    "qwen3_next": SHARING | LINEAR,
    "qwen3_5_moe_text": SHARING | LINEAR,
    "qwen3_5_moe": {"text_config": SHARING | LINEAR, "vision_config": QWEN_VISION},
    "qwen3_vl_moe": {"text_config": QWEN_MOE | MROPE, "vision_config": DEEPSTACK},
    "olmoe": ROUTED | {"num_experts": 8, "num_key_value_heads": 4},
    "granitemoe": ROUTED
    | {"num_local_experts": 8, "residual_multiplier": 0.5, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "deepseek_v2": GROUPED | LATENT | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "deepseek_v2-grouped": GROUPED | LATENT | {"topk_method": "group_limited_greedy", "n_shared_experts": 2},
    "deepseek_v3": GROUPED | LATENT | {"rope_parameters": YARN | MSCALE},
    "glm4_moe_lite": DEEPSEEK | LATENT | {"q_lora_rank": None},
    "deepseek_v4": {key: value for key, value in DEEPSEEK.items() if key != "intermediate_size"}
    | {"num_key_value_heads": 1, "head_dim": 16, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 8, "hc_mult": 4}
    | {"index_n_heads": 2, "index_head_dim": 64, "index_topk": 64, "sliding_window": 8, "swiglu_limit": 1.0}
    | {"num_hash_layers": 2, "compress_ratios": [0, 0, 4, 128, 4, 128], "hc_sinkhorn_iters": 2},
    "glm4_moe": DEEPSEEK | {"head_dim": 8, "first_k_dense_replace": 1},
    "gpt_oss": LOCAL | {"sliding_window": 8, "rope_parameters": YARN},
    "minimax_m2": LOCAL | {"rotary_dim": 4},
    "ernie4_5_moe": SIZES | {"moe_k": 2, "moe_num_experts": 8, "moe_intermediate_size": 64, "moe_layer_start_index": 2},
    "lfm2_moe": QWEN_MOE | CONVOLVING,
    "granitemoehybrid-routed": HYBRID | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "nemotron_h-routed": NEMOTRON
    | {"hybrid_override_pattern": "ME*EME", "moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 96},
    "gemma4_text": GEMMA_4
    | K_AS_V
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64}
    | {"hidden_size_per_layer_input": 0},
    "llama4_text": LLAMA_4,
    "llama4": {
        "text_config": LLAMA_4 | {"interleave_moe_layer_step": 2},
        "vision_config": VISION
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
        | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16),
    },
}
MODELS = DENSE_MODELS | ROUTED_MODELS
# Each of these is another's model with or without a wrapper, or with a trait that a third has too.
ALIKE = {"qwen3_5_text", "qwen3_5_moe_text", "gemma3_text", "ministral3", "gemma4_unified_text", "llama4_text"}
ALIKE |= {"glm4_moe_lite", "deepseek_v2", "granitemoehybrid-mamba", "idefics3", "smolvlm", "qwen3_vl"}
UNLIKE = [name for name in MODELS if name not in ALIKE]
SEE_ONLY = ("mistral3", "llama4", "idefics3", "smolvlm", "qwen3_vl", "qwen3_vl_moe")  # with no class for text alone
TOKENS = {"vocab_size": 320, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None, "initializer_range": 0.1}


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
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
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


def make_model(name, settings=None, **changes):
    settings = copy.deepcopy(settings or MODELS[name])
    text = settings.get("text_config", settings)
    text.update(TOKENS | text | changes)
    torch.manual_seed(0)
    config = AutoConfig.for_model(name.partition("-")[0], **settings)
    model = (AutoModelForImageTextToText if "text_config" in settings else AutoModelForCausalLM).from_config(config)
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), config.n_routed_experts).topk(tensor.shape[1]).indices)
        elif not tensor.ndim:  # Gemma 4's limits on a vision tower's values
            tensor.fill_(-3 if key.endswith("min") else 3)
        elif tensor.ndim == 1 or "bias" in key:  # norms and biases start as constants, which would hide a mix-up
            tensor += 0.1 * torch.randn_like(tensor)
        elif not tensor.any():
            tensor.normal_(std=0.1)
    model.eval().requires_grad_(False)
    for table in model.modules():
        if isinstance(table, torch.nn.Embedding) and table.padding_idx is not None:
            table.weight[table.padding_idx].normal_(std=0.1)
    for layer in model.model.layers if name == "gpt_oss" else ():  # one gate and one up work at its limit of 7
        layer.mlp.experts.gate_up_proj_bias[:, [0, 3]] += 7
        layer.mlp.experts.down_proj[:, :2] *= 0.1
    return model


def save_model(name, folder, dtype=torch.float32, changes=(), settings=None, **saving):
    model = make_model(name, settings, **dict(changes))
    (model if dtype == torch.float32 else model.to(dtype)).save_pretrained(folder, **saving)
    save_tokenizer(folder)
    (folder / "LICENSE").write_text("A licence.\n")
    return folder


def load_stock(folder, auto=None):
    sees_images = AutoConfig.from_pretrained(folder).model_type in SEE_ONLY
    auto = auto or (AutoModelForImageTextToText if sees_images else AutoModelForCausalLM)
    model, loading = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values()), loading
    return model.requires_grad_(False)


def read_json(folder, name="config.json"):
    return json.loads(Path(folder, name).read_text())


def change_json(folder, changes, name="config.json"):
    Path(folder, name).write_text(json.dumps(read_json(folder, name) | changes))


def kept_of(result):
    return read_json(result.out, "trimtab.json")["kept"]


def read_tensors(folder):
    return {
        name: tensor.clone() for path in Path(folder).glob("*.safetensors") for name, tensor in load_file(path).items()
    }


def write_tensors(folder, tensors):
    save_file(
        {name: tensor.contiguous().clone() for name, tensor in tensors.items()}, Path(folder, "model.safetensors")
    )


def same_bytes(first, second):
    flat = (tensor.contiguous().view(-1).view(torch.uint8) for tensor in (first, second))
    return (first.dtype, first.shape) == (second.dtype, second.shape) and torch.equal(*flat)


def stock_log_probs(model, rows):
    """[scored tokens, vocabulary], computed a row at a time."""
    logits = [model(torch.tensor([row.ids]), use_cache=False).logits[0, :-1][list(row.scored[1:])] for row in rows]
    return torch.cat(logits).log_softmax(-1)


def stock_kl(original, candidate, rows):
    p, q = (stock_log_probs(load_stock(folder), rows) for folder in (original, candidate))
    return float((p.exp() * (p - q)).sum(-1).mean())


# A repair's cost grows with the depth. Under these keys, two layers hold both kinds of attention and of MLP.
TWO_LAYERS = {
    **dict.fromkeys(("num_hidden_layers", "n_layer", "sliding_window_pattern", "no_rope_layer_interval"), 2),
    **dict.fromkeys(("max_window_layers", "first_k_dense_replace", "moe_layer_start_index", "num_hash_layers"), 1),
    **{"mlp_only_layers": [1], "compress_ratios": [4, 128]},
}


def two_layers(name, folder, dtype=torch.float32):
    settings = MODELS[name].get("text_config", MODELS[name])
    changes = {key: value for key, value in TWO_LAYERS.items() if key in settings}
    if "layer_types" in settings:
        changes["layer_types"] = [settings["layer_types"][0], "full_attention"]
    pattern = settings.get("hybrid_override_pattern")
    if pattern:
        changes["hybrid_override_pattern"] = pattern[:4]
    if name == "gemma4":
        changes |= {"num_hidden_layers": 4, "layer_types": changes["layer_types"] * 2}
    if name == "lfm2_moe":
        changes["num_dense_layers"] = 1
    return save_model(name, folder / "source", dtype, changes)
