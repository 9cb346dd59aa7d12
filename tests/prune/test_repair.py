import itertools
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.support.sweeps import sweep
from tests.support.tiny import ROUTED_MODELS, UNLIKE, kept_of, load_stock, save_model, two_layers
from trimtab.data.calibration import calibration_rows
from trimtab.data.files import read_data
from trimtab.data.splits import split_records
from trimtab.formats.safetensors.spill import Spillable
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.loading import open_model
from trimtab.layerwise.token_weights import token_weights
from trimtab.pipeline.compressor import Compressor
from trimtab.prune import solvers
from trimtab.prune.objective import Objective
from trimtab.prune.solvers import FeatureBlock, Jacobian, gauss_newton, obs_select, ridge

# These differ from another only outside the MLP and its residual. The mixed ones need their depth.
SAME_MLP = ("mistral", "mistral3", "qwen2", "smollm3", "gemma3", "gemma4_unified", "qwen3_5", "qwen3_next", "olmoe")
DISTINCT = [name for name in UNLIKE if name not in SAME_MLP and not name.endswith("-mixed")]
CUTS = [(name, {"neurons": 32} | ({"experts": 6} if name in ROUTED_MODELS else {})) for name in DISTINCT]
CUTS += [("qwen3_moe", {"experts": 4}), ("granitemoe", {"experts": 4})]
LIKE_ANOTHER = ["llama-biased", "qwen3", "gemma2", "granitemoehybrid", "lfm2", "nemotron_h", "granite", "mixtral"]
LIKE_ANOTHER += ["qwen3_moe", "qwen3_5_moe", "deepseek_v2-grouped", "glm4_moe", "minimax_m2", "ernie4_5_moe"]
LIKE_ANOTHER += ["lfm2_moe", "granitemoehybrid-routed", "gemma4", "qwen2_moe", "qwen3_vl_moe"]
DEEP_CUTS = [(name, {"neurons": 32, "layers": 5}) for name in ("gpt2", "gemma2")]
DEEP_CUTS += [("qwen3_moe-mixed", {"neurons": 32, "experts": 6, "layers": 5}), ("llama", {"layers": 3, "protect": 0})]


@pytest.mark.parametrize(("name", "target"), sweep(CUTS, exhaustive=LIKE_ANOTHER) + DEEP_CUTS)
def test_repair_loses_less_and_adds_no_tensor(model, shrink, tmp_path, name, target):
    source = model(name) if "layers" in target else two_layers(name, tmp_path)
    plain, repaired = (shrink(source, no_repair=flag, tokens=1024, **target) for flag in (True, False))
    gains_less = name in ("gemma4_text", "qwen3_vl_moe")  # in Gemma, two norms follow the experts
    assert repaired.kl < (0.9 if gains_less else 0.85) * plain.kl
    stock = load_stock(repaired.out)
    assert getattr(stock, "language_model", stock).num_parameters() == repaired.plan.parameters
    assert all(layer["error_after"] <= layer["error_before"] for layer in kept_of(repaired) if layer["error_before"])


def test_the_reported_error_is_the_written_models_on_the_validation_rows(shrink, data, tmp_path):
    source = save_model("granitemoe", tmp_path / "source", changes={"num_hidden_layers": 3})
    result = shrink(source, experts=4, neurons=64)
    opened = open_model(str(source), "cpu")
    calibration = calibration_rows(split_records(read_data([str(data)])), opened.row_maker, 2048)
    rows = calibration.validation
    true, actual = (
        torch.cat([stock(torch.tensor([row.ids]), output_hidden_states=True).hidden_states[2][0] for row in rows])
        for stock in map(load_stock, (source, result.out))
    )
    weights = torch.cat(list(token_weights(opened.layerwise.over(rows), calibration.rows)))[:, 0]
    error = ((actual - true).square().sum(-1) / true.square().sum(-1)) @ weights / weights.sum()
    assert kept_of(result)[1]["error_after"] == pytest.approx(float(error.sqrt()), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("gpt_oss", {"experts": 4}),
        ("deepseek_v3", {"experts": 6, "neurons": 32, "layers": 5, "score": "block-influence"}),
        ("gpt2", {"neurons": 64}),
    ],
)
def test_the_states_that_a_refit_passes_on_are_what_its_weights_give(
    model, shrink, monkeypatch, tmp_path, name, target
):
    compress_layer = Compressor.compress_layer
    checked = []

    def checking(self, index):
        entering = self._compressed
        layer, kept = compress_layer(self, index)
        forward = self._forward
        expected = torch.cat(list(forward.run(forward.layerwise.load(index, layer, self.skeletons[index]), entering)))
        checked.append(float((torch.cat(list(self._compressed)) - expected).norm() / expected.norm()))
        return layer, kept

    monkeypatch.setattr(Compressor, "compress_layer", checking)
    shrink(model(name) if "layers" in target else two_layers(name, tmp_path), tokens=512, **target)
    assert len(checked) >= 2
    assert max(checked) < 1e-4


@pytest.mark.parametrize("harm", [10.0, float("nan")])
def test_a_refit_that_harms_is_dropped(shrink, monkeypatch, tmp_path, harm):
    monkeypatch.setattr(
        "trimtab.prune.refit.ridge", lambda blocks, *_, **__: [Spillable(torch.tensor([[harm]]))] * len(blocks)
    )
    source = two_layers("granitemoe", tmp_path)
    plain, repaired = (shrink(source, experts=4, tokens=256, no_repair=flag) for flag in (True, False))
    assert Path(repaired.out, "model.safetensors").read_bytes() == Path(plain.out, "model.safetensors").read_bytes()


def test_a_refit_that_harms_is_dropped_from_a_gguf_too(shrink, monkeypatch, tmp_path):
    source = two_layers("granitemoe", tmp_path)
    target = {"experts": 4, "tokens": 512}
    plain = shrink(source, no_repair=True, **target)

    def spoiling(corrector, kept, teacher, attention, *_):
        router = corrector.layer.router
        corrector.use(corrector.layer.with_weights(router.with_values(-router.decode())))
        return kept, attention.routing

    monkeypatch.setattr("trimtab.pipeline.compressor.refit_mlp", spoiling)
    assert shrink(source, size="9MB", out=tmp_path / "m.gguf", **target).kl < 1.05 * plain.kl


@pytest.mark.parametrize("name", sweep(["llama", "gpt_oss", "deepseek_v4"], exhaustive=["deepseek_v4"]))
def test_a_bfloat16_model_is_repaired_and_stays_bfloat16(shrink, tmp_path, monkeypatch, name):
    monkeypatch.setattr("trimtab.layerwise.model.compute_dtype", lambda *_: torch.bfloat16)
    source = two_layers(name, tmp_path, torch.bfloat16)
    plain, repaired = (shrink(source, neurons=32, tokens=768, no_repair=flag) for flag in (True, False))
    assert repaired.kl < 0.8 * plain.kl
    assert {tensor.dtype for tensor in load_file(f"{repaired.out}/model.safetensors").values()} - {torch.long} == {
        torch.bfloat16
    }


def chunked(*chunks):
    """The last chunk holds the validation rows."""
    return ChunkedTensor([Spillable(chunk) for chunk in chunks], len(chunks) - 1, shared=False)


def random_block(sizes, width, share):
    tokens = chunked(*((torch.rand(size) < share).nonzero()[:, 0] for size in sizes))
    return FeatureBlock(
        tokens,
        *(
            tokens.map(lambda chunk, make=make: make(len(chunk)))
            for make in (lambda n: torch.ones(n, 1), lambda n: torch.randn(n, width))
        ),
    )


@given(st.integers(0, 1000), st.integers(1, 9), st.integers(1, 7))
def test_ridge_recovers_an_exact_map_across_overlapping_blocks(seed, width, hidden):
    torch.manual_seed(seed)
    sizes = (500, 0, 300, 100)
    blocks = [random_block(sizes, width, 0.5) for _ in range(3)]
    truth = torch.randn(3, hidden, width)
    chunks = [torch.zeros(size, hidden) for size in sizes]
    for block, matrix in zip(blocks, truth, strict=True):
        for chunk, tokens, features in zip(chunks, block.tokens, block.features, strict=True):
            chunk[tokens] += features @ matrix.T
    residual = chunked(*chunks)
    found = ridge(blocks, residual, Objective(None, torch.eye(hidden)), start=0.1)
    assert (torch.stack([change.get() for change in found]) - truth).norm() < 0.05 * truth.norm()
    assert torch.cat(list(residual)).norm() < 0.05 * truth.norm() * 30


def test_ridge_learns_almost_nothing_from_noise_and_survives_an_unused_expert():
    torch.manual_seed(0)
    blocks = [random_block((200, 200), 150, share) for share in (1, 0)]
    noise, unused = ridge(blocks, chunked(*torch.randn(2, 200, 40)), Objective(None, torch.eye(40)), start=0.1)
    assert noise.get().abs().mean() < 0.01
    assert not unused.get().any()


def test_gauss_newton_solves_a_linear_problem_and_stops_on_noise(monkeypatch):
    monkeypatch.setattr(solvers, "NEWTON_RIDGE", 1e-6)
    torch.manual_seed(0)
    inputs = torch.randn(3, 200, 20)
    slopes = torch.rand(3, 200, 5) + 0.5
    truth = torch.randn(5, 20)
    jacobian = Jacobian(torch.mul, torch.mul, [chunked(*slopes)], slopes.square().mean((0, 1)))

    def solve(residual):
        return gauss_newton(chunked(*inputs), chunked(*residual), jacobian, steps=10)

    torch.testing.assert_close(solve(slopes * (inputs @ truth.T)), truth, atol=1e-3, rtol=0)
    assert not solve(torch.randn(3, 200, 5)).any()


@given(st.integers(0, 1000))
def test_the_neuron_dropped_is_the_one_whose_loss_a_refit_best_makes_up(seed):
    torch.manual_seed(seed)
    values = torch.randn(300, 7) @ (torch.eye(7) + 0.15 * torch.randn(7, 7))
    down = torch.randn(4, 7)

    def error(kept):
        target = values @ down.T
        return (target - values[:, kept] @ torch.linalg.lstsq(values[:, kept], target).solution).norm()

    best = min(error(list(kept)) for kept in itertools.combinations(range(7), 6))
    assert error(obs_select(values.T @ values, down, 6)) <= 1.05 * best


def test_an_experts_quiet_neuron_takes_no_large_change():
    def halves(tensor):
        return chunked(*tensor.clone().chunk(2))

    torch.manual_seed(0)
    features = torch.randn(2, 800, 16)
    ones = halves(torch.ones(800, 1))
    target = features[:, :, 1:].sum(0) @ torch.randn(15, 8) + 3 * torch.randn(800, 8)
    features[:, :, 0] *= 0.02  # it explains nothing, so what it is given is noise over its size
    blocks = [FeatureBlock.whole(halves(one), ones) for one in features]
    for change in ridge(blocks, halves(target), Objective(ones, torch.eye(8)), start=1.0):
        assert change.get()[:, 0].norm() < 0.5 * change.get()[:, 1:].norm(dim=0).median()
