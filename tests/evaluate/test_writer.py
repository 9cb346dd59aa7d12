"""The original writes more calibration text."""

import re
from dataclasses import replace

import pytest
import torch

from tests.support.tiny import chats, random_rows, two_layers, write_lines
from trimtab import ExportOptions, export
from trimtab.data.records import Record
from trimtab.data.rows import count_tokens, total_length
from trimtab.evaluate.cache import cached_answers
from trimtab.evaluate.predictor import Prompt
from trimtab.evaluate.writer import Writer
from trimtab.layerwise.loading import open_model
from trimtab.layerwise.predictor import TransformersGenerator
from trimtab.layerwise.token_weights import token_weights
from trimtab.pipeline import written_text
from trimtab.pipeline.predictors import checkpoint_predictor

QUESTION = "how many boats are left in the harbour when two of them sail"
ANSWER = "three boats are left in the harbour after that"
CHAT = Record([{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}], "chats", "line 1")
TEXT = Record(f"{QUESTION} {ANSWER}", "texts", "line 1")


class Saying:
    """Says the same to every prompt, and stops."""

    identity = "saying"
    context = 4096

    def __init__(self, ids):
        self.ids = ids
        self.asked = []

    def generate(self, prompts):
        self.asked += prompts
        return ((prompt, self.ids[: prompt.max_tokens], len(self.ids) < prompt.max_tokens) for prompt in prompts)


@pytest.fixture(scope="module")
def opened(model):
    return open_model(str(model("llama")), "cpu")


@pytest.fixture
def maker(opened):
    return replace(opened.row_maker, context=512)


def written(generator, maker, record, tokens):
    """As from so many records that each has one turn."""
    return Writer(generator, maker).write_like([record], 1000 * maker.take([record], 512), tokens)


def test_a_chat_gets_new_questions_that_its_template_closes_and_new_ends_of_answers(maker):
    tokenizer = maker.tokenizer
    said = tokenizer.encode_answer(" zebra")
    whole_prompts = {
        maker.prompt_ids(CHAT, [{"role": "user", "content": f"{QUESTION[:cut]} zebra"}])
        for cut in range(len(QUESTION) + 1)
    }
    [own] = maker.take([CHAT], 512)
    heads = set()
    for row in written(Saying(said), maker, CHAT, 400):
        first = row.scored.index(True)
        assert list(row.ids[first:]) == [*said, min(tokenizer.stop_ids)]
        assert all(row.scored[first:])
        assert row.record == CHAT.key
        heads.add(row.ids[:first])
    in_answer = {own.ids[:place] for place, is_scored in enumerate(own.scored) if is_scored}
    assert heads <= whole_prompts | in_answer
    assert len(heads & whole_prompts) > 2
    assert len(heads & in_answer) > 2


def test_a_question_ends_at_a_control_token(maker):
    tokenizer = maker.tokenizer
    control = next(
        token
        for token in maker.prompt_ids(CHAT, CHAT.prompt)
        if tokenizer.has_control_tokens(tokenizer.decode([token]))
    )
    said = [control, *tokenizer.encode_answer("zebra")]
    for row in written(Saying(said), maker, CHAT, 200):
        assert "zebra" not in tokenizer.decode(row.ids[: row.scored.index(True)])


def test_a_question_gets_no_more_lines_than_the_records_own(maker):
    said = maker.tokenizer.encode_answer(" zebra\nlamp")
    rows = written(Saying(said), maker, CHAT, 300)
    prompts = [maker.tokenizer.decode(row.ids[: row.scored.index(True)]) for row in rows]
    assert any("zebra" in prompt for prompt in prompts)
    assert not any("lamp" in prompt for prompt in prompts)


def test_once_each_chat_had_a_turn_new_questions_are_answered_after_an_example_that_no_row_keeps(maker):
    other = Record([{"role": "user", "content": "a lamp"}, {"role": "assistant", "content": "seven stones"}], "", "")
    generator = Saying(maker.tokenizer.encode_answer(" zebra"))
    rows = Writer(generator, maker).write_like([CHAT, other], maker.take([CHAT, other], 512), 500)
    asked = [maker.tokenizer.decode(prompt.ids) for prompt in generator.asked]
    assert any(re.search(f"a lamp.*seven stones.*{QUESTION[:3]}.*zebra", text, re.DOTALL) for text in asked)
    assert any(re.search(f"{QUESTION}.*{ANSWER}.*zebra", text, re.DOTALL) for text in asked)
    own = [maker.tokenizer.decode(row.ids) for row in rows if row.record == CHAT.key]
    assert own
    assert not any("stones" in text for text in own)


@pytest.mark.parametrize(("written_rows", "share"), [(1, 3 / 4), (3, 1 / 2), (12, 1 / 2)])
def test_written_text_never_outweighs_the_records(written_rows, share, opened):
    rows = random_rows([20] * (3 + written_rows))

    def weight_of(some):
        return token_weights(opened.layerwise.over(some), some).total(torch.sum).item()

    balanced = written_text._balanced(rows[:3], rows[3:])
    assert weight_of(balanced) == pytest.approx(weight_of(rows), rel=0.02)
    assert weight_of(balanced[:3]) == pytest.approx(share * weight_of(rows), rel=0.02)


def test_a_model_that_adds_nothing_new_is_not_asked_for_ever(maker):
    generator = Saying([])
    written(generator, maker, TEXT, 300)
    assert 0 < len(generator.asked) < 600


def test_rows_fit_the_context_and_a_larger_budget_reuses_a_smaller_ones(maker):
    generator = Saying(list(range(10, 200)))
    short = replace(maker, context=100)
    few = written(generator, short, TEXT, 300)
    many = written(generator, short, TEXT, 2000)
    assert many[: len(few)] == few
    assert len(set(generator.asked)) == len(generator.asked)
    assert {len(row.ids) for row in many} == {100}


def test_a_chat_also_gets_whole_new_answers_to_its_own_prompt(maker):
    asked = Saying(list(range(10, 20)))
    written(asked, maker, CHAT, 400)
    whole = sum(prompt.ids == maker.prompt_ids(CHAT, CHAT.prompt) for prompt in asked.asked)
    assert whole > len(asked.asked) / 8


def test_text_to_train_on_is_charged_whole_and_is_not_that_of_the_calibration(maker):
    calibrating, training = (Saying(list(range(10, 60))) for _ in range(2))
    Writer(calibrating, maker).write_general(400)
    writer = Writer(training, replace(maker, for_training=True), first_draft=written_text.FIRST_DISTILLED_DRAFT)
    rows = writer.write_like([CHAT], maker.take([CHAT], 512), 1000)
    assert total_length(rows[:-1]) < 1000
    writer.write_general(400)
    assert set(calibrating.asked).isdisjoint(training.asked)


def test_general_text_has_nothing_of_a_record(maker):
    rows = Writer(Saying(list(range(10, 60))), maker).write_general(400)
    assert 400 <= count_tokens(rows) < 460
    assert len({row.ids[: row.scored.index(True)] for row in rows}) == len(rows)


@pytest.mark.parametrize("where", ["engine", "transformers"])
def test_a_seed_samples_and_is_cached_apart_from_the_greedy_answer(where, opened):
    generator = checkpoint_predictor(opened).generator if where == "engine" else TransformersGenerator(opened)
    prompts = [Prompt((5, 6, 7), 12, seed) for seed in (None, 1, 2)]
    answers = [tuple(found.ids) for found in cached_answers(generator, prompts, "it")]
    assert len(set(answers)) == 3
    assert {prompt: tuple(ids) for prompt, ids, _ in generator.generate(prompts)} == dict(
        zip(prompts, answers, strict=True)
    )


def test_export_fills_its_budget_from_records_that_the_gate_does_not_read(tmp_path, monkeypatch):
    calls = []
    write_like = Writer.write_like
    monkeypatch.setattr(written_text.Writer, "write_like", lambda *given: calls.append(given) or write_like(*given))
    source = two_layers("llama", tmp_path / "model")
    data = write_lines(tmp_path / "few.jsonl", chats(12))
    holdout = write_lines(tmp_path / "holdout.jsonl", chats(10, seed=1))
    options = {"data": [str(data)], "holdout": [str(holdout)], "task": "none", "force": True}
    result = export(ExportOptions(model=source, bits=6, tokens=4000, out=tmp_path / "o.gguf", **options))
    assert result.calibration_tokens < 3000
    assert result.calibration_tokens + result.written_tokens == pytest.approx(4000, rel=0.15)
    assert "that the original wrote" in (tmp_path / "o-card.md").read_text()
    [(_, records, _, _)] = calls
    assert all("few.jsonl" in record.origin for record in records)
