import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import trimtab
from tests.support.tiny import chats, load_stock, random_rows, write_lines
from trimtab.data.calibration import Calibration
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.layerwise.loading import open_model
from trimtab.models.source import find_model
from trimtab.pipeline.measure import observe
from trimtab.pipeline.observations_file import HEADER_KEY, load_observations

ROWS = random_rows([60, 55, 57, 20, 19])  # close enough in length to share padded batches


def observed(folder, work):
    layerwise = open_model(str(folder), "cpu").layerwise
    return observe(layerwise, Calibration(ROWS[:3], ROWS[3:]), work).layers


def inputs_and_outputs(stock, module):
    """Return what enters and leaves a module of the stock model, one unpadded row at a time."""
    calls = []
    module.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0][0], output[0])))
    for row in ROWS:
        stock(torch.tensor([row.ids]))
    return [torch.cat(side) for side in zip(*calls, strict=True)]


def test_expert_statistics_equal_reaps_definition(model, tmp_path):
    stock = load_stock(model("qwen3_moe"))
    block = stock.model.layers[2].mlp
    inputs, _ = inputs_and_outputs(stock, block)
    gates, chosen = (inputs @ block.gate.weight.T).softmax(-1).topk(2)
    gates /= gates.sum(-1, keepdim=True)
    ours = observed(model("qwen3_moe"), tmp_path)[2]
    for expert in range(8):
        tokens, slots = torch.where(chosen == expert)
        alone = torch.full((len(tokens), 1), expert)
        outputs = block.experts(inputs[tokens], alone, torch.ones(alone.shape))
        saliency = gates[tokens, slots] * outputs.norm(dim=-1)
        expected = {
            "frequency": len(tokens),
            "saliency": saliency.mean(),
            "saliency_sum": saliency.sum(),
            "output_norm": outputs.norm(dim=-1).mean(),
            "output_norm_sum": outputs.norm(dim=-1).sum(),
            "gate_sum": gates[tokens, slots].sum(),
            "max_activation": outputs.max(),
        }
        for name, value in expected.items():
            assert float(ours[f"expert_{name}"][expert]) == pytest.approx(float(value), rel=1e-4)


def test_layer_and_neuron_statistics_equal_a_direct_computation(model, tmp_path):
    stock = load_stock(model("llama"))
    layer = stock.model.layers[3]
    ours = observed(model("llama"), tmp_path)[3]
    before, after = inputs_and_outputs(stock, layer)
    values, _ = inputs_and_outputs(stock, layer.mlp.down_proj)
    _, gate = inputs_and_outputs(stock, layer.mlp.gate_proj)
    importance = values.square().mean(0).sqrt() * layer.mlp.down_proj.weight.norm(dim=0)
    torch.testing.assert_close(ours["influence"], 1 - torch.cosine_similarity(before, after).mean())
    torch.testing.assert_close(ours["neuron_importance"][0], importance)
    torch.testing.assert_close(ours["neuron_activity"][0], (gate > 0).float().mean(0))


@pytest.fixture(scope="module")
def saved(model, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("observed") / "o"
    return trimtab.observe(trimtab.ObserveOptions(model=model("granitemoe"), data=data, tokens=512, out=out))


def test_saved_observations_give_the_same_model_without_observing(model, shrink, saved, monkeypatch):
    fresh = shrink(model("granitemoe"), experts=4, tokens=512)
    monkeypatch.setattr("trimtab.pipeline.measure.observe_layer", None)
    reused = shrink(model("granitemoe"), experts=4, tokens=512, observations=saved.out)
    first, second = (load_file(f"{result.out}/model.safetensors") for result in (fresh, reused))
    assert saved.calibration_tokens == 512
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_observed_records_never_reach_the_gate(model, shrink, tmp_path):
    text = write_lines(tmp_path / "observed.jsonl", chats(20, seed=5))
    trimtab.observe(trimtab.ObserveOptions(model=model("llama"), data=text, out=tmp_path / "o"))
    result = shrink(model("llama"), neurons=64, no_repair=True, observations=tmp_path / "o", holdout=text)
    assert result.records == 6  # the third that `observe` left alone


def test_foreign_damaged_and_newer_observations_are_refused(model, shrink, saved, data, tmp_path):
    save_file({}, tmp_path / "newer", metadata={HEADER_KEY: '{"format_version": 3}'})
    for path, message in [
        (saved.out, "weights differ"),
        (data, "not an observations"),
        (tmp_path / "newer", "upgrade"),
    ]:
        with pytest.raises(trimtab.InputError, match=message):
            shrink(model("qwen3_moe"), experts=4, observations=path)


@pytest.mark.parametrize(
    ("origin", "changes", "message"),
    [
        ({"layers": 2**31}, {}, "does not cover the 6 layers"),
        ({"calibration_tokens": 10**400}, {}, "calibration_tokens"),
        ({}, {"3.influence": None}, r"has no 3\.influence"),
        ({}, {"3.expert_energy": torch.ones(2)}, r"has no 3\.expert_energy of \[8\]"),
        ({}, {"3.expert_energy": torch.full((8,), torch.nan)}, "NaN"),
        ({}, {"6.influence": torch.ones(())}, "no place for its '6.influence'"),
        ({}, {"5.neuron_importance": torch.zeros(8, 96)}, "ends in zeros"),
    ],
)
def test_observations_that_do_not_fit_their_model_are_refused(model, saved, tmp_path, origin, changes, message):
    with safe_open(saved.out, "pt") as file:
        header = json.dumps(json.loads(file.metadata()[HEADER_KEY]) | origin)
    tensors = {name: one for name, one in (load_file(saved.out) | changes).items() if one is not None}
    save_file(tensors, tmp_path / "o", {HEADER_KEY: header})
    with pytest.raises(trimtab.InputError, match=message):
        load_observations(tmp_path / "o", Checkpoint(find_model(str(model("granitemoe")))))
