"""Fitting a route, and answering through one."""

import itertools
import json
import math
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import trimtab
from tests.support.cli import assert_refused, run_cli
from tests.support.ggufs import rewrite
from tests.support.servers import serving
from tests.support.tiny import TEMPLATE, chats, write_lines
from trimtab.data.files import read_data
from trimtab.data.splits import distinct
from trimtab.engine.confidence import SCORES, Confidence, ConfidenceRule, confidence_of
from trimtab.engine.predictor import EngineGenerator
from trimtab.engine.sequence import Sequence
from trimtab.evaluate.accuracy import Attempt, drop_interval
from trimtab.evaluate.answers import Answer
from trimtab.formats.gguf.header import read_gguf
from trimtab.routing.file import Member, Route, read_route
from trimtab.routing.fitting import against_random, fit_rule
from trimtab.routing.outcomes import AnswerOutcome
from trimtab.routing.problems import split_unseen

pytestmark = pytest.mark.xdist_group("route")

QUESTIONS = list(dict.fromkeys(chat["question"] for chat in chats(40, seed=3)))
TOKENS = 6


def run(model, prompt, **options):
    pieces = []
    defaults = {"temperature": 0, "max_tokens": TOKENS, "threads": 1}
    result = trimtab.run(trimtab.RunOptions(model=model, prompt=prompt, **defaults | options), pieces.append)
    assert "".join(pieces) == result.text
    return result


def fit(small, large, data, out, **options):
    defaults = {"task": "exact", "max_tokens": TOKENS, "max_drop": "25%", "threads": 1, "force": True}
    return trimtab.route(trimtab.RouteOptions(small=small, large=large, data=data, out=out, **defaults | options))


def write_route(out, small, large, **rule):
    members = [Member.of(str(file), file.name, read_gguf(file).sha256(), out) for file in (small, large)]
    rule = ConfidenceRule(**{"score": "mean_logprob", "tokens": 4, "must_end": False} | rule)
    out.write_text(Route(small=members[0], large=members[1], rule=rule).model_dump_json())
    return out


@pytest.fixture(scope="module")
def folder(exported, tmp_path_factory):
    """A small model, its original, and a large one with another tokenizer, template and context."""
    folder = tmp_path_factory.mktemp("models")
    shutil.copy(exported("llama", "q4_0"), folder / "small.gguf")
    shutil.copy(exported("llama", "q8_0"), folder / "large.gguf")
    tokens = read_gguf(folder / "large.gguf").array("tokenizer.ggml.tokens", str)
    changes = {"tokenizer.ggml.tokens": [*tokens[:2], *tokens[299:1:-1], *tokens[300:]], "llama.context_length": 999}
    rewrite(folder / "large.gguf", folder / "other.gguf", changes | {"tokenizer.chat_template": "a lamp " + TEMPLATE})
    write_lines(folder / "prompts.jsonl", [{"prompt": question} for question in QUESTIONS])
    return folder


@pytest.fixture(scope="module")
def mixed(folder):
    """A route between different tokenizers, and a question that each model answers."""
    low = -12
    high = 0
    for _ in range(20):
        file = write_route(
            folder / "mixed.json", folder / "small.gguf", folder / "other.gguf", threshold=(low + high) / 2
        )
        asked = {run(file, question).model: question for question in QUESTIONS[:4]}
        if len(asked) == 2:
            return file, asked
        low, high = ((low + high) / 2, high) if "small.gguf" in asked else (low, (low + high) / 2)


@pytest.fixture(scope="module")
def server(mixed):
    with serving(mixed[0], toploc_verification=True) as server:
        yield server


def test_confidence_is_torchs():
    logits = 3 * np.random.default_rng(0).standard_normal(500, np.float32)
    expected = torch.distributions.Categorical(logits=torch.tensor(logits))
    (first, second), (best, runner_up) = expected.probs.topk(2)
    for token, margin in (best, first - second), (runner_up, second - first):
        wanted = [float(value) for value in (expected.log_prob(token), expected.entropy(), margin)]
        assert confidence_of(logits, int(token)) == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("score", SCORES)
def test_a_verdict_token_by_token_is_the_fits_and_comes_as_soon_as_it_is_sure(score):
    rng = random.Random(0)
    for must_end, length, _ in itertools.product((False, True), (2, 5, 8), range(8)):
        tokens = [Confidence(-rng.random(), rng.random(), rng.random()) for _ in range(length)]
        threshold = SCORES[score].of(tokens[:5]) + rng.choice((-0.1, 0, 0.1))
        rule = ConfidenceRule(score=score, tokens=5, must_end=must_end, threshold=threshold)
        verdicts = [rule.keeps(tokens[:count], "end" if count == length else None) for count in range(length + 1)]
        decided = next(count for count, verdict in enumerate(verdicts) if verdict is not None)
        assert verdicts[decided] == (rule.score_of(tokens, is_cut_off=length > 5) >= threshold)
        falls = (count for count in range(1, 5) if SCORES[score].of(tokens[:count]) < threshold)
        assert decided == min(length, next(falls, 5) if score in ("lowest_logprob", "total_logprob") else 5)


def test_only_the_rules_own_limit_or_a_full_context_cuts_an_answer_off():
    rule = ConfidenceRule(score="mean_logprob", tokens=3, must_end=True, threshold=-1)
    sure = [Confidence(0, 0, 1)]
    endings = (2, "max_tokens"), (2, "context"), (3, "max_tokens"), (3, "stop"), (0, "max_tokens")
    assert [rule.keeps(sure * count, ending) for count, ending in endings] == [True, False, False, True, False]


def outcomes(marks, late=False):
    """In order of falling confidence: the small model is as good (=), worse (-) or better (+). Only margins tell."""
    answer = Answer(text="", loops=False, never_stops=False)
    opening = [Confidence(-1, 1, 0)] * (40 if late else 0)
    return [
        AnswerOutcome(
            None, None, Attempt("", "", answer, answer, mark != "+", mark != "-"), [*opening, Confidence(-1, 1, -place)]
        )
        for place, mark in enumerate(marks)
    ]


@pytest.mark.parametrize(
    ("marks", "max_drop", "kept"),
    [
        ("====-=----", 0.1, 0),
        ("====-=----", 0.2, 4),
        ("====-=----", 0.4, 6),
        ("====-+----", 0.35, 4),
        ("====-=----", 1, 10),
    ],
)
@pytest.mark.parametrize("late", [False, True])
def test_the_fit_finds_the_score_that_tells_and_stops_at_the_first_crossing(marks, max_drop, kept, late):
    found = outcomes(marks, late)
    rule = fit_rule(found, max_drop, 100)
    assert (rule.score, rule.tokens) == ("mean_margin", 100 if late else 32)
    assert [one.is_sent_on(rule) for one in found] == [False] * kept + [True] * (10 - kept)
    assert ConfidenceRule.model_validate(json.loads(rule.model_dump_json(), parse_constant=pytest.fail)) == rule


def test_a_fitted_route_mostly_holds_on_other_problems():
    rng = random.Random(0)

    def drawn():
        return outcomes(["-" if rng.random() < 0.5 * place / 200 else "=" for place in range(200)])

    drops = []
    for _ in range(40):
        rule = fit_rule(drawn(), 0.05, 32)
        drops.append(sum(not one.small_is_right and not one.is_sent_on(rule) for one in drawn()) / 200)
    assert sum(drop <= 0.05 for drop in drops) >= 0.85 * 40
    assert sum(drops) / 40 > 0.015  # it does not merely send all on


def test_only_a_route_that_passes_is_published(folder, tmp_path, monkeypatch):
    files = folder / "small.gguf", folder / "large.gguf", folder / "prompts.jsonl", tmp_path / "route.json"
    assert isinstance(fit(*files, force=False), trimtab.InconclusiveResult)
    monkeypatch.setattr("trimtab.evaluate.verdict.FEWEST_SOLVED", 5)
    monkeypatch.setattr(
        "trimtab.commands.route.fit_rule", lambda *_: ConfidenceRule(score="mean_logprob", tokens=1, must_end=False)
    )
    failed = fit(*files, max_drop=0, force=False)
    assert (failed.verdict, failed.out, files[3].exists()) == ("failed", None, False)
    assert failed.describe_verdict() in Path(failed.report).read_text()
    assert (fit(*files, max_drop="99%", force=False).verdict, files[3].exists()) == ("passed", True)


def test_random_routing_needs_the_share_of_the_gap_that_the_rule_closes():
    rule = ConfidenceRule(score="mean_margin", tokens=1, must_end=False, threshold=-59)
    random_share, ratio, (low, high) = against_random(rule, outcomes("=====-" * 10 + "---=" * 10))
    assert (random_share, ratio) == pytest.approx((30 / 40, 0.4 / 0.75))
    assert 0.35 < low < ratio < high < 0.75
    assert against_random(rule, outcomes("=" * 100)).ratio == math.inf


def test_no_prompt_is_in_both_parts_and_none_was_seen(tmp_path):
    twice = [{"question": question, "answer": answer} for question in QUESTIONS for answer in ("1", "2")]
    data = read_data([str(write_lines(tmp_path / "data.jsonl", twice))])
    seen = {one.key for one in distinct(data)[:7]}
    for holdout in [], read_data([str(write_lines(tmp_path / "held.jsonl", twice[:40:2]))]):
        parts = split_unseen(data, holdout, seen)
        fitting, held_out = ({one.prompt[0]["content"] for one in part} for part in parts)
        assert not fitting & held_out
        assert not seen & {one.key for part in parts for one in part}
        assert held_out <= set(QUESTIONS[:20]) if holdout else len(fitting | held_out) == len(QUESTIONS) - 7


def test_the_figures_are_those_of_running_the_route(folder, tmp_path, monkeypatch):
    small = folder / "small.gguf"
    large = folder / "large.gguf"
    asked = [f"<i>{question}" for question in QUESTIONS[:16]]
    holdout = write_lines(tmp_path / "held.jsonl", [{"prompt": question} for question in asked])
    result = fit(small, large, folder / "prompts.jsonl", tmp_path / "route.json", holdout=holdout, examples=True)
    routed = [run(result.out, question) for question in asked]
    right = [
        one.text.strip().casefold() == run(large, q).text.strip().casefold()
        for q, one in zip(asked, routed, strict=True)
    ]
    assert 0 < result.sent_to_large == sum(one.model == "large.gguf" for one in routed) / 16 < 1
    assert (result.task.problems, result.task.lost) == (16, right.count(False))
    assert (result.task.drop_low, result.task.drop_high) == drop_interval(right.count(False), 0, 16)
    assert result.fit.drop <= 0.25
    assert (result.curve[0], result.curve[-1]) == ((0, result.small_accuracy), (1, 1))
    report = Path(result.report).read_text()
    assert "at random" in report and "&lt;i&gt;" in report and "<i>" not in report

    sampled = []
    sample = Sequence.sample
    monkeypatch.setattr(EngineGenerator, "sequences", lambda *_, **__: pytest.fail("the cache was not used"))
    monkeypatch.setattr(Sequence, "sample", lambda self, logits: sampled.append(self) or sample(self, logits))
    again = fit(small, large, folder / "prompts.jsonl", tmp_path / "again.json", holdout=holdout)
    assert (again.rule, again.task) == (result.rule, result.task)
    assert len(set(sampled)) == 2 * again.timing.problems  # the timed answers are never cached ones

    def headline(seconds, **changes):
        timing = result.timing.model_copy(update={"seconds": seconds, "seconds_large": 1})
        return result.model_copy(update={"timing": timing, "pays": False} | changes).headline()

    assert "not pay in time, since an answer takes 1.50 times" in headline(1.5, share_ratio=0.5)
    assert headline(0.5, share_ratio=1.1).endswith("in share, since choosing prompts at random does as well.")


def test_the_command_needs_no_torch_and_says_when_routing_does_not_pay(folder, tmp_path):
    models = [folder / "small.gguf", folder / "other.gguf"]
    out = tmp_path / "route"
    flags = [
        "--data",
        folder / "prompts.jsonl",
        "--task",
        "exact",
        "--max-tokens",
        "6",
        "--problems",
        "5",
        "--out",
        out,
    ]
    command = [sys.executable, "-X", "importtime", "-m", "trimtab", "route", *models, *flags, "--force"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "torch" not in {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "Routing does not pay: every prompt is sent on" in done.stdout
    assert read_route(out).rule.threshold == math.inf
    assert run(out, "the river").model == "other.gguf"


def test_bad_input_is_refused_before_any_answer(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(EngineGenerator, "sequences", lambda *_, **__: pytest.fail("a model ran"))
    small = folder / "small.gguf"
    data = folder / "prompts.jsonl"
    out = tmp_path / "route.json"
    keys = [one.key for one in distinct(read_data([str(data)]))[8:]]
    calibrated = rewrite(folder / "large.gguf", tmp_path / "seen.gguf", {"trimtab.calibration_records": keys})
    for models in (small, calibrated), (calibrated, small):
        with pytest.raises(trimtab.InputError, match="Too few problems"):
            fit(*models, data, out)
    assert_refused(run_cli("route", small, small, "--data", data, "--task", "exact", "--out", out), "the same model")
    assert_refused(
        run_cli("route", small, calibrated, "--data", data, "--task", "exact", "--out", data), "already exists"
    )


def test_a_route_moves_with_its_models_and_is_refused_if_one_changes(folder, tmp_path):
    models = shutil.copytree(folder, tmp_path / "old" / "models")
    write_route(tmp_path / "old" / "route.json", models / "small.gguf", models / "large.gguf")
    file = (tmp_path / "old").rename(tmp_path / "new") / "route.json"
    assert run(file, "a").model == "small.gguf"
    large = (file.parent / "models" / "large.gguf").rename(tmp_path / "large.gguf")
    assert_refused(run_cli("run", file, "--prompt", "a"), "large.gguf, which does not exist")
    large = large.rename(file.parent / "large.gguf")
    assert run(file, "a").model == "small.gguf"
    content = large.read_bytes()
    large.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    for command in ["run", file, "--prompt", "a"], ["chat", file], ["serve", file, "--port", 0]:
        assert_refused(run_cli(*command), "large.gguf has changed")
    stored = file.read_text()
    for text, message in (stored.replace('version":1', 'version":2'), "newer trimtab"), (stored[:99], "is damaged"):
        file.write_text(text)
        assert_refused(run_cli("run", file, "--prompt", "a"), message)


@pytest.mark.parametrize("flag", ["--sparsity=40%", "--kv-cache=int8", "--quant=q4_0", "--shortlist=8", "--draft=m"])
def test_options_that_cannot_apply_are_refused(mixed, flag):
    assert_refused(run_cli("run", mixed[0], "--prompt", "a", flag), flag.partition("=")[0])


def test_run_and_chat_give_the_named_models_own_answer(folder, mixed, capsys):
    file, asked = mixed
    for name, question in asked.items():
        assert run(file, question, max_tokens=20).token_ids == run(folder / name, question, max_tokens=20).token_ids
        assert capsys.readouterr().err == f"{name} answers:\n"
    pieces = []
    too_long = "~" * 300
    options = trimtab.ChatOptions(model=file, temperature=0, max_tokens=TOKENS, threads=1)
    answers = trimtab.chat(options, [asked["small.gguf"], too_long, "a"], pieces.append).answers
    assert [one.model for one in answers[:2]] == ["small.gguf", "other.gguf"]
    assert answers[1].prompt_tokens > run(file, too_long).prompt_tokens + TOKENS  # it reads the first exchange
    assert "".join(pieces) == "".join(one.text for one in answers)


def bodies(question):
    turns = [{"role": "user", "content": question}]
    text = f"<|turn|>user\n{question}<|end|>\n<|turn|>assistant\n"
    return {
        "/v1/chat/completions": {"messages": turns, "max_tokens": 20, "temperature": 0},
        "/v1/responses": {"input": question, "max_output_tokens": 20, "temperature": 0},
        "/v1/completions": {"prompt": text, "max_tokens": 20, "temperature": 0},
        "/generate": {"text": text, "sampling_params": {"max_new_tokens": 20, "temperature": 0}},
    }


@pytest.mark.parametrize("stream", [False, True])
def test_every_route_names_its_writer_and_verifies_against_it(folder, mixed, server, stream, tmp_path):
    def verify(model, responses, requests):
        files = [write_lines(tmp_path / name, lines) for name, lines in (("in", responses), ("out", requests))]
        return trimtab.verify(trimtab.VerifyOptions(model=model, response=files[0], request=files[1], threads=1))

    log = []
    sent = []
    for name, question in mixed[1].items():
        saved = []
        for path, body in bodies(question).items():
            _, text = server.call(path, body | {"stream": stream})
            lines = [line[6:] for line in text.split("\n") if line.startswith("data: {")] if stream else [text]
            events = list(map(json.loads, lines))
            if stream and path == "/v1/responses":
                deltas = "".join(one.get("delta", "") for one in events)
                events = [one["response"] for one in events if "response" in one]
                assert deltas == events[-1]["output"][0]["content"][0]["text"]
            assert {one.get("meta_info", one)["model"] for one in events} == {name}
            saved += events[-1:] if path == "/v1/responses" else events
        assert verify(folder / name, saved, bodies(question).values()).passed  # which text taken back would fail
        log = log + saved
        sent = [*sent, *bodies(question).values()]
    assert [one.passed for one in verify(mixed[0], log, sent).verdicts] == [True] * 8
    assert [one.check for one in verify(mixed[0], log, sent[4:] + sent[:4]).verdicts] == ["request"] * 8


def test_a_batch_is_sent_on_whole_and_so_is_a_prompt_that_only_the_large_model_holds(mixed, server):
    body = bodies(mixed[1]["small.gguf"])["/v1/completions"]
    hard = bodies(mixed[1]["other.gguf"])["/v1/completions"]["prompt"]
    changes = {"n": 2}, {"prompt": [body["prompt"], hard]}, {"prompt": "~" * 300}, {"max_tokens": 0}
    writers = [server.json("/v1/completions", body | change)["model"] for change in changes]
    assert writers == ["small.gguf", "other.gguf", "other.gguf", "other.gguf"]
    assert 'trimtab_answers_total{model="other.gguf"}' in server.call("/metrics")[1]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/completions", {"prompt": [5, 6]}, "different tokenizers"),
        ("/v1/responses", {"input": "a", "logit_bias": {"5": 1}}, "different tokenizers"),
        ("/generate", {"input_ids": [[5], [6]]}, "different tokenizers"),
        ("/tokenize", {"prompt": "a"}, "different tokenizers"),
        ("/v1/completions", {"prompt": "a", "echo": True, "logprobs": 1}, "one model"),
        ("/generate", {"text": "a", "toploc_verification_fingerprint_to_validate": "x"}, "one model"),
        ("/v1/completions", {"prompt": "~" * 2000, "stream": True}, "holds 999"),
    ],
)
def test_requests_that_cannot_be_routed_are_refused(server, path, body, message):
    status, text = server.call(path, body)
    assert status == 400 and message in text
