"""Our F16 files and mmprojs beside those of llama.cpp's own converter: each key and tensor, or why it differs."""

import json
import re

import numpy as np
import pytest
from tokenizers import Tokenizer, normalizers

from tests.support.drafts import DRAFTING, save_drafting
from tests.support.ggufs import export
from tests.support.oracles import convert
from tests.support.seeing import SEEING, save_seeing
from tests.support.tiny import MODELS, change_json, read_json, read_tensors, save_model, write_tensors
from trimtab.formats.gguf.convert.restoring import decoded
from trimtab.formats.gguf.header import read_gguf

pytestmark = pytest.mark.xdist_group("converter")

NOT_EXPORTED = {"gemma2", "gpt2", "ernie4_5_moe", "qwen2_moe-mixed", "qwen3_moe-mixed", "deepseek_v2-grouped"}
# The converter takes no Gemma 4 Unified without its wrapper, and DeepSeek V4 only in its released precisions.
# It gives a dense Nemotron-H the experts that transformers' config has by default.
NOT_CONVERTED = {"gemma4_unified_text", "deepseek_v4", "nemotron_h"}
TEXT = [name for name in MODELS if name not in NOT_EXPORTED | NOT_CONVERTED]
DRAFTS = [f"{name}+draft" for name in DRAFTING]
TOWERS = [f"mmproj-{name}" for name in SEEING]
SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.01, "repetition_penalty": 1.05}
GLM_TOKENS = ["<|endoftext|>", "[gMASK]", "<|user|>", "<|observation|>"]

# The models, the keys or tensors of theirs that differ in ours, and why.
WHY_NOT = [
    (".", r"general\.(name|basename|finetune|version)$", "The converter guesses them from the folder's name"),
    ("gemma|mmproj|draft", r"size_label", "It counts other tensors"),
    ("mistral$|qwen[23]$", r"context_length", "Ours ends with the sliding window, which llama.cpp ignores"),
    ("qwen3_(5|next)", r"recurrent_layers|full_attention_interval", "Ours gives the period, which every build reads"),
    ("olmo3", r"sliding_window_pattern", "The same"),
    ("smollm3|llama4", r"rope_pattern", "Every build goes by the period of 4, and ours keeps to that"),
    ("olmo3", r"yarn_(attn_factor|beta_)", "They are YaRN's defaults"),
    ("qwen3_5", r"dimension_sections", "With none in the config, its default is for heads of 256"),
    ("qwen3_5", r"attn_(qkv|gate)|ssm_(alpha|beta)", "b9222 does not read them merged"),
    ("gemma4_text", r"ffn_(gate|up|gate_up)_exps", "Apart, each can have its own type"),
    ("gemma", r"token_embd", "It drops the spare rows"),
    ("phi3", r"original_context_length|sliding_window", "They are of features that this model does not use"),
    ("granitemoehybrid$", r"\.ssm\.|head_count_kv", "With no Mamba layer it is plain Granite"),
    ("granitemoehybrid|nemotron", r"rope\.|expert_(used_)?count|feed_forward_length|key_length|value_length", "Unused"),
    ("llama4_text", r"feed_forward_length", "It has no dense layer"),
    ("deepseek_v2|glm|nemotron", r"expert_group", "They leave every expert open to every token"),
    ("glm4_moe_lite", r"leading_dense", "It misses a dense layer that only `mlp_layer_types` names"),
    ("qwen2$|qwen3_5", r"ggml\.token", "transformers' class for these adds tokens that the tiny tokenizer lacks"),
    (
        "deepseek_v3.draft",
        r"blk\.6\.|block_count|nextn",
        "It drops the head, though it keeps GLM's in this architecture",
    ),
    ("nemotron_h-routed.draft", r"blk\.6\.ffn_gate_inp", "Ours is in F32, like every other router"),
    ("gemma4_unified", r"audio|^mm\.a\.", "Ours does not hear, and says so"),
    ("glm-tokens", r"(bos|unknown)_token_id", "Nothing adds them"),
    ("mmproj-mistral3", r"img_break", "It skips the text model's tensors, and so this row, which is needed"),
]
LOST_BY_CONVERTER = [
    (".", r"^trimtab\.|^tokenizer\.|size_label", "These are of the file that it was made from"),
    ("gemma", r"vocab_size", "It drops the spare rows"),
    ("gemma3", r"sliding_window_pattern", "It knows only the released models' period"),
    ("qwen.*(moe|next)", r"\.feed_forward_length", "Unused"),
]


def as_released(name, folder):
    """transformers saves some things in newer forms than the released models have, which are all that it knows."""
    config = read_json(folder)
    change_json(folder, {"tokenizer_class": "TokenizersBackend"}, "tokenizer_config.json")
    if name.startswith("granitemoehybrid"):
        kinds = ["attention" if kind == "full_attention" else "mamba" for kind in config["layer_types"]]
        change_json(folder, {"layer_types": kinds})
    if name.startswith("nemotron_h"):
        del config["layers_block_type"]
        pattern = MODELS[name]["hybrid_override_pattern"]
        config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern), "d_head": 16}
        (folder / "config.json").write_text(json.dumps(config))
    if name in ("idefics3", "smolvlm"):
        change_json(folder, {"text_config": config["text_config"] | {"architectures": ["VLlama3ForCausalLM"]}})
    if name == "qwen3_vl_moe":
        write_tensors(folder, {key: one.mT if one.ndim == 3 else one for key, one in read_tensors(folder).items()})
    if name == "gemma3":
        tensors = read_tensors(folder).items()
        write_tensors(folder, {key.replace("vision_tower.", "vision_tower.vision_model."): one for key, one in tensors})
    if name == "gemma4_unified" and "vision_config" in config:
        change_json(folder, {"audio_config": {"audio_embed_dim": 8}})
    return folder


def with_own_tokens(name, folder, tokens, generation):
    tokenizer = Tokenizer.from_file(str(save_model(name, folder) / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.save(str(folder / "tokenizer.json"))
    change_json(folder, generation, "generation_config.json")
    return folder


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """By name, our file and the converter's."""
    root = tmp_path_factory.mktemp("converted")
    folders = {name: as_released(name, save_model(name, root / name)) for name in TEXT}
    for name in DRAFTING:
        folders[f"{name}+draft"] = as_released(name, save_drafting(name, root / f"{name}+draft"))
    for name in SEEING:
        folders[f"mmproj-{name}"] = as_released(name, save_seeing(name, root / f"seeing-{name}"))
    suppressing = SAMPLING | {"suppress_tokens": [310, 311]}
    folders["gemma-sampling"] = with_own_tokens("gemma4_unified", root / "sampling", ["<a>", "<b>"], suppressing)
    folders["glm-tokens"] = with_own_tokens("glm4_moe", root / "glm", GLM_TOKENS, {"eos_token_id": [0, 312, 313]})
    (folders["glm-tokens"] / "has-own-tokens").touch()

    print(convert({root / f"{name}.theirs": folder for name, folder in folders.items()}))
    for name, folder in folders.items():
        export(folder, root / f"{name.removeprefix('mmproj-')}{'.seeing' * (name in TOWERS)}.gguf")
    return {name: (root / f"{name}{'.seeing' * (name in TOWERS)}.gguf", root / f"{name}.theirs") for name in folders}


def is_close(first, second):
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-6, atol=1e-7)


def differences(ours, theirs):
    """Return the keys of theirs, and the tensors of either, that are not the same in both."""
    differing = {key for key, value in theirs.metadata.items() if ours.metadata.get(key) != value}
    differing |= ours.tensors.keys() ^ theirs.tensors.keys()
    for key in ours.tensors.keys() & theirs.tensors.keys():
        first, second = ours.tensors[key], theirs.tensors[key]
        if first.type != second.type or not is_close(decoded(first).squeeze(), decoded(second).squeeze()):
            differing.add(key)
    return differing


@pytest.mark.parametrize("name", [*TEXT, *DRAFTS, *TOWERS, "gemma-sampling", "glm-tokens"])
def test_ours_has_the_converters_keys_and_tensors(name, files):
    ours, theirs = map(read_gguf, files[name])
    differing = differences(ours, theirs)
    excuses = [keys for models, keys, _ in WHY_NOT if re.search(models, name)]
    unexplained = {key for key in differing if not any(re.search(keys, key) for keys in excuses)}
    assert {key: (ours.metadata.get(key), theirs.metadata.get(key)) for key in unexplained} == {}


@pytest.mark.parametrize("name", [name for name in (*TEXT, *DRAFTS) if name != "deepseek_v2"])
def test_the_converters_file_is_a_source(name, files, tmp_path):
    """Its DeepSeek V2 has groups of experts that transformers would not keep to."""
    ours, theirs = (read_gguf(file) for file in files[name])
    again = read_gguf(export(theirs.path, tmp_path / "again.gguf"))
    assert [key for key in differences(again, theirs) if key.startswith("tokenizer.")] == []
    excuses = [keys for models, keys, _ in WHY_NOT + LOST_BY_CONVERTER if re.search(models, name)]
    assert [key for key in differences(again, ours) if not re.search("|".join(excuses), key)] == []
