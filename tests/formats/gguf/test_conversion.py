"""Every family from its checkpoint to a gated GGUF: whole, cut, calibrated, and with the layouts that are traps."""

import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trimtab
from tests.support.ggufs import IDS, engine_logits, error, export, rewrite, stock_logits, tensors_of
from tests.support.quantizers import decode_model, quantize_model
from tests.support.sweeps import sweep
from tests.support.tiny import (
    ROUTED_MODELS,
    change_json,
    chats,
    random_rows,
    read_tensors,
    save_model,
    write_lines,
    write_tensors,
)
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.gguf.write.encoding import mxfp4
from trimtab.formats.safetensors.whole_model import load_whole_model
from trimtab.layerwise.loading import open_model
from trimtab.pipeline.predictors import open_gguf_predictor
from trimtab.prune.space import cheapest_removals

# test_architectures.py has the other families that the engine runs.
ON_THE_ENGINE = ["granitemoehybrid", "mistral3", "qwen3_5", "qwen3_5_moe", "gemma4_unified"]
DECODED = ["deepseek_v2", "deepseek_v3", "glm4_moe_lite", "granitemoehybrid-mamba", "granitemoehybrid-routed"]
DECODED += ["nemotron_h", "nemotron_h-routed", "llama4", "llama4_text"]
CUT = ["phi3", "granitemoehybrid-routed", "lfm2_moe", "qwen3_5_moe", "gemma4", "gemma4_text", "gpt_oss", "deepseek_v3"]
CUT += ["nemotron_h-routed", "llama4"]
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.75}
LONG_ROPE |= {"short_factor": [1.0, 1.5, 2.0], "long_factor": [1.0, 3.0, 9.0], "original_max_position_embeddings": 32}


def predicted(file):
    """Return the logits that the gate sees, up to a constant for each token."""
    [row] = random_rows([len(IDS)])  # its ids are under 300
    predictor = open_gguf_predictor(Path(file))
    return row.ids, np.concatenate([one.log_probs for one in predictor.predict([row], "it", Path(file).parent)])


def assert_same_predictions(log_probs, logits, tolerance=0.02):
    assert error(*(one - one.mean(-1, keepdims=True) for one in (log_probs, logits[:-1]))) < tolerance


@pytest.mark.parametrize("name", ON_THE_ENGINE + DECODED)
def test_llama_cpp_and_the_gate_give_stock_logits(name, model, exported, llama_cpp):
    ids, log_probs = predicted(exported(name))
    expected = stock_logits(model(name), ids)
    assert error(llama_cpp.logits(exported(name), ids), expected) < 0.02
    assert_same_predictions(log_probs, expected)


@pytest.mark.parametrize("name", ["phi3", "qwen3_5", "granitemoehybrid", "gpt_oss"])
def test_calibration_loses_less_where_rows_or_columns_are_rearranged(name, data, tmp_path):
    changes = {"num_hidden_layers": 2} | ({"layer_types": ["full_attention"] * 2} if "granite" in name else {})
    folder = save_model(name, tmp_path / "model", changes=changes)
    held = write_lines(tmp_path / "held.jsonl", chats(30, seed=1))
    options = {"model": folder, "quant": "q4_0", "max_kl": 9}
    nearest = trimtab.export(trimtab.ExportOptions(**options, holdout=held, out=tmp_path / "nearest.gguf"))
    ours = trimtab.export(
        trimtab.ExportOptions(**options, data=data, holdout=held, tokens=1024, out=tmp_path / "m.gguf")
    )
    assert ours.kl < 0.8 * nearest.kl


@pytest.mark.parametrize(
    "name", sweep(CUT, exhaustive=["granitemoehybrid-routed", "lfm2_moe", "gemma4_text", "llama4"])
)
def test_one_pass_cuts_every_axis_and_rounds(name, model, shrink, llama_cpp, tmp_path):
    target = {"neurons": 32, "layers": 6 if name == "gemma4" else 4, "vocabulary": 309, "tokens": 256, "protect": 0}
    target |= {"score": "block-influence"} | ({"experts": 6} if name in ROUTED_MODELS else {})
    result = shrink(model(name), size="9MB", effort="quick", out=tmp_path / "m.gguf", **target)
    assert (result.plan.layers.kept, result.plan.neurons.kept) == (target["layers"], 32)
    ids, log_probs = predicted(result.out)
    assert_same_predictions(log_probs, llama_cpp.logits(result.out, ids), 0.05)


def test_gemma_4s_stored_projections_for_shared_keys_are_passed_over(model, exported, data, tmp_path):
    folder = shutil.copytree(model("gemma4"), tmp_path / "model")
    tensors = read_tensors(folder)
    unused = {
        name.replace(".3.", ".5."): one for name, one in tensors.items() if re.search(r"\.3\.self_attn\.[kv]_", name)
    }
    write_tensors(folder, tensors | unused)
    file = export(folder, tmp_path / "m.gguf", "q8_0", data=data, tokens=128)
    assert unused
    expected = stock_logits(model("gemma4"))
    assert error(engine_logits(file), expected) < 1.25 * error(engine_logits(exported("gemma4", "q8_0")), expected)


@pytest.mark.parametrize(
    ("name", "lacking"), [("granitemoehybrid-mamba", "Mamba-2"), ("llama4", "attention in chunks")]
)
def test_a_checkpoint_that_the_engine_does_not_run_is_refused_from_its_config(name, lacking, model, tmp_path):
    shutil.copy(model(name) / "config.json", tmp_path)
    with pytest.raises(trimtab.InputError, match=f"lacks {lacking}; `trimtab export` it"):
        trimtab.run(trimtab.RunOptions(model=tmp_path, prompt="a"))


def test_a_window_that_shortens_the_files_context_shortens_the_gates_rows(shrink, data, tmp_path):
    folder = save_model("phi3", tmp_path / "model", changes={"num_hidden_layers": 1, "sliding_window": 30})
    exported = trimtab.export(trimtab.ExportOptions(model=folder, holdout=data, max_kl=0.01, out=tmp_path / "e.gguf"))
    assert exported.passed
    assert shrink(folder, size="9MB", tokens=256, out=tmp_path / "s.gguf").kl < 0.01


def test_llama_4s_first_configs_are_read(model, tmp_path):
    folder = shutil.copytree(model("llama4_text"), tmp_path / "model")
    change_json(folder, {"attn_temperature_tuning": 4})
    stock = load_whole_model(open_model(str(folder), "cpu").checkpoint, torch.float32)
    assert np.allclose(stock(torch.tensor([IDS])).logits[0].detach(), stock_logits(model("llama4_text")), atol=1e-5)


def test_phi_4_minis_rotation_is_partial_and_long(tmp_path, llama_cpp):
    changes = {"num_hidden_layers": 2, "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32}
    folder = save_model("phi3", tmp_path / "model", changes=changes)
    file = export(folder, tmp_path / "m.gguf")
    for logits in (llama_cpp.logits(file, IDS), engine_logits(file, context=256)):
        assert error(logits, stock_logits(folder)) < 0.01
    assert error(engine_logits(file, IDS[:32]), stock_logits(folder, IDS[:32])) < 0.01


def test_a_file_that_the_engine_does_not_run_is_gated_beside_another_tools(model, data, tmp_path, llama_cpp):
    changes = {"num_hidden_layers": 2, "first_k_dense_replace": 1}
    changes |= dict.fromkeys(
        ("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim"), 32
    )  # llama-quantize needs whole blocks
    folder = save_model("deepseek_v3", tmp_path / "model", changes=changes)
    bare = rewrite(export(folder, tmp_path / "f16.gguf"), tmp_path / "bare.gguf", {"trimtab.transformers_config": None})
    rival = llama_cpp.quantize(bare, "q4_0", tmp_path / "rival.gguf")
    ours = export(folder, tmp_path / "ours.gguf", "q4_0", data=data, tokens=2048)
    marking = {"task": "exact", "problems": 3, "max_tokens": 4, "tokens": 512}
    result = trimtab.gate(trimtab.GateOptions(original=folder, candidate=ours, against=rival, data=data, **marking))
    assert 0 < result.kl < result.rivals[0].kl
    assert (result.task.problems, result.bytes) == (3, ours.stat().st_size)
    with pytest.raises(trimtab.InputError, match="has no config; gate it against its checkpoint"):
        open_gguf_predictor(rival)
    with pytest.raises(trimtab.InputError, match=r"has no blk\.0\.attn_q_a\.weight"):
        open_gguf_predictor(rival, original=open_model(str(model("deepseek_v3")), "cpu"))


def test_gpt_oss_keeps_its_mxfp4_experts_unless_fewer_bits_are_asked_for(data, tmp_path, llama_cpp):
    changes = {"num_hidden_layers": 2, "num_local_experts": 2, "intermediate_size": 256}
    folder = quantize_model(save_model("gpt_oss", tmp_path / "model", changes=changes), "mxfp4-gpt-oss")
    decoded = decode_model(folder, "mxfp4-gpt-oss", tmp_path / "decoded")
    stock = read_tensors(decoded)
    up, down = (stock[f"model.layers.0.mlp.experts.{name}_proj"].mT for name in ("gate_up", "down"))
    plain = export(folder, tmp_path / "plain.gguf", "q8_0")
    sized = export(folder, tmp_path / "sized.gguf", None, size="9MB", data=data, tokens=256)
    for tensors in map(tensors_of, (plain, sized)):
        for role, expected in (("gate", up[:, ::2]), ("up", up[:, 1::2]), ("down", down)):
            stored = tensors[f"blk.0.ffn_{role}_exps.weight"]
            assert stored.tensor_type.name == "MXFP4"
            assert np.array_equal(gguf.dequantize(stored.data, stored.tensor_type), expected)
    assert error(llama_cpp.logits(plain, IDS), stock_logits(decoded)) < 0.03
    smaller = read_gguf(export(folder, tmp_path / "smaller.gguf", "q3_k_s")).tensors
    assert [smaller[f"blk.0.ffn_{role}_exps.weight"].type for role in ("up", "down")] == ["MXFP4", "Q3_K"]


@given(st.integers(0, 1000))
def test_mxfp4_rounds_to_values_that_it_then_keeps(seed):
    torch.manual_seed(seed)
    values = torch.randn(6, 64) * torch.logspace(-6, 2, 6)[:, None] * (torch.rand(6, 64) < seed / 500)
    rounded, data = mxfp4(values)
    assert np.array_equal(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType.MXFP4), rounded)
    assert torch.equal(mxfp4(rounded)[0], rounded)
    assert ((rounded - values).abs() <= values.abs().amax(1, keepdim=True) / 4).all()


@given(st.integers(1, 4), st.lists(st.integers(0, 9), min_size=1, max_size=9), st.booleans())
def test_the_cheapest_cut_that_keeps_the_kinds_of_layer_is_found(period, losses, periodic):
    kinds = [(index + 1) % period == 0 for index in range(len(losses))]
    cheapest = {}
    for subset in range(2 ** len(kinds)):
        removed = [index for index in range(len(kinds)) if subset >> index & 1]
        kept = [kind for index, kind in enumerate(kinds) if index not in removed]
        if set(kept) == set(kinds) and (kept == kinds[: len(kept)] or not periodic):
            cheapest[len(removed)] = min(cheapest.get(len(removed), 99), sum(losses[index] for index in removed))
    found = cheapest_removals(kinds, dict(enumerate(losses)), periodic)
    assert {count: sum(losses[index] for index in removed) for count, removed in found.items()} == cheapest


@pytest.mark.parametrize(
    ("name", "changes", "target", "message"),
    [
        ("gpt_oss", {}, {"layers": 5}, "--layers 5: llama.cpp goes by .* keep [46]"),
        ("deepseek_v3", {"num_hidden_layers": 28}, {"layers": 27}, "--layers 27: .* keep 28"),
        ("llama4_text", {"num_local_experts": 128, "use_qk_norm": False}, {"experts": 64}, "--experts 64: .* keep 128"),
        ("gemma4", {}, {"layers": 4}, "shares keys or has embeddings by layer number"),
    ],
)
def test_a_cut_that_llama_cpp_would_misread_is_refused(name, changes, target, message, model, shrink, tmp_path):
    folder = shutil.copytree(model(name), tmp_path / "model")
    change_json(folder, changes)
    with pytest.raises(trimtab.InputError, match=message):
        shrink(folder, size="9MB", out=tmp_path / "m.gguf", **target)


def test_a_checkpoint_that_was_cut_out_of_period_is_told_how_to_stay_in_it(model, shrink, tmp_path):
    out = shrink(model("smollm3"), layers=5, no_repair=True, tokens=256, score="block-influence", protect=2).out
    change_json(out, {"no_rope_layers": [1, 1, 0, 1, 1]})
    with pytest.raises(trimtab.InputError, match=r"out of the period.*shrink the original again with --to gguf"):
        export(out, tmp_path / "m.gguf")


@pytest.mark.parametrize("differs", [True, False])
def test_a_stored_head_is_used_if_it_differs_though_the_config_says_tied(differs, model, tmp_path):
    folder = shutil.copytree(model("llama"), tmp_path / "model")
    tensors = read_tensors(folder)
    head = tensors["model.embed_tokens.weight"]
    write_tensors(folder, tensors | {"lm_head.weight": head.flip(0) if differs else head})
    file = export(folder, tmp_path / "m.gguf")
    assert ("output.weight" in read_gguf(file).tensors) == differs
    assert error(engine_logits(file), stock_logits(folder)) < 0.01
