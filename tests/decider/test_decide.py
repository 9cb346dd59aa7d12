import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import trimtab
from tests.support.deciders import (
    THINGS,
    every_kind,
    random_head,
    requests,
    stock_answer,
    stock_probabilities,
    stock_row,
)
from tests.support.ggufs import export
from tests.support.servers import serving
from tests.support.sweeps import NEAR_KIN, sweep
from tests.support.tiny import UNLIKE, change_json, load_stock, read_json, save_model, write_lines
from trimtab.decider.calibration import best_temperature, quality
from trimtab.decider.head import choose_delimiters, softmax
from trimtab.decider.layout import KEV_PAD, KEV_TOKENS, Layout
from trimtab.decider.litert.weights import embedding, values_of
from trimtab.decider.schema import DecisionRequest, as_text
from trimtab.engine.model import Engine
from trimtab.errors import InputError
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.models.source import find_model
from trimtab.text.tokenizer import Tokenizer


@pytest.fixture(autouse=True)
def no_full_collection(monkeypatch):
    """Collecting garbage before the reload takes longer than training a tiny model does."""
    monkeypatch.setattr("trimtab.decider.training.gc", Mock())


def ask(decider, request):
    return trimtab.open_decider(trimtab.DeciderOptions(decider=decider))(request)


def train(model, data, out, **options):
    return trimtab.decide_train(trimtab.DecideTrainOptions(model=model, data=data, out=out, **options))


def test_json_becomes_kevs_lines():
    value = {"a": 1.5, "b": [True, {"c": None, "d": "x"}], "e": {"f": "y"}}
    assert as_text(value) == "a: 1.5\nb:\n  - True\n  - c: \n    d: x\ne:\n  f: y"


def test_answers_follow_kevs_formulas():
    noul, choice, score = DecisionRequest.model_validate(every_kind()).questions.values()
    assert (noul.options, choice.options) == (["no", "yes: a lamp"], ["river: old", "stone"])
    assert noul.answer(np.array([0.25, 0.75])) == {"type": "noul", "noul": 0.75}
    assert choice.answer(np.array([0.2, 0.8])) == {
        **{"type": "choice", "choice": "stone", "confidence": 0.6, "probabilities": {"river": 0.2, "stone": 0.8}}
    }
    answer = score.answer(np.array([0.1, 0.2, 0.7]))
    assert (answer["score"], answer["confidence"], answer["legend"]["2"]) == (1.6, 0.4, "seven")


def test_labels_are_read_as_tools_write_them():
    questions = {
        "a": {"type": "score", "criteria": ["low", "high"], "label": 1.0},
        "b": {"type": "choice", "criteria": {"False": None, "True": None}, "label": True},
        "c": {"type": "noul", "label": True},
    }
    assert [one.label_index for one in DecisionRequest(state="", questions=questions).questions.values()] == [1, 1, 1]


def test_the_temperature_that_drew_the_labels_is_found():
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(500, 3))
    labels = [rng.choice(3, p=softmax(one / 2)) for one in logits]
    assert best_temperature(list(logits), labels) == pytest.approx(2, rel=0.1)
    figures = quality([np.array([0.95, 0.05])] * 4, [0, 0, 0, 1])
    assert (figures.accuracy, figures.calibration_error) == pytest.approx((0.75, 0.2))


@pytest.fixture(scope="module", params=[True, False])
def layout(request, model, decider):
    """The plain tokenizer has too few spare tokens, so ordinary ones are delimiters."""
    tokenizer = Tokenizer(find_model(str(decider() if request.param else model("llama"))))
    settings = choose_delimiters(tokenizer, 320)
    return Layout(tokenizer.encode_piece, settings.delimiter_token_ids, settings.delimiter_tokens)


@given(st.data())
def test_users_text_never_becomes_a_delimiter(layout, data):
    pieces = st.sampled_from([*layout.spellings.values, *KEV_TOKENS.values, "<|", "|>"]) | st.text(max_size=3)
    text = data.draw(st.lists(pieces).map("".join))
    question = {"type": "choice", "instructions": text, "criteria": {text: text}}
    [row] = layout.rows(DecisionRequest(state=text, questions={"q": question}))
    assert [token for token in row.ids if token in layout.ids.values] == layout.ids.values


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text", "granitemoe"])
def test_a_shared_state_gives_what_stock_transformers_does(decider, name):
    response = ask(decider(name), request := every_kind())
    expected = stock_answer(decider(name), as_text(request["state"]), "counts", ["under", "near", "seven"])
    assert list(response["answers"]["c"]["probabilities"].values()) == pytest.approx(expected, abs=2e-4)
    assert list(response) == ["model", "answers", "usage", "latency_ms"]


def test_a_shrunk_model_learns_and_is_saved_merged(model, shrink, tmp_path):
    small = shrink(model("llama"), layers=3, protect=1, no_repair=True, tokens=256).out
    data, test = (
        write_lines(tmp_path / f"{seed}.jsonl", requests(count, seed)) for seed, count in enumerate((150, 30))
    )
    out = tmp_path / "decider"
    result = train(small, data, out, epochs=6, learning_rate=4e-3)
    figures = trimtab.decide_eval(trimtab.DecideEvalOptions(decider=out, data=test, out=tmp_path / "each.jsonl"))
    assert figures.accuracy > 0.9
    assert set(figures.types) == {"choice", "noul"}
    assert read_json(out, "head.json")["temperature"] == result.temperature
    bundle = trimtab.export(trimtab.ExportOptions(model=out, to="litert", lengths=64, out=tmp_path / "bundle")).out
    table = load_stock(out).model.embed_tokens.weight
    assert torch.equal(values_of(embedding(table.bfloat16().float())), table)
    assert trimtab.gate(trimtab.GateOptions(original=out, candidate=bundle, data=test, tokens=500)).passed
    first = json.loads((tmp_path / "each.jsonl").read_text().splitlines()[0])
    expected = stock_answer(out, requests(1, 1)[0]["state"], "finds", THINGS)
    assert list(first["probabilities"].values()) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", sweep(UNLIKE, exhaustive=NEAR_KIN))
def test_every_family_trains(model, tmp_path, name):
    result = train(model(name), write_lines(tmp_path / "few.jsonl", requests(4)), tmp_path / "out", epochs=1, rank=2)
    before, after = (load_stock(folder).get_decoder().state_dict() for folder in (model(name), result.out))
    assert sum(not torch.equal(before[key], after[key]) for key in before) > 6


def test_memory_is_checked_before_training_and_never_after(tmp_path, monkeypatch):
    half = save_model("llama", tmp_path / "half", torch.bfloat16, {"num_hidden_layers": 1})
    data = write_lines(tmp_path / "few.jsonl", requests(4))
    parameters = Checkpoint(find_model(str(half))).parameters
    steps = []
    step = torch.optim.AdamW.step
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: steps.append(step(self)))
    monkeypatch.setattr("trimtab.layerwise.model.compute_dtype", lambda *_: torch.bfloat16)
    monkeypatch.setattr(
        "trimtab.decider.backbone.free_bytes", lambda _: 3 * parameters
    )  # enough for bfloat16, and not for float32
    with pytest.raises(InputError, match="when loaded whole"):
        train(half, data, tmp_path / "out", epochs=1)
    assert not steps
    monkeypatch.setattr("trimtab.decider.backbone.free_bytes", lambda _: 0 if steps else 4 * parameters)
    assert read_json(train(half, data, tmp_path / "out", epochs=1).out, "head.json")["temperature"] > 0
    assert steps


@pytest.fixture
def kev(model, tmp_path):
    """Kev's layout as peft and torch write it, and the model that peft runs."""
    folder = tmp_path / "kev"
    base = model("qwen3_5")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "in_proj_qkv", "down_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(load_stock(base).model, config).eval()
    adapted.save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([*KEV_TOKENS.values, KEV_PAD], special_tokens=True)
    tokenizer.save_pretrained(folder)
    saved = {"head": random_head(), "base": str(base), "base_revision": None, "lora": 2, "temperature": 2.35}
    torch.save(saved | {"head_dim": 16, "option_isolation": False, "special_embeddings": False}, folder / "head.pt")
    return folder, adapted, tokenizer.convert_tokens_to_ids(KEV_TOKENS.values)


def test_kevs_own_layout_loads_and_exports(kev, tmp_path):
    folder, adapted, delimiters = kev
    row = stock_row(folder, delimiters, "the old lamp", "", THINGS)
    expected = stock_probabilities(adapted, random_head(), 2.35, row)
    request = {"state": "the old lamp", "questions": {"q": {"type": "choice", "criteria": dict.fromkeys(THINGS)}}}
    assert list(ask(folder, request)["answers"]["q"]["probabilities"].values()) == pytest.approx(expected, abs=2e-4)
    bundle = trimtab.export(trimtab.ExportOptions(model=folder, to="litert", lengths=32, out=tmp_path / "bundle")).out
    table = adapted.get_input_embeddings().weight
    table.data = values_of(embedding(table.data))  # a bundle's is int8
    expected = stock_probabilities(adapted, random_head(), 2.35, row)
    assert list(ask(bundle, request)["answers"]["q"]["probabilities"].values()) == pytest.approx(expected, abs=0.005)


def test_a_head_that_would_run_code_is_refused(kev):
    torch.save({"head": Path("x")}, kev[0] / "head.pt")
    with pytest.raises(InputError, match="more than tensors"):
        ask(kev[0], every_kind())


@pytest.fixture(scope="module")
def gguf(decider, tmp_path_factory):
    return export(decider(), tmp_path_factory.mktemp("gguf") / "decider.gguf")


def test_a_gguf_carries_its_head_and_llama_cpp_still_loads_it(decider, gguf, asked, llama_cpp, tmp_path):
    assert np.isfinite(llama_cpp.logits(gguf, [5, 6])).all()
    assert trimtab.gate(trimtab.GateOptions(original=decider(), candidate=gguf, data=asked)).passed
    coarse = export(decider(), tmp_path / "q4.gguf", "q4_0", data=asked)
    assert trimtab.gate(trimtab.GateOptions(original=decider(), candidate=coarse, data=asked)).passed is False


def test_the_server_reads_the_state_once_and_refuses_with_422(decider, gguf, monkeypatch):
    fed = []
    feed = Engine.feed
    monkeypatch.setattr(Engine, "feed", lambda self, tokens: fed.extend(tokens) or feed(self, tokens))
    nested = json.loads("[" * 40 + "]" * 40)
    with serving(gguf) as server:
        response = server.json("/v1/systemone", every_kind())
        assert len(fed) == response["usage"]["input_tokens"]
        assert server.client.models.list().data[0].id == "decider.gguf"
        for change in ({"questions": {}}, {"state": "old " * 300}, {"state": nested}, {"questions": {"q": {}}}):
            assert server.call("/v1/systemone", every_kind() | change)[0] == 422
        assert server.call("/v1/systemone", b"{")[0] == 422
        for stranger in ({"origin": "https://example.com"}, {"host": "example.com"}):
            assert server.headers("POST", "/v1/systemone", every_kind(), **stranger)[0] == 403
    with serving(decider()) as server:
        expected = server.json("/v1/systemone", every_kind())
    assert response["answers"]["c"]["score"] == pytest.approx(expected["answers"]["c"]["score"], abs=0.01)
    with serving(gguf, api_key="k") as server:
        assert server.call("/v1/systemone", every_kind())[0] == 401
    with pytest.raises(InputError, match="leave --toploc-verification out"), serving(gguf, toploc_verification=True):
        pass


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"state": "a"}], "line 1: not a request"),
        ([every_kind()], 'has no "label"'),
        ([{"state": "a", "questions": {"q": {"type": "noul", "label": "maybe"}}}], "not one of false, true"),
        ([one | {"id": 7} for one in requests(2)], "line 2: the id '7' came before"),
        ([{"state": "a", "questions": {"q": {"type": "noul", "criteria": {"yes": "b"}}}}], "'false' or 'true'"),
        (requests(1), "Too few requests"),
        (requests(4, words=(300, 300)), "this decider takes 256"),
    ],
)
def test_bad_requests_are_refused_before_training(model, tmp_path, records, message):
    with pytest.raises(InputError, match=message):
        train(model("llama"), write_lines(tmp_path / "bad.jsonl", records), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "newer trimtab"),
        ({"temperature": 0}, "damaged"),
        ({"delimiter_token_ids": {}}, "damaged"),
    ],
)
def test_a_damaged_or_missing_head_is_refused(model, decider, tmp_path, change, message):
    copy = shutil.copytree(decider(), tmp_path / "copy")
    change_json(copy, change, "head.json")
    with pytest.raises(InputError, match=message):
        ask(copy, every_kind())
    with pytest.raises(InputError, match="not a model with a pointer head"):
        ask(model("llama"), every_kind())
