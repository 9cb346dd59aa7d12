"""Experts in padded tiles, as a GPU runs them, against one expert at a time."""

import pytest
import torch

import trimtab
from tests.support.sweeps import sweep
from tests.support.tiny import two_layers
from trimtab.layerwise import routing
from trimtab.layerwise.hessian import Hessian
from trimtab.layerwise.routing import FREE_PADDING, SortedTokens
from trimtab.pipeline import run

CPU = torch.device("cpu")


@pytest.fixture
def pad(monkeypatch):
    return lambda: monkeypatch.setattr(routing, "PADDING_DEVICES", ("cpu",))


def skewed_choices(seed):
    """Expert 0 gets no token, and the rest ever more."""
    torch.manual_seed(seed)
    experts = (torch.arange(12.0) ** 3).expand(500, -1).multinomial(2)
    return experts, torch.rand(500, 2) + 0.1


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("asked", [range(12), range(5, 11)])
def test_tiles_hold_each_choice_once_and_at_most_double_it(pad, seed, asked):
    pad()
    experts, gates = skewed_choices(seed)
    tiles = list(SortedTokens(0, experts, gates).tiles(asked))
    found = torch.zeros(len(asked), len(experts))
    for tile in tiles:
        places = torch.arange(len(asked))[tile.places]
        found.index_put_((places[:, None], tile.tokens), tile.gates[..., 0], accumulate=True)
        assert tile.numbers == [asked[place] for place in places]
        assert tile.tokens.shape[1] <= 2 * tile.gates.count_nonzero(1).min() + FREE_PADDING
    assert len(tiles) < len(asked)
    assert torch.equal(found, torch.zeros(len(experts), 12).scatter(1, experts, gates).T[asked])


def test_a_stack_of_hessians_is_each_experts_own(pad):
    pad()
    choices = SortedTokens(0, *skewed_choices(0))
    inputs = torch.randn(500, 16)
    residuals = torch.randn(500, 4)
    pooled = Hessian(16, CPU)
    pooled.add(inputs, torch.ones(500, 1))
    stack = Hessian(16, CPU, 4, stack=(12,))
    for tile in choices.tiles(range(12)):
        stack.add(inputs[tile.tokens], tile.gates**2, residuals[tile.tokens], tile.places)
    regressions = stack.regression()
    damped = stack.with_prior(pooled, 20).damped()

    for expert in range(12):
        routed = choices.of(expert)
        own = Hessian(16, CPU, 4)
        own.add(inputs[routed.tokens], routed.gates**2, residuals[routed.tokens])
        torch.testing.assert_close(regressions[expert], own.regression())
        torch.testing.assert_close(damped[expert], own.with_prior(pooled, 20).damped(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "family", sweep(["gpt_oss", "qwen3_moe", "granitemoe"], exhaustive=["qwen3_moe", "granitemoe"])
)
def test_padding_changes_neither_the_measurements_nor_what_the_file_loses(family, pad, data, tmp_path, monkeypatch):
    source = two_layers(family, tmp_path / "source")
    measured = []
    measure = run.measure
    monkeypatch.setattr(run, "measure", lambda *given: measured.append(measure(*given)) or measured[-1])

    def kl_of(name):
        options = {"model": source, "data": data, "tokens": 512, "size": "10MB", "neurons": 32, "force": True}
        return trimtab.shrink(trimtab.ShrinkOptions(**options, out=tmp_path / f"{name}.gguf")).kl

    alone_kl = kl_of("alone")
    pad()
    assert kl_of("tiled") == pytest.approx(alone_kl, rel=0.1)
    alone, tiled = measured
    assert tiled.sensitivity.by_name == pytest.approx(alone.sensitivity.by_name, rel=1e-3)
    torch.testing.assert_close(tiled.fisher.costs, alone.fisher.costs, rtol=1e-3, atol=1e-10)
