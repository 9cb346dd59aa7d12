"""What real checkpoints have beside their layers: draft heads, vision towers, stray tensors and legacy config keys."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText

import trimtab
from tests.support.ggufs import IDS, error, export, stock_logits
from tests.support.tiny import (
    change_json,
    kept_of,
    load_stock,
    random_rows,
    read_json,
    read_tensors,
    same_bytes,
    save_model,
    stock_log_probs,
    two_layers,
    write_tensors,
)
from trimtab.layerwise.loading import open_model

ROWS = random_rows([50, 31], seed=1)
QUICK = {"no_repair": True, "tokens": 256}
FEWER_LAYERS = {"layers": 4, "score": "block-influence"}


@pytest.fixture
def copy_of(model, tmp_path):
    return lambda name: shutil.copytree(model(name), tmp_path / "source")


def rewrite_config(folder, without, **changes):
    config = {key: value for key, value in read_json(folder).items() if key not in without}
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "qwen3_5_moe"])
def test_a_vision_tower_keeps_its_bytes_and_its_config(model, shrink, name):
    out = shrink(model(name), neurons=40, **FEWER_LAYERS, **QUICK).out
    before = read_tensors(model(name))
    after = read_tensors(out)
    tower = [key for key in before if "vision" in key or "visual" in key]
    assert tower
    assert all(same_bytes(before[key], after[key]) for key in tower)
    assert read_json(out)["vision_config"] == read_json(model(name))["vision_config"]
    assert load_stock(out, AutoModelForImageTextToText).config.text_config.num_hidden_layers == 4


@pytest.mark.parametrize(
    ("name", "trunk", "draft", "moved", "key"),
    [
        ("deepseek_v3", "model.layers.5.", "model.layers.6.", "model.layers.4.", "num_nextn_predict_layers"),
        ("qwen3_next", "model.layers.5.", "mtp.layers.0.", "mtp.layers.0.", "mtp_num_hidden_layers"),
    ],
)
def test_a_draft_head_is_dropped_with_its_key_or_cut_to_match(copy_of, shrink, name, trunk, draft, moved, key):
    source = copy_of(name)
    tensors = read_tensors(source)
    head = {draft + key.removeprefix(trunk): value for key, value in tensors.items() if key.startswith(trunk)}
    write_tensors(
        source, tensors | head | {f"{draft}eh_proj.weight": torch.ones(32, 64), "mtp.fc.weight": torch.ones(2)}
    )
    change_json(source, {key: 1})
    target = {"experts": 4, "neurons": 40, **FEWER_LAYERS, **QUICK}

    dropped = shrink(source, **target).out
    assert not [name for name in read_tensors(dropped) if name.startswith(("mtp.", moved, draft))]
    assert read_json(dropped)[key] == 0
    load_stock(dropped)

    kept = shrink(source, keep_mtp=True, **target).out
    after = read_tensors(kept)
    shapes = [
        {name.removeprefix(start): one.shape for name, one in after.items() if name.startswith(start)}
        for start in (moved, "model.layers.3.")
    ]
    assert shapes[0] == shapes[1] | {"eh_proj.weight": (32, 64)}
    assert ("mtp.fc.weight" in after, read_json(kept)[key]) == (True, 1)
    first = (head[f"{draft}mlp.gate.weight"] == after[f"{moved}mlp.gate.weight"][0]).all(1).nonzero().item()
    assert torch.isin(
        after[f"{moved}mlp.experts.0.up_proj.weight"], head[f"{draft}mlp.experts.{first}.up_proj.weight"]
    ).all()
    assert read_tensors(shrink(source, keep="100%", **QUICK).out).keys() == read_tensors(source).keys()


def test_deepseek_v4_as_it_is_published(model, copy_of, shrink):
    """No "model." prefix, a second bias for images, and the legacy keys for layer kinds."""
    source = copy_of("deepseek_v4")
    tensors = {name.removeprefix("model."): tensor for name, tensor in read_tensors(source).items()}
    write_tensors(source, tensors | {f"layers.{index}.ffn.gate.bias_vl": torch.arange(8.0) for index in range(6)})
    rewrite_config(
        source, ["layer_types", "mlp_layer_types"], compress_ratios=[0, 0, 4, 128, 4, 128, 0], num_hash_layers=2
    )
    result, plain = (shrink(folder, experts=5, **FEWER_LAYERS, **QUICK) for folder in (source, model("deepseek_v4")))
    config = read_json(result.out)
    kept = kept_of(result)
    after = read_tensors(result.out)
    assert result.kl == plain.kl
    assert [after[f"layers.{index}.ffn.gate.bias_vl"].tolist() for index in range(4)] == [
        one["experts"] for one in kept
    ]
    assert config["compress_ratios"] == [[0, 0, 4, 128, 4, 128][one["layer"]] for one in kept] + [0]
    assert config["num_hash_layers"] == sum(one["layer"] < 2 for one in kept)


@pytest.mark.parametrize("name", ["qwen3_next", "gemma3_text", "smollm3"])
def test_a_period_in_the_config_becomes_a_list(model, copy_of, shrink, name):
    periods = {"full_attention_interval": 2, "sliding_window_pattern": 3, "no_rope_layer_interval": 4}
    source = copy_of(name)
    rewrite_config(source, ["layer_types", "no_rope_layers"], **periods)
    ours, listed = (shrink(folder, layers=5, score="block-influence", **QUICK).out for folder in (source, model(name)))
    assert torch.equal(stock_log_probs(load_stock(ours), ROWS), stock_log_probs(load_stock(listed), ROWS))


def test_the_kinds_of_layer_keep_the_words_and_the_form_of_older_configs(copy_of, shrink):
    kinds = ["mamba", "attention", "mamba"] * 2
    source = copy_of("granitemoehybrid-mamba")
    rewrite_config(source, [], layer_types=kinds)
    result = shrink(source, **FEWER_LAYERS, **QUICK)
    assert read_json(result.out)["layer_types"] == [kinds[index] for index in result.plan.kept_layers]
    shutil.rmtree(source)
    source = copy_of("nemotron_h")
    rewrite_config(source, ["layers_block_type"], hybrid_override_pattern="M-*-M-", num_hidden_layers=6)
    result = shrink(source, **FEWER_LAYERS, **QUICK)
    assert read_json(result.out).keys() == read_json(source).keys()
    assert load_stock(result.out).config.hybrid_override_pattern == "".join(
        "M-*-M-"[at] for at in result.plan.kept_layers
    )


def test_a_cut_that_breaks_the_period_of_layer_kinds_says_so(model, shrink, capsys):
    out = shrink(model("gpt_oss"), layers=5, score="block-influence", **QUICK).out
    assert all("no longer repeat" in text for text in (capsys.readouterr().err, Path(out, "README.md").read_text()))


def test_a_selection_bias_is_not_rounded_with_the_weights(model, monkeypatch):
    monkeypatch.setattr("trimtab.layerwise.model.compute_dtype", lambda *_: torch.bfloat16)
    block = open_model(str(model("minimax_m2")), "cpu").layerwise.load(0).module.mlp
    assert (block.gate.weight.dtype, block.e_score_correction_bias.dtype) == (torch.bfloat16, torch.float32)


def test_layers_cannot_go_where_their_numbers_matter(copy_of, shrink):
    source = copy_of("ernie4_5_moe")
    change_json(source, {"moe_layer_interval": 2})
    with pytest.raises(trimtab.InputError, match="places its experts by layer number"):
        shrink(source, layers=5)


def test_routing_groups_keep_as_many_each(model, shrink):
    for layer in kept_of(shrink(model("deepseek_v3"), experts="70%", **QUICK))[2:]:
        assert [number // 4 for number in layer["experts"]] == [0, 0, 1, 1]


def test_a_model_that_does_not_match_its_own_config_is_never_published(model, shrink, monkeypatch, tmp_path):
    monkeypatch.setattr("trimtab.pipeline.targets.pruned_config.width_settings", lambda *_: {})
    with pytest.raises(trimtab.InputError, match=r"config\.json implies"):
        shrink(model("mixtral"), experts=4, **QUICK)
    assert not list(Path(tmp_path).glob("[!.]*"))


def test_a_gguf_with_groups_of_experts_is_gated_on_its_decoded_weights(data, tmp_path):
    folder = save_model("glm4_moe", tmp_path / "model", changes={"n_group": 2, "topk_group": 1})
    file = export(folder, tmp_path / "m.gguf")
    assert trimtab.gate(trimtab.GateOptions(original=folder, candidate=file, data=data, tokens=256)).kl < 1e-4


def test_deepseek_v4_is_llama_cpps(model, exported, newer_llama_cpp):
    assert error(newer_llama_cpp.logits(exported("deepseek_v4"), IDS), stock_logits(model("deepseek_v4"))) < 0.01


@pytest.mark.parametrize("name", ["deepseek_v4", "minimax_m2", "qwen3_next", "olmo3"])
def test_a_newer_family_is_pruned_and_quantized_to_a_gguf(name, shrink, tmp_path):
    folder = two_layers(name, tmp_path)
    cut = {"neurons": "64"} if name == "olmo3" else {"experts": "6"}
    options = {"size": "1MB", "out": tmp_path / "m.gguf", "tokens": 512, "effort": "quick"}
    assert 0 < shrink(folder, **options, **cut).kl < 0.2
