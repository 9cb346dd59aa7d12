import functools
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import trimtab
from tests.support.ggufs import IDS, engine_logits, error, export, kl, stock_logits, tensors_of
from tests.support.tiny import change_json, chats, load_stock, read_tensors, save_model, write_tensors
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.gguf.write.encoding import encode
from trimtab.models.source import find_model
from trimtab.text.tokenizer import Tokenizer

FAMILIES = ["llama", "llama-biased", "mistral", "qwen2", "qwen3", "granite", "gemma3_text", "gemma3"]
FAMILIES += ["mixtral", "qwen3_moe", "olmoe", "granitemoe"]
SCALED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
LOCAL = "sliding_attention"
GLOBAL = "full_attention"
VARIANTS = {
    "llama3": (
        "llama",
        {"rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}},
    ),
    "yarn": ("qwen3", {"rope_parameters": SCALED | {"rope_type": "yarn"}, "use_sliding_window": False}),
    "biases": ("qwen2", {"use_sliding_window": False}),
    "odd sizes": (
        "llama",
        {
            "intermediate_size": 50,
            "hidden_size": 40,
            "num_attention_heads": 5,
            "num_key_value_heads": 1,
            "head_dim": 40,
        },
    ),
    "tied olmoe": ("olmoe", {"tie_word_embeddings": True}),
    "gemma scales": (
        "gemma3_text",
        {"query_pre_attn_scalar": 3, "final_logit_softcapping": 2.0}
        | {
            "rope_parameters": {
                GLOBAL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
                LOCAL: {"rope_theta": 50.0},
            }
        },
    ),
    "gemma 27b's depth": ("gemma3_text", {"num_hidden_layers": 62, "head_dim": 16}),
}
SHRUNK = {
    "llama": {"layers": 5},
    "gemma3_text": {},
    "qwen3_moe": {"experts": 5},
    "granitemoe": {"layers": 5, "experts": 4},
}
# The families that transformers' GGUF loader takes, each with the settings that it does not read from a file.
LOADABLE = {
    **{name: {} for name in ("llama", "mistral", "qwen2", "gemma3_text", "gemma3")},
    "llama-biased": {"attention_bias": True, "mlp_bias": True},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"moe_intermediate_size": 64},
}


def grouped(names):
    """Give the tests of one name to one worker, so that its files are made once."""
    return [pytest.param(name, marks=pytest.mark.xdist_group(f"export-{name}")) for name in names]


@pytest.fixture(params=["engine", "llama.cpp"])
def logits_of(request):
    """Return a runtime's function from a GGUF and ids to logits. Only llama.cpp's half is skipped without it."""
    return engine_logits if request.param == "engine" else request.getfixturevalue("llama_cpp").logits


@pytest.fixture(scope="module")
def variant(tmp_path_factory):
    @functools.cache
    def make(key):
        name, changes = VARIANTS[key]
        folder = tmp_path_factory.mktemp("variant")
        save_model(name, folder / "model", changes={"num_hidden_layers": 3} | changes)
        return folder / "model", export(folder / "model", folder / "m.gguf")

    return make


@pytest.fixture(scope="module")
def shrunk(model, data, tmp_path_factory):
    @functools.cache
    def make(name):
        out = tmp_path_factory.mktemp("shrunk") / "model"
        trimtab.shrink(
            trimtab.ShrinkOptions(model=model(name), data=data, out=out, neurons=32, tokens=320, **SHRUNK[name])
        )
        return out, export(out, out.with_name("m.gguf"))

    return make


@pytest.fixture(scope="module")
def calibrated(model, data, tmp_path_factory):
    return functools.cache(
        lambda name: export(model(name), tmp_path_factory.mktemp(name) / "m.gguf", "q4_0", data=data, tokens=4096)
    )


expected_logits = functools.cache(stock_logits)


def assert_stock_logits(logits_of, folder, file):
    metadata = read_gguf(file).metadata
    ids = IDS[: metadata[f"{metadata['general.architecture']}.context_length"]]
    assert error(logits_of(file, ids), expected_logits(folder, tuple(ids))) < 0.01


@pytest.mark.parametrize("name", grouped(FAMILIES))
def test_every_family_gives_stock_logits(name, model, exported, logits_of):
    assert_stock_logits(logits_of, model(name), exported(name))


@pytest.mark.parametrize("name", grouped(LOADABLE))
def test_transformers_own_gguf_loader_gets_the_checkpoint_back(name, model, exported):
    file = exported(name)
    stock = load_stock(model(name))
    loaded = AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype="float32", **LOADABLE[name])
    for part in ("get_decoder", "get_output_embeddings"):
        weights = (getattr(one, part)().state_dict() for one in (loaded, stock))
        torch.testing.assert_close(*weights, rtol=2**-10, atol=1e-6)
    for key in ("num_attention_heads", "num_key_value_heads", "rms_norm_eps"):
        assert getattr(loaded.config, key) == pytest.approx(getattr(stock.config.get_text_config(), key))


@pytest.mark.parametrize("key", grouped(VARIANTS))
def test_unusual_configs_survive(key, variant, logits_of):
    assert_stock_logits(logits_of, *variant(key))


@pytest.mark.parametrize("name", grouped(SHRUNK))
def test_shrunk_models_export(name, shrunk, logits_of):
    assert_stock_logits(logits_of, *shrunk(name))


@pytest.mark.parametrize("quant", ["q8_0", "q4_0"])
@pytest.mark.parametrize("name", ["llama", "granitemoe"])
def test_plain_rounding_gives_llama_quantizes_bytes(name, quant, tmp_path, llama_cpp):
    # With exactly 8 experts, llama-quantize widens K and V, for Mixtral's sake.
    changes = {"num_hidden_layers": 2} | ({"num_local_experts": 6} if "moe" in name else {})
    folder = save_model(name, tmp_path / "model", torch.float16, changes)
    theirs = llama_cpp.quantize(export(folder, tmp_path / "f16.gguf"), quant, tmp_path / "theirs.gguf")
    ours = export(folder, tmp_path / "ours.gguf", quant)
    found, wanted = ({name: one.data.tobytes() for name, one in tensors_of(file).items()} for file in (ours, theirs))
    assert found == wanted


def test_gemmas_layers_out_of_period_become_a_list(model, tmp_path, capsys):
    kinds = [LOCAL, GLOBAL, GLOBAL, LOCAL, LOCAL, GLOBAL]
    folder = shutil.copytree(model("gemma3_text"), tmp_path / "model")
    change_json(folder, {"layer_types": kinds})
    file = export(folder, tmp_path / "m.gguf")
    assert read_gguf(file).metadata["gemma3.attention.sliding_window_pattern"] == [kind == LOCAL for kind in kinds]
    assert error(engine_logits(file), stock_logits(folder)) < 0.01
    assert "b9222 would run the file wrongly" in capsys.readouterr().err


def test_a_wide_head_is_q6_k_and_as_good_as_llama_quantizes(tmp_path, llama_cpp):
    folder = save_model("llama", tmp_path / "model", changes={"hidden_size": 256, "num_hidden_layers": 1})
    exact = export(folder, tmp_path / "f16.gguf")
    files = (
        exact,
        export(folder, tmp_path / "ours.gguf", "q4_0"),
        llama_cpp.quantize(exact, "q4_0", tmp_path / "q.gguf"),
    )
    heads = [tensors_of(file)["token_embd.weight"] for file in files]
    original, ours, theirs = (gguf.dequantize(head.data, head.tensor_type) for head in heads)
    assert [head.tensor_type.name for head in heads] == ["F16", "Q6_K", "Q6_K"]
    assert np.linalg.norm(ours - original) < 1.05 * np.linalg.norm(theirs - original)


@pytest.mark.parametrize("name", grouped(["llama", "gemma3_text", "granitemoe"]))
def test_calibration_loses_less_at_the_same_size(name, model, exported, calibrated, logits_of):
    tokenizer = Tokenizer(find_model(str(model(name))))
    files = (calibrated(name), exported(name, "q4_0"))
    ids = [token for chat in chats(9, seed=1) for token in tokenizer.encode(chat["answer"])][:200]
    gptq, nearest = (kl(expected_logits(model(name), tuple(ids)), logits_of(file, ids)) for file in files)
    assert gptq < 0.8 * nearest
    first, second = ({key: one.size for key, one in read_gguf(file).tensors.items()} for file in files)
    assert first == second


@pytest.mark.parametrize("type", ["Q4_0", "Q8_0", "Q6_K"])
def test_zeros_round_cleanly(type):
    weights = torch.randn(4, 256, generator=torch.manual_seed(0))
    weights[1] = 0
    weights[2, :32] = 1e-30
    decoded = gguf.dequantize(encode("w", weights, type).numpy(), gguf.GGMLQuantizationType[type])
    assert not decoded[1].any()
    assert np.abs(decoded - weights.numpy()).max() < 0.6


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt2", {}, "'gpt2', which is not exported"),
        ("qwen3_moe-mixed", {"norm_topk_prob": True}, "dense layers among"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob = False"),
        ("gemma3_text", {"layer_types": [LOCAL] * 6}, "no global layer"),
        ("smollm3", {"no_rope_layers": [1, 1, 0] * 2}, "out of the period"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob = True"),
        ("gpt_oss", {"swiglu_limit": 1.0}, "swiglu_limit"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("olmoe", {"num_key_value_heads": 2}, "num_key_value_heads x head_dim"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("qwen3", {"attention_bias": True}, "a bias in self_attn.q_proj"),
        ("llama", {"hidden_act": "relu"}, "hidden_act = relu"),
        ("llama", {"rope_parameters": SCALED | {"rope_type": "yarn", "beta_fast": 8}}, "beta_fast"),
    ],
)
def test_what_llama_cpp_would_run_wrongly_is_refused(name, changes, message, model, tmp_path):
    folder = shutil.copytree(model(name), tmp_path / "model")
    change_json(folder, changes)
    with pytest.raises(trimtab.InputError, match=f"{message}.*(run it with transformers|own converter)"):
        export(folder, tmp_path / "m.gguf")
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("type", ["IQ1_S", "q4_0"])
def test_a_type_with_no_encoder_is_an_error(type):
    with pytest.raises(ValueError, match=f"no encoder for the GGUF type {type}"):
        encode("w", torch.ones(2, 256), type)


def test_weights_beyond_half_precision_leave_no_file(model, tmp_path):
    folder = shutil.copytree(model("llama"), tmp_path / "model")
    tensors = read_tensors(folder)
    tensors["model.layers.4.mlp.up_proj.weight"][3, 3] = 1e6
    write_tensors(folder, tensors)
    with pytest.raises(trimtab.InputError, match=r"blk\.4\.ffn_up\.weight has values that are not finite"):
        export(folder, tmp_path / "m.gguf")
    assert list(tmp_path.iterdir()) == [folder]


def test_the_default_name_is_never_replaced(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = trimtab.ExportOptions(model=model("llama"), quant="q4_0")
    assert Path(trimtab.export(options).out) == Path(f"{model('llama').name}-q4_0.gguf")
    with pytest.raises(trimtab.InputError, match="already exists"):
        trimtab.export(options)
