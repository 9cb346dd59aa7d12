"""Downloads SmolLM2-135M-Instruct, 270 MB."""

import json
from pathlib import Path

import pytest
from tiny import load_stock, stock_kl

import trimtab
from trimtab.data.files import read_data
from trimtab.data.splits import heldout_rows, split_records
from trimtab.layerwise.loading import open_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_real_model_loses_far_less_than_with_shortgpt(tmp_path):
    shared = {"model": MODEL, "data": "sample:python", "tokens": 2048, "layers": 26, "score": "block-influence"}
    ours = trimtab.shrink(trimtab.ShrinkOptions(**shared, out=tmp_path / "ours"))
    shortgpt = trimtab.shrink(trimtab.ShrinkOptions(**shared, no_repair=True, out=tmp_path / "shortgpt"))

    rows = heldout_rows(
        split_records(read_data(["sample:python"])).test, set(), open_model(MODEL, "cpu").row_maker, 512
    )
    assert ours.kl == pytest.approx(stock_kl(MODEL, ours.out, rows), rel=0.1)  # some CPUs compute in bfloat16
    assert ours.kl < 0.75 * shortgpt.kl
    assert load_stock(ours.out).num_parameters() == 134_515_008 - 4 * 3_540_096
    assert len(json.loads(Path(ours.out, "trimtab.json").read_text())["source"]["revision"]) == 40
    assert "license: apache-2.0" in Path(ours.out, "README.md").read_text()
