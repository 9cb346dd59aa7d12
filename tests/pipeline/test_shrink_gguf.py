"""`shrink --to gguf`: one budget for the cut and the types."""

import contextlib
import json
import math
import random
import re
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trimtab
from tests.support.cli import assert_refused, run_cli
from tests.support.ggufs import IDS, engine_logits, error
from tests.support.oracles import call
from tests.support.tiny import TEMPLATE, read_tensors, save_model, write_tensors
from trimtab.data.calibration import Calibration, calibration_rows
from trimtab.data.files import read_data
from trimtab.data.fragments import lightly_scored, with_fragments
from trimtab.data.rows import Row
from trimtab.data.splits import split_records
from trimtab.evaluate.gate import Gate
from trimtab.formats.gguf.header import read_gguf
from trimtab.layerwise.journal import LayerLoop
from trimtab.layerwise.loading import open_model
from trimtab.layerwise.model import LayerwiseModel
from trimtab.pipeline import plan, timing, trials
from trimtab.pipeline.limit import Judgement, smallest_size
from trimtab.pipeline.runoff import RunoffScore
from trimtab.pipeline.trials import Trials
from trimtab.prune import losses
from trimtab.quantize.allocation import allocate, estimated_kl, gguf_types, loss_curve, smallest_bytes

SHALLOW = {"num_hidden_layers": 3}
pytestmark = pytest.mark.xdist_group("shrink-gguf")


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    """A mixture of experts, half of which no token reaches. Whole, it takes 151 kB at the least."""
    folder = save_model("mixtral", tmp_path_factory.mktemp("idle"), changes=SHALLOW | {"num_experts_per_tok": 1})
    tensors = read_tensors(folder)
    for name, tensor in tensors.items():
        if re.search(r"gate\.weight", name):
            tensor[4:] = tensor[:4].mean(0)  # whose score is never the highest
    write_tensors(folder, tensors)
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    return folder


@pytest.fixture(autouse=True)
def no_size_is_generous(monkeypatch):
    """Random models lose almost nothing at any size."""
    monkeypatch.setattr(plan, "GENEROUS_KL", 0)


@pytest.fixture
def to_gguf(shrink, tmp_path):
    return lambda folder, name="m", **options: shrink(
        folder, **{"tokens": 512, "out": tmp_path / f"{name}.gguf"} | options
    )


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("llama-biased", {"neurons": 64, "layers": 2}),
        ("granitemoe", {"experts": 5, "neurons": 64, "layers": 2, "protect": 0}),
        ("qwen3_moe", {"experts": 4, "neurons": 32, "score": "importance"}),
        ("gemma3_text", {"neurons": 64}),
    ],
)
def test_a_cut_file_runs_in_llama_cpp_and_loses_no_more_than_the_cut_checkpoint(
    name, target, shrink, to_gguf, tmp_path, llama_cpp
):
    folder = save_model(name, tmp_path / "model", changes=SHALLOW)
    checkpoint = shrink(folder, tokens=1024, **target)
    result = to_gguf(folder, tokens=1024, size="9MB", **target)
    assert result.plan.model_dump(include={"layers", "experts", "neurons", "parameters"}) == checkpoint.plan.model_dump(
        include={"layers", "experts", "neurons", "parameters"}
    )
    assert sum(tensor.n_elements for tensor in gguf.GGUFReader(result.out).tensors) == result.plan.parameters
    assert error(llama_cpp.logits(result.out, IDS), engine_logits(Path(result.out))) < 0.03
    assert result.kl < 1.25 * checkpoint.kl
    assert not result.plan.trials or "layers" not in target


def test_a_narrowed_shared_expert_is_quantized(to_gguf, tmp_path):
    result = to_gguf(save_model("glm4_moe", tmp_path / "model", changes=SHALLOW), tokens=512, size="100KB", neurons=32)
    assert result.types["blk.1.ffn_up_shexp.weight"] not in ("F16", "F32")
    assert result.kl < 0.05


def test_a_tight_size_cuts_what_is_idle_and_beats_quantizing_alone(idle, data, to_gguf, tmp_path):
    result = to_gguf(idle, size="165KB")
    alone = trimtab.export(
        trimtab.ExportOptions(model=idle, data=data, tokens=512, size="165KB", out=tmp_path / "e.gguf")
    )
    assert 0.98 * 165_000 <= result.bytes == Path(result.out).stat().st_size <= 165_000
    assert result.plan.experts.kept < 8
    assert result.kl < alone.kl
    assert result.types == {name: tensor.type for name, tensor in read_gguf(Path(result.out)).tensors.items()}

    [chosen] = [point for point in result.frontier if not point.estimated]
    assert (chosen.chosen, chosen.bytes, chosen.kl) == (True, result.bytes, result.kl)
    estimates = [point.kl for point in result.frontier if point.estimated]
    assert len(estimates) > 3
    assert estimates == sorted(estimates, reverse=True)
    report = Path(result.report).read_text()
    card = Path(result.card).read_text()
    assert report.count('<circle class="estimate"') == len(estimates)
    assert "Where the bytes went" in report
    assert "license: apache-2.0" in card
    assert "a small sample of prose, code and other languages" in card
    fields = gguf.GGUFReader(result.out).fields
    assert [fields[f"general.{key}"].contents() for key in ("license", "base_model.0.name")] == [
        "apache-2.0",
        idle.name,
    ]


def test_the_frontier_is_scaled_to_pass_through_the_measured_file(idle, to_gguf):
    result = to_gguf(idle, size="165KB", no_prune=True)
    unscaled = to_gguf(idle, "again", size="165KB", no_prune=True, dry_run=True).frontier
    expected = [point.kl * result.kl / result.estimated_kl for point in unscaled]
    assert [point.kl for point in result.frontier] == pytest.approx(expected)


def test_a_trial_on_a_few_layers_estimates_what_one_on_all_of_them_measures(to_gguf, tmp_path, monkeypatch, capsys):
    folder = save_model("llama", tmp_path / "model", changes={"num_hidden_layers": 8})
    kls = []
    for sampled in (4, 8):
        monkeypatch.setattr(trials, "SAMPLED_LAYERS", sampled)
        result = to_gguf(folder, size="70KB", layers=8, dry_run=True)
        kls.append(result.plan.trials[0].kl)
    assert capsys.readouterr().err.count("as estimated from 4 layers") == 1
    assert 0.6 < kls[0] / kls[1] < 1.6


def test_pruning_that_only_its_trials_favour_loses_to_quantizing_alone(to_gguf, tmp_path, monkeypatch, capsys):
    folder = save_model("llama", tmp_path / "model", changes=SHALLOW)
    monkeypatch.setattr(Trials, "estimate_kl", lambda *_: 1e-9)
    monkeypatch.setattr(losses, "OPTIMISM", dict.fromkeys(losses.OPTIMISM, 1e-6))
    assert to_gguf(folder, size="80KB", dry_run=True).plan.cuts

    result = to_gguf(folder, size="80KB")
    whole_kl, pruned_kl = map(float, re.findall(r"KL (\S+) on validation records", capsys.readouterr().err))
    assert whole_kl < pruned_kl
    assert not result.plan.cuts
    assert {point.neurons for point in result.frontier if point.bytes > result.bytes} == {result.plan.neurons.original}
    assert result.kl == pytest.approx(to_gguf(folder, "alone", size="80KB", no_prune=True).kl)


def test_one_long_document_leaves_passages_on_which_to_measure_pruning(idle, data, to_gguf, tmp_path, capsys):
    document = tmp_path / "book.txt"
    words = data.read_text().split()
    paragraphs = (" ".join(random.Random(seed).choices(words, k=60)) for seed in range(800))
    document.write_text("\n\n".join(paragraphs))
    to_gguf(idle, data=document, size="165KB", tokens=4096, dry_run=True)
    assert "Trial 1" in capsys.readouterr().err


def test_no_pruning_is_tried_where_calibration_takes_every_record(idle, data, to_gguf, tmp_path, capsys):
    few = tmp_path / "few.jsonl"
    few.write_text("".join(data.read_text().splitlines(keepends=True)[:30]))
    result = to_gguf(idle, data=few, size="165KB", tokens=8192, force=True)
    assert (result.plan.cuts, result.plan.trials) == ({}, [])
    assert "too few records to measure whether pruning would pay" in capsys.readouterr().err


def test_no_pruning_is_tried_where_quantizing_alone_loses_little(idle, to_gguf, monkeypatch):
    monkeypatch.undo()
    result = to_gguf(idle, size="165KB", dry_run=True)
    assert result.estimated_kl < plan.GENEROUS_KL
    assert (result.plan.cuts, result.plan.trials) == ({}, [])


def test_a_file_that_measures_far_under_its_estimate_gets_no_trial_and_says_what_it_measured(
    idle, to_gguf, monkeypatch
):
    monkeypatch.setattr(plan, "GENEROUS_KL", 1e-8)
    monkeypatch.setattr(plan, "runoff_score", lambda *_: RunoffScore(loss=1e-9, kl=1e-9))
    result = to_gguf(idle, size="165KB")
    assert (result.plan.cuts, result.plan.trials, result.estimated_kl) == ({}, [], 1e-9)


def test_no_prune_quantizes_alone_where_pruning_would_pay(idle, to_gguf):
    result = to_gguf(idle, size="165KB", no_prune=True, dry_run=True)
    assert (result.plan.cuts, result.plan.trials) == ({}, [])
    assert {point.experts for point in result.frontier} == {8}


def test_a_generous_size_gets_no_trial_and_the_very_file_that_export_makes(data, to_gguf, tmp_path):
    folder = save_model("llama", tmp_path / "model", changes=SHALLOW)
    result = to_gguf(folder, size="60KB")
    assert not result.plan.cuts
    assert not result.plan.trials
    alone = to_gguf(folder, "alone", size="60KB", no_prune=True)
    options = {"model": folder, "data": data, "size": "60KB", "tokens": 512, "force": True}
    exported = trimtab.export(trimtab.ExportOptions(**options, out=tmp_path / "exported.gguf"))
    assert Path(result.out).read_bytes() == Path(alone.out).read_bytes() == Path(exported.out).read_bytes()


def test_max_kl_finds_a_smaller_file_when_it_is_looser(to_gguf, tmp_path, monkeypatch):
    folder = save_model("llama", tmp_path / "model", changes={"num_hidden_layers": 2})
    judged = []
    measure = Gate.measure
    monkeypatch.setattr(
        Gate,
        "measure",
        lambda gate, *rest, **more: judged.append({row.record for row in gate.rows}) or measure(gate, *rest, **more),
    )
    tight, loose = (to_gguf(folder, str(limit), max_kl=limit) for limit in (0.0005, 0.05))
    assert (tight.passed, loose.passed) == (True, True)
    assert loose.bytes < tight.bytes
    assert loose.kl > 0.01
    assert sum(not point.estimated for point in tight.frontier + loose.frontier) > 2
    assert not judged[-1] & judged[-2]


def test_max_drop_alone_is_a_target(to_gguf, tmp_path):
    folder = save_model("llama", tmp_path / "model", changes={"num_hidden_layers": 2})
    result = to_gguf(
        folder, task=lambda *_: True, max_drop=2, problems=30, max_tokens=1, effort="quick", vocabulary=290
    )
    assert result.passed
    assert "F16" not in result.types.values()


@given(st.floats(1e-3, 1), st.floats(0.2, 5), st.booleans())
def test_the_search_for_a_limit_corrects_a_biased_estimate(limit, bias, knows_room):
    def size_for(aim):
        return round(min(max(1000 - 100 * math.log(aim + 1e-30), 500), 3000))

    def judge(size):
        loss = bias * math.exp((1000 - size) / 100)
        return Judgement(loss <= limit, limit / loss if knows_room else None)

    found = smallest_size(size_for, judge, limit, attempts=4)
    assert judge(found).is_within
    assert not judge(found - (25 if knows_room else 100)).is_within


def test_the_search_for_a_limit_ends_where_nothing_is_within_it():
    assert smallest_size(lambda aim: round(min(1 / (aim + 1e-9), 99)), lambda _: Judgement(False, None), 1, 2) == 99


@given(st.lists(st.floats(0.01, 10), min_size=30, max_size=40), st.floats(1.1, 3))
def test_the_quick_curve_is_near_the_knapsack(sensitivities, room):
    costs = {f"blk.{number}.ffn_up.weight": cost for number, cost in enumerate(sensitivities)}
    options = {name: gguf_types(name, (8, 256)) for name in costs}
    budget = int(room * smallest_bytes(options))
    sizes, losses = loss_curve(options, costs)
    exact = estimated_kl(allocate(options, costs, budget, dict.fromkeys(costs, 1)), costs)
    assert 0.85 * exact < np.interp(budget, sizes, losses) <= 1.001 * exact


def test_a_failed_gate_keeps_the_work_for_a_looser_limit(idle, to_gguf, tmp_path, monkeypatch):
    assert to_gguf(idle, size="165KB", max_kl=0).out is None
    monkeypatch.setattr(LayerLoop, "finish", lambda *_, **__: pytest.fail("a layer was done again"))
    assert to_gguf(idle, size="165KB", max_kl=1).passed
    assert not list(tmp_path.glob(".*"))


def test_a_kept_file_that_was_taken_away_is_made_again(idle, to_gguf, tmp_path):
    failed = to_gguf(idle, size="1MB", max_kl=0)
    next(tmp_path.glob(".*/*.gguf")).unlink()
    assert to_gguf(idle, size="1MB", max_kl=1).kl == failed.kl


def test_a_long_template_counts_towards_the_smallest_file(to_gguf, tmp_path):
    folder = save_model("llama", tmp_path / "model", changes={"num_hidden_layers": 1})
    (folder / "chat_template.jinja").write_text(TEMPLATE + "{#" + "x" * 6000 + "#}")
    assert to_gguf(folder, vocabulary="auto", max_kl=50, effort="quick").plan.vocabulary.kept < 270


def test_chats_are_partly_cut_into_fragments_that_open_with_other_tokens(model, data):
    maker = open_model(str(model("llama")), "cpu").row_maker
    whole = calibration_rows(split_records(read_data([str(data)])), maker, 4096)
    cut = with_fragments(whole, maker)
    assert [token for row in cut.rows for token in row.ids] == [token for row in whole.rows for token in row.ids]
    assert len({row.ids[0] for row in cut.rows}) > 8
    assert cut.train[: len(whole.train) * 3 // 4] == whole.train[: len(whole.train) * 3 // 4]


def test_the_first_tokens_prediction_is_never_scored_and_general_text_only_lightly(model):
    maker = open_model(str(model("llama")), "cpu").row_maker
    rows = [Row(tuple(range(first, first + 171)), (False, *[True] * 170)) for first in range(10, 30)]
    cut = with_fragments(Calibration(rows[1:], rows[:1]), maker)
    assert not any(any(row.scored[:2]) for row in cut.rows)
    assert all(cut.train[0].scored[2:])
    assert sum(lightly_scored(rows[0]).scored) == 50


def test_noise_costs_less_where_a_later_layer_can_undo_it(idle, to_gguf, monkeypatch):
    costs = []
    monkeypatch.setattr("trimtab.pipeline.targets.gguf.estimated_kl", lambda _, by_name: costs.append(by_name) or 0)
    options = {"size": "1MB", "no_prune": True, "dry_run": True, "force": False}
    to_gguf(idle, **options)
    fading = costs[-1]
    monkeypatch.setattr("trimtab.quantize.sensitivity.LEAST_LASTING", 1)
    to_gguf(idle, **options)
    names = sorted(name for name in fading if "attn_v" in name and costs[-1][name])
    lasting = [fading[name] / costs[-1][name] for name in names]
    assert lasting == pytest.approx([0.826, 0.907, 1], abs=1e-3)


@pytest.mark.parametrize(
    "target",
    [
        pytest.param({"size": "120KB", "vocabulary": 290}, id="pruned", marks=pytest.mark.exhaustive),
        pytest.param({"size": "165KB"}, id="runoff"),
    ],
)
def test_a_run_that_is_stopped_again_and_again_gives_the_same_bytes(idle, to_gguf, tmp_path, monkeypatch, target):
    options = target | {"effort": "quick"}
    finish = LayerLoop.finish
    steps = []
    straight = to_gguf(idle, **options)
    assert straight.out, straight.failures

    def stop_at_times(loop, *arguments, **carried):
        steps.append(loop)
        if len(steps) % 5 == 0:
            raise KeyboardInterrupt
        finish(loop, *arguments, **carried)

    monkeypatch.setattr(LayerLoop, "finish", stop_at_times)
    while not (tmp_path / "resumed.gguf").exists():
        with contextlib.suppress(KeyboardInterrupt):
            to_gguf(idle, "resumed", state_memory="0B", **options)
        assert len(steps) < 100
    assert len(steps) > 15
    assert (tmp_path / "resumed.gguf").read_bytes() == Path(straight.out).read_bytes()


@pytest.mark.exhaustive
def test_two_ranks_find_a_file_within_a_limit(idle, data, tmp_path):
    flags = f"--max-kl 0.05 --effort quick --data {data} --tokens 512 --json --out {tmp_path / 'two.gguf'}".split()
    launch = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, "-m", "trimtab")
    assert json.loads(call(*launch, "shrink", idle, *flags))["passed"]
    assert not list(tmp_path.glob(".*"))


def test_a_dry_run_estimates_its_time_counts_its_trials_and_writes_nothing(idle, data, tmp_path):
    done = run_cli("shrink", idle, "--data", data, "--tokens", 512, "--size", "120KB", "--to", "GGUF", "--dry-run")
    assert re.search(r"should take about [\d to]+ min.*\n(.*\n)*Trial 1 of at most 4", done.stderr)
    assert "estimate, chosen" in done.stdout
    assert not list(tmp_path.iterdir())


def test_a_dry_run_says_the_time_memory_and_disk_before_it_downloads_the_weights(model, data, hub, shrink, monkeypatch):
    hub.publish("owner/tiny", model("mixtral"))
    said = []
    monkeypatch.setattr("trimtab.pipeline.forecast.note", lambda text: said.append((text, list(hub.downloads))))
    shrink("owner/tiny", size="1MB", to="gguf", tokens=256, dry_run=True)
    [(text, downloaded)] = said
    assert re.fullmatch(r"The real run should take .* min on cpu, with .* GB of its memory and .* GB of disk .*", text)
    assert "config.json" in downloaded
    assert "model.safetensors" in set(hub.downloads) - set(downloaded)


def test_a_dry_run_of_a_search_for_a_limit_counts_every_attempt(idle, to_gguf, monkeypatch):
    estimates = []
    monkeypatch.setattr(timing, "_timed", lambda work, runs=2: 1.0)
    monkeypatch.setattr("trimtab.system.progress.Steps.expect", lambda _, seconds: estimates.append(seconds))
    to_gguf(idle, size="165KB", no_prune=True, dry_run=True)
    to_gguf(idle, max_kl=0.05, no_prune=True, dry_run=True)
    one_file, search = estimates
    assert search["plan"] > 2 * one_file["compress"]


def test_less_effort_takes_fewer_tokens(model, shrink):
    quick, normal = (
        shrink(model("llama"), neurons=64, tokens=None, dry_run=True, effort=one) for one in ("quick", "normal")
    )
    assert (quick.calibration_tokens, normal.calibration_tokens) == (4096, 16384)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("gemma2", "--size 1MB", "not exported"),
        ("llama", "", "needs a target"),
        ("llama", "--neurons 64", "needs a target"),
        ("llama", "--keep 50%", "leave --keep out"),
        ("llama", "--size 1MB --no-repair", "leave --no-repair out"),
        ("llama", "--size 1KB", "the smallest shape takes"),
        ("llama", "--size 1KB --no-prune", "leave --no-prune out"),
        ("llama", "--size 1MB --no-prune --layers 2", "leave --layers out"),
        ("llama", "--size 1MB --effort slow", "--effort"),
        ("gemma3_text", "--size 1MB --layers 5", "would misread that shape; keep 6"),
    ],
)
def test_what_cannot_be_made_is_refused_at_once(model, data, tmp_path, monkeypatch, name, flags, message):
    monkeypatch.setattr(LayerwiseModel, "over", lambda *_, **__: pytest.fail("long work began"))
    assert_refused(
        run_cli("shrink", model(name), "--data", data, *flags.split(), "--out", tmp_path / "m.gguf"), message
    )
    assert not list(tmp_path.iterdir())
