import json
import random
import shutil
from datetime import date
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.support.chat_templates import FAMILIES
from tests.support.ggufs import rewrite
from tests.support.tiny import TEMPLATE, chats, sentence, write_lines
from trimtab import InputError
from trimtab.data.calibration import calibration_rows
from trimtab.data.files import read_data
from trimtab.data.heldout_rows import heldout_rows
from trimtab.data.records import Record
from trimtab.data.rows import RowMaker, count_tokens
from trimtab.data.splits import split_records
from trimtab.formats.gguf.header import read_gguf
from trimtab.models.source import find_model
from trimtab.text import spans
from trimtab.text.gguf_tokenizer import GgufTokenizer
from trimtab.text.template import ChatTemplate
from trimtab.text.tokenizer import Tokenizer

CHAT = [{"role": "user", "content": "the river?"}, {"role": "assistant", "content": "a stone."}]


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer(find_model(str(model("llama"))))


def scored_text(tokenizer, messages):
    ids, scored = tokenizer.encode_chat(messages)
    return tokenizer.decode([token for token, flag in zip(ids, scored, strict=True) if flag])


def test_the_budget_is_met_exactly_and_shared_among_domains(tokenizer, tmp_path):
    (tmp_path / "prose.txt").write_text(sentence(random.Random(0), 8000))
    datasets = read_data([str(tmp_path / "prose.txt"), str(write_lines(tmp_path / "chats.jsonl", chats(200)))])
    calibration = calibration_rows(split_records(datasets), RowMaker(tokenizer, 64, 320), 4000)
    assert calibration.tokens == 4000
    assert max(len(row.ids) for row in calibration.rows) == 64
    assert count_tokens(row for row in calibration.rows if row.domain == "prose.txt") == pytest.approx(2000, abs=130)


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 60)), min_size=1, max_size=3))
def test_a_chat_that_is_taken_in_turns_scores_each_answer_token_once(tokenizer, turns):
    rng = random.Random(0)
    roles = [(role, words) for turn in turns for role, words in zip(("user", "assistant"), turn, strict=True)]
    messages = [{"role": role, "content": sentence(rng, words)} for role, words in roles]
    with mock.patch("trimtab.data.rows.TURN_TOKENS", 20):
        rows = RowMaker(tokenizer, 8192, 320).take([Record(messages, "d", "")], 10**6)
    scored = [token for row in rows for token, flag in zip(row.ids, row.scored, strict=True) if flag]
    assert tokenizer.decode(scored) == scored_text(tokenizer, messages)
    assert len(rows) == 1


def test_no_record_or_prompt_can_take_an_unbounded_share(tokenizer):
    rng = random.Random(0)
    maker = RowMaker(tokenizer, 256, 320)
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


def test_both_tokenizers_give_rows_a_fixed_date_and_prompts_the_day_asked_for(model, exported, tmp_path):
    template = "{{ strftime_now('%B %d, %Y') }}" + TEMPLATE
    file = rewrite(exported("llama"), tmp_path / "m.gguf", {"tokenizer.chat_template": template})
    checkpoint = with_template(model, tmp_path / "model", template)
    gguf = GgufTokenizer(read_gguf(file))
    for tokenizer in (checkpoint, gguf):
        assert tokenizer.decode(tokenizer.encode_chat(CHAT)[0]).startswith("January 01, 2026")
        assert tokenizer.decode(tokenizer.encode_prompt(CHAT[:1], day=date(2024, 2, 29))).startswith("February 29")
    ids, scored = gguf.encode_chat(CHAT * 2)
    assert ids == checkpoint.encode_chat(CHAT * 2)[0][:-1]  # without the line end after the answer
    assert ids[: scored.index(True)] == checkpoint.encode_prompt((CHAT * 2)[:-1])


TOOLS = [{"type": "function", "function": {"name": "lamp", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "lamp", "arguments": {"near": "river"}}}
CALLING = [
    CHAT[0],
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "old"},
    CHAT[1],
]


def test_chats_that_differ_only_in_their_tools_are_kept_and_move_no_record(tmp_path):
    def split(records):
        return split_records(read_data([str(write_lines(tmp_path / "a.jsonl", records))]))

    plain = chats(30)
    with_tools = [chat | {"tools": tools} for chat in plain[:9] for tools in (TOOLS, TOOLS * 2, TOOLS)]
    before = split(plain)
    after = split(with_tools + plain)
    assert len({record.key for part in after for record in part}) == sum(map(len, after)) == 30 + 9 * 2
    for then, now in zip(before, after, strict=True):
        assert {record.key for record in then} == {record.key for record in now if not record.tools}
        assert {record.key for record in then} == {record.content_key for record in now}
    assert Record("text", "", "", TOOLS).key == Record("text", "", "").key


def test_a_chat_with_tools_is_left_out_under_either_key(tokenizer):
    records = [Record([{"role": "user", "content": text}, CHAT[1]], "d", "", TOOLS) for text in "abcd"]
    seen = {records[0].key, Record(records[1].content, "d", "").key}
    rows = heldout_rows([record for record in records if not record.is_in(seen)], RowMaker(tokenizer, 256, 320), 1000)
    assert {row.record for row in rows} == {record.key for record in records[2:]}


def test_tool_calls_encode_as_in_transformers(model, tmp_path):
    folder = shutil.copytree(model("llama"), tmp_path / "model")
    calls = "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    template = "{{ tools | tojson }}" + TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + calls)
    (folder / "chat_template.jinja").write_text(template)
    stock = AutoTokenizer.from_pretrained(folder).apply_chat_template(CALLING, tools=TOOLS).input_ids
    assert Tokenizer(find_model(str(folder))).encode_chat(CALLING, TOOLS)[0] == stock


def with_template(model, folder, template):
    shutil.copytree(model("llama"), folder)
    (folder / "chat_template.jinja").write_text(template)
    return Tokenizer(find_model(str(folder)))


@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE,
        TEMPLATE.replace(
            "{{ m.content }}",
            "{% if m.content is none %}{% for c in m.tool_calls %}"
            "{{ c.function.name + c.function.arguments }}{% endfor %}{% else %}{{ m.content }}{% endif %}",
        ),
        TEMPLATE.replace("in messages", "in messages if m.role != 'tool'"),
        TEMPLATE.replace(
            "{{ m.role }}", "{{ m.role if m.role == loop.cycle('user', 'assistant') else raise_exception('no') }}"
        ),
    ],
    ids=["knows no calls", "takes them as OpenAI does", "omits results", "takes two speakers"],
)
def test_nothing_is_lost_under_a_template_that_has_no_place_for_it(model, tmp_path, template):
    tokenizer = with_template(model, tmp_path / "model", template)
    chat = [{"role": "system", "content": "quiet"}, *CALLING[:-1], CHAT[1] | {"reasoning_content": "seven"}]
    assert all(part in scored_text(tokenizer, chat) for part in ("lamp", '{"near": "river"}', "seven\na stone.<|end|>"))
    assert all(
        part in tokenizer.decode(tokenizer.encode_chat(chat, TOOLS)[0]) for part in (json.dumps(TOOLS), "quiet", "old")
    )


# Like Qwen's, it shows thoughts only after the last question and needs one. Like GPT-OSS's, it has inner tags.
CHANGING = (
    "{% set ns = namespace(last=-1) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set ns.last = loop.index %}{% endif %}{% endfor %}{{ raise_exception('no user') if ns.last < 0 }}"
    "{% for m in messages %}<|turn|>{{ m.role }}:{% if m.role == 'assistant' %}"
    "{{ '(think)' if loop.index > ns.last }}<|turn|>{% endif %}{{ m.content }}"
    "{{ m.tool_calls[0].function.name if m.tool_calls }}<|end|>{% endfor %}"
    "{{ '<|turn|>assistant:' if add_generation_prompt }}"
)


def test_answers_are_found_where_earlier_turns_change_as_the_chat_goes_on(model, tmp_path):
    scored = scored_text(with_template(model, tmp_path / "model", CHANGING), [CHAT[1], *CALLING, *CHAT])
    assert scored == "a stone.<|end|><|turn|>lamp<|end|><|turn|>a stone.<|end|>(think)<|turn|>a stone.<|end|>"


def test_only_a_token_that_is_used_must_have_an_embedding(tokenizer):
    assert RowMaker(tokenizer, 32, 258).take([Record("xyz", "d", "here")], 10)
    with pytest.raises(InputError, match="here: the model has no embedding"):
        RowMaker(tokenizer, 32, 258).take([Record("the river", "d", "here")], 10)


@pytest.mark.parametrize(
    "template", [TEMPLATE, FAMILIES["qwen3.5"].template, CHANGING], ids=["plain", "calls", "changing"]
)
def test_a_long_chat_is_encoded_alike_from_linearly_many_rendered_turns(model, tmp_path, template, monkeypatch):
    tokenizer = with_template(model, tmp_path / "model", template)
    rendered = []
    render = ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate,
        "render",
        lambda self, turns, *more, **rest: rendered.append(turns) or render(self, turns, *more, **rest),
    )

    def encoded(rounds):
        rendered.clear()
        chat = [*CALLING, *CHAT] * rounds + [*CALLING, *CALLING[1:] * rounds]
        return tokenizer.encode_chat(chat), tokenizer.locate(chat).ids, sum(map(len, rendered))

    *short, work = encoded(3)
    *_, more_work = encoded(9)
    assert more_work < 3.5 * work
    located = tokenizer.locate(CHAT * 9)
    assert [located.text[slice(*span)] for span in located.turns] == [turn["content"] for turn in CHAT * 9]
    monkeypatch.setattr(spans, "FEW_ANSWERS", 999)
    assert list(encoded(3)[:2]) == short


def test_a_template_that_is_cut_off_anywhere_is_named():
    template = "{% generation %}{# a #}" + TEMPLATE + "{% endgeneration %}"
    for source in ("{% break %}", "{{ " + "(" * 999, *(template[:stop] for stop in range(2, len(template), 3))):
        with pytest.raises(InputError, match="The tool_use chat template of m is broken or cut off"):
            ChatTemplate(source, {}, "tool_use", "m")


def test_a_template_that_is_cut_off_between_two_blocks_is_named(model, tmp_path):
    tokenizer = with_template(model, tmp_path / "model", "{% set first = messages[0] %}")
    for encode in (tokenizer.encode_prompt, tokenizer.encode_chat):
        with pytest.raises(InputError, match=r"The default chat template of .*model is broken or cut off"):
            encode(CHAT)


def test_a_token_that_ends_only_the_whole_chat_does_not_stretch_an_earlier_answer(model, tmp_path):
    """Phi-3's and gpt-oss's templates have one."""
    template = "{% for m in messages %}{{ m.content }}<|turn|>{% endfor %}{{ eos_token if not add_generation_prompt }}"
    scored = scored_text(with_template(model, tmp_path / "model", template), CHAT * 2)
    assert scored == "a stone.<|turn|>a stone.<|turn|><|end|>"
