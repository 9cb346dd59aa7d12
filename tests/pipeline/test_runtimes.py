"""`shrink --to mlx` and `--to compressed-tensors`, against mlx-lm and transformers."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.support.drafts import save_drafting
from tests.support.packed import gated_log_probs, median_kl, mlx_log_probs, transformers_log_probs, wide_model
from tests.support.quantizers import quantize_model
from tests.support.sweeps import sweep
from tests.support.tiny import (
    MODELS,
    load_stock,
    random_rows,
    read_json,
    read_tensors,
    same_bytes,
    save_tokenizer,
    stock_log_probs,
)
from trimtab.errors import InputError
from trimtab.formats.packed.mlx import Mlx
from trimtab.formats.packed.mlx_source import read_back
from trimtab.layerwise.loading import Model, open_model
from trimtab.pipeline import refine
from trimtab.pipeline.targets.quantizing_writer import QuantizingWriter

ROWS = random_rows([40, 30])
FUSED_EXPERTS = ["granitemoe", "granitemoehybrid-routed", "gpt_oss", "qwen3_vl_moe", "gemma4_text"]
LACKING = {
    "mlx": ["gpt2", "deepseek_v4", "gemma2", "ernie4_5_moe", "qwen2_moe-mixed"],
    "compressed-tensors": ["gpt2", "deepseek_v4", *FUSED_EXPERTS],
}
USUAL = {
    "mlx": ["qwen3_5_moe", "gemma4", "granitemoehybrid", "gpt_oss"],
    "compressed-tensors": ["qwen3_5_moe", "gemma3", "deepseek_v3"],
}
FAMILIES = [
    pytest.param(to, name, marks=[] if name in USUAL[to] else [pytest.mark.exhaustive])
    for to in LACKING
    for name in MODELS
    if name not in LACKING[to]
]


@pytest.fixture
def quickly(shrink):
    return lambda folder, to, **options: shrink(
        folder, **{"to": to, "tokens": 256, "effort": "quick", "task": "none", "generate": 0} | options
    )


def weight_bytes(folder):
    return sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))


def as_gated(source, result, to, fp8_inputs=False):
    out = Path(result.out)
    if to == "mlx":
        original = open_model(str(source), "cpu").checkpoint
        model = Model(read_back(out, original, Mlx(original)), torch.device("cpu"))
    else:
        model = replace(open_model(result.out, "cpu"), fp8_inputs=fp8_inputs)
    work = out.with_name(f"{out.name}-{fp8_inputs}")
    work.mkdir()
    return gated_log_probs(model, ROWS, work)


def assert_runs_as_gated(source, result, to, most_kl):
    original = stock_log_probs(load_stock(source), ROWS)
    runtime = (mlx_log_probs if to == "mlx" else transformers_log_probs)(Path(result.out), ROWS)
    loss = median_kl(original, runtime)
    assert median_kl(as_gated(source, result, to), runtime) < 0.1 * loss < 0.1 * most_kl


def small_target(source, to, share):
    return {"size": f"{int(share * weight_bytes(source))}B"} if to == "mlx" else {"scheme": "w4a16"}


@pytest.mark.parametrize(("to", "name"), FAMILIES)
def test_a_whole_model_runs_as_it_was_gated(quickly, tmp_path, to, name):
    source = wide_model(name, tmp_path / "source", depth=2)
    result = quickly(source, to, no_prune=True, **small_target(source, to, 0.19))
    assert_runs_as_gated(source, result, to, most_kl=0.1)


@pytest.mark.parametrize(
    ("to", "name"), [pytest.param(*case.values, marks=pytest.mark.exhaustive) for case in FAMILIES]
)
def test_a_pruned_model_runs_as_it_was_gated(quickly, tmp_path, to, name):
    depth = 8 if name.startswith("llama4") else 4
    source = wide_model(name, tmp_path / "source", depth=depth)
    checkpoint = open_model(str(source), "cpu").checkpoint
    shape = {"neurons": 128, "layers": depth // 2, "protect": 0}
    if any(map(checkpoint.has_experts, range(depth))):
        shape["experts"] = 4
    if name == "gemma4" or name.startswith(("nemotron", "qwen3_vl")):
        shape["layers"] = depth
    result = quickly(source, to, **shape, **small_target(source, to, 0.12))
    assert_runs_as_gated(source, result, to, most_kl=2)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return wide_model("llama-biased", tmp_path_factory.mktemp("dense"), torch.bfloat16, depth=2)


@pytest.fixture(scope="module")
def routed(tmp_path_factory):
    return wide_model("qwen2_moe", tmp_path_factory.mktemp("routed"), depth=2, shared_expert_intermediate_size=128)


@pytest.mark.parametrize(("to", "size"), [("mlx", 108_000), ("compressed-tensors", 240_000)])
def test_a_size_that_needs_pruning_is_met(quickly, dense, to, size):
    result = quickly(dense, to, size=f"{size}B", layers="100%", vocabulary=300)
    assert result.plan.neurons.kept < 256
    assert 0.75 * size < result.bytes == weight_bytes(result.out) <= size
    assert result.plan.neurons.kept % (32 if to == "mlx" else 128) == 0
    assert read_json(result.out)["vocab_size"] == 300
    assert {"mlx": "mlx_lm.server", "compressed-tensors": "vllm serve"}[to] in Path(result.card).read_text()
    assert read_json(result.out, "trimtab.json")["calibration_records"]


def test_more_bytes_lose_less_and_are_spent_unevenly(quickly, dense):
    small, large = (quickly(dense, "mlx", size=size, no_prune=True) for size in ("180KB", "260KB"))
    assert large.kl < small.kl / 3
    assert len(set(small.types.values())) > 2
    assert small.estimated_kl > large.estimated_kl


@pytest.mark.parametrize("scheme", ["w8a16", "fp8", "nvfp4"])
def test_each_scheme_loads_in_transformers(quickly, dense, scheme):
    result = quickly(dense, "compressed-tensors", scheme=scheme)
    original = stock_log_probs(load_stock(dense), ROWS)
    loss = median_kl(original, transformers_log_probs(result.out, ROWS))
    gated = median_kl(original, as_gated(dense, result, "compressed-tensors", fp8_inputs=scheme == "fp8"))
    assert gated == pytest.approx(loss, rel=0.25, abs=2e-5)
    assert loss < {"w8a16": 2e-4, "fp8": 2e-3, "nvfp4": 1e-2}[scheme]
    assert result.estimated_kl is None
    assert set(result.types.values()) == {"BF16", {"w8a16": "W8G128"}.get(scheme, scheme.upper())}


def test_the_gate_counts_what_fp8_inputs_lose(quickly, dense, monkeypatch):
    rounded = quickly(dense, "compressed-tensors", scheme="fp8")
    monkeypatch.setattr("trimtab.layerwise.model.with_fp8_inputs", lambda layer: layer)
    assert quickly(dense, "compressed-tensors", scheme="fp8").kl < 0.7 * rounded.kl


def scheme_of(config, module):
    """Return the one group that names a module, or nothing if it is ignored, as vLLM matches them."""
    if any(re.match(target[3:], module) for target in config["ignore"]):
        return None
    groups = config["config_groups"].items()
    [found] = [name for name, group in groups for target in group["targets"] if re.match(target[3:], module)]
    return found


def test_a_mix_obeys_vllms_rules(quickly, routed):
    result = quickly(routed, "compressed-tensors", size="1.3MB", no_prune=True)
    config = read_json(result.out)["quantization_config"]
    QuantizationConfig.model_validate(config)
    tensors = read_tensors(result.out)
    matrices = [name.rpartition(".")[0] for name, tensor in tensors.items() if tensor.ndim == 2 and "embed" not in name]
    schemes = {module: scheme_of(config, module) for module in matrices}
    assert len(set(schemes.values())) > 2
    for module, scheme in schemes.items():
        assert bool(scheme) == (f"{module}.weight_packed" in tensors)
        fused = re.sub(r"[kv]_proj", "q_proj", module).replace("gate_proj", "up_proj")
        assert scheme == schemes[fused]
        if ".experts." in module:
            assert scheme == "group_0"
    assert not schemes["model.layers.0.mlp.gate"]
    assert_runs_as_gated(routed, result, "compressed-tensors", most_kl=0.1)


def test_a_layer_with_no_values_of_its_own_still_names_all_that_vllm_fuses(quickly, model):
    config = read_json(quickly(model("gemma4_unified"), "compressed-tensors", scheme="w4a16").out)[
        "quantization_config"
    ]
    assert {scheme_of(config, f"model.layers.1.self_attn.{matrix}_proj") for matrix in "qkv"} == {"group_0"}


def test_a_scheme_alone_can_trim_the_vocabulary(quickly, dense):
    assert quickly(dense, "compressed-tensors", scheme="w4a16", vocabulary="auto").out


def test_a_draft_head_takes_none_of_a_size_unasked(quickly, tmp_path, capsys):
    result = quickly(save_drafting("qwen3_5", tmp_path / "source"), "compressed-tensors", size="1MB", no_prune=True)
    assert "--keep-mtp" in capsys.readouterr().err
    assert not any("mtp" in name for name in read_tensors(result.out))
    assert not read_json(result.out)["text_config"]["mtp_num_hidden_layers"]


def test_a_source_with_other_names_for_its_experts_is_refused(quickly, exported):
    with pytest.raises(InputError, match="other names than vLLM's"):
        quickly(exported("mixtral"), "compressed-tensors", scheme="fp8")


def test_fused_nvfp4_matrices_share_their_global_scale(quickly, routed):
    result = quickly(routed, "compressed-tensors", scheme="nvfp4")
    scales = {name: float(tensor) for name, tensor in read_tensors(result.out).items() if "global_scale" in name}
    for name, scale in scales.items():
        assert scale == scales[re.sub(r"[kv]_proj", "q_proj", name).replace("gate_proj", "up_proj")] != 1
    assert result.kl < 0.02
    assert "transformers misreads" in Path(result.card).read_text()


@pytest.mark.parametrize("name", sweep(["qwen3_5", "glm4_moe"], exhaustive=["glm4_moe"]))
def test_a_draft_head_and_a_vision_tower_are_kept_unquantized(quickly, tmp_path, name):
    source = save_drafting(name, tmp_path / "source")
    result = quickly(source, "compressed-tensors", scheme="w4a16")
    before, after = read_tensors(source), read_tensors(result.out)
    config = read_json(result.out)["quantization_config"]
    beside = [name for name in before if re.search(r"mtp|visual|layers\.6", name)]
    assert beside
    for name in beside:
        assert torch.equal(before[name], after[name])
        assert not scheme_of(config, name.removesuffix(".weight"))


@pytest.mark.parametrize("to", sweep(LACKING, exhaustive=["mlx"]))
def test_a_quantized_source_is_decoded(quickly, tmp_path, to):
    plain = wide_model("llama", tmp_path / "plain", depth=2)
    source = quantize_model(shutil.copytree(plain, tmp_path / "source"), "fp8-channel")
    result = quickly(source, to, no_prune=True, **small_target(plain, to, 0.19))
    assert_runs_as_gated(plain, result, to, most_kl=0.1)


def test_a_stopped_run_resumes_to_the_same_bytes_in_several_shards(quickly, dense, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("trimtab.formats.safetensors.writer.SHARD_BYTES", 70_000)
    options = {"size": "200KB", "no_prune": True}
    straight = quickly(dense, "mlx", **options)
    write_layer = QuantizingWriter.write_layer

    def stopping(writer, place, layer):
        if place:
            raise KeyboardInterrupt
        write_layer(writer, place, layer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(QuantizingWriter, "write_layer", stopping)
        quickly(dense, "mlx", **options, out=tmp_path / "stopped")
    resumed = quickly(dense, "mlx", **options, out=tmp_path / "stopped")
    assert "resuming after 1 of 2" in capsys.readouterr().err
    shards = set(read_json(resumed.out, "model.safetensors.index.json")["weight_map"].values())
    assert len(shards) == 3
    assert all(Path(resumed.out, shard).read_bytes() == Path(straight.out, shard).read_bytes() for shard in shards)
    assert_runs_as_gated(dense, resumed, "mlx", most_kl=0.1)


@pytest.mark.parametrize("to", sweep(LACKING, exhaustive=["compressed-tensors"]))
def test_the_best_effort_distils_the_scales(quickly, dense, to, monkeypatch):
    def spoiling(finished):
        """A tiny random model has nothing else to learn from so little text."""
        for file in finished.model.path.glob("*.safetensors"):
            tensors = load_file(file)
            save_file(
                {name: tensors[name] * 2 if "scale" in name and "down" in name else tensors[name] for name in tensors},
                file,
            )
        return refine.refine(finished)

    monkeypatch.setattr("trimtab.pipeline.run.refine", spoiling)
    monkeypatch.setattr(refine, "FEWEST_STEP_TOKENS", 64)
    monkeypatch.setattr(refine, "RATE_PER_KL", 1)
    monkeypatch.setattr("trimtab.pipeline.run.prepare_baselines", lambda _: [])
    options = {"effort": "best", "tokens": 512, "no_prune": True, **small_target(dense, to, 0.18)}
    distilled = quickly(dense, to, **options)
    monkeypatch.setattr("trimtab.training.memory.free_bytes", lambda _: 1000)
    plain = quickly(dense, to, **options)
    assert distilled.training.kept_step
    assert distilled.kl < plain.kl
    ours, theirs = read_tensors(distilled.out), read_tensors(plain.out)
    changed = {name for name in ours if not same_bytes(ours[name], theirs[name])}
    assert any("scale" in name for name in changed)
    assert all(ours[name].is_floating_point() for name in changed)


@pytest.mark.exhaustive
@pytest.mark.parametrize("to", LACKING)
def test_a_search_for_a_limit_finds_a_model_within_it(quickly, dense, to):
    result = quickly(dense, to, max_kl=0.01, tokens=1024)
    assert result.kl < 0.01
    assert result.bytes < 0.6 * weight_bytes(dense)


@pytest.mark.parametrize(("to", "name"), [(to, name) for to, names in LACKING.items() for name in names])
def test_a_family_that_the_runtime_lacks_is_refused_from_its_config(quickly, tmp_path, to, name):
    AutoConfig.for_model(name.partition("-")[0], **MODELS[name]).save_pretrained(tmp_path / "source")
    save_tokenizer(tmp_path / "source")
    with pytest.raises(InputError, match=f"{name.partition('-')[0]}|mlp_only_layers"):
        quickly(tmp_path / "source", to, size="1GB")


@pytest.mark.parametrize(
    ("name", "setting"),
    [("mistral", "sliding_window"), ("qwen2", "sliding_window"), ("granitemoehybrid-mamba", "mamba_n_groups")],
)
def test_a_setting_that_mlx_would_ignore_is_refused(quickly, model, name, setting):
    with pytest.raises(InputError, match=setting):
        quickly(model(name), "mlx", size="1GB")


@pytest.mark.parametrize(
    ("to", "options", "message"),
    [
        ("mlx", {}, "needs a target"),
        ("mlx", {"size": "1KB"}, "out of reach"),
        ("mlx", {"scheme": "fp8"}, "Only --to compressed-tensors has schemes"),
        ("mlx", {"size": "1MB", "out": "model.gguf"}, "writes a folder"),
        ("compressed-tensors", {"scheme": "fp8", "neurons": 192}, "multiples of 128; keep 128"),
        ("compressed-tensors", {"keep": "50%"}, "target is its --size"),
    ],
)
def test_bad_flags_are_refused(quickly, dense, to, options, message):
    with pytest.raises(InputError, match=message):
        quickly(dense, to, **options)
