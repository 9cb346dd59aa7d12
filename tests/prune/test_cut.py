import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import trimtab
from tests.support.ggufs import IDS, engine_logits, error, export, stock_logits
from tests.support.masking import mask
from tests.support.sweeps import NEAR_KIN, sweep
from tests.support.tiny import (
    MODELS,
    ROUTED_MODELS,
    UNLIKE,
    kept_of,
    load_stock,
    random_rows,
    read_json,
    save_model,
    stock_log_probs,
)
from trimtab.formats.gguf.header import read_gguf
from trimtab.models.families import ARCHITECTURES, FAMILIES

ROWS = random_rows([50, 31], seed=1)
FOURS = ("smollm3", "llama4")  # whose period only a cut of the last layers keeps
CUT_AND_EXPORTED = [*FOURS, "phi3", "mistral3", "qwen2_moe", "glm4_moe", "lfm2", "lfm2_moe", "qwen3_5", "qwen3_5_moe"]
CUT_AND_EXPORTED += ["gemma4", "gemma4_text", "gemma4_unified", "gpt_oss", "deepseek_v3", "granitemoehybrid"]
CUT_AND_EXPORTED += ["granitemoehybrid-routed", "nemotron_h", "nemotron_h-routed"]


def record_of(result):
    return read_json(result.out, "trimtab.json")


def test_every_family_has_a_tiny_model():
    inner = {"qwen3_vl_text", "qwen3_vl_moe_text"}  # which transformers builds only inside their wrappers
    assert {name.partition("-")[0] for name in MODELS} == set(FAMILIES) - inner


@pytest.mark.parametrize("name", sweep(UNLIKE, exhaustive=NEAR_KIN))
def test_a_cut_without_repair_equals_the_masked_original(model, shrink, name, request):
    experts = {"experts": 6} if name in ROUTED_MODELS else {}
    layers = {} if name == "gemma4" else {"layers": 4, "score": "block-influence", "protect": int(name not in FOURS)}
    result = shrink(model(name), neurons=40, no_repair=True, tokens=256, **experts, **layers)
    small = load_stock(result.out)
    original = load_stock(model(name))
    counts = [getattr(one, "language_model", one).num_parameters() for one in (small, original)]
    assert result.parameters_kept == counts[0] / counts[1]
    expected = stock_log_probs(mask(original, kept_of(result), small), ROWS)
    torch.testing.assert_close(stock_log_probs(small, ROWS), expected, atol=1e-4, rtol=0)
    if name in CUT_AND_EXPORTED:
        file = export(result.out, Path(result.out).with_suffix(".gguf"))
        logits = stock_logits(result.out)
        assert error(request.getfixturevalue("llama_cpp").logits(file, IDS), logits) < 0.02
        assert (
            ARCHITECTURES[read_gguf(file).metadata["general.architecture"]].engine_lacks
            or error(engine_logits(file), logits) < 0.01
        )


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3_moe", "granitemoe", "gpt2"])
def test_keeping_everything_changes_no_byte(shrink, tmp_path, name):
    source = save_model(name, tmp_path / "source", torch.bfloat16)
    before = {path.name: path.read_bytes() for path in source.iterdir()}
    result = shrink(source, keep="100%", tokens=256)
    assert {name: Path(result.out, name).read_bytes() for name in before} == before
    assert {path.name: path.read_bytes() for path in source.iterdir()} == before
    assert (result.kl, result.top1, result.parameters_kept) == (0, 1, 1)


def test_reap_and_shortgpt_drop_the_lowest_of_their_scores(model, shrink, data, tmp_path):
    trimtab.observe(trimtab.ObserveOptions(model=model("qwen3_moe"), data=data, tokens=512, out=tmp_path / "o"))
    seen = load_file(tmp_path / "o")
    result = shrink(
        model("qwen3_moe"), experts="50%", layers=5, score=["reap", "block-influence"], no_repair=True, tokens=512
    )
    assert result.plan.removed_layers == [min(range(1, 5), key=lambda index: seen[f"{index}.influence"])]
    for layer in record_of(result)["kept"]:
        assert layer["experts"] == sorted(seen[f"{layer['layer']}.expert_saliency"].topk(4).indices.tolist())


def test_every_alias_of_the_expert_count_is_rewritten(model, shrink, tmp_path):
    source = shutil.copytree(model("qwen3_moe"), tmp_path / "source")
    config = json.loads((source / "config.json").read_text()) | {"num_experts": 8, "num_local_experts": 8}
    (source / "config.json").write_text(json.dumps(config))
    written = json.loads(Path(shrink(source, experts=3, no_repair=True, tokens=256).out, "config.json").read_text())
    assert written == config | {"num_experts": 3, "num_local_experts": 3}


def test_gpt2_saved_without_its_head_keeps_its_names(model, shrink, tmp_path):
    source = shutil.copytree(model("gpt2"), tmp_path / "source")
    tensors = {
        name.removeprefix("transformer."): value for name, value in load_file(source / "model.safetensors").items()
    }
    save_file(
        tensors | {f"h.{index}.attn.bias": torch.ones(1, 1, 4, 4) for index in range(6)}, source / "model.safetensors"
    )
    result = shrink(source, layers=5, neurons=64, tokens=256)
    assert result.kl == shrink(model("gpt2"), layers=5, neurons=64, tokens=256).kl
    assert load_stock(result.out).config.n_layer == 5


def test_the_output_is_a_whole_sharded_checkpoint_with_its_record(model, shrink, monkeypatch):
    monkeypatch.setattr("trimtab.formats.safetensors.writer.ONE_FILE_BYTES", 100_000)
    result = shrink(model("granitemoe"), experts=4, tokens=256)
    out = Path(result.out)
    record = record_of(result)
    assert len(list(out.glob("model-*.safetensors"))) > 1
    assert load_stock(out).config.num_local_experts == 4
    assert AutoTokenizer.from_pretrained(out).chat_template
    assert all((out / name).is_file() for name in ("LICENSE", "generation_config.json", "report.html"))
    assert f"{result.kl:.3f}" in (out / "README.md").read_text()
    assert (record["format_version"], record["gate"]["kl"], record["settings"]["experts"]) == (2, result.kl, "4")
    assert record["data"] == [{"records": 400}]
    assert str(out.parent.parent) not in json.dumps(record)
    assert {path.name for path in out.parent.iterdir()} == {"cache", out.name}
