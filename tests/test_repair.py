import itertools
import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from tiny import MODELS, load_stock, save_model

from trimtab.commands.inputs import open_model
from trimtab.corpus.files import read_data
from trimtab.corpus.splits import calibration_rows, deal
from trimtab.surgery import repair, solvers
from trimtab.surgery.neurons import hardest_to_replace
from trimtab.surgery.objective import Objective, token_weights
from trimtab.surgery.solvers import Block, gauss_newton, ridge

CUTS = [(name, {"neurons": 32, "layers": 5}) for name in MODELS]
CUTS += [("qwen3_moe", {"experts": 4}), ("granitemoe", {"experts": 4}), ("llama", {"layers": 3, "protect": 0})]


def kept_of(result):
    return json.loads(Path(result.out, "trimtab.json").read_text())["kept"]


@pytest.mark.parametrize(("name", "target"), CUTS)
def test_repair_loses_less_and_adds_no_tensor(model, shrink, name, target):
    plain, mended = (shrink(model(name), no_repair=flag, **target) for flag in (True, False))
    assert mended.kl < 0.8 * plain.kl
    assert load_stock(mended.out).num_parameters() == mended.plan.parameters
    assert all(layer["error_after"] <= layer["error_before"] for layer in kept_of(mended) if layer["error_before"])


def test_the_reported_error_is_the_written_models_on_the_choosing_rows(model, shrink, data):
    result = shrink(model("granitemoe"), experts=4, neurons=64)
    maker = open_model(str(model("granitemoe")), "cpu").row_maker
    rows = calibration_rows(deal(read_data([str(data)])), maker, 2048).choose
    true, actual = (
        torch.cat([stock(torch.tensor([row.ids]), output_hidden_states=True).hidden_states[4][0] for row in rows])
        for stock in map(load_stock, (model("granitemoe"), result.out))
    )
    weights = token_weights(calibration_rows(deal(read_data([str(data)])), maker, 2048).rows, "cpu")[-len(true) :]
    error = ((actual - true).square().sum(-1) / true.square().sum(-1)) @ weights / weights.sum()
    assert kept_of(result)[3]["error_after"] == pytest.approx(float(error.sqrt()), rel=1e-3)


@pytest.mark.parametrize(("name", "target"), [("granitemoe", {"experts": 4}), ("gpt2", {"neurons": 64})])
def test_the_states_that_a_refit_passes_on_are_what_its_weights_give(model, shrink, monkeypatch, name, target):
    refit, checked = repair.Repairer._refit, []

    def checking(self, plain, skeleton, lesson):
        layer, states = refit(self, plain, skeleton, lesson)
        real = self.forward.run(self.stream.fill(skeleton, layer.tensors), layer.kept.layer, self.shrunk)
        checked.append(float((states - real).norm() / real.norm()))
        return layer, states

    monkeypatch.setattr(repair.Repairer, "_refit", checking)
    shrink(model(name), **target)
    assert len(checked) == 6
    assert max(checked) < 1e-4


@pytest.mark.parametrize("harm", [10.0, float("nan")])
def test_a_refit_that_harms_is_dropped(model, shrink, monkeypatch, harm):
    monkeypatch.setattr(
        "trimtab.surgery.neurons.ridge", lambda blocks, *_, **__: [torch.tensor([[harm]])] * len(blocks)
    )
    plain, mended = (shrink(model("granitemoe"), experts=4, no_repair=flag) for flag in (True, False))
    assert Path(mended.out, "model.safetensors").read_bytes() == Path(plain.out, "model.safetensors").read_bytes()


@pytest.mark.parametrize("name", ["llama", "granitemoe"])
@pytest.mark.parametrize("compute", [torch.float32, torch.bfloat16])
def test_a_bfloat16_model_is_repaired_and_stays_bfloat16(shrink, tmp_path, monkeypatch, name, compute):
    monkeypatch.setattr("trimtab.stream.model.compute_dtype", lambda *_: compute)
    source = save_model(name, tmp_path / "source", torch.bfloat16)
    plain, mended = (shrink(source, neurons=32, layers=5, no_repair=flag) for flag in (True, False))
    assert mended.kl < 0.8 * plain.kl
    assert {tensor.dtype for tensor in load_file(f"{mended.out}/model.safetensors").values()} == {torch.bfloat16}


def uniform(tokens, fitted, hidden):
    return Objective(torch.ones(tokens, 1), fitted, torch.eye(hidden))


@given(st.integers(0, 1000), st.integers(1, 9), st.integers(1, 7))
def test_ridge_recovers_an_exact_map_across_overlapping_blocks(seed, width, hidden):
    torch.manual_seed(seed)
    blocks = [
        Block(tokens := (torch.rand(900) < 0.5).nonzero()[:, 0], torch.randn(len(tokens), width)) for _ in range(3)
    ]
    truth, residual = torch.randn(3, hidden, width), torch.zeros(900, hidden)
    for block, matrix in zip(blocks, truth, strict=True):
        residual[block.tokens] += block.features @ matrix.T
    found = ridge(blocks, residual, uniform(900, 800, hidden), start=0.1)
    assert (torch.stack(found) - truth).norm() < 0.05 * truth.norm()
    assert residual.norm() < 0.05 * truth.norm() * 30


def test_ridge_learns_almost_nothing_from_noise_and_survives_an_unused_expert():
    torch.manual_seed(0)
    blocks = [Block.whole(torch.randn(400, 150)), Block(torch.zeros(0, dtype=torch.long), torch.zeros(0, 150))]
    noise, unused = ridge(blocks, torch.randn(400, 40), uniform(400, 200, 40), start=0.1)
    assert noise.abs().mean() < 0.01
    assert not unused.any()


def test_gauss_newton_solves_a_linear_problem_and_stops_on_noise(monkeypatch):
    monkeypatch.setattr(solvers, "NEWTON_RIDGE", 1e-6)
    torch.manual_seed(0)
    inputs, slopes, truth = torch.randn(600, 20), torch.rand(600, 5) + 0.5, torch.randn(5, 20)

    def solve(residual):
        return gauss_newton(inputs, residual, slopes.mul, slopes.mul, slopes.square().mean(0), fitted=300, steps=10)

    torch.testing.assert_close(solve(slopes * (inputs @ truth.T)), truth, atol=1e-3, rtol=0)
    assert not solve(torch.randn(600, 5)).any()


@given(st.integers(0, 1000))
def test_the_neuron_dropped_is_the_one_whose_loss_a_refit_best_makes_up(seed):
    torch.manual_seed(seed)
    values, down = torch.randn(300, 7) @ (torch.eye(7) + 0.15 * torch.randn(7, 7)), torch.randn(4, 7)

    def error(kept):
        wanted = values @ down.T
        return (wanted - values[:, kept] @ torch.linalg.lstsq(values[:, kept], wanted).solution).norm()

    best = min(error(list(kept)) for kept in itertools.combinations(range(7), 6))
    assert error(hardest_to_replace(values.T @ values, down, 6)) <= 1.05 * best
