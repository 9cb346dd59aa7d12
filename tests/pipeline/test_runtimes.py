"""`shrink --to mlx` and `--to compressed-tensors`, against mlx-lm and transformers."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.support.packed import gated_log_probs, median_kl, mlx_log_probs, transformers_log_probs, wide_model
from tests.support.tiny import MODELS, load_stock, random_rows, stock_log_probs
from trimtab.formats.packed.mlx import Mlx
from trimtab.formats.packed.mlx_source import read_back
from trimtab.layerwise.loading import Model, open_model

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
    if name == "gemma4" or name.startswith("nemotron"):
        shape["layers"] = depth
    result = quickly(source, to, **shape, **small_target(source, to, 0.12))
    assert_runs_as_gated(source, result, to, most_kl=2)
