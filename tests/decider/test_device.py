import hashlib
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import trimtab
from tests.support.cli import assert_refused, run_cli
from tests.support.deciders import requests, stock_probabilities, with_head
from tests.support.tiny import change_json, load_stock, read_json, save_model, write_lines
from trimtab.decider.decider import Decider
from trimtab.decider.device.host import CompiledGraph
from trimtab.decider.parity import DecisionControl, RowOutcome, judge
from trimtab.errors import InputError

pytestmark = pytest.mark.xdist_group("device")


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A decider, its bundle, its rows, and the results of running them."""
    work = tmp_path_factory.mktemp("device")
    with_head(save_model("llama", work / "model", changes={"max_position_embeddings": 2048}), work / "decider")
    write_lines(work / "data.jsonl", requests(70) + requests(2, words=(60, 60)) + requests(1, words=(400, 400)))
    for arguments in (
        ("export", work / "decider", "--to", "litert", "--lengths", "32,320", "--out", work / "bundle"),
        ("device", "rows", work / "bundle", "--data", work / "data.jsonl", "--out", work / "rows"),
        ("device", "run", work / "bundle", "--data", work / "rows", "--threads", 1, "--out", work / "results.json"),
    ):
        done = run_cli(*arguments)
        assert done.exit_code == 0, done.stderr
    return work


def keys(folder, name):
    return [row["key"] for row in read_json(folder, name)["rows"]]


def judged(work, tmp_path, change, data="rows"):
    results = read_json(work, "results.json")
    change(results)
    (tmp_path / "changed.json").write_text(json.dumps(results))
    return trimtab.gate(
        trimtab.GateOptions(original=work / "decider", candidate=tmp_path / "changed.json", data=work / data)
    )


def test_rows_are_all_that_fit_in_order_with_the_negative_control(work):
    oracle = read_json(work, "rows/oracle.json")
    rows = read_json(work, "rows/rows_L320.json")
    assert (list(rows), list(rows["rows"][0])) == (["L", "pad_id", "rows"], ["key", "ids", "decide", "opts"])
    every = [f"{number}/{name}" for number in range(1, 73) for name in ("which", "wet")]
    control = oracle["red_arm"]["key"]
    assert keys(work, "rows/rows_L320.json") == [*every, control]
    assert keys(work, "rows/rows_L32.json") == [*every[:140], control]
    assert keys(work, "rows/precision_L32.json") == every[:40]
    ties = [key for key in every[120:] if (top := sorted(oracle["probabilities"][key]))[-1] - top[-2] <= 0.02]
    assert keys(work, "rows/cpu_L320.json") == [*every[:120], *ties, control]
    decoder = load_stock(work / "decider").model
    head = load_file(work / "decider/head.safetensors")
    for row in rows["rows"][-3:]:
        assert oracle["probabilities"][row["key"]] == pytest.approx(
            stock_probabilities(decoder, head, 1.5, row), abs=1e-5
        )


def test_the_manifest_hashes_outputs_and_sources_and_names_what_fits_no_graph(work):
    manifest = read_json(work, "rows/manifest.json")
    assert manifest["fit_no_graph"] == ["73/which", "73/wet"]
    assert {*manifest["files"], "manifest.json"} == {path.name for path in (work / "rows").iterdir()}
    sources = manifest["sources"]
    for folder, files in {
        "rows": manifest["files"],
        "": sources["data"],
        "bundle": sources["bundle"],
        "decider": sources["oracle"],
    }.items():
        assert files
        assert all(
            one["sha256"] == hashlib.sha256((work / folder / name).read_bytes()).hexdigest()
            for name, one in files.items()
        )
    assert_refused(
        run_cli("device", "rows", work / "bundle", "--data", work / "data.jsonl", "--out", work / "rows"), "exists"
    )


def test_timing_is_five_warm_ups_and_twenty_calls_of_rows_marked_synthetic(work, tmp_path, monkeypatch):
    sets = read_json(work, "rows/timing.json")["sets"]
    assert [(one["L"], len(one["rows"]), one["synthetic"]) for one in sets] == [(32, 5, True), (320, 1, True)]
    assert len(sets[1]["rows"][0]["ids"]) == 300
    calls = []
    monkeypatch.setattr(CompiledGraph, "run", lambda self: calls.append(self.length))
    options = trimtab.DeviceRunOptions(bundle=work / "bundle", data=work / "rows/timing.json", out=tmp_path / "t.json")
    assert [one.name for one in trimtab.device_run(options).timings] == ["five questions", "300 tokens"]
    assert calls == [32] * 125 + [320] * 25


@pytest.mark.parametrize("data", ["rows", "data.jsonl"])
def test_honest_results_pass(work, data):
    done = run_cli("gate", work / "decider", work / "results.json", "--data", work / data, "--json")
    result = json.loads(done.stdout)
    assert (done.exit_code, result["passed"], result["rows"]) == (0, True, 284)
    assert result["left_out"] == 2
    assert 0 < result["mean_error"] < result["max_error"] < 0.02


def first_rows(results):
    return results["runs"][0]["rows"]


def skew_one_run(results):
    for row in first_rows(results):
        row["probabilities"] = [one + 0.003 for one in row["probabilities"]]


def echo_the_unedited_row(results):
    rows = {row["key"]: row for row in first_rows(results)}
    control = first_rows(results)[-1]
    control["probabilities"] = rows[control["key"].removeprefix("red-arm-")]["probabilities"]


@pytest.mark.parametrize(
    ("change", "failure"),
    [
        (lambda results: first_rows(results).pop(3), "1 row(s) missing, such as 2/wet"),
        (lambda results: first_rows(results).pop(), "missing, such as red-arm"),
        (lambda results: results["runs"].clear(), "no row was compared"),
        (lambda results: first_rows(results)[0].update(all_zero=1), "non-finite or all zero"),
        (lambda results: first_rows(results)[1].update(probabilities=[None, 1]), "non-finite or all zero"),
        (lambda results: first_rows(results)[1].update(probabilities=[float("nan"), 1]), "non-finite or all zero"),
        (lambda results: first_rows(results)[0].update(probabilities=[]), "off by over"),
        (lambda results: first_rows(results)[-1].update(probabilities=[7, -3]), "off by over"),
        (skew_one_run, "the mean error of run 1 (rows_L32.json)"),
        (echo_the_unedited_row, "the negative control was missed"),
    ],
)
def test_each_fault_fails(work, tmp_path, change, failure):
    result = judged(work, tmp_path, change)
    assert result.passed is False
    assert failure in result.describe_verdict()


@pytest.mark.parametrize(
    ("expected", "found", "others", "passed"),
    [
        (0.505, 0.495, 9, True),
        (0.511, 0.499, 9, False),
        (0.7, 0.719, 9, True),
        (0.7, 0.721, 99, False),
        (0.7, 0.71, 3, False),
    ],
)
def test_the_limits(expected, found, others, passed):
    oracle = {"row": [expected, 1 - expected], "exact": [1, 0], "control": [0, 1]}
    answers = [("row", found), ("control", 0.0), *[("exact", 1.0)] * others]
    outcomes = [RowOutcome(key=key, probabilities=[one, 1 - one], non_finite=0, all_zero=0) for key, one in answers]
    assert (
        judge(
            oracle, {"run": outcomes}, [], DecisionControl(key="control", edit_of="exact", edit="", oracle_moves=1), 0
        ).passed
        is passed
    )


def test_rows_that_broke_join_the_precision_subset(work, tmp_path):
    judged(work, tmp_path, lambda results: first_rows(results)[100].update(non_finite=2))
    flags = "--data", work / "data.jsonl", "--results", tmp_path / "changed.json", "--out", tmp_path / "rows"
    assert run_cli("device", "rows", work / "bundle", *flags).exit_code == 0
    assert keys(tmp_path, "rows/precision_L32.json")[39:] == ["20/wet", "51/which"]
    results = read_json(work, "results.json")
    results["runs"][0] |= {
        "file": "precision_L32.json",
        "rows": first_rows(results)[:40],
    }
    (tmp_path / "short.json").write_text(json.dumps(results))
    assert (
        "missing, such as 51/which"
        in run_cli("gate", work / "decider", tmp_path / "short.json", "--data", tmp_path / "rows").stdout
    )


def test_what_does_not_belong_together_is_refused(work, decider, tmp_path):
    with pytest.raises(InputError, match="'other' that --data lacks"):
        judged(work, tmp_path, lambda results: first_rows(results)[0].update(key="other"))
    with pytest.raises(InputError, match="newer trimtab"):
        judged(work, tmp_path, lambda results: results.update(format_version=2))
    assert_refused(run_cli("gate", decider("qwen3"), work / "results.json", "--data", work / "rows"), "not cut from")
    moved = shutil.copytree(work / "bundle", tmp_path / "moved")
    flags = ("--data", work / "data.jsonl", "--out", tmp_path / "out")
    assert_refused(run_cli("device", "rows", moved, *flags), "name it with --model")
    assert_refused(run_cli("device", "run", moved, *flags), "not what `trimtab device rows` writes")
    shutil.copy(work / "model/tokenizer.json", moved)
    change_json(
        moved, {"normalizer": {"type": "Replace", "pattern": {"String": "a"}, "content": "o"}}, "tokenizer.json"
    )
    assert "into different tokens" in run_cli("gate", work / "decider", moved, "--data", work / "rows").stderr
    assert not Path(tmp_path, "out").exists()


def test_what_can_be_refused_is_refused_before_any_row_is_run(work, tmp_path, monkeypatch):
    monkeypatch.setattr(Decider, "outcomes", lambda *_: pytest.fail("the oracle ran"))
    monkeypatch.setattr(CompiledGraph, "run", lambda _: pytest.fail("a graph ran"))
    rows = "device", "rows", work / "bundle", "--out", tmp_path / "out", "--data"
    first_rows(results := read_json(work, "results.json"))[0]["key"] = "other"
    (tmp_path / "results.json").write_text(json.dumps(results))
    assert_refused(run_cli(*rows, work / "data.jsonl", "--results", tmp_path / "results.json"), "that --data lacks")
    lone = {"state": "a", "questions": {"q": {"type": "score", "criteria": ["old"]}}}
    assert_refused(run_cli(*rows, write_lines(tmp_path / "lone.jsonl", [lone])), "two options or more")
    copy = shutil.copytree(work / "rows", tmp_path / "rows")
    change_json(copy, {"pad_id": 999}, "rows_L320.json")
    assert_refused(run_cli("device", "run", work / "bundle", "--data", copy, "--out", tmp_path / "out"), "do not fit")
