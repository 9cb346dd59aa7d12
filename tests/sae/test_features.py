import json
import re
import shutil
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file, save_file

import trimtab
from tests.support.cli import assert_refused, run_cli
from tests.support.saes import random_tensors, save_saelens, tagged
from tests.support.tiny import TEMPLATE, change_json, load_stock, read_tensors, write_lines, write_tensors
from trimtab.layerwise.loading import open_model
from trimtab.sae import caching
from trimtab.sae.probe import Probe, sparse_product

pytestmark = pytest.mark.xdist_group("features")
LAYERS = (1, 5)


@pytest.fixture(scope="module")
def world(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    for layer in LAYERS:
        save_saelens(folder / f"saes/{layer}", f"blocks.{layer}.hook_resid_post", random_tensors(seed=layer))
    return {"model": model("llama"), "sae": folder / "saes", "data": write_lines(folder / "d.jsonl", tagged(80))}


@pytest.fixture
def cache(world, tmp_path, monkeypatch):
    monkeypatch.setitem(caching.SHARD_TOKENS, "cpu", 1000)
    return lambda **more: trimtab.features_cache(trimtab.FeaturesCacheOptions(**world | {"out": tmp_path / "c"} | more))


@pytest.fixture(scope="module")
def probed(world, tmp_path_factory):
    cached = trimtab.features_cache(trimtab.FeaturesCacheOptions(**world, out=tmp_path_factory.mktemp("probe") / "c"))
    return trimtab.features_probe(trimtab.FeaturesProbeOptions(cache=cached.out))


def audit(world, candidate, **more):
    options = {"original": world["model"], "candidate": candidate, "sae": world["sae"], "data": world["data"]}
    return trimtab.features_audit(trimtab.FeaturesAuditOptions(**options | more))


def test_the_cache_equals_a_naive_dense_computation(world, cache):
    result = cache(top_k=6, cap=40)
    found = trimtab.FeatureCache.open(result.out)
    stock = load_stock(world["model"])
    stock.model.norm = torch.nn.Identity()
    states = [
        stock.model(ids[None].long(), output_hidden_states=True) for ids in found.ids.split(found.lengths.tolist())
    ]
    trains = (found.splits == 0).repeat_interleave(found.lengths)
    expected = []
    columns = []
    for layer, figures in zip(LAYERS, result.layers, strict=True):
        sae = random_tensors(seed=layer)
        x = torch.cat([one.hidden_states[layer + 1][0] for one in states])
        before = (x - sae["b_dec"]) @ sae["W_enc"] + sae["b_enc"]
        full = before * (before > sae["threshold"])
        top = torch.zeros_like(full).scatter(1, full.topk(6).indices, full.topk(6).values)
        counts = (top[trains] > 0).sum(0)
        kept = sorted(sorted(counts.nonzero()[:, 0].tolist(), key=lambda feature: -counts[feature])[:40])
        expected = [*expected, top[:, kept]]
        columns = columns + [(layer, feature) for feature in kept]
        fired, topped, capped = (int(one.count_nonzero()) for one in (full, top, top[:, kept]))
        assert fired > topped > capped
        assert (figures.lost_to_top_k, figures.lost_to_cap) == pytest.approx(
            (1 - topped / fired, (topped - capped) / fired)
        )
        assert figures.value_lost_to_top_k == pytest.approx(1 - float(top.sum() / full.sum()), abs=1e-4)
        own = found.roles > 0
        error = (full @ sae["W_dec"] + sae["b_dec"] - x)[own].square().sum() / (x[own] - x[own].mean(0)).square().sum()
        assert (figures.explained_variance, figures.l0) == pytest.approx(
            (1 - error.item(), int((full[own] > 0).sum()) / int(own.sum())), 1e-3
        )
        assert "does not seem to match" in figures.warning
    assert found.manifest.shards > 2
    assert list(zip(found.layer.tolist(), found.feature.tolist(), strict=True)) == columns
    whole = found.to_torch().to_dense()
    torch.testing.assert_close(whole, torch.cat(expected, 1), rtol=1e-3, atol=1e-3)
    assert (found.to_scipy().toarray() == whole.numpy()).all()

    batches = list(found.to("cpu").batches("train", 7, seed=1))
    tokens = torch.cat([batch.tokens for batch in batches])
    assert sorted(tokens.tolist()) == trains.nonzero()[:, 0].tolist() != tokens.tolist()
    for batch in batches:
        assert torch.equal(sparse_product(batch, torch.eye(len(columns))), whole[batch.tokens])
        assert torch.equal(batch.labels, found.labels[batch.tokens])


def test_a_stopped_run_resumes_to_the_same_bytes(cache, tmp_path, monkeypatch):
    shard = caching.Encoder.shard
    calls = []

    def stopping(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return shard(*arguments)

    cache(out=tmp_path / "whole")
    monkeypatch.setattr(caching.Encoder, "shard", stopping)
    with pytest.raises(KeyboardInterrupt):
        cache()
    assert not (tmp_path / "c").exists()
    assert trimtab.FeatureCache.open(cache().out).manifest.shards == len(calls) - 1
    first, second = ({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("c", "whole"))
    assert first == second


def test_float16_overflow_is_counted_and_told(cache, tmp_path, capsys):
    tensors = random_tensors()
    tensors["b_enc"][7] = 1e6
    result = cache(sae=save_saelens(tmp_path / "loud", "blocks.0.hook_resid_post", tensors))
    assert result.overflowed == result.tokens
    assert "beyond float16" in capsys.readouterr().err
    assert trimtab.FeatureCache.open(result.out).val.max() == 65504


def test_a_damaged_or_newer_cache_is_refused(cache, tmp_path):
    cache()
    path = tmp_path / "c/shard-00001.safetensors"
    shard = load_file(path)
    save_file({name: one.clone() for name, one in shard.items()} | {"col": shard["col"] + 999}, path)
    assert_refused(run_cli("features", "probe", tmp_path / "c"), "arrays disagree")
    path.write_bytes(b"x")
    assert_refused(run_cli("features", "probe", tmp_path / "c"), "missing or damaged")
    change_json(tmp_path / "c", {"format_version": 2}, "cache.json")
    assert_refused(run_cli("features", "probe", tmp_path / "c"), "upgrade trimtab")
    assert_refused(run_cli("features", "probe", tmp_path), "does not exist")


def test_the_scan_is_the_running_sum_of_each_record():
    projected = torch.randn(20, 5)
    probe = Probe(torch.empty(0), torch.randn(4))
    expected = []
    for token, row in enumerate(projected):
        gate = (row[3] + projected[token - 1, 4] + probe.bias[3]).sigmoid()
        expected.append(row[:3] + probe.bias[:3] + (0 if token in (0, 1, 14) else gate * expected[-1]))
    torch.testing.assert_close(probe.scores(projected, torch.tensor([1, 13, 6])), torch.stack(expected))


def test_the_probe_learns_and_tags_new_text(probed, tmp_path):
    assert min(probed.macro_f1, probed.dense_macro_f1) > 0.85
    shown = [passage.token.strip() for one in probed.topics["lamps"].features for passage in one.passages]
    assert sum(token in "lamp counts seven quiet" for token in shown) > len(shown) / 2
    text = "  the old river stone\n<script>\x1b[2J"
    result = run_cli("features", "tag", probed.out, "--text", text, "--out", tmp_path / "t.html", "--json")
    [found] = json.loads(result.stdout)["texts"]
    assert (found["text"], found["spans"][0]["topic"]) == (text, "stones")
    assert found["spans"][0]["start"] in (text.index("the"), text.index("old"))  # "the" is in both topics
    assert "<script" not in (tmp_path / "t.html").read_text()
    shown = run_cli("features", "tag", probed.out, "--text", text).stdout
    assert re.search("<stones>(the )?old river stone", shown)
    assert "\x1b" not in shown


def test_a_probe_follows_its_model_and_saes_and_takes_no_others(probed, world, model, tmp_path):
    tag = "features", "tag", probed.out, "--data", world["data"]
    moved = shutil.copytree(world["sae"], tmp_path / "moved")
    assert len(json.loads(run_cli(*tag, "--sae", moved, "--json").stdout)["texts"]) == 160
    save_file(random_tensors(), moved / "1/sae_weights.safetensors")
    assert_refused(run_cli(*tag, "--sae", moved), "not the SAEs")
    assert_refused(run_cli(*tag, "--model", model("mistral")), "not the model")


def test_a_model_against_itself_has_lost_nothing(world):
    result = audit(world, world["model"])
    assert (result.lost, all(layer.judged for layer in result.layers)) == ([], True)


def test_the_audit_counts_a_shared_opening_once(world, tmp_path):
    texts = [{"text": f"the lamp stands by the stone and the lamp is lit {number}"} for number in range(40)]
    result = audit(world, world["model"], data=write_lines(tmp_path / "same.jsonl", texts))
    encode = open_model(str(world["model"]), "cpu").tokenizer.encode
    rows = [tuple(encode(one["text"])) for one in texts]
    assert result.tokens == len({row[:end] for row in rows for end in range(2, len(row) + 1)})


def test_a_probe_names_the_split_that_is_empty(cache, tmp_path):
    data = write_lines(tmp_path / "train.jsonl", [record | {"split": "train"} for record in tagged(20)])
    assert_refused(run_cli("features", "probe", cache(data=data).out), "has no test records")


def test_the_audit_finds_the_features_of_a_damaged_word(world, tmp_path):
    folder = shutil.copytree(world["model"], tmp_path / "damaged")
    tensors = read_tensors(folder)
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    tensors["model.embed_tokens.weight"][vocabulary["Ġlamp"]] *= -1
    write_tensors(folder, tensors)
    sae = save_saelens(
        tmp_path / "sae", "blocks.0.hook_resid_pre", random_tensors() | {"threshold": torch.full([256], 0.6)}
    )
    result = audit(world, folder, sae=sae, out=tmp_path / "a.html")
    assert result.topics["lamps"].lost > 0 == result.topics["stones"].lost
    assert {passage.token for one in result.lost for passage in one.passages} == {" lamp"}
    assert "not proof of cause" in (tmp_path / "a.html").read_text()


def test_layers_are_matched_through_the_record_and_the_gate_reports_them(world, shrink, tmp_path):
    cut = shrink(world["model"], layers=4, no_repair=True, tokens=256)
    options = {"original": world["model"], "candidate": cut.out, "sae": world["sae"], "data": world["data"]}
    gated = trimtab.gate(trimtab.GateOptions(**options, out=tmp_path / "g.html"))
    assert gated.features.layers[-1].candidate_layer == 3
    assert gated.features.lost
    assert f"feature {gated.features.lost[0].feature}" in (tmp_path / "g.html").read_text()
    (tmp_path / cut.out / "trimtab.json").unlink()
    with pytest.raises(trimtab.InputError, match="differ in depth"):
        audit(world, cut.out)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--layers", "5-2"], "not a layer"), (["--layers", "3"], "for layer 3"), (["--topics", "<a>"], "tag's name")],
)
def test_bad_flags_are_refused(flags, message, world, tmp_path):
    given = world["model"], "--sae", world["sae"], "--data", world["data"], "--out", tmp_path / "c", "--topics", "lamps"
    assert_refused(run_cli("features", "cache", *given, *flags), message)


@pytest.mark.parametrize("name", [name for name in trimtab.__all__ if re.fullmatch("(Features|De).*Options", name)])
def test_a_value_of_the_wrong_type_is_an_input_error(name):
    options = getattr(trimtab, name)
    required = {key: "1" for key, field in options.model_fields.items() if field.is_required()}
    for key in options.model_fields:
        with suppress(trimtab.InputError):  # some options take None
            options(**required | {key: None})
        with pytest.raises(trimtab.InputError, match=f"--{key.replace('_', '-')}"):
            options(**required | {key: object()})


def test_a_record_that_the_template_refuses_is_found_before_the_model_runs(world, cache, tmp_path, monkeypatch):
    folder = shutil.copytree(world["model"], tmp_path / "strict")
    refusal = "{% if messages[0].content == 'bad' %}{{ raise_exception('unwelcome') }}{% endif %}"
    (folder / "chat_template.jinja").write_text(refusal + TEMPLATE)
    data = write_lines(tmp_path / "late.jsonl", [*tagged(80), {"prompt": "bad", "response": "a"}])
    monkeypatch.setattr(caching.Encoder, "shard", lambda *_: pytest.fail("the model ran"))
    with pytest.raises(trimtab.InputError, match="unwelcome"):
        cache(model=folder, data=data)
