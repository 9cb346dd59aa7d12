import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trimtab
from tests.support.masking import mask
from tests.support.quantizers import FORMATS, TILE, decode_model, quantize_model
from tests.support.sweeps import sweep
from tests.support.tiny import (
    change_json,
    kept_of,
    load_stock,
    random_rows,
    read_json,
    read_tensors,
    same_bytes,
    save_model,
    stock_kl,
    stock_log_probs,
)
from trimtab.data.files import read_data
from trimtab.data.heldout_rows import heldout_rows
from trimtab.data.splits import split_records
from trimtab.formats.safetensors.quantization import Quantization, Renumbering
from trimtab.formats.safetensors.quantized import one_byte
from trimtab.formats.safetensors.stored import Stored
from trimtab.formats.safetensors.weight import group
from trimtab.layerwise.loading import open_model

ROWS = random_rows([50, 31], seed=1)
SOURCES = [
    *(("qwen3_moe", name) for name in ("fp8-block", "nvfp4-modelopt", "int4-asymmetric")),
    *(("llama", name) for name in ("fp8-channel", "nvfp4", "int4")),
    *(("mixtral", "mxfp4"), ("deepseek_v4", "mxfp4-deepseek"), ("gpt_oss", "mxfp4-gpt-oss")),
]


def weight_of(parts, powers_of_two=False):
    [weight] = group(
        {f"matrix{ending}": Stored.of(tensor) for ending, tensor in parts.items()},
        Quantization("fp8", tuple(TILE), powers_of_two),
    )
    return weight


def by_library(name, weight):
    return FORMATS[name].decode({ending: part.read() for ending, part in weight.parts.items()})


def assert_decoded_alike(name, actual, expected):
    rounding = 2**-7 if "nvfp4" in name else 1e-6  # the library multiplies in bfloat16
    torch.testing.assert_close(actual, expected, rtol=rounding, atol=0)


@pytest.fixture
def quantized(tmp_path):
    def make(family, name, layers=2):
        changes = {"num_hidden_layers": layers}
        if family == "deepseek_v4":
            changes |= {"num_hash_layers": 1, "compress_ratios": [0, 4, 128][:layers]}
        return quantize_model(save_model(family, tmp_path / "source", changes=changes), name)

    return make


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=5)
@given(st.integers(0, 1000), st.integers(1, 3), st.integers(2, 4))
def test_decoding_cutting_and_encoding_agree_with_the_formats_library(name, seed, down, across):
    torch.manual_seed(seed)
    matrix = torch.randn(32 * down, 32 * across) * torch.randn(32 * down, 1).exp() / 50
    weight = weight_of(FORMATS[name].encode(matrix))
    values = weight.decode()
    assert_decoded_alike(name, values, by_library(name, weight))

    for axis, size in enumerate(matrix.shape):
        runs = torch.randperm(size // 32)[: max(1, size // 32 - 1)].sort().values
        indices = (runs[:, None] * 32 + torch.arange(32)).flatten()
        taken = weight.take(indices, axis)
        assert torch.equal(taken.decode(), values.index_select(axis, indices))
        assert_decoded_alike(name, taken.decode(), by_library(name, taken))

    torch.testing.assert_close(weight.with_values(values).decode(), values, rtol=1e-5, atol=0)
    changed = matrix * (1 + 0.3 * torch.randn_like(matrix))
    ours = weight.with_values(changed, alone=True)
    theirs = FORMATS[name].decode(FORMATS[name].encode(changed))
    assert_decoded_alike(name, ours.decode(), by_library(name, ours))
    assert (ours.decode() - changed).norm() < 1.3 * (theirs - changed).norm()
    assert {ending: (one.dtype, one.shape) for ending, one in ours.parts.items()} == {
        ending: (one.dtype, one.shape) for ending, one in weight.parts.items()
    }


def test_every_fp8_byte_decodes_as_torch_casts_it():
    for symbols in (
        torch.arange(256).byte(),
        torch.arange(256).byte().clamp(max=254).masked_fill(torch.arange(256) == 127, 0),
    ):
        expected = symbols.view(torch.float8_e4m3fn).float()
        torch.testing.assert_close(
            one_byte(torch.float8_e4m3fn).values(symbols), expected, atol=0, rtol=0, equal_nan=True
        )


def test_scales_that_must_be_powers_of_two_stay_so_in_float32():
    matrix = torch.randn(32, 48)
    parts = FORMATS["fp8-block-ue8m0"].encode(matrix)
    weight = weight_of(
        parts | {".weight_scale_inv": parts[".weight_scale_inv"].float()}, powers_of_two=True
    ).with_values(0.7 * matrix)
    assert not weight.parts[".weight_scale_inv"].read().log2().frac().any()
    assert (weight.decode() - 0.7 * matrix).norm() < 0.03 * matrix.norm()


@pytest.mark.parametrize("name", ["nvfp4", "nvfp4-modelopt", "fp8-block", "int4"])
def test_scales_of_another_kind_are_not_made_powers_of_two_by_the_configs_ue8m0(name):
    parts = FORMATS[name].encode(torch.randn(32, 64, generator=torch.Generator().manual_seed(0)))
    wanted = 0.7 * weight_of(parts).decode()
    plain, named = (weight_of(parts, powers_of_two).with_values(wanted).decode() for powers_of_two in (False, True))
    assert torch.equal(named, plain)
    assert (named - wanted).norm() < 0.04 * wanted.norm()


def test_modelopts_block_scales_keep_their_four_axes():
    parts = FORMATS["fp8-block"].encode(torch.randn(32, 48))
    weight = weight_of({".weight": parts[".weight"], ".weight_scale": parts[".weight_scale_inv"].view(2, 1, 3, 1)})
    assert torch.equal(weight.decode(), weight_of(parts).decode())
    assert weight.take(torch.arange(16), 1).parts[".weight_scale"].shape == (2, 1, 1, 1)


def test_blocks_at_the_edges_may_be_partial():
    weight = weight_of(FORMATS["fp8-block-ct"].encode(torch.randn(36, 40)))
    assert_decoded_alike("fp8-block-ct", weight.decode(), by_library("fp8-block-ct", weight))
    torch.testing.assert_close(weight.with_values(0.7 * weight.decode()).decode(), 0.7 * weight.decode())


@pytest.mark.parametrize(("family", "name"), SOURCES)
def test_a_plain_cut_keeps_its_bytes_and_equals_the_masked_original(quantized, shrink, tmp_path, family, name):
    source = quantized(family, name, layers=3)
    experts = {} if family == "llama" else {"experts": 5}
    result = shrink(source, neurons=32, layers=2, score="block-influence", no_repair=True, tokens=256, **experts)
    small, original = (
        load_stock(decode_model(folder, name, tmp_path / into)) for folder, into in ((result.out, "a"), (source, "b"))
    )
    expected = stock_log_probs(mask(original, kept_of(result), small), ROWS)
    torch.testing.assert_close(stock_log_probs(small, ROWS), expected, atol=1e-4, rtol=0)
    assert read_json(result.out)["quantization_config"] == read_json(source)["quantization_config"]
    if experts:
        result = shrink(source, no_repair=True, tokens=256, **experts)
        before = read_tensors(source)
        for key, tensor in read_tensors(result.out).items():
            if ".experts." in key:
                start, _, rest = key.partition(".experts.")
                kept = kept_of(result)[int(key.split("layers.")[1].split(".")[0])]["experts"]
                number, _, rest = rest.partition(".")
                assert same_bytes(
                    tensor, before[f"{start}.experts.{kept[int(number)]}.{rest}"] if rest else before[key][kept]
                )


@pytest.mark.parametrize(
    ("family", "name"), sweep(SOURCES, exhaustive=["nvfp4-modelopt", "fp8-channel", "int4", "mxfp4-deepseek"])
)
def test_repair_stays_in_the_format_and_the_gate_measures_what_was_written(
    quantized, shrink, data, tmp_path, family, name
):
    source = quantized(family, name)
    plain, mended = (shrink(source, neurons=32, no_repair=flag, tokens=1024) for flag in (True, False))
    assert mended.kl < 0.9 * plain.kl
    before = read_tensors(plain.out)
    after = read_tensors(mended.out)
    assert {key: (one.dtype, one.shape) for key, one in before.items()} == {
        key: (one.dtype, one.shape) for key, one in after.items()
    }
    assert all(same_bytes(before[key], after[key]) for key in before if "attn" in key)

    rows = heldout_rows(split_records(read_data([str(data)])).test, open_model(str(source), "cpu").row_maker, 512)
    decoded = (decode_model(folder, name, tmp_path / into) for folder, into in ((source, "a"), (mended.out, "b")))
    assert mended.kl == pytest.approx(stock_kl(*decoded, rows), rel=0.02)


def test_a_layer_keeps_its_bytes_where_encoding_would_lose_the_gain(quantized, shrink, monkeypatch):
    source = quantized("qwen3_moe", "int4")
    # A grid so coarse that encoding ruins whatever it is given.
    monkeypatch.setattr(
        "trimtab.formats.safetensors.quantized.QuantizedMatrix._stored", lambda self, steps, up: self.scales * 50
    )
    plain, mended = (shrink(source, experts=7, no_repair=flag, tokens=512) for flag in (True, False))
    assert Path(mended.out, "model.safetensors").read_bytes() == Path(plain.out, "model.safetensors").read_bytes()


def test_size_counts_a_quantized_models_real_bytes(quantized, shrink):
    source = quantized("qwen3_moe", "nvfp4", layers=6)
    limit = int(0.7 * (source / "model.safetensors").stat().st_size)
    result = shrink(source, size=f"{limit}B", layers=6, no_repair=True, tokens=256)
    assert 0.7 * limit < Path(result.out, "model.safetensors").stat().st_size <= limit


def test_a_width_that_splits_blocks_is_refused(quantized, shrink):
    with pytest.raises(trimtab.InputError, match="multiples of 16; keep 32"):
        shrink(quantized("llama", "int4"), neurons=40)


def test_lists_of_modules_follow_the_layers_in_both_files(quantized, shrink):
    source = quantized("qwen3_moe", "nvfp4-modelopt", 3)
    routers = [f"model.layers.{n}.mlp.gate" for n in range(3)]
    change_json(source, {"quantization_config": FORMATS["nvfp4-modelopt"].config | {"ignore": [*routers, "lm_head"]}})
    (source / "hf_quant_config.json").write_text(json.dumps({"quantization": {"exclude_modules": ["model.layers.2*"]}}))
    out = shrink(source, layers=2, score="block-influence", no_repair=True, tokens=256).out
    assert read_json(out)["quantization_config"]["ignore"] == [*routers[:2], "lm_head"]
    excluded = read_json(out, "hf_quant_config.json")["quantization"]["exclude_modules"]
    assert set(excluded) == {key.rpartition(".")[0] for key in read_tensors(out) if key.startswith("model.layers.1.")}


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("model.layers.2", ["model.layers.1"]),
        ("model.layers.1.mlp.gate", []),
        ("model.layers.2.self_attn*", ["model.layers.1.self_attn*"]),
        ("model.layers.2.mlp.experts.1.w1", ["model.layers.1.mlp.experts.0.w1"]),
        ("model.layers.2.mlp.experts.0.w1", []),
        ("vision_tower.encoder.layers.2.mlp", None),
        ("re:.*experts.*w1$", None),
        (r"re:.*layers\.0\..*", None),
        (r"re:.*layers\.[12]\..*", None),
        (r"re:.*layers\.2\..*", ["model.layers.1.mlp.experts.0.w1"]),
    ],
)
def test_names_and_patterns_still_mean_the_same_modules(entry, expected):
    names = [f"model.layers.{layer}.mlp.experts.{expert}.w1.weight" for layer in range(3) for expert in range(2)]
    renumbering = Renumbering({0: 0, 2: 1}, {0: [0], 2: [1]}, names)
    expected = [entry] if expected is None else expected
    assert renumbering.apply({"ignore": [entry], "by_name": {entry: 4}}) == {
        "ignore": expected,
        "by_name": dict.fromkeys(expected, 4),
    }
