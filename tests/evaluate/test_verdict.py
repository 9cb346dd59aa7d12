"""The verdict, the evidence that it needs, and what it lets be published."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import trimtab
from tests.support.cli import assert_refused, run_cli
from tests.support.scripted import script_answers
from tests.support.tiny import TEMPLATE, change_json, chats, write_lines
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.predictor import GgufPredictor
from trimtab.evaluate.accuracy import Attempt, score
from trimtab.evaluate.answers import Answer
from trimtab.evaluate.tasks import Task
from trimtab.evaluate.verdict import FEWEST_SOLVED, Judged, Limits, judge_task
from trimtab.formats.gguf.header import read_gguf
from trimtab.layerwise.cholesky import cholesky
from trimtab.layerwise.model import LayerwiseModel

DEFAULT = Limits().or_default()
ANSWER = Answer(text="", loops=False, never_stops=False)


def verdict_of(limits, problems, solved, lost, gained=0, is_chosen=False):
    marks = [(True, False)] * lost + [(True, True)] * (solved - lost) + [(False, True)] * gained
    marks += [(False, False)] * (problems - len(marks))
    attempts = [Attempt("", "", ANSWER, ANSWER, *pair) for pair in marks]
    task = score(Task("exact", is_chosen=is_chosen), attempts, False, ("", ""))
    task.set_limit(limits.drop_share(problems))
    judged = Judged()
    judged.decide(judge_task(limits, task))
    return judged.verdict


@pytest.mark.parametrize("solved", [FEWEST_SOLVED, 50, 150])
@pytest.mark.parametrize("accuracy", [0.25, 0.8])
def test_a_model_that_loses_half_seldom_passes_and_an_undamaged_one_nearly_always(solved, accuracy):
    """Rounding turns answers both ways, so a model loses and gains shares of what the original solves."""
    rng = np.random.default_rng(0)
    problems = round(solved / accuracy)

    def passing_share(losing, gaining):
        lost = rng.binomial(solved, losing, 20_000)
        gained = rng.binomial(problems - solved, gaining * solved / (problems - solved), 20_000)
        outcomes, counts = np.unique(np.stack([lost, gained], 1), axis=0, return_counts=True)
        passes = [verdict_of(DEFAULT, problems, solved, *outcome) == "passed" for outcome in outcomes.tolist()]
        return counts[passes].sum() / counts.sum()

    assert passing_share(0.5, 0) < 0.005
    assert passing_share(0.5, 0.05) < 0.05
    assert passing_share(0, 0) == 1
    assert passing_share(0.15, 0.15) >= 0.95


@pytest.mark.parametrize(
    ("limits", "counts", "verdict"),
    [
        (Limits(max_drop="5%"), (19, 0, 0), "inconclusive"),
        (Limits(max_drop="5%"), (2, 2, 0), "inconclusive"),
        (Limits(max_drop="5%"), (2, 2, 1), "inconclusive"),
        (Limits(max_drop="5%"), (20, 20, 15), "failed"),
        (Limits(max_drop="5%"), (100, 50, 5), "passed"),
        (Limits(max_drop="5"), (100, 50, 6), "failed"),
        (Limits(max_drop="50%"), (100, 50, 0), "inconclusive"),
        (Limits(max_kl=1).or_default(), (100, 50, 50), None),
        (DEFAULT, (40, 27, 7), "inconclusive"),
        (DEFAULT, (100, 50, 10), "passed"),
        (DEFAULT, (100, 50, 12), "inconclusive"),
        (DEFAULT, (100, 50, 25), "failed"),
        (DEFAULT, (200, 81, 28, 21), "passed"),
        (DEFAULT, (100, 3, 2, 0, True), "passed"),
        (DEFAULT, (40, 27, 7, 0, True), "inconclusive"),
        (DEFAULT, (40, 10, 5, 0, True), "inconclusive"),
        (DEFAULT, (40, 25, 20, 0, True), "failed"),
    ],
)
def test_a_limit_passes_only_on_evidence_that_could_have_failed_it(limits, counts, verdict):
    assert verdict_of(limits, *counts) == verdict


@pytest.mark.parametrize(
    ("was_right", "is_right", "verdict"),
    [(True, True, "passed"), (True, False, "failed"), (False, False, "inconclusive")],
)
def test_turns_that_need_no_call_neither_hide_lost_calls_nor_stand_for_them(was_right, is_right, verdict):
    calls = [Attempt("", '[{"name": "add"}]', ANSWER, ANSWER, was_right, is_right)] * 30
    task = score(Task("tool"), calls + [Attempt("", "[]", ANSWER, ANSWER, True, True)] * 170, False, ("", ""))
    judged = Judged()
    judged.decide(judge_task(DEFAULT, task))
    assert judged.verdict == verdict


@pytest.fixture
def sums(tmp_path):
    lines = [{"question": f"What is {number} plus 1?", "answer": str(number + 1)} for number in range(40)]
    return write_lines(tmp_path / "sums.jsonl", lines)


def adding(is_right):
    def reply(prompt, is_original):
        number = int(re.search(r"is (\d+)", prompt)[1])
        return f"It is {number + 1 if is_right(number, is_original) else -1}."

    return reply


@pytest.mark.parametrize(("lost", "verdict"), [(2, "passed"), (10, "inconclusive"), (25, "failed")])
def test_every_output_gives_the_verdict_in_the_same_words(model, sums, tmp_path, monkeypatch, lost, verdict):
    script_answers(monkeypatch, adding(lambda number, is_original: is_original or number >= lost))
    out = tmp_path / "m.gguf"
    flags = ("export", model("llama"), "--quant", "q4_0", "--holdout", sums, "--task", "number", "--out", out)
    first = run_cli(*flags)
    [sentence] = [line for line in first.stdout.splitlines() if line.startswith(f"{verdict.capitalize()}: ")]
    assert (first.exit_code, out.exists()) == ((0, True) if verdict == "passed" else (1, False))
    assert not re.search("nats|Negative control|Q4_0", first.stdout)
    page = (tmp_path / "m-report.html").read_text()
    assert page.index(sentence) < page.index(f"{40 - lost} of 40") < page.index("other languages") < page.index("nats")
    if verdict == "passed":
        assert sentence in (tmp_path / "m-card.md").read_text().replace("\\", "")
        return

    monkeypatch.setattr(GgufPredictor, "predict", lambda *_: pytest.fail("the file was scored again"))
    forced = run_cli(*flags, "--force", "--json")
    result = json.loads(forced.stdout)
    assert (forced.exit_code, result["verdict"], result["passed"], result["forced"]) == (0, verdict, False, True)
    assert f"{sentence} It was published all the same, with --force." in Path(result["card"]).read_text().replace(
        "\\", ""
    )
    assert out.exists()
    assert not list(tmp_path.glob(".*.partial"))


@pytest.mark.parametrize(
    "flags", ["--neurons 8 --layers 2 --no-repair --out small", "--size 30KB --effort quick --out small.gguf"]
)
def test_a_ruined_model_fails_by_default_and_is_forced_without_new_work(model, data, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    flags = ("shrink", model("llama"), "--data", data, "--tokens", 512, *flags.split())
    monkeypatch.setattr("trimtab.evaluate.verdict.DEFAULT_MAX_KL", 0.01)  # random weights have little to ruin
    failed = run_cli(*flags)
    assert (failed.exit_code, Path(flags[-1]).exists()) == (1, False)
    assert "is over the limit of 0.01" in failed.stdout
    monkeypatch.setattr(LayerwiseModel, "load", lambda *_, **__: pytest.fail("a layer ran again"))
    forced = json.loads(run_cli(*flags, "--force", "--json").stdout)
    assert (forced["verdict"], forced["out"]) == ("failed", flags[-1])
    assert "published all the same" in Path(forced["card"]).read_text()


@pytest.mark.parametrize(
    "flags",
    [
        "shrink --neurons 50% --task exact --max-drop 5%",
        "shrink --size 90KB --to gguf --task exact",
        "export --quant q4_0 --task exact",
        "train --task exact --max-drop 5%",
    ],
)
def test_an_original_that_solves_nothing_stops_the_run_before_its_long_work(model, data, tmp_path, monkeypatch, flags):
    monkeypatch.setattr(LayerwiseModel, "over", lambda *_, **__: pytest.fail("long work began"))
    name, *flags = flags.split()
    done = run_cli(
        name,
        model("llama"),
        *flags,
        "--data",
        data,
        "--problems",
        19,
        "--max-tokens",
        4,
        "--out",
        tmp_path / "m",
        "--json",
    )
    result = json.loads(done.stdout)
    assert (done.exit_code, result["verdict"], result["passed"], result["out"]) == (1, "inconclusive", False, None)
    assert "solves 0 of 19 problems" in result["reasons"][0]
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


def test_copies_of_a_few_records_cannot_pass(model, exported, tmp_path):
    copies = [chat | {"question": f"{chat['question']} [request {n}]"} for chat in chats(7) for n in range(25)]
    data = write_lines(tmp_path / "copies.jsonl", copies)
    options = trimtab.ShrinkOptions(model=model("llama"), data=data, neurons="50%", max_kl=9, out=tmp_path / "small")
    assert trimtab.shrink(options).verdict == "inconclusive"
    gated = trimtab.gate(
        trimtab.GateOptions(original=exported("llama"), candidate=exported("llama"), data=data, max_kl=9)
    )
    assert (gated.verdict, gated.groups) == ("inconclusive", 7)


@pytest.mark.parametrize(
    ("answer", "task"),
    [
        ("{n}", "number"),
        ("So {n}.\n#### {n}", "number"),
        ("B", "choice"),
        ('{{"n": {n}}}', "json"),
        ("It is {n} or so", None),
    ],
)
def test_a_task_is_chosen_where_the_references_plainly_are_one(exported, tmp_path, capsys, answer, task):
    data = write_lines(tmp_path / "d.jsonl", [{"question": f"{n}?", "answer": answer.format(n=n)} for n in range(9)])
    options = {"original": exported("llama"), "candidate": exported("llama", "q4_0"), "data": data, "max_tokens": 2}
    result = trimtab.gate(trimtab.GateOptions(**options))
    assert (result.task and result.task.name, result.verdict) == (task, None)
    assert (f"as by --task {task}" in capsys.readouterr().err) == bool(task)
    assert trimtab.gate(trimtab.GateOptions(**options, task="none")).task is None


def test_a_plain_gate_says_how_damaged_the_model_is(exported, data):
    flags = ("--data", data, "--tokens", 64)
    assert "practically unchanged" in run_cli("gate", exported("llama"), exported("llama"), *flags).stdout
    other = run_cli("gate", exported("llama"), exported("granite"), *flags, "--details")
    assert other.exit_code == 0
    assert re.search("on your kind of work it is (noticeably|badly) damaged", other.stdout)
    assert "Negative control caught" in other.stdout


@pytest.mark.timed
def test_the_report_has_both_models_speed(model, shrink):
    result = shrink(model("llama"), neurons=64, no_repair=True, tokens=256)
    assert result.decode_tokens_per_second > 0 < result.decode_tokens_per_second_original
    assert Path(result.report).read_text().count("tokens/s as q8_0") == 2


def test_a_file_that_cannot_be_gated_is_not_published_unless_it_is_forced(model, data, tmp_path, monkeypatch):
    out = tmp_path / "m.gguf"
    flags = ("export", model("llama"), "--quant", "q4_0", "--data", data, "--tokens", 256, "--out", out)

    def refuse(*_):
        raise trimtab.InputError("It does not run.")

    with monkeypatch.context() as patch:
        patch.setattr(GgufPredictor, "predict", refuse)
        assert (run_cli(*flags).exit_code, out.exists()) == (2, False)
    monkeypatch.setattr("trimtab.engine.memory.free_memory", lambda: 1000)
    with monkeypatch.context() as patch:
        patch.setattr(LayerwiseModel, "over", lambda *_, **__: pytest.fail("long work began"))
        assert_refused(run_cli(*flags), "could not be gated")
    assert (run_cli(*flags, "--force").exit_code, out.exists()) == (0, True)
    assert "the gate could not run" in (tmp_path / "m-card.md").read_text()


@pytest.mark.parametrize("flags", ["export --quant q4_0", "shrink --size 150KB --effort quick"])
def test_kept_work_never_publishes_an_old_template_or_stop_token(model, data, tmp_path, flags):
    source = shutil.copytree(model("llama"), tmp_path / "source")
    name, *flags = flags.split()
    flags = (name, source, *flags, "--data", data, "--tokens", 256, "--out", tmp_path / "m.gguf")
    (source / "chat_template.jinja").write_text("{# old #}" + TEMPLATE)
    assert run_cli(*flags, "--max-kl", 0).exit_code == 1
    (source / "chat_template.jinja").write_text("{# new #}" + TEMPLATE)
    change_json(source, {"eos_token_id": [0, 1]}, "generation_config.json")
    assert run_cli(*flags, "--max-kl", 9).exit_code == 0
    published = GgufPredictor(GgufModel(read_gguf(tmp_path / "m.gguf"))).row_maker.tokenizer
    assert published.chat_template.startswith("{# new #}")
    assert 1 in published.stop_ids


def test_a_hessian_with_no_factor_is_damped_until_it_has_one_or_refused():
    sound = torch.tensor([[4.0, 2], [2, 2]])
    indefinite = torch.tensor([[1.0, 1.001], [1.001, 1]])
    lower = cholesky(torch.stack([sound, indefinite]))
    assert torch.equal(lower[0], torch.linalg.cholesky(sound))
    assert torch.allclose(lower[1] @ lower[1].T, indefinite, atol=0.02)
    with pytest.raises(trimtab.InputError, match="cannot be factorized"):
        cholesky(sound * torch.nan)


@pytest.mark.parametrize("target", [{}, {"to": "gguf", "size": "150KB"}])
def test_a_repair_that_cannot_be_solved_is_an_error(model, shrink, monkeypatch, target):
    def singular(*_):
        raise torch.linalg.LinAlgError("singular")

    monkeypatch.setattr(torch.linalg, "inv", singular)
    with pytest.raises(trimtab.InputError, match="Layer 0 cannot be repaired"):
        shrink(model("llama"), neurons=64, tokens=256, **target)
