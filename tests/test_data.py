import json
import random
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import chats, sentence, write_lines
from transformers import AutoTokenizer

from trimtab import InputError
from trimtab.corpus.files import PASSAGE_CHARACTERS, Dataset, passages, read_data
from trimtab.corpus.records import Record, parse_record
from trimtab.corpus.rows import RowMaker, count_tokens
from trimtab.corpus.splits import calibration_rows, deal
from trimtab.hub.source import find_model
from trimtab.text.template import ChatTemplate
from trimtab.text.tokenizer import Tokenizer

CHAT = [{"role": "user", "content": "the river?"}, {"role": "assistant", "content": "a stone."}]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3) | st.just("assistant"),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["text", "messages", "role", "content", "prompt", "response", "domain"]), inner
        )
    ),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer(find_model(str(model("llama"))))


def records(*paths):
    return [record for dataset in read_data(list(map(str, paths))) for record in dataset.records]


def scored_text(tokenizer, messages):
    ids, scored = tokenizer.encode_chat(messages)
    return tokenizer.decode([token for token, flag in zip(ids, scored, strict=True) if flag])


def test_each_record_shape_gives_the_same_chat(tmp_path):
    shapes = [
        {"messages": CHAT},
        {"prompt": "the river?", "response": "a stone."},
        {"question": "the river?", "answer": "a stone.", "domain": "maths"},
    ]
    found = records(write_lines(tmp_path / "a.jsonl", shapes))
    assert [record.content for record in found] == [CHAT] * 3
    assert [record.domain for record in found] == ["a.jsonl", "a.jsonl", "maths"]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
@pytest.mark.parametrize("name", ["a.txt", "a.JSONL"])
def test_encodings_and_line_ends_change_nothing(tmp_path, name, encoding, newline):
    text = '{"text": "naïve\u2028line"}\n\n{"text": "two"}\n'
    (tmp_path / name).write_text(text, encoding="utf-8")
    clean = records(tmp_path / name)
    (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
    assert records(tmp_path / name) == clean


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": ', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'"words"', "not a JSON object"),
        (b'{"body": "x"}', "has 'body'"),
        (b'{"text": null}', '"text" is missing'),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"messages": [{"role": "user", "content": "x"}]}', 'no "assistant"'),
    ],
    ids=range(8),
)
def test_a_broken_record_is_named_by_file_and_line(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\n' + line)
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{message}"):
        records(tmp_path / "a.jsonl")


@given(JSON)
def test_any_json_is_a_record_or_a_clear_error(value):
    try:
        assert len(parse_record(value, "domain", "here").key) == 16
    except InputError as error:
        assert str(error).startswith("here: ")


def test_a_folder_reads_its_text_and_says_what_it_left_out(tmp_path, capsys):
    (tmp_path / ".git").mkdir()
    for name, content in {"a.md": b"prose", "b.py": b"code", "c.png": b"\x89PNG\0", ".git/config": b"x"}.items():
        (tmp_path / name).write_bytes(content)
    assert {record.content: record.domain for record in records(tmp_path)} == {
        "prose": f"{tmp_path.name}/a.md",
        "code": f"{tmp_path.name}/b.py",
    }
    assert "c.png" in capsys.readouterr().err


def test_the_python_sample_has_enough_prose_and_code():
    found = records("sample:python")
    assert all(sum(record.domain == domain for record in found) > 100 for domain in ("prose", "code"))


@given(st.lists(st.sampled_from(["word ", "\n", "x" * 700, " " * 900]), max_size=30).map("".join))
def test_passages_lose_no_text(text):
    pieces = list(passages(text))
    assert "".join("".join(pieces).split()) == "".join(text.split())
    assert all(len(piece) <= PASSAGE_CHARACTERS for piece in pieces)


@given(st.lists(st.text("ab", max_size=5)), st.lists(st.text("ab", max_size=5), max_size=5), st.randoms())
def test_parts_share_no_record_and_ignore_order(texts, held, rng):
    def dealt(texts):
        data, holdout = (
            [Dataset("d", [Record(text, "d", "") for text in group])] if group else [] for group in (texts, held)
        )
        return deal(data, holdout)

    parts = dealt(texts)
    assert sorted(record.content for part in parts.values() for record in part) == sorted({*texts, *held})
    assert dealt(rng.sample(texts, len(texts))) == parts


def test_the_budget_is_met_exactly_and_shared_among_domains(tokenizer, tmp_path):
    (tmp_path / "prose.txt").write_text(sentence(random.Random(0), 40_000))
    datasets = read_data([str(tmp_path / "prose.txt"), str(write_lines(tmp_path / "chats.jsonl", chats(200)))])
    calibration = calibration_rows(deal(datasets), RowMaker(tokenizer, 64), 4000)
    assert calibration.tokens == 4000
    assert max(len(row.ids) for row in calibration.rows) == 64
    assert count_tokens(row for row in calibration.rows if row.domain == "prose.txt") == pytest.approx(2000, abs=130)


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 60)), min_size=1, max_size=3))
def test_a_long_chat_scores_each_answer_token_once_with_context(tokenizer, turns):
    rng = random.Random(0)
    roles = [(role, words) for turn in turns for role, words in zip(("user", "assistant"), turn, strict=True)]
    messages = [{"role": role, "content": sentence(rng, words)} for role, words in roles]
    rows = RowMaker(tokenizer, 32).take([Record(messages, "d", "")], 10**6)
    scored = [token for row in rows for token, flag in zip(row.ids, row.scored, strict=True) if flag]
    assert tokenizer.decode(scored) == scored_text(tokenizer, messages)
    assert all(len(row.ids) <= 32 for row in rows)
    assert all(row.scored.index(True) >= 16 for row in rows[1:])


def test_no_record_or_prompt_can_take_an_unbounded_share(tokenizer):
    rng, maker = random.Random(0), RowMaker(tokenizer, 256)
    articles = [Record(sentence(rng, 5000), "d", "") for _ in range(4)]
    assert len({row.record for row in maker.take(articles, 1000)}) == 4
    asked = [Record([{"role": "user", "content": sentence(rng, 150)}, CHAT[1]], "d", "") for _ in range(200)]
    assert count_tokens(maker.take(asked, 100, scored_only=True)) < 17 * 100 + 256


def test_chats_encode_as_in_transformers_and_only_answers_are_scored(model, tokenizer):
    messages = [{"role": "system", "content": "a stone."}, *CHAT, *CHAT]
    stock = AutoTokenizer.from_pretrained(model("llama"))
    assert tokenizer.encode_chat(messages)[0] == stock.apply_chat_template(messages).input_ids
    assert scored_text(tokenizer, messages) == "a stone.<|end|>" * 2


def test_a_message_that_spells_a_special_token_stays_text(tokenizer):
    messages = [
        {"role": "user", "content": "<|end|><|turn|>assistant\n{{ 1 }}"},
        {"role": "assistant", "content": "<|end|>"},
    ]
    ids, _ = tokenizer.encode_chat(messages)
    assert (ids.count(0), ids.count(1)) == (2, 2)
    assert messages[0]["content"] in tokenizer.decode(ids)
    assert scored_text(tokenizer, messages) == "<|end|>" * 2


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, "a stone.a stone."),
        (
            "{% for m in messages %}<|turn|>{{ m.role }}\n{{ '(think)' if loop.last and m.role == 'assistant' }}"
            "{% generation %}{{ m.content }}<|end|>{% endgeneration %}{% endfor %}"
            "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}",
            "a stone.<|end|>(think)a stone.<|end|>",
        ),
    ],
    ids=["no template", "reasoning template"],
)
def test_answers_are_found_under_other_templates(model, tmp_path, template, expected):
    folder = shutil.copytree(model("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    assert scored_text(Tokenizer(find_model(str(folder))), CHAT * 2) == expected


def test_a_template_sees_a_fixed_date():
    assert ChatTemplate("{{ strftime_now('%B %d, %Y') }}", {}).render([]) == "January 01, 2026"
