"""The observations here have the keys and types that REAP saves, with random values."""

import json
from pathlib import Path

import pytest
import torch

import trimtab
from tests.support.cli import assert_refused, run_cli
from tests.support.reap import MEANS, SUMS, observations
from tests.support.tiny import load_stock, random_rows, read_json, read_tensors, save_model, stock_log_probs, two_layers
from trimtab.layerwise.model import LayerwiseModel

ROWS = random_rows([50, 31], seed=1)


def reaps_choice(scores, ratio):
    gone = torch.topk(scores, int(len(scores) * ratio), largest=False).indices
    return [expert for expert in range(len(scores)) if expert not in gone]


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(LayerwiseModel, "over", lambda *_, **__: pytest.fail("the model was run"))

    def save(content):
        torch.save(content, tmp_path / "observations.pt")
        return tmp_path / "observations.pt"

    return save


@pytest.fixture
def apply(shrink):
    return lambda folder, path, **options: shrink(
        folder, observations=path, **{"data": [], "tokens": None, "no_repair": True} | options
    )


@pytest.mark.parametrize("metric", [*MEANS, *SUMS, "frequency", "ean_ca"])
def test_any_metric_selects_as_reap_does_with_no_forward_pass(model, saved, apply, metric):
    seen = observations()
    result = apply(model("qwen3_moe"), saved(seen), experts="60%", score=metric)
    for layer in seen.values():
        layer |= {
            "frequency": layer["expert_frequency"],
            "ean_ca": layer["routed_characteristic_activation"].norm(dim=1),
        }
    assert read_json(result.out, "reap_selection.json") == {
        "format_version": 1,
        "kept": {str(index): reaps_choice(layer[metric], 0.4) for index, layer in seen.items()},
        "kept_per_layer": 5,
        "padding_experts": 0,
        "ratio_pruned": 3 / 8,
        "metric": metric,
        "source": model("qwen3_moe").name,
        "observations": "observations.pt",
    }
    assert (result.kl, result.passed, result.calibration_tokens) == (None, None, 999)
    assert "not measured" in Path(result.out, "README.md").read_text()


def test_a_reference_confirms_the_selection_or_names_the_first_layer_that_differs(model, saved, tmp_path):
    seen = observations()
    pruned = load_stock(model("qwen3_moe"))
    for layer, statistics in zip(pruned.model.layers, seen.values(), strict=True):
        for weight in (layer.mlp.gate.weight, layer.mlp.experts.gate_up_proj, layer.mlp.experts.down_proj):
            weight.data = weight[reaps_choice(statistics["reap"], 0.5)]
    pruned.config.num_experts = 4
    pruned.save_pretrained(tmp_path / "theirs")

    def shrink(out):
        flags = f"--experts 50% --score reap --no-repair --json --reference {tmp_path}/theirs --out {tmp_path}/{out}"
        return run_cli("shrink", model("qwen3_moe"), "--observations", saved(seen), *flags.split())

    assert json.loads(shrink("same").stdout)["kl"] is None
    ours = read_tensors(tmp_path / "same")
    theirs = read_tensors(tmp_path / "theirs")
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)
    seen[3]["reap"], seen[5]["reap"] = -seen[3]["reap"], -seen[5]["reap"]
    result = shrink("other")
    assert (result.exit_code, "Layer 3 is the first" in result.stderr) == (1, True)
    assert not list(tmp_path.glob("*other*"))


def test_an_unbalanced_selection_is_refused_and_the_balanced_one_named(model, saved, apply):
    path = saved({layer: {"reap": torch.arange(8.0)} for layer in range(2, 6)})
    with pytest.raises(trimtab.InputError, match=r"layer 2's 2 routing groups with \[0, 4\].*--balance-groups"):
        apply(model("deepseek_v3"), path, experts="50%")
    out = apply(model("deepseek_v3"), path, experts="50%", balance_groups=True).out
    assert read_json(out, "reap_selection.json")["kept"] == {str(layer): [2, 3, 6, 7] for layer in range(2, 6)}


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v4", "glm4_moe", "gpt_oss", "minimax_m2", "lfm2_moe"])
def test_padding_changes_no_logit(shrink, tmp_path, name):
    source = two_layers(name, tmp_path)
    plain, padded = (shrink(source, experts=4, pad_to=count, no_repair=True, tokens=256) for count in (None, 10))
    stock = load_stock(padded.out)
    torch.testing.assert_close(
        stock_log_probs(stock, ROWS), stock_log_probs(load_stock(plain.out), ROWS), atol=1e-5, rtol=0
    )
    assert stock.num_parameters() == padded.plan.parameters > plain.plan.parameters
    assert read_json(padded.out, "reap_selection.json")["padding_experts"] == 6


def test_padding_is_refused_where_the_config_turns_the_bias_off(model, shrink, tmp_path):
    source = save_model("lfm2_moe", tmp_path / "source", changes={"use_expert_bias": False})
    with pytest.raises(trimtab.InputError, match="no selection bias"):
        shrink(source, experts=4, pad_to=8)


def test_reaps_selection_can_be_repaired_and_gated(model, shrink, tmp_path):
    torch.save(observations(), tmp_path / "seen.pt")
    plain, repaired = (
        shrink(model("mixtral"), observations=tmp_path / "seen.pt", experts=4, tokens=1024, no_repair=flag)
        for flag in (True, False)
    )
    assert repaired.kl < 0.8 * plain.kl
    assert "Expert map" in Path(repaired.report).read_text()


class Tracker:
    def __reduce__(self):
        return pytest.fail, ("a pickle ran",)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (observations(range(5)), "", "covers layers 0 to 4"),
        (observations(experts=4), "", "has 8 experts"),
        ({layer: {"reap": torch.full((8,), torch.nan)} for layer in range(6)}, "", "NaN"),
        (
            {layer: {"reap": torch.ones(8)} for layer in range(6)},
            "--score ean_sum",
            "not in the --observations file; use reap",
        ),
        ({layer: {"reap": torch.ones(8).to_sparse()} for layer in range(6)}, "", "not a plain tensor"),
        ({layer: {"total_tokens": torch.ones(2)} for layer in range(6)}, "", "total_tokens is not a count"),
        ({0: {"reap": Tracker()}}, "", "never loaded"),
        ([1, 2], "", "does not map layer numbers"),
        (observations(), "--neurons 32", "cannot rank neurons"),
        (observations(), "--layers 5", "cannot rank layers"),
        (observations(), "--max-kl 1", "no text"),
    ],
    ids=range(11),
)
def test_a_file_or_a_request_that_does_not_fit_is_refused(model, saved, tmp_path, content, flags, message):
    flags = f"--observations {saved(content)} --experts 4 --no-repair --out {tmp_path}/out {flags}"
    assert_refused(run_cli("shrink", model("qwen3_moe"), *flags.split()), message)
