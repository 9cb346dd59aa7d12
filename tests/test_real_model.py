"""Downloads SmolLM2-135M-Instruct, 270 MB."""

import json
from pathlib import Path

import pytest
from masking import mask
from tiny import kept_of, load_stock, stock_log_probs

import trimtab
from trimtab.data.files import read_data
from trimtab.data.splits import heldout_rows, split_records
from trimtab.layerwise.loading import open_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_real_model_loses_far_less_than_with_shortgpt(tmp_path):
    target = {"data": "sample:python", "tokens": 512, "layers": 26, "score": "block-influence"}
    ours = trimtab.shrink(trimtab.ShrinkOptions(model=MODEL, out=tmp_path / "ours", **target))

    records = split_records(read_data(["sample:python"])).test
    rows = heldout_rows(records, set(), open_model(MODEL, "cpu").row_maker, 512)
    stock, small = load_stock(MODEL), load_stock(ours.out)
    expected = stock_log_probs(stock, rows)

    def kl(model):
        return float((expected.exp() * (expected - stock_log_probs(model, rows))).sum(-1).mean())

    assert ours.kl == pytest.approx(kl(small), rel=0.1)  # some CPUs compute in bfloat16
    assert ours.kl < 0.75 * kl(mask(stock, kept_of(ours), small))  # ShortGPT skips the same layers, with no repair
    assert small.num_parameters() == 134_515_008 - 4 * 3_540_096
    assert len(json.loads(Path(ours.out, "trimtab.json").read_text())["source"]["revision"]) == 40
    assert "license: apache-2.0" in Path(ours.out, "README.md").read_text()
