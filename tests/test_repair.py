import itertools
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from tiny import MODELS, ROUTED_MODELS, kept_of, load_stock, save_model

from trimtab.checkpoint.spill import Spillable
from trimtab.data.files import read_data
from trimtab.data.splits import calibration_rows, split_records
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.loading import open_model
from trimtab.prune import repair, solvers
from trimtab.prune.neurons import hardest_to_replace
from trimtab.prune.objective import Objective, token_weights
from trimtab.prune.solvers import Block, Linearised, gauss_newton, ridge

DISTINCT = [name for name in MODELS if not name.endswith("_text")]  # those run inside their models with vision
CUTS = [(name, {"neurons": 32} | ({"experts": 6} if name in ROUTED_MODELS else {})) for name in DISTINCT]
CUTS += [(name, {"neurons": 32, "layers": 5}) for name in ("gpt2", "qwen3_moe-mixed", "gemma2")]
CUTS += [("qwen3_moe", {"experts": 4}), ("granitemoe", {"experts": 4}), ("llama", {"layers": 3, "protect": 0})]


@pytest.mark.parametrize(("name", "target"), CUTS)
def test_repair_loses_less_and_adds_no_tensor(model, shrink, name, target):
    plain, mended = (shrink(model(name), no_repair=flag, tokens=1024, **target) for flag in (True, False))
    assert mended.kl < 0.85 * plain.kl
    assert load_stock(mended.out).num_parameters() == mended.plan.parameters
    assert all(layer["error_after"] <= layer["error_before"] for layer in kept_of(mended) if layer["error_before"])


def test_the_reported_error_is_the_written_models_on_the_choosing_rows(model, shrink, data):
    result = shrink(model("granitemoe"), experts=4, neurons=64)
    opened = open_model(str(model("granitemoe")), "cpu")
    calibration = calibration_rows(split_records(read_data([str(data)])), opened.row_maker, 2048)
    rows = calibration.validation
    true, actual = (
        torch.cat([stock(torch.tensor([row.ids]), output_hidden_states=True).hidden_states[4][0] for row in rows])
        for stock in map(load_stock, (model("granitemoe"), result.out))
    )
    weights = torch.cat(list(token_weights(opened.layerwise.over(rows), calibration.rows)))[:, 0]
    error = ((actual - true).square().sum(-1) / true.square().sum(-1)) @ weights / weights.sum()
    assert kept_of(result)[3]["error_after"] == pytest.approx(float(error.sqrt()), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("gpt_oss", {"experts": 4}),
        ("deepseek_v3", {"experts": 6, "neurons": 32, "layers": 5, "score": "block-influence"}),
        ("gpt2", {"neurons": 64}),
    ],
)
def test_the_states_that_a_refit_passes_on_are_what_its_weights_give(model, shrink, monkeypatch, name, target):
    refit, checked = repair.Repairer._refit, []

    def checking(self, plain, skeleton, *lesson):
        layer, states = refit(self, plain, skeleton, *lesson)
        real = torch.cat(
            list(self.forward.run(self.layerwise.load(layer.kept.layer, layer.layer, skeleton), self.shrunk))
        )
        checked.append(float((torch.cat(list(states)) - real).norm() / real.norm()))
        return layer, states

    monkeypatch.setattr(repair.Repairer, "_refit", checking)
    shrink(model(name), **target)
    assert len(checked) >= 3
    assert max(checked) < 1e-4


@pytest.mark.parametrize("harm", [10.0, float("nan")])
def test_a_refit_that_harms_is_dropped(model, shrink, monkeypatch, harm):
    monkeypatch.setattr(
        "trimtab.prune.refit.ridge", lambda blocks, *_, **__: [Spillable(torch.tensor([[harm]]))] * len(blocks)
    )
    plain, mended = (shrink(model("granitemoe"), experts=4, no_repair=flag) for flag in (True, False))
    assert Path(mended.out, "model.safetensors").read_bytes() == Path(plain.out, "model.safetensors").read_bytes()


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "deepseek_v4"])
def test_a_bfloat16_model_is_repaired_and_stays_bfloat16(shrink, tmp_path, monkeypatch, name):
    monkeypatch.setattr("trimtab.layerwise.model.compute_dtype", lambda *_: torch.bfloat16)
    source = save_model(name, tmp_path / "source", torch.bfloat16)
    plain, mended = (shrink(source, neurons=32, no_repair=flag) for flag in (True, False))
    assert mended.kl < 0.8 * plain.kl
    assert {tensor.dtype for tensor in load_file(f"{mended.out}/model.safetensors").values()} - {torch.long} == {
        torch.bfloat16
    }


def column(*chunks):
    """The last chunk holds the choosing rows."""
    return ChunkedTensor([Spillable(chunk) for chunk in chunks], len(chunks) - 1, shared=False)


def random_block(sizes, width, share):
    tokens = column(*((torch.rand(size) < share).nonzero()[:, 0] for size in sizes))
    return Block(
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
    blocks, truth = [random_block(sizes, width, 0.5) for _ in range(3)], torch.randn(3, hidden, width)
    chunks = [torch.zeros(size, hidden) for size in sizes]
    for block, matrix in zip(blocks, truth, strict=True):
        for chunk, tokens, features in zip(chunks, block.tokens, block.features, strict=True):
            chunk[tokens] += features @ matrix.T
    found = ridge(blocks, residual := column(*chunks), Objective(None, torch.eye(hidden)), start=0.1)
    assert (torch.stack([change.get() for change in found]) - truth).norm() < 0.05 * truth.norm()
    assert torch.cat(list(residual)).norm() < 0.05 * truth.norm() * 30


def test_ridge_learns_almost_nothing_from_noise_and_survives_an_unused_expert():
    torch.manual_seed(0)
    blocks = [random_block((200, 200), 150, share) for share in (1, 0)]
    noise, unused = ridge(blocks, column(*torch.randn(2, 200, 40)), Objective(None, torch.eye(40)), start=0.1)
    assert noise.get().abs().mean() < 0.01
    assert not unused.get().any()


def test_gauss_newton_solves_a_linear_problem_and_stops_on_noise(monkeypatch):
    monkeypatch.setattr(solvers, "NEWTON_RIDGE", 1e-6)
    torch.manual_seed(0)
    inputs, slopes, truth = torch.randn(3, 200, 20), torch.rand(3, 200, 5) + 0.5, torch.randn(5, 20)
    path = Linearised(torch.mul, torch.mul, [column(*slopes)], slopes.square().mean((0, 1)))

    def solve(residual):
        return gauss_newton(column(*inputs), column(*residual), path, steps=10)

    torch.testing.assert_close(solve(slopes * (inputs @ truth.T)), truth, atol=1e-3, rtol=0)
    assert not solve(torch.randn(3, 200, 5)).any()


@given(st.integers(0, 1000))
def test_the_neuron_dropped_is_the_one_whose_loss_a_refit_best_makes_up(seed):
    torch.manual_seed(seed)
    values, down = torch.randn(300, 7) @ (torch.eye(7) + 0.15 * torch.randn(7, 7)), torch.randn(4, 7)

    def error(kept):
        wanted = values @ down.T
        return (wanted - values[:, kept] @ torch.linalg.lstsq(values[:, kept], wanted).solution).norm()

    best = min(error(list(kept)) for kept in itertools.combinations(range(7), 6))
    assert error(hardest_to_replace(values.T @ values, down, 6)) <= 1.05 * best


def test_an_experts_quiet_neuron_takes_no_large_change():
    def column(tensor):
        return ChunkedTensor([Spillable(part.clone()) for part in tensor.chunk(2)], fitted=1, shared=False)

    torch.manual_seed(0)
    features, ones = torch.randn(2, 800, 16), column(torch.ones(800, 1))
    wanted = features[:, :, 1:].sum(0) @ torch.randn(15, 8) + 3 * torch.randn(800, 8)
    features[:, :, 0] *= 0.02  # it explains nothing, so what it is given is noise over its size
    blocks = [Block.whole(column(one), ones) for one in features]
    for change in ridge(blocks, column(wanted), Objective(ones, torch.eye(8)), start=1.0):
        assert change.get()[:, 0].norm() < 0.5 * change.get()[:, 1:].norm(dim=0).median()
