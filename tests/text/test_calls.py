"""Thoughts and tool calls, read back from what each family's template writes."""

import functools
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.calls import ANY_FORMAT, FUNCTIONS, ON
from tests.support.chat_templates import CHANNEL, FAMILIES, NEXT, Family
from trimtab.engine.request import GenerationRequest, finish_of, settled_of
from trimtab.formats.gguf.header import read_gguf
from trimtab.proofs.legacy import split_calls
from trimtab.text.call_formats import CALL_FORMATS
from trimtab.text.calls import MOST_OPENINGS, Call
from trimtab.text.chat_format import ChatFormat, call_formats
from trimtab.text.reasoning import THOUGHT_FORMATS
from trimtab.text.schemas import parameter_types
from trimtab.text.template import ChatTemplate

TOOLS = [{"type": "function", "function": {"name": name, "parameters": one}} for name, one in FUNCTIONS.items()]
QUESTION = {"role": "user", "content": "Light?"}

TEXTS = st.lists(st.sampled_from([*"a\n\"'\\n ,:{}[]()<>é😀7", "true", "None"]), max_size=6).map("".join)
NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
KEYS = st.sampled_from(["k", "two words", "7", "None"])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=3,
)
KINDS = {"on": st.booleans(), "room": st.sampled_from([None, "101"]), "note": TEXTS, "level": st.none() | NUMBERS}
KINDS |= {"more": st.dictionaries(KEYS, VALUES, max_size=2), "list": st.lists(VALUES, max_size=2)}
CALLS = st.tuples(st.just("lamp"), st.fixed_dictionaries({}, optional=KINDS)) | st.just(("get-time", {}))
FULL = {
    "on": False,
    "room": None,
    "note": '\n it\'s "7"\nC:\\new\n',
    "level": -1.5e-7,
    "more": {"k": [None, {"7": ""}]},
}


@pytest.fixture(scope="module")
def tokenizer_of(exported):
    file = read_gguf(exported("llama"))
    return functools.cache(lambda name: FAMILIES[name].tokenizer(file))


def read_back(tokenizer, turn):
    """Render a turn, and feed its tokens to the parser one by one. What a stream shows early must stand."""
    prompt = tokenizer.encode_prompt([QUESTION], TOOLS)
    whole = tokenizer.decode(tokenizer.encode_prompt([QUESTION, turn, QUESTION], TOOLS))
    written = whole.removeprefix(tokenizer.decode(prompt)).partition(tokenizer.tokens[0] + "<|turn|>")[0]
    format = ChatFormat.of(tokenizer, prompt, TOOLS, FUNCTIONS)
    request = GenerationRequest(prompt_ids=prompt, functions={name: [] for name in FUNCTIONS}, chat_format=format)
    output = request.detokenizer(tokenizer, 9999)
    shown = []
    for token in tokenizer.encode_piece(written):
        output.add(token)
        shown.append(settled_of(request, output))
    output.add(min(tokenizer.stop_ids))
    finish = finish_of(request, output)
    assert all(finish.reasoning.startswith(reasoning) and finish.text.startswith(text) for reasoning, text in shown)
    return finish, shown[-1]


@settings(max_examples=6)
@given(st.lists(CALLS, min_size=1, max_size=2), st.sampled_from(["", "On it."]))
@example([("lamp", FULL), ("get-time", {})], "On it.")
def test_each_familys_calls_come_back_as_they_were_rendered(tokenizer_of, calls, text):
    for name in FAMILIES:
        tokenizer = tokenizer_of(name)
        functions = [{"name": name, "arguments": values} for name, values in calls]
        turn = {"role": "assistant", "content": text, "tool_calls": [{"function": one} for one in functions]}
        turn |= {"reasoning_content": "So."} if tokenizer.thought_format() else {}
        finish, _ = read_back(tokenizer, turn)
        assert finish.calls == [Call(name, json.dumps(values, ensure_ascii=False)) for name, values in calls], name
        assert (finish.reasoning + finish.text).replace("\n", "") == turn.get("reasoning_content", "") + text, name


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"llama3", "phi4", "mistral"}))
def test_a_thought_goes_into_the_template_and_comes_back_as_it_streams(tokenizer_of, name):
    turn = {"role": "assistant", "content": "Four.", "reasoning_content": f"Easy.\n{ON} No."}
    finish, shown = read_back(tokenizer_of(name), turn)
    assert (finish.reasoning, finish.text) == shown == (turn["reasoning_content"], "Four.")
    assert (finish.calls, finish.reason) == ([], "stop")


def test_the_template_chooses_the_formats():
    def chosen(family):
        return call_formats(ChatTemplate(family.template, {}))

    assert chosen(FAMILIES["lfm2"]) == ["python", "json", "xml"]
    assert chosen(FAMILIES["lfm2.5"]) == ["python_raw", "json", "xml"]
    assert chosen(Family("{{ calls[0].name }}!")) == ["json", "xml"]
    assert chosen(Family("")) == list(CALL_FORMATS)


@pytest.mark.parametrize(
    ("text", "before", "arguments"),
    [
        (
            "<tool_call><function=lamp><parameter=on>True</parameter><parameter=room>101</parameter></function></tool_call>",
            "",
            {"on": True, "room": "101"},
        ),
        ('So.[TOOL_CALLS]lamp[CALL_ID]a1[ARGS]{"on": true}', "So.", {"on": True}),
        ('<function=lamp>{"on": true}</function>', "", {"on": True}),
        ('{"name": "lamp", "args": {"on": true}}', "", {"on": True}),
        (
            '{"type": "function", "name": "lamp", "parameters": {"on": "true", "room": 7}}',
            "",
            {"on": True, "room": "7"},
        ),
        ('{"function": {"name": "lamp", "arguments": "{\\"on\\": true}"}}', "", {"on": True}),
        (f"```json\n{ON}\n```", "", {"on": True}),
        (f"[1] The lamp.<tool_call>{ON}</tool_call> Done.", "[1] The lamp.\nDone.", {"on": True}),
        ('{"name": "Ann"} asks.' + ON, '{"name": "Ann"} asks.', {"on": True}),
        ("[lamp(note='\\x41\\d', list=[True, 'a'],)]", "", {"note": "A\\d", "list": [True, "a"]}),
        ('<|channel|>commentary to=functions.lamp <|constrain|>json<|message|>{"on": true}', "", {"on": True}),
    ],
)
def test_what_models_write_besides_is_read(text, before, arguments):
    assert ANY_FORMAT.parse(text, FUNCTIONS, "ended") == ("", before, [Call("lamp", json.dumps(arguments))])


@pytest.mark.parametrize(
    "text",
    [
        *("[]", "[" * 5000, ON[:-1], ON + " is how", '{"name": "other"}', '{"name": "lamp", "arguments": 3}'),
        *('{"name": "lamp", "on": true}', '{"name": "lamp", "input": {"on": true}}', ON.replace("true", "NaN")),
        ON.replace("true", '"\\ud800"'),
        f"<tool_call>{ON[:-1]}</tool_call><tool_call>{ON}</tool_call>",
        f"<tool_call>{ON}</tool_call><tool_call>{ON[:-1]}</tool_call>",
        "<function=lamp>on</function>",
        "<function=lamp><parameter=on>maybe</parameter></function>",
        "<function=lamp><parameter=note>a<parameter=on>True</parameter></function>",
        "<function=lamp><parameter=note>a</parameter></function> b</parameter></function>",
        "<tool_call>lamp<arg_key>on</arg_key></tool_call>",
        '<|tool_call>call:lamp{note:<|"|>a}<tool_call|>',
        *("[lamp(True)]", "[lamp(on=yes)]", "[lamp(on=True, on=False)]", "[lamp(on=True)] is how"),
    ],
    ids=lambda text: text[:60],
)
def test_anything_else_stays_text(text):
    assert ANY_FORMAT.parse(text, FUNCTIONS, "ended") == ("", text, [])


@pytest.mark.parametrize("head", ["<function=lamp><parameter=on>", "<|tool_call>call:lamp{on:", "[lamp(on="])
def test_a_long_string_that_never_ends_stays_text(head):
    text = head + '\\"' * 100_000 + "</parameter></function>}<tool_call|>"
    assert ANY_FORMAT.parse(text, FUNCTIONS, "ended") == ("", text, [])


def test_a_call_is_not_looked_for_past_the_limit_of_false_starts():
    for starts, count in ((MOST_OPENINGS - 1, 1), (MOST_OPENINGS, 0)):
        text = "So " + "<function=?" * starts + ON
        assert len(ChatFormat(calls=["json", "xml"]).parse(text, FUNCTIONS, "ended").calls) == count
        assert len(split_calls(text, {"lamp": []})[1]) == 1  # as old receipts were written


def test_an_answer_that_was_cut_short_has_no_calls():
    assert ANY_FORMAT.parse(ON, FUNCTIONS, "cut") == ("", ON, [])
    assert ANY_FORMAT.parse(f"<think>{ON}</thi", FUNCTIONS, "cut") == (f"{ON}</thi", "", [])


def test_types_follow_references_and_survive_loops_and_nonsense():
    named = {
        "a": {"$ref": "#/$defs/a"},
        "b": {"enum": [1, "x"]},
        "c": {"oneOf": [{"const": None}, 3]},
        "d": {"type": {}},
    }
    named |= {"e": {"$ref": "#/$defs/a/allOf/1"}, "f": {"$ref": "#/no/where"}, "g": True}
    definitions = {"a": {"allOf": [{"$ref": "#/$defs/a"}, {"type": "integer"}]}, "all": {"properties": named}}
    expected = {
        "a": ["integer"],
        "b": ["integer", "string"],
        "c": ["null"],
        "d": [],
        "e": ["integer"],
        "f": [],
        "g": [],
    }
    assert parameter_types({"$ref": "#/$defs/all", "$defs": definitions}) == expected


@pytest.mark.parametrize(
    ("thoughts", "text", "reasoning", "content"),
    [
        (None, "<think>Easy.</think>Four.", "Easy.", "Four."),
        (None, " Write <think>a</think>.", "", " Write <think>a</think>."),
        ("think", "<think>Easy.</think><response>Four.</response>", "Easy.", "Four."),
        ("granite", "Here is my thought process: Easy.\nHere is my response: Four.", "Easy.", "Four."),
        (
            "harmony",
            f"{CHANNEL('commentary')}Wait.{NEXT}{CHANNEL('analysis')}Easy.{NEXT}<|channel|>fi",
            "Easy.",
            "Wait.",
        ),
    ],
)
def test_only_a_thought_that_leads_is_taken_out(thoughts, text, reasoning, content):
    assert ChatFormat(thoughts=thoughts).parse(text, {}, "ended") == (reasoning, content, [])


MARKERS = sorted({marker for one in CALL_FORMATS.values() for kind in one[1:] for marker in kind})
PARTS = [*MARKERS, ON, "lamp", "{}", " ", "\n", "a", "[", "<", "```", "<response>", "</response>", NEXT, "<|end|>"]


@settings(max_examples=60)
@given(st.data(), st.sampled_from(list(THOUGHT_FORMATS)), st.sampled_from(["before", "inside"]), st.booleans())
def test_what_a_stream_shows_early_is_never_taken_back(data, thoughts, prompt_ends, inline):
    own = st.sampled_from([*THOUGHT_FORMATS[thoughts][:2], CHANNEL("final"), "a "])
    text = "".join(data.draw(st.lists(own | st.sampled_from(PARTS), max_size=6)))
    format = ANY_FORMAT.model_copy(
        update={"thoughts": thoughts, "prompt_ends": prompt_ends, "inline_reasoning": inline}
    )
    shown = ("", "")
    for stop in range(len(text) + 1):
        more, *ends = (format.parse(text[:stop], FUNCTIONS, state)[:2] for state in ("growing", "cut", "ended"))
        assert all(map(str.startswith, more, shown))
        assert all(all(map(str.startswith, end, more)) for end in ends)
        shown = more


def test_old_receipts_are_read_as_their_servers_read_them():
    lost = '{"name": "lamp", "args": {"on": true}}'
    assert split_calls(f"So. {lost}", {"lamp": []}) == ("So.", [Call("lamp", "{}")])
    typed = "<function=lamp><parameter=on>True</parameter><parameter=room>101</parameter></function>"
    assert split_calls(typed, {"lamp": []}) == ("", [Call("lamp", '{"on": "True", "room": 101}')])
