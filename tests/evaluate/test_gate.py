import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import trimtab
from tests.support.tiny import chats, load_stock, random_rows, write_lines
from trimtab.evaluate.answers import loops
from trimtab.evaluate.compare import SCORE
from trimtab.evaluate.figures import summarize
from trimtab.evaluate.predictor import Prediction
from trimtab.layerwise.predictor import CheckpointPredictor


def gate(original, candidate, data, **options):
    return trimtab.gate(trimtab.GateOptions(original=original, candidate=candidate, data=data, **options))


def answer_log_probs(folder, records):
    """By stock transformers alone: the predictions of each answer's tokens and its end, and those tokens."""
    stock = load_stock(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    log_probs = []
    targets = []
    for record in records:
        turn = [{"role": "user", "content": record["question"]}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True).input_ids
        answer = [*tokenizer(record["answer"]).input_ids, tokenizer.eos_token_id]
        log_probs.append(stock(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1))
        targets += answer
    return torch.cat(log_probs), torch.tensor(targets)


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3_moe", "granitemoe", "gpt2"])
def test_the_gate_agrees_with_a_direct_computation(model, shrink, tmp_path, name):
    small = shrink(model(name), neurons=48, no_repair=True, tokens=512).out
    records = [record | {"domain": "ab"[number % 2]} for number, record in enumerate(chats(16, seed=9))]
    result = gate(model(name), small, write_lines(tmp_path / "held.jsonl", records))
    for figures, part in [(result, records), (result.domains["b"], records[1::2])]:
        p, targets = answer_log_probs(model(name), part)
        q, _ = answer_log_probs(small, part)
        kl = (p.exp() * (p - q)).sum(-1)
        differs = p.argmax(-1) != q.argmax(-1)
        gap = p.exp().max(-1).values - p.exp().gather(1, q.argmax(-1, keepdim=True))[:, 0]
        expected = {
            "tokens": len(targets),
            "kl": kl.mean(),
            "kl_p99": kl.quantile(0.99),
            "top1": 1 - differs.float().mean(),
            "near_ties": (differs & (gap <= 0.02)).float().mean(),
            "perplexity_original": torch.nn.functional.nll_loss(p, targets).exp(),
            "perplexity": torch.nn.functional.nll_loss(q, targets).exp(),
        }
        for key, value in expected.items():
            assert getattr(figures, key) == pytest.approx(float(value), rel=1e-3), key
        assert figures.kl_interval[0] < figures.kl < figures.kl_interval[1]
    assert result.red_arm.caught


def test_there_is_a_verdict_only_with_a_limit(model, data):
    unlimited, limited = (gate(model("llama"), model("llama"), data, tokens=200, max_kl=kl) for kl in (None, 0))
    assert unlimited.passed is None
    assert "passed" not in unlimited.describe_verdict().lower()
    assert limited.passed is True
    assert limited.red_arm.kl > 0.01


def test_records_that_calibration_saw_are_left_out(model, shrink, tmp_path):
    text = write_lines(tmp_path / "few.jsonl", chats(30, seed=7))
    result = shrink(model("llama"), data=text, neurons=64, tokens=10_000)
    again = gate(model("llama"), result.out, text)
    assert again.records == result.records == 8
    assert again.kl == pytest.approx(result.kl)
    assert gate(model("llama"), shrink(result.out, layers=5, no_repair=True).out, text).records == 8


@pytest.mark.parametrize(
    ("tensor", "value"),
    [("model.layers.2.mlp.up_proj.weight", torch.nan), ("model.embed_tokens.weight", 0), ("model.norm.weight", 0)],
)
def test_non_finite_and_all_zero_states_fail_without_a_limit(model, data, tmp_path, tensor, value):
    broken = shutil.copytree(model("llama"), tmp_path / "broken")
    tensors = load_file(broken / "model.safetensors")
    tensors[tensor].fill_(value)
    save_file(tensors, broken / "model.safetensors")
    result = gate(model("llama"), broken, data, tokens=100, out=tmp_path / "report.html")
    assert result.passed is False
    assert "non-finite or all-zero" in (tmp_path / "report.html").read_text()
    assert json.loads(result.model_dump_json(), parse_constant=pytest.fail)["passed"] is False


def test_a_predictor_that_ignores_its_input_cannot_pass(model, data, monkeypatch):
    def blind(self, rows, *_):
        tokens = sum(sum(row.scored) for row in rows)
        yield Prediction(np.tile(torch.arange(320.0).log_softmax(0).numpy(), (tokens, 1)), np.ones((tokens, 4)))

    monkeypatch.setattr(CheckpointPredictor, "predict", blind)
    result = gate(model("llama"), model("llama"), data, tokens=50, max_kl=1)
    assert (result.kl, result.red_arm.caught, result.passed) == (0, False, False)


def test_a_family_that_the_engine_lacks_gives_stock_greedy_answers(model, shrink, data):
    small = shrink(model("gemma2"), neurons=64, no_repair=True).out
    generation = gate(model("gemma2"), small, data, tokens=100, generate=3, max_tokens=40).generation
    stock = load_stock(small)
    tokenizer = AutoTokenizer.from_pretrained(small)
    for pair in generation.answers:
        assert pair.prompt.endswith("<|turn|>assistant\n")
        prompt = tokenizer(pair.prompt, return_tensors="pt").input_ids
        answer = stock.generate(prompt, max_new_tokens=generation.max_tokens)[0, prompt.shape[1] :]
        assert pair.candidate.text == tokenizer.decode(answer).removesuffix("<|end|>")
        assert pair.candidate.never_stops == (answer[-1] != tokenizer.eos_token_id)
    assert len(generation.answers) == 3
    assert generation.never_stops == sum(pair.candidate.never_stops for pair in generation.answers)


def test_a_model_that_does_not_fit_leaves_generation_out_and_refuses_a_task(model, data, monkeypatch, capsys):
    monkeypatch.setattr("trimtab.layerwise.predictor.free_bytes", lambda _: 1000)
    assert gate(model("gemma2"), model("gemma2"), data, tokens=100, generate=1).generation is None
    assert "not enough memory" in capsys.readouterr().err
    with pytest.raises(trimtab.InputError, match="not enough memory"):
        gate(model("gemma2"), model("gemma2"), data, task="exact")


def test_plain_text_is_continued_from_its_opening(exported, tmp_path):
    texts = write_lines(tmp_path / "t.jsonl", [{"text": chat["answer"] * 4} for chat in chats(4)])
    generation = gate(exported("llama"), exported("llama", "q4_0"), texts, generate=2, max_tokens=8).generation
    assert (len(generation.answers), generation.never_stops) == (2, 0)
    assert all(pair.prompt in texts.read_text() and pair.candidate.text for pair in generation.answers)


def test_a_row_cut_off_inside_its_prompt_leaves_the_interval_finite():
    rows = random_rows([3, 3, 3])
    scores = np.ones(2, SCORE)
    assert summarize(list(zip(rows, [scores, scores, scores[:0]], strict=True))).kl_interval == (1, 1)


def test_a_loop_is_a_repeating_end():
    assert loops([9, 8, *[1, 2, 3] * 8, 1])
    assert loops([*range(40)] * 3)
    assert not loops([*range(100), 7, 7, 7])
    assert not loops([])


def test_the_report_is_self_contained_and_users_text_stays_text(model, shrink, tmp_path):
    attack = "<script>alert(1)</script> {{ 7 * 7 }} naïve 日本語"
    records = [{"question": "q", "answer": f"{n} {attack}", "domain": "<img src=x>"} for n in range(6)]
    marks = iter([True] * 6 + [False] * 6)  # so that every problem is lost, and quoted
    result = shrink(
        model("granitemoe"),
        experts=4,
        layers=5,
        generate=1,
        examples=True,
        task=lambda *_: next(marks),
        max_tokens=8,
        holdout=write_lines(tmp_path / "h.jsonl", records),
    )
    tags = []
    text = []
    parser = HTMLParser()
    parser.handle_starttag = lambda *tag: tags.append(tag)
    parser.handle_data = text.append
    parser.feed(Path(result.report).read_text())
    assert not [
        tag for tag, attributes in tags if tag in ("script", "img") or {"src", "href"} & dict(attributes).keys()
    ]
    assert attack in "".join(text)
    charts = [dict(attributes)["aria-label"] for tag, attributes in tags if tag == "svg"]
    assert charts == ["Loss against bytes", "Expert map", "Influence by layer", "Error by layer"]
