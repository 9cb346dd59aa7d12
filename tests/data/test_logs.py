"""Logs of APIs, multiple-choice tables and workbooks. The responses are built by the providers' own clients."""

import csv
import datetime
import json

import anthropic.types
import openai.types.chat
import openai.types.responses
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tiny import write_lines
from trimtab import InputError
from trimtab.data.columns import Columns
from trimtab.data.files import each_record
from trimtab.data.records import Record
from trimtab.data.shapes import parse_record

FUNCTION = {"name": "weather", "description": "Looks it up.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FUNCTION}]


def call(id, city, as_text=False):
    arguments = json.dumps({"city": city}) if as_text else {"city": city}
    return {"type": "function", "function": {"name": "weather", "arguments": arguments}, "id": id}


CHAT = [
    {"role": "system", "content": "Be brief.\nBe kind."},
    {"role": "user", "content": "Oslo?"},
    {"role": "assistant", "content": "", "tool_calls": [call("1", "Oslo")]},
    {"role": "tool", "content": "Snow", "tool_call_id": "1"},
    {"role": "user", "content": "And Lima?"},
    {"role": "assistant", "content": "A moment.", "tool_calls": [call("2", "Lima")], "reasoning_content": "Ask again."},
]


def chat_completion():
    message = CHAT[-1] | {"tool_calls": [call("2", "Lima", as_text=True)]}
    choice = {"index": 0, "finish_reason": "tool_calls", "message": message}
    response = openai.types.chat.ChatCompletion(
        id="a", created=1, model="m", object="chat.completion", choices=[choice]
    )
    return {"model": "m", "messages": CHAT[:-1], "tools": TOOLS}, response.model_dump()


def responses_call():
    def calling(id, city):
        return {"type": "function_call", "call_id": id, "name": "weather", "arguments": json.dumps({"city": city})}

    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Oslo?"}]},
        calling("1", "Oslo"),
        {"type": "function_call_output", "call_id": "1", "output": "Snow"},
        {"role": "user", "content": "And Lima?"},
    ]
    said = [{"type": "output_text", "text": "A moment.", "annotations": []}]
    output = [
        {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Ask again."}]},
        {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": said},
        calling("2", "Lima"),
    ]
    usual = {"id": "a", "created_at": 1, "model": "m", "object": "response", "tool_choice": "auto", "tools": []}
    response = openai.types.responses.Response(output=output, parallel_tool_calls=True, **usual)
    tools = [{"type": "function", "strict": False, **FUNCTION}, {"type": "web_search"}]
    return {"model": "m", "instructions": CHAT[0]["content"], "input": items, "tools": tools}, response.model_dump()


def anthropic_call():
    def using(id, city):
        return {"type": "tool_use", "id": id, "name": "weather", "input": {"city": city}}

    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Snow"}]}
    request = {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {}}, {"type": "text", "text": "Be kind."}],
        "tools": [{"name": "weather", "description": "Looks it up.", "input_schema": FUNCTION["parameters"]}],
        "messages": [
            {"role": "user", "content": "Oslo?"},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, using("1", "Oslo")]},
            {"role": "user", "content": [result, {"type": "text", "text": "And Lima?"}]},
        ],
    }
    thought = {"type": "thinking", "thinking": "Ask again.", "signature": "s"}
    content = [thought, {"type": "text", "text": "A moment."}, using("2", "Lima")]
    usage = {"input_tokens": 1, "output_tokens": 1}
    response = anthropic.types.Message(
        id="a", model="m", role="assistant", type="message", content=content, usage=usage
    )
    return request, response.model_dump()


LOGS = {
    "nested": lambda request, response: {"request": request, "response": response, "took": 1},
    "beside": lambda request, response: request | {"response": response},
    "as_text": lambda request, response: {"request_body": json.dumps(request), "response_body": json.dumps(response)},
    "batch": lambda request, response: {"body": request, "response": {"status_code": 200, "body": response}},
}


def read(path):
    return list(each_record([str(path)]))


def turns(value, **columns):
    return [turn["content"] for turn in parse_record(value, "", "", Columns(**columns)).content]


@pytest.mark.parametrize("log", LOGS)
@pytest.mark.parametrize("api", [chat_completion, responses_call, anthropic_call])
def test_every_apis_log_gives_the_same_chat(tmp_path, capsys, api, log):
    [record] = read(write_lines(tmp_path / "log.jsonl", [LOGS[log](*api())]))
    assert record.content == CHAT
    assert record.tools == TOOLS
    assert capsys.readouterr().err == ""


def test_a_log_in_a_table_is_the_same(tmp_path):
    with (tmp_path / "log.csv").open("w") as file:
        csv.writer(file).writerows([["Time", "Request", "Response"], [1, *map(json.dumps, anthropic_call())]])
    assert read(tmp_path / "log.csv")[0].content == CHAT


def test_calls_with_no_whole_answer_or_prompt(tmp_path, capsys):
    request = {"messages": CHAT[:2]}
    filtered = {"choices": [{"message": {"role": "assistant", "content": None}, "finish_reason": "content_filter"}]}
    for failed in (None, {"error": {"message": "busy"}}, '{"error": "busy"}', '{"id": "cut', filtered):
        assert parse_record({"request": request, "response": failed}, "", "").answer is None
    assert parse_record({"request": request, "response": "Server Error", "status_code": 500}, "", "").answer is None
    assert turns(request | {"response": "Snow."})[-1] == "Snow."
    assert turns({"request": {"prompt": "1 + 1 ="}, "response": {"choices": [{"text": " 2"}]}}) == ["1 + 1 =", " 2"]
    for stream in ([{"choices": [{"delta": {"content": "S"}}]}], 'data: {"choices": []}'):
        with pytest.raises(InputError, match="stream's chunks"):
            turns({"request": request, "response": stream})
    stateful = {"request": {"input": "And Lima?", "previous_response_id": "a"}, "response": {"output": []}}
    assert read(write_lines(tmp_path / "log.jsonl", [stateful])) == []
    assert "only the provider has" in capsys.readouterr().err


def test_text_parts_are_parted_unless_citations_cut_them():
    parts = [{"type": "text", "text": text} for text in ("Sum these", "12", "34")]
    cited = [{"type": "text", "text": "It is "}, {"type": "text", "text": "46", "citations": [{"page": 1}]}]
    chat = [{"role": "user", "content": parts}, {"role": "assistant", "content": cited}]
    assert turns(chat) == ["Sum these\n12\n34", "It is 46"]


@pytest.mark.parametrize(
    "fields",
    [
        {"A": "3", "B": "4", "C": "5", "D": "", "answer": "B"},
        {"option_a": 3, "option_b": 4, "option_c": 5, "answer": "B"},
        {"choices": ["3", "4", "5"], "answer": 1},
        {"choices": '["3", "4", "5"]', "answer": "1"},
        {"options": ["(A) 3", "(B) 4", "(C) 5"], "answer": "B"},
        {"choices": "['3' '4'\n '5']", "answer": "1.0"},
        {"options": [{"key": key, "value": value} for key, value in zip("ABC", "345", strict=True)], "answer": "B"},
        {"options": {"A": "3", "B": "4", "C": "5"}, "answer": "B"},
        {"choices": {"text": ["3", "4", "5"], "label": ["A", "B", "C"]}, "answerKey": "B"},
    ],
)
def test_the_options_are_in_the_prompt(tmp_path, capsys, fields):
    expected = ["2 + 2?\n\nA. 3\nB. 4\nC. 5", "B"]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"question": "2 + 2?", **fields}]), tmp_path / "a.parquet")
    assert [turn["content"] for turn in read(tmp_path / "a.parquet")[0].content] == expected
    assert capsys.readouterr().err == ""
    assert turns({"stem": "2 + 2?", **fields}, prompt="stem", answer=list(fields)[-1]) == expected


def test_options_are_not_doubled_and_an_answers_number_is_not_guessed():
    asked = "2 + 2?\n(A) 3\n(B) 4"
    assert turns({"question": asked, "choices": ["3", "4"], "answer": "B"}) == [asked, "B"]
    assert turns({"question": "", "a": "x", "b": "y", "answer": "B"}) == ["", "B"]
    assert turns({"question": "q", "option1": "x", "option2": "y", "answer": 2}) == ["q\n\n1. x\n2. y", "2"]
    assert turns({"question": "q", "choices": ["1", "0"], "answer": "0"})[1] == "0"
    assert turns({"question": "q", "choice0": "x", "choice1": "y", "answer": 0}) == ["q\n\n0. x\n1. y", "0"]
    assert turns({"question": "q", "a": "x", "b": "y", "c": "z", "answer": 1})[1] == "1"
    assert turns({"question": "q\n1. x\n2. y", "choices": ["x", "y"], "answer": "1"}) == ["q\n1. x\n2. y", "1"]
    assert turns({"question": "1 + 1?", "options": ["2", "3", "4"], "answer": 2})[1] == "2"
    assert turns({"question": "1 + 1?", "choices": ["4", "3", "2"], "answer": 2})[1] == "C"
    for fields in ({"choices": ["x", "y"], "answer": 2}, {"choices": '["1", "0"]', "answer": "0"}):
        with pytest.raises(InputError, match="ambiguous which option"):
            turns({"question": "q", **fields})


@pytest.mark.parametrize(
    "others",
    [
        {"a": 7, "b": 6, "x": 1},
        {"answer1": "one", "answer2": "1.0", "answerKey": "A"},
        {"options": {"temperature": 0.2, "stop": ["x"]}},
        {"request": {"messages": CHAT[1:2]}, "model": "m"},
    ],
)
def test_other_columns_are_taken_for_neither_options_nor_a_call(others):
    record = parse_record({"question": "7 - 6?", "answer": 1, **others}, "", "")
    assert [turn["content"] for turn in record.content] == ["7 - 6?", "1"]
    assert not record.unread


ASKED = [{"role": "user", "content": "hi?"}]
SAID = {"role": "assistant", "content": "yo"}


@pytest.mark.parametrize(
    "log",
    [
        {"model": "m", "input": "hi?", "output": "yo"},
        {"input": ASKED, "output": SAID},
        {"model": "m", "input": {"messages": ASKED}, "output": "yo"},
        {"messages": ASKED, "response": {"message": SAID, "done": True}},
        {"messages": [*ASKED, SAID], "response": ["yo", "no"]},
        {"messages": [*ASKED, SAID], "response": {"choices": [{"message": SAID}]}},
        {
            "messages": [*ASKED, SAID | {"content": "y"}],
            "response": SAID | {"content": [{"type": "text", "text": "o"}]},
        },
        {"input": ASKED, "output": [{"type": "text", "text": "yo"}]},
        {"messages": [*ASKED, SAID], "choices": [{"text": "no"}], "functions": "some"},
        {"prompt": "hi?", "response": {"choices": [{"text": "yo"}]}},
        {"prompt": "hi?", "choices": [{"text": "yo", "finish_reason": "stop"}]},
        {"model": "m", "input": "hi?", "text": {"format": {}}, "output": [SAID | {"type": "message"}]},
    ],
)
def test_loggers_other_shapes(log):
    assert parse_record(log, "", "").content == [*ASKED, SAID]


def test_a_field_of_the_prompt_is_read_or_named(tmp_path, capsys):
    assert turns({"System_Prompt": "s", "prompt": "q", "response": "a"}) == ["s", "q", "a"]
    assert turns({"instruction": "Say.", "passage": "p", "question": "q", "answer": "a"}) == ["Say.\n\np\n\nq", "a"]
    rows = [
        {"messages": CHAT[:2], "system": "Another.", "prompt": "Oslo?"},
        {"question": "q", "answer": "a", "documents": [{"text": "Some page."}], "id": "7"},
    ]
    read(write_lines(tmp_path / "a.jsonl", rows))
    notes = capsys.readouterr().err.splitlines()
    assert [line.partition(" is not read in 1 record")[0] for line in notes] == ["'system'", "'documents'"]


@pytest.mark.parametrize(
    ("value", "formerly"),
    [
        ({"system_prompt": "s", "question": "q", "answer": "a"}, ["q", "a"]),
        ({"question": "q", "choices": ["x", "y"], "answer": 1}, ["q", "1"]),
        ({"messages": [{"role": "user", "content": ["q", "r"]}, {"role": "assistant", "content": "a"}]}, ["qr", "a"]),
    ],
)
def test_a_record_that_the_release_read_otherwise_is_still_known(value, formerly):
    chat = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), formerly, strict=True)]
    record = parse_record(value, "", "")
    assert record.content != chat
    assert record.is_in({Record(chat, "", "").key})


def test_tool_calls_through_parquet_gain_no_keys(tmp_path):
    rows = []
    for name in ("city", "zone"):
        function = {"name": name, "parameters": {"properties": {name: {"type": "string"}}}}
        answer = {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": {name: "x"}}}]}
        rows.append({"messages": [CHAT[1], answer], "tools": [{"type": "function", "function": function}]})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    as_json = read(write_lines(tmp_path / "a.jsonl", rows))
    assert [record.key for record in read(tmp_path / "a.parquet")] == [record.key for record in as_json]


def test_a_workbook_gives_the_records_of_its_visible_tables(tmp_path, capsys):
    workbook = openpyxl.Workbook()
    sheets = {
        "Notes": [["Exported", "today"]],
        "Tickets": [
            ["Our tickets"],
            [],
            [None, "Question ", "ANSWER"],
            [None, "Two_x000D_\nlines", 4.0],
            [],
            [1, "None"],
        ],
        "More": [["question", "answer"], ["When?", datetime.date(2026, 3, 1)], ["Sum?", 0.1 + 0.2]],
        "Old": [["question", "answer"], ["hidden", "x"]],
    }
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook["Old"].sheet_state = "hidden"
    workbook.save(tmp_path / "a.XLSX")
    (tmp_path / "~$a.xlsx").write_bytes(b"\0lock")
    found = [[turn["content"] for turn in record.content] for record in read(tmp_path)]
    assert found == [["Two\nlines", "4"], ["None", ""], ["When?", "2026-03-01"], ["Sum?", "0.3"]]
    assert "'Notes' starts with 'Exported, today'" in capsys.readouterr().err
    (tmp_path / "b.xlsx").write_bytes((tmp_path / "a.XLSX").read_bytes()[:-100])
    with pytest.raises(InputError, match=r"b\.xlsx is not a sound workbook"):
        read(tmp_path)


NAMES = ["request", "response", "body", "messages", "input", "output", "choices", "message", "role", "content", "type"]
NAMES += ["tools", "system", "question", "answer", "a", "b", "label", "text", "prompt", "model", "input_schema"]
WORDS = ["user", "assistant", "tool_use", "tool_result", "thinking", "reasoning", "function_call", "1", ""]
VALUES = st.recursive(
    st.none() | st.integers(0, 2) | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=4),
    max_leaves=6,
)


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("api", [chat_completion, responses_call, anthropic_call, None])
@given(place=st.integers(0, 200), value=VALUES)
def test_no_change_to_a_log_gives_a_traceback(api, place, value):
    question = {"question": "q", "choices": [{"label": "A", "text": "x"}, "y"], "a": "x", "b": "y", "answer": 1}
    log = json.loads(json.dumps(LOGS["nested"](*api()) if api else question))
    found = list(places(log))
    holder, key = found[place % len(found)]
    holder[key] = value
    try:
        assert len(parse_record(log, "", "here").key) == 16
    except InputError as error:
        assert str(error).startswith("here: ")
