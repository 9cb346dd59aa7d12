"""Downloads SmolLM2-135M-Instruct, 270 MB."""

import json
import random
from pathlib import Path

import pytest
import torch

import trimtab
from tests.support.masking import mask
from tests.support.tiny import kept_of, load_stock, stock_log_probs, write_lines
from trimtab.data.files import read_data
from trimtab.data.heldout_rows import heldout_rows
from trimtab.data.splits import split_records
from trimtab.layerwise.loading import open_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def sums(count, seed):
    """Work so narrow that a few hundred tokens of it are enough to repair on."""
    rng = random.Random(seed)
    return [
        {"question": f"What is {a} plus {b}?", "answer": f"To find it, add {a} and {b}. The answer is {a + b}."}
        for a, b in (rng.sample(range(10, 99), 2) for _ in range(count))
    ]


@pytest.mark.exhaustive
def test_real_model_loses_far_less_than_with_shortgpt(tmp_path, monkeypatch):
    # Some CPUs would compute in bfloat16, whose own noise is a fifth of this KL.
    monkeypatch.setattr("trimtab.layerwise.model.compute_dtype", lambda *_: torch.float32)
    data = write_lines(tmp_path / "data.jsonl", sums(40, 0))
    holdout = write_lines(tmp_path / "test.jsonl", sums(3, 1))
    # Repair starts at the first layer that goes, so protecting more layers halves its cost.
    target = {"tokens": 512, "layers": 26, "protect": 12, "score": "block-influence", "task": "none", "force": True}
    ours = trimtab.shrink(
        trimtab.ShrinkOptions(model=MODEL, data=data, holdout=holdout, out=tmp_path / "ours", **target)
    )

    rows = heldout_rows(split_records([], read_data([str(holdout)])).test, open_model(MODEL, "cpu").row_maker, 512)
    stock = load_stock(MODEL)
    small = load_stock(ours.out)
    expected = stock_log_probs(stock, rows)

    def kl(model):
        return float((expected.exp() * (expected - stock_log_probs(model, rows))).sum(-1).mean())

    assert ours.kl == pytest.approx(kl(small), rel=0.01)
    assert ours.kl < 0.75 * kl(mask(stock, kept_of(ours), small))  # ShortGPT skips the same layers, with no repair
    assert small.num_parameters() == 134_515_008 - 4 * 3_540_096
    assert len(json.loads(Path(ours.out, "trimtab.json").read_text())["source"]["revision"]) == 40
    assert "license: apache-2.0" in Path(ours.out, "README.md").read_text()


def test_real_model_is_shrunk_to_a_size_and_answers_in_llama_cpp(tmp_path, llama_cpp):
    data = write_lines(tmp_path / "data.jsonl", sums(60, 0))
    options = {"size": "100MB", "tokens": 768, "effort": "quick", "task": "none", "out": tmp_path / "small.gguf"}
    result = trimtab.shrink(trimtab.ShrinkOptions(model=MODEL, data=data, **options))
    assert result.verdict == "passed"
    assert 99_000_000 < Path(result.out).stat().st_size <= 100_000_000

    fresh = write_lines(tmp_path / "fresh.jsonl", sums(2, 1))
    row, _ = heldout_rows(split_records([], read_data([str(fresh)])).test, open_model(MODEL, "cpu").row_maker, 512)
    expected = stock_log_probs(load_stock(MODEL), [row])
    logits = torch.tensor(llama_cpp.logits(result.out, row.ids))[:-1][list(row.scored[1:])]
    assert float((expected.exp() * (expected - logits.log_softmax(-1))).sum(-1).mean()) < 0.03
