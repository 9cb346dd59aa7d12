"""The engine on each architecture: beside llama.cpp, as other writers store it, and with damaged metadata."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.ggufs import IDS, engine_logits, error, load, long_rope, rewrite, stock_logits, tensors_of
from trimtab import InputError
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.model import Engine
from trimtab.formats.gguf.header import read_gguf

pytestmark = pytest.mark.xdist_group("architectures")

MODELS = ["smollm3", "phi3", "ministral3", "qwen2_moe", "glm4_moe", "lfm2", "lfm2_moe", "qwen3_5_text"]
MODELS += ["qwen3_5_moe_text", "gemma4", "gemma4_text", "gpt_oss", "olmo3", "minimax_m2", "qwen3_next", "qwen3_vl"]
QKV = ("attn_q", "attn_k", "attn_v")


def with_keys(file, **keys):
    """Return the file's header with other values under its architecture. A double underscore is a dot."""
    header = read_gguf(file)
    name = header.metadata["general.architecture"]
    changed = header.metadata | {f"{name}.{key.replace('__', '.')}": value for key, value in keys.items()}
    return replace(header, metadata={key: value for key, value in changed.items() if value is not None})


def merged(file, whole, parts):
    """Return the changes that store some matrices as one, in each layer that has them all."""
    tensors = tensors_of(file)
    changes = {}
    for index in range(6):
        names = [f"blk.{index}.{part}.weight" for part in parts]
        if all(name in tensors for name in names):
            joined = np.concatenate([tensors[name].data for name in names], axis=-2)
            changes |= dict.fromkeys(names) | {f"blk.{index}.{whole}.weight": joined}
    assert changes
    return changes


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_llama_cpps_and_stocks_with_the_same_bits_a_token_at_a_time(name, model, exported, llama_cpp):
    file = exported(name)
    logits = engine_logits(file)
    assert error(logits, llama_cpp.logits(file, IDS)) < 0.02  # a token that it routes otherwise disturbs those after it
    assert error(logits, stock_logits(model(name))) < 0.01
    engine = load(file, threads=2)
    assert np.array_equal(np.concatenate([engine.logits(engine.feed([token])) for token in IDS]), logits)


@pytest.mark.parametrize(
    ("name", "merges"),
    [
        ("qwen3_5_text", {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}),
        ("qwen3_5_text", {"attn_qkv": QKV}),
        ("qwen3_5_moe_text", {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}),
        ("gemma4", {"attn_qkv": QKV}),
    ],
)
def test_merged_matrices_are_the_same_model(name, merges, exported, tmp_path):
    file = exported(name)
    changes = {}
    for whole, parts in merges.items():
        changes |= merged(file, whole, parts)
    assert np.array_equal(engine_logits(rewrite(file, tmp_path / "m.gguf", tensors=changes)), engine_logits(file))


def test_phis_matrices_may_be_stored_apart(exported, tmp_path):
    file = exported("phi3")
    changes = {}
    for name, tensor in tensors_of(file).items():
        if "attn_qkv" in name:
            parts = zip(QKV, np.split(tensor.data, [32, 48]), strict=True)
            changes |= {name: None} | {name.replace("attn_qkv", stem): rows for stem, rows in parts}
    assert len(changes) == 4 * 6
    assert np.array_equal(engine_logits(rewrite(file, tmp_path / "m.gguf", tensors=changes)), engine_logits(file))


@pytest.mark.parametrize(("name", "architecture"), [("glm4_moe", "glm4moe"), ("qwen3_5_text", "qwen35")])
def test_draft_layers_are_passed_over(name, architecture, exported, tmp_path):
    file = exported(name)
    keys = {f"{architecture}.block_count": 7, f"{architecture}.nextn_predict_layers": 1}
    tensors = {f"blk.6.{stem}.weight": np.ones(32, np.float32) for stem in ("attn_norm", "nextn.enorm")}
    assert np.array_equal(engine_logits(rewrite(file, tmp_path / "m.gguf", keys, tensors)), engine_logits(file))


def test_a_list_of_recurrent_layers_outranks_their_period(exported):
    file = exported("qwen3_5_text")
    header = with_keys(file, full_attention_interval=5, attention__recurrent_layers=[True, False] * 3)
    assert np.array_equal(Engine(GgufModel(header), 1).feed(IDS), load(file).feed(IDS))


def test_a_layer_that_shares_keys_and_values_ignores_its_own(exported, tmp_path):
    file = exported("gemma4")
    stems = ("attn_k", "attn_v", "attn_k_norm")
    unused = {f"blk.5.{stem}.weight": tensors_of(file)[f"blk.1.{stem}.weight"].data for stem in stems}
    assert np.array_equal(engine_logits(rewrite(file, tmp_path / "m.gguf", tensors=unused)), engine_logits(file))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("glm4_moe", {"glm4moe.expert_weights_scale": 2.5, "glm4moe.expert_weights_norm": False}),
        ("glm4_moe", {"glm4moe.expert_gating_func": 1}),
        ("ministral3", {"mistral3.rope.scaling.yarn_beta_fast": 2.0, "mistral3.rope.scaling.yarn_beta_slow": 0.1}),
        ("ministral3", {"mistral3.rope.scaling.yarn_log_multiplier": 0.3}),
        ("lfm2", {"lfm2.attention.sliding_window": 8, "lfm2.rope.freq_base": 10_000.0}),
    ],
)
def test_keys_mean_what_they_do_to_llama_cpp(name, keys, exported, llama_cpp, tmp_path):
    file = rewrite(exported(name), tmp_path / "m.gguf", keys)
    expected = llama_cpp.logits(file, IDS)
    assert error(engine_logits(file), expected) < 0.2 * error(engine_logits(exported(name)), expected)


def test_the_context_chooses_long_ropes_factors(exported, llama_cpp, tmp_path):
    file = long_rope(exported("phi3"), tmp_path / "m.gguf")
    assert error(engine_logits(file, context=129), llama_cpp.logits(file, IDS)) < 0.005  # its context is 256
    never_long = rewrite(file, tmp_path / "short.gguf", {"phi3.rope.scaling.original_context_length": 256})
    assert error(engine_logits(file, context=128), llama_cpp.logits(never_long, IDS)) < 0.005


@pytest.mark.parametrize("name", ["deepseek2", "granitehybrid", "nemotron_h", "nemotron_h_moe", "llama4"])
def test_what_only_llama_cpp_runs_is_refused_by_name(name, exported):
    header = read_gguf(exported("phi3"))
    with pytest.raises(InputError, match=rf"is {name}, for which the engine lacks .+; llama.cpp runs it"):
        GgufModel(replace(header, metadata=header.metadata | {"general.architecture": name}))


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("glm4_moe", {"expert_group_count": 2}, "groups of experts"),
        ("glm4_moe", {"expert_gating_func": 4}, "expert_gating_func is 4"),
        ("glm4_moe", {"nextn_predict_layers": 6}, "nextn_predict_layers is 6"),
        ("lfm2", {"attention__causal": False}, "causal is False"),
        ("lfm2", {"attention__head_count_kv": [0, 0, 2]}, "head_count_kv is"),
        ("lfm2", {"shortconv__l_cache": 4}, r"conv.weight is \[32, 3\]"),
        ("qwen3_5_text", {"ssm__group_count": 3}, "group_count is 3"),
        ("qwen3_5_text", {"ssm__inner_size": 64}, "inner_size is 64"),
        ("qwen3_5_text", {"full_attention_interval": 3}, "blk.1.attn_qkv.weight is missing"),
        ("gemma4", {"attention__shared_kv_layers": 5}, "shared_kv_layers is 5"),
        (
            "gemma4",
            {"attention__shared_kv_layers": 3},
            "shared_kv_layers is 3",
        ),  # a local layer would read a global one
        ("gemma4", {"rope__dimension_count_swa": 16}, "dimension_count_swa is 16"),
    ],
)
def test_metadata_that_does_not_add_up_is_refused(name, keys, message, exported):
    with pytest.raises(InputError, match=message):
        GgufModel(with_keys(exported(name), **keys))


SIZES = ["block_count", "embedding_length", "attention.head_count"]  # which every architecture's tensors bear out
WRONG_SIZES = [None, "a", 0.5, float("nan"), ["a"] * 6, -1, 0, 1025, 1 << 20, 1 << 40]
# A model may lack these, so a file without one is another model that runs.
OPTIONAL = r"\.bias$|^output\.weight$|^rope_freqs|\.scale$|layer_output_scale"


@settings(max_examples=100)
@given(st.sampled_from(MODELS), st.sampled_from(SIZES), st.sampled_from(WRONG_SIZES))
def test_any_wrong_size_is_refused(exported, name, key, value):
    with pytest.raises(InputError, match=";"):  # it names a cure
        GgufModel(with_keys(exported(name), **{key: value}))


@given(st.sampled_from(MODELS), st.sampled_from([1, 3, 1024, 1 << 20]), st.sampled_from([1e-12, 1e-6, 0.5]))
def test_any_context_and_epsilon_run(exported, name, context, epsilon):
    header = with_keys(exported(name), **{"context_length": context + 2, "attention.layer_norm_rms_epsilon": epsilon})
    assert np.isfinite(Engine(GgufModel(header), 1).feed(IDS[:3])).all()


@pytest.mark.parametrize("name", MODELS)
def test_any_missing_tensor_is_refused_unless_it_is_optional(exported, name):
    header = read_gguf(exported(name))
    accepted = []
    for lost in header.tensors:
        with suppress(InputError):
            GgufModel(replace(header, tensors={key: tensor for key, tensor in header.tensors.items() if key != lost}))
            accepted.append(lost)
    optional = OPTIONAL + ("|attn_v" if name.startswith("gemma4") else "")  # whose keys can serve as values
    assert [lost for lost in accepted if not re.search(optional, lost)] == []
