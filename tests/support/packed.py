"""Tiny models that are wide enough for vLLM's and MLX's groups, and those runtimes' own readers."""

import mlx.core as mx
import numpy as np
import torch
from mlx_lm import load
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.tiny import MODELS, SEE_ONLY, save_model
from trimtab.pipeline.predictors import checkpoint_predictor

mx.disable_compile()  # which would run a C++ compiler for each fused kernel

WIDE = {"hidden_size": 128, "initializer_range": 0.05}
WIDTHS = ("intermediate_size", "moe_intermediate_size", "shared_intermediate_size")
FEW_LAYERS = {"sliding_window_pattern": 2, "no_rope_layer_interval": 2, "first_k_dense_replace": 1}
FEW_LAYERS |= {"moe_layer_start_index": 1, "mlp_only_layers": [1]}


def wide_model(name, folder, dtype=torch.float32, depth=4, **changes):
    """`depth` is even. The kinds of layer alternate."""
    whole = MODELS[name]
    settings = whole.get("text_config", whole)
    wide = WIDE | {key: 256 for key in WIDTHS if key in settings}
    wide |= {key: value for key, value in FEW_LAYERS.items() if key in settings}
    if "hybrid_override_pattern" in settings:
        wide["hybrid_override_pattern"] = settings["hybrid_override_pattern"][: max(depth, 4)]
    else:
        wide["num_hidden_layers"] = max(depth, 4) if name in ("gemma4", "llama4", "llama4_text") else depth
    if "layer_types" in settings:
        wide["layer_types"] = [settings["layer_types"][0], "full_attention"] * (wide["num_hidden_layers"] // 2)
    if "use_sliding_window" in settings:
        wide["use_sliding_window"] = False
    if "output_router_logits" in settings:
        wide["output_router_logits"] = False
    if "mamba_n_groups" in settings:
        wide["mamba_n_groups"] = 1
    if name == "mistral":
        wide["sliding_window"] = None
    if name == "mixtral":
        wide["head_dim"] = 32
    if name == "lfm2_moe":
        wide["num_dense_layers"] = 1
    if "out_hidden_size" in whole.get("vision_config", {}):
        whole = whole | {"vision_config": whole["vision_config"] | {"out_hidden_size": 128}}
    return save_model(name, folder, dtype, wide | changes, whole)


def mlx_log_probs(folder, rows):
    model, tokenizer = load(str(folder))
    assert tokenizer.eos_token_ids == {0}
    model.set_dtype(mx.float32)
    logits = [np.array(model(mx.array([row.ids])))[0, :-1][list(row.scored[1:])] for row in rows]
    return torch.from_numpy(np.concatenate(logits)).log_softmax(-1)


def transformers_log_probs(folder, rows):
    """It decodes NVFP4 to bfloat16, whatever it is asked for."""
    sees = AutoConfig.from_pretrained(folder).model_type in SEE_ONLY
    auto = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    model, loading = auto.from_pretrained(folder, dtype=torch.bfloat16, output_loading_info=True)
    assert not any(loading.values()), loading
    logits = [model(torch.tensor([row.ids]), use_cache=False).logits[0, :-1][list(row.scored[1:])] for row in rows]
    return torch.cat(logits).detach().float().log_softmax(-1)


def gated_log_probs(model, rows, work):
    predictions = checkpoint_predictor(model).predict(rows, "test", work)
    return torch.from_numpy(np.concatenate([prediction.log_probs for prediction in predictions]))


def median_kl(p, q):
    """The median, since a router's near-tie can send a token of a random model anywhere."""
    return float((p.exp() * (p - q)).sum(-1).median())
