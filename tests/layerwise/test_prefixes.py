"""A shared prefix is computed once and charged once, a prompt is read whole, and BOS follows one rule."""

import copy
import random
import shutil
from dataclasses import replace
from itertools import compress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import processors

import trimtab
from tests.support.ggufs import export
from tests.support.sweeps import NEAR_KIN, sweep
from tests.support.tiny import MODELS, TEMPLATE, change_json, chats, load_stock, sentence, stock_log_probs, write_lines
from trimtab.data.calibration import calibration_rows
from trimtab.data.files import read_data
from trimtab.data.fragments import with_fragments
from trimtab.data.prefixes import FEWEST_SHARED, lay_out
from trimtab.data.records import Record
from trimtab.data.rows import Row, RowMaker, count_tokens, total_length
from trimtab.data.shapes import parse_record
from trimtab.data.splits import split_records
from trimtab.engine.model import Engine
from trimtab.layerwise.batches import chunk_rows
from trimtab.layerwise.loading import open_model
from trimtab.layerwise.predictor import CheckpointPredictor
from trimtab.layerwise.token_weights import token_weights
from trimtab.pipeline.predictors import open_gguf_predictor


def branching_rows():
    """Two system prompts, a conversation that goes on, two answers to one prompt, a repeat, and a row that is alone."""
    rng = random.Random(0)

    def text(length):
        return tuple(rng.choices(range(2, 300), k=length))

    system = text(45)
    other = text(20)
    question = text(9)
    rows = [system + text(12), other + text(5), system + question + text(7), text(30), system + question + text(3)]
    rows += [rows[0] + text(80), other + text(30), rows[2], rows[2][:50]]
    return [Row(ids, tuple(place >= min(40, len(ids) - 4) for place in range(len(ids)))) for ids in rows]


ROWS = branching_rows()


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("trimtab.layerwise.packed_attention.BLOCK_QUERIES", {"cpu": 50})
    monkeypatch.setattr("trimtab.layerwise.packed_attention.MOST_KEPT_KEYS", 90)


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=6).map(tuple), max_size=8))
def test_tokens_get_one_number_just_where_all_before_them_is_the_same(sequences):
    numbered = {
        (ids[: at + 1], int(places[at]))
        for ids, places in zip(sequences, lay_out(sequences, 1), strict=True)
        for at in range(len(ids))
    }
    assert sorted(number for _, number in numbered) == list(range(len({prefix for prefix, _ in numbered})))


@pytest.mark.parametrize("name", sweep(MODELS, exhaustive=NEAR_KIN))
def test_every_family_predicts_as_it_does_with_nothing_shared(model, name, tmp_path):
    opened = open_model(str(model(name)), "cpu")
    [chunk] = opened.layerwise.over(ROWS).chunks
    assert chunk.size == count_tokens(ROWS) < 0.5 * total_length(ROWS)
    ours = np.concatenate(
        [block.log_probs for block in CheckpointPredictor(opened, None).predict(ROWS, "it", tmp_path)]
    )
    torch.testing.assert_close(
        torch.from_numpy(ours), stock_log_probs(load_stock(model(name)), ROWS), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "gemma4", "qwen3_5_moe_text", "lfm2", "llama4_text"])
def test_a_shared_prefix_gets_the_sum_of_its_rows_gradients_and_weights(model, name):
    layerwise = open_model(str(model(name)), "cpu").layerwise
    shared = layerwise.over(ROWS)
    apart = replace(shared, chunks=chunk_rows(ROWS, layerwise.device, layerwise.packs, shares_prefixes=False))
    places = torch.cat(shared.chunks[0].places)

    def summed(values):
        [values] = values
        return torch.zeros(shared.chunks[0].size, values.shape[1]).index_add_(0, places, values)

    gradient = apart.embed().map(torch.randn_like)
    expected = summed(apart.backward(layerwise.load(1), apart.embed(), gradient))
    [ours] = shared.backward(layerwise.load(1), shared.embed(), shared.chunked([summed(gradient)]))
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(*token_weights(shared, ROWS), summed(token_weights(apart, ROWS)))


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5_text", "lfm2"])
def test_the_engine_reads_a_prefix_once_and_predicts_the_same(exported, name, tmp_path, monkeypatch):
    predictor = open_gguf_predictor(exported(name))
    rows = [Row(ROWS[0].ids[:45] + (token,) * 20, (False,) * 60 + (True,) * 5) for token in range(20, 10, -1)] + ROWS
    alone = np.concatenate([block.log_probs for row in rows for block in predictor.predict([row], "it", tmp_path)])
    fed = []
    feed = Engine.feed
    monkeypatch.setattr(Engine, "feed", lambda self, ids, **more: fed.extend(ids) or feed(self, ids, **more))
    together = np.concatenate([block.log_probs for block in predictor.predict(rows, "it", tmp_path)])
    assert np.array_equal(together, alone)
    assert len(fed) < 0.7 * total_length(rows)


@pytest.fixture(scope="module")
def tokenizer(model):
    return open_model(str(model("llama")), "cpu").tokenizer


def prompted(tmp_path, words, count=300):
    system = sentence(random.Random(1), words)
    return split_records(
        read_data([str(write_lines(tmp_path / "d.jsonl", [chat | {"system": system} for chat in chats(count)]))])
    )


@pytest.mark.parametrize(("words", "tokens"), [(400, 4096), (2800, 16_384), (5000, 4096)])
def test_the_budget_buys_distinct_text_and_every_row_has_its_whole_prompt(tokenizer, tmp_path, capsys, words, tokens):
    maker = RowMaker(tokenizer, 8192, 320)
    calibration = calibration_rows(prompted(tmp_path, words, 900), maker, tokens)
    assert len({row.ids[:words] for row in calibration.rows}) == 1
    assert len(calibration.records) > (tokens - min(words, tokens / 2)) / 60
    assert calibration.tokens == pytest.approx(tokens, abs=FEWEST_SHARED) or words > tokens
    assert f"of {len(calibration.records)} records" in capsys.readouterr().err
    assert with_fragments(calibration, maker).tokens == pytest.approx(calibration.tokens, rel=0.02)


def test_each_of_a_few_system_prompts_leaves_the_budget_to_the_records(tokenizer, tmp_path):
    rng = random.Random(0)
    systems = [sentence(rng, 2500) for _ in range(3)]
    path = write_lines(tmp_path / "a.jsonl", [chat | {"system": rng.choice(systems)} for chat in chats(300)])
    calibration = calibration_rows(split_records(read_data([str(path)])), RowMaker(tokenizer, 8192, 320), 4096)
    assert len(calibration.records) > 30


def test_a_text_that_may_hold_a_question_stays_whole(tokenizer, capsys):
    text = sentence(random.Random(0), 900)
    [row] = RowMaker(tokenizer, 8192, 320, for_training=True).each_row([Record(text, "", "")])
    assert tokenizer.decode(row.ids) == f"{text}<|end|>"
    [row] = RowMaker(tokenizer, 64, 320).each_row([Record(f"<|turn|>user\n{text}", "", "")])
    assert len(row.ids) == 64
    assert "1 records lose their end" in capsys.readouterr().err


def test_data_is_called_short_only_if_it_misses_much_of_the_budget(tokenizer, tmp_path, capsys):
    splits = prompted(tmp_path, 5, 40)
    maker = RowMaker(tokenizer, 8192, 320)
    tokens = calibration_rows(splits, maker, 10**6).tokens
    assert "The data has fewer" in capsys.readouterr().err
    assert calibration_rows(splits, maker, tokens + 5).tokens <= tokens
    assert "The data has fewer" not in capsys.readouterr().err


def test_too_few_records_get_a_warning(tokenizer, tmp_path, capsys):
    calibration_rows(prompted(tmp_path, 5), RowMaker(tokenizer, 8192, 320), 256)
    assert "may not stand for the rest" in capsys.readouterr().err


def test_a_long_prompt_is_read_whole_or_left_out_and_counted(tokenizer, capsys):
    rng = random.Random(0)
    lengths = (2500, 9), (9, 2500), (9, 9)
    records = [
        Record(
            [{"role": "user", "content": sentence(rng, asked)}, {"role": "assistant", "content": sentence(rng, said)}],
            "d",
            "",
        )
        for asked, said in lengths
    ]
    whole = [tuple(tokenizer.encode_chat(record.content)[0]) for record in records]
    assert [row.ids for row in RowMaker(tokenizer, 8192, 320).take(records, 10**6)] == whole
    assert capsys.readouterr().err == ""
    assert [row.ids for row in RowMaker(tokenizer, 8192, 320).within(100).take(records, 10**6)] == [
        whole[1][:100],
        whole[2],
    ]
    assert "1 records lose their end, and 1 whose prompts fill them are left out" in capsys.readouterr().err
    rendered = Record(tokenizer.decode(whole[0]), "d", "")
    assert [row.ids for row in RowMaker(tokenizer, 8192, 320).take([rendered], 10**6)] == whole[:1]


def test_sequence_length_reaches_calibration_and_the_gate(model, shrink, capsys):
    result = shrink(model("llama"), neurons=64, no_repair=True, sequence_length=32, task="exact", max_tokens=2)
    assert result.tokens < 20 * result.records
    assert capsys.readouterr().err.count("Sequences hold 32 tokens") >= 2


def with_bos(folder, in_tokenizer, in_template):
    change_json(folder, {"bos_token": "<|turn|>"}, "tokenizer_config.json")
    (folder / "chat_template.jinja").write_text("{{ bos_token }}" * in_template + TEMPLATE.replace("<|turn|>", "#"))
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    if in_tokenizer:
        backend.post_processor = processors.TemplateProcessing("<|turn|> $A", special_tokens=[("<|turn|>", 1)])
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize(
    ("name", "in_tokenizer", "in_template"),
    [("llama", True, True), ("llama", True, False), ("gemma4_unified_text", False, True)],
)
def test_every_sequence_opens_with_one_bos_as_it_does_when_it_is_run(model, tmp_path, name, in_tokenizer, in_template):
    folder = with_bos(shutil.copytree(model(name), tmp_path / "model"), in_tokenizer, in_template)
    file = export(folder, tmp_path / "m.gguf")
    chat = Record([{"role": "user", "content": "a lamp"}, {"role": "assistant", "content": "a stone"}], "d", "")
    records = [chat, Record("the river", "d", ""), Record("<|turn|>the river", "d", "")]
    ran = trimtab.run(trimtab.RunOptions(model=file, prompt="a lamp", max_tokens=1)).prompt_tokens
    for maker in open_model(str(folder), "cpu").row_maker, open_gguf_predictor(file).row_maker:
        rows = maker.take(records, 1000)
        assert [(row.ids[0], row.ids.count(1)) for row in rows] == [(1, 1)] * 3
        assert rows[1].ids == rows[2].ids
        assert rows[0].scored.index(True) == len(maker.prompt_ids(chat, chat.prompt)) == ran


# As Qwen3's does, it shows a thought only in the last turn.
FORGETFUL = TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
)


def learnt_texts(tokenizer, turns, for_training=True):
    rows = RowMaker(tokenizer, 512, 320, for_training=for_training).each_row([parse_record(turns, "", "")])
    return [tokenizer.decode(list(compress(row.ids, row.scored))) for row in rows]


def exchanges(**first):
    return [
        {"role": "user", "content": "one?"},
        {"role": "assistant", "content": "river", "reasoning_content": "a", **first},
        {"role": "user", "content": "two?"},
        {"role": "assistant", "content": "stone", "reasoning_content": "b"},
    ]


def test_each_answer_is_learnt_once_as_the_template_shows_it_when_it_is_last(tokenizer):
    assert learnt_texts(tokenizer, exchanges()) == ["a\nriver<|end|>b\nstone<|end|>"]
    forgetful = copy.copy(tokenizer)
    forgetful.chat_template = FORGETFUL
    assert learnt_texts(forgetful, exchanges()) == ["<think>a</think>river<|end|>", "<think>b</think>stone<|end|>"]


@pytest.mark.parametrize("for_training", [True, False])
def test_an_answer_of_weight_0_is_context_only(tokenizer, for_training):
    assert learnt_texts(tokenizer, exchanges(weight=0), for_training) == ["b\nstone<|end|>"]
