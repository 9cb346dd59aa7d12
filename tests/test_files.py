import csv
import gzip
import io
import json
import sys
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import chats, write_lines

from trimtab import InputError
from trimtab.data.files import each_record, read_data
from trimtab.data.passages import PASSAGE_CHARACTERS, passages
from trimtab.data.records import MOST_NESTING, MOST_RECORD_CHARACTERS, Columns, parse_record

ASKED, ANSWERED = 'Où est la "rivière"; here, or there?', "A café.\nIt costs €3 — naïve."
CHAT = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWERED}]
PAIRS = [{"question": ASKED, "answer": ANSWERED}, {"question": "two", "answer": "2"}]
NAMES = ["text", "messages", "conversations", "role", "from", "content", "value", "prompt", "Response", "domain"]
NAMES += ["record", "tools", "tool_calls", "function", "name", "arguments", "type", "instruction", "input", "output"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3) | st.just("assistant"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner),
    max_leaves=8,
)


def records(path, field=None):
    return read_data([str(path)], Columns(field))[0].records


def contents(path, field=None):
    return [record.content for record in records(path, field)]


def delimited(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


ROWS = [list(PAIRS[0]), *(list(pair.values()) for pair in PAIRS)]
FILES = {
    "lines.jsonl": "".join(json.dumps(pair, ensure_ascii=False) + "\n\n" for pair in PAIRS),
    "list.JSON": json.dumps(PAIRS, indent=2, ensure_ascii=False),
    "wrapped.json": json.dumps({"version": [1], "data": PAIRS}, indent=2, ensure_ascii=False),
    "lines.json": "\n".join(json.dumps(pair, ensure_ascii=False) for pair in PAIRS),
    "commas.csv": delimited(ROWS),
    "tabs.tsv": delimited(ROWS, "\t"),
    "excel.csv": "sep=;\nQuestions; exported today\n;\n"
    + delimited([["QUESTION ", "Answer"], ROWS[1], ["", ""], [], ROWS[2]], ";"),
}


@pytest.mark.parametrize(
    "shape",
    [
        {"messages": CHAT, "prompt": "a column that chat sets also have"},
        {"Messages": [{"Role": "USER", "Content": [{"type": "text", "text": ASKED[:5]}, ASKED[5:]]}, CHAT[1]]},
        {"messages": json.dumps(CHAT)},
        {"conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": ANSWERED}]},
        {"instruction": ASKED, "input": "", "output": ANSWERED, "text": "the same, rendered"},
        {"prompt": ASKED, "response": ANSWERED},
        {"prompt": ASKED, "completion": ANSWERED, "response": None},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"id": 7, "record": {"question": ASKED, "answer": ANSWERED}},
        CHAT,
    ],
)
def test_each_record_shape_gives_the_same_chat(shape):
    assert parse_record(shape, "domain", "here").content == CHAT


def test_domain_system_input_and_tool_calls_are_kept():
    alpaca = parse_record({"system": "s", "instruction": "i", "input": "x", "output": "o", "domain": "d"}, "", "")
    assert ([turn["content"] for turn in alpaca.content], alpaca.domain) == (["s", "i\n\nx", "o"], "d")
    earlier = parse_record({"history": [["q", "a"]], "context": "c", "question": "q", "answer": "a"}, "", "")
    assert [turn["content"] for turn in earlier.content] == ["q", "a", "c\n\nq", "a"]
    shared = parse_record([{"from": "function_call", "value": '{"name": "f"}', "thinking": "t"}], "", "").content[0]
    assert (shared["tool_calls"][0]["function"]["name"], shared["reasoning_content"]) == ("f", "t")
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    turns = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]
    record = parse_record({"messages": turns, "tools": [{"name": "f"}]}, "", "")
    assert record.content[0]["tool_calls"] == [call | {"function": {"name": "f", "arguments": {"a": 1}}}]
    assert (record.content[1], record.tools) == (turns[1], [{"name": "f"}])


@pytest.mark.parametrize(
    ("encoding", "newline", "packed"),
    [
        *(("utf-8", "\n", False), ("utf-8-sig", "\r\n", True), ("utf-8", "\r", False), ("cp1252", "\r\n", False)),
        *(("utf-16", "\r\n", False), ("utf-16-be", "\n", True), ("utf-32", "\n", False)),
    ],
)
@pytest.mark.parametrize("name", [*FILES, "notes.md"])
def test_every_way_of_saving_a_file_gives_the_same_records(tmp_path, name, encoding, newline, packed):
    raw = FILES.get(name, ANSWERED).replace("\n", newline).encode(encoding)
    path = tmp_path / (name + ".gz" * packed)
    path.write_bytes(gzip.compress(raw) if packed else raw)
    assert contents(path) == ([parse_record(pair, "", "").content for pair in PAIRS] if name in FILES else [ANSWERED])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("text", ["é", "€3", "\x1b[31mcafé\x1b[0m", "# coding: cp1252\né", '<meta charset="utf-16">é'])
def test_a_short_or_misleading_text_is_not_misjudged(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert contents(tmp_path / "a.txt") == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_json_lines_are_read_in_flat_memory_though_the_first_accent_comes_last(tmp_path, encoding):
    path = tmp_path / "a.jsonl"
    path.write_bytes((f'{{"text": "{"x" * 20_000}"}}\n' * 400 + '{"text": "café"}').encode(encoding))
    assert contents(path)[-1] == "café"
    tracemalloc.start()
    count, peak = sum(1 for _ in each_record([str(path)])), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 401
    assert peak < path.stat().st_size / 4


@given(
    st.lists(st.text('ab,;"\n\t é', min_size=1).filter(str.strip), min_size=1, unique=True), st.sampled_from(",;\t|")
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, texts, delimiter):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    for rows in ([["id", "text"], *enumerate(texts)], [["text"], *zip(texts)]):
        path.write_text(delimited(rows, delimiter), encoding="utf-8")
        assert contents(path) == texts


def test_parquet_and_datasets_give_the_same_chats_though_they_fill_in_nulls(tmp_path, monkeypatch):
    rows = [{"messages": CHAT}, {"messages": [CHAT[0] | {"name": "n"}, CHAT[1]]}]
    (tmp_path / "set").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "set/test.parquet")
    expected = [row["messages"] for row in rows]
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    assert contents(tmp_path / "set/test.parquet") == contents(f"hf:{tmp_path}/set@test") == expected
    with pytest.raises(InputError, match="could not be read"):
        records(f"hf:{tmp_path}/set@validation")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"\[datasets\] extra"):
        records("hf:some/set")


def test_a_named_field_is_a_text_or_a_chat(tmp_path):
    assert contents(write_lines(tmp_path / "a.jsonl", [{"Body": "b", "text": "t"}, {"body": CHAT}]), "body") == [
        "b",
        CHAT,
    ]
    (tmp_path / "a.csv").write_text("title\nid;body\n1;one, two\n")
    assert contents(tmp_path / "a.csv", "Body") == ["one, two"]


BROKEN_LINES = {
    b'{"text": ': "not valid JSON",
    b'{"text": "a"} {"text": "b"}': "Extra data",
    b'{"text": "a", "text": "b"}': "twice",
    b'{"text": "a", "TEXT": "b"}': "twice",
    b"[" * 100_000: "nests deeper",
    b'{"text": "a", "x": ' + b"[" * (MOST_NESTING + 1) + b"]" * (MOST_NESTING + 1) + b"}": "nests deeper",
    b'"' + b"x" * MOST_RECORD_CHARACTERS + b'"': "over the limit",
    b"7": "not a JSON object",
    b'{"body": "x"}': "has 'body'",
    b'{"text": ["x"]}': '"text" is missing or not a string',
    b'{"text": "\\ud800"}': "surrogate",
    '{"text": "é'.encode() + b'\xe9"}': "mixes encodings",
    '{"text": "привет мир"}'.encode("cp1251"): "an unknown one",
    b'{"prompt": "p", "response": "a", "completion": "b"}': "ambiguous",
    b'{"messages": [{"role": "system", "content": "x"}]}': 'no "assistant"',
    b'{"messages": [{"role": "narrator", "content": "x"}]}': "'narrator' is unknown",
    b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}': "'image_url'",
}
BROKEN = [("a.jsonl", b'{"text": "fine"}\n' + line, f"line 2: .*{message}") for line, message in BROKEN_LINES.items()]
BROKEN += [
    ("a.json", b'[\n{"text": "a"}\n{"text": "b"}]', "line 3: .*delimiter"),
    ("a.json", b'{"data": [\n{"text": "a"},\n{"body": "b"}]}', "line 3: .*'body'"),
    ("a.json", b'[{"text": "a"}]\n[\n{"text": "a", "text": "b"}]', "line 3: .*twice"),
    ("a.json", b'[{"text": "a"},\n{"text": \n\n', "line 2: not valid JSON"),
    ("a.json", b"\n" + b"[" * 100_000, "line 2: .*nests deeper"),
    ("a.json", b'{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "line 1: .*ambiguous"),
    ("a.csv", b'id,text\n1,"a\nb"\n2,b,c\n', "line 4: .*3 cells"),
    ("a.csv", b'id,text\n1,a\n2,"b\n3,c\n', "line 3: .*quotes"),
    ("a.csv", b"text,Text\na,b\n", "line 1: .*twice"),
    ("a.csv", b"id,kind\n1,text\n", "line 1: .*--field"),
    ("a.parquet", b"PAR1", "row 1: .*Parquet"),
    ("a.txt.gz", gzip.compress(b"words\n" * 9)[:-9], "from line .*damaged"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=range(len(BROKEN)))
def test_what_is_broken_or_ambiguous_is_named_by_file_and_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}, {message}"):
        records(tmp_path / name)


@given(JSON)
def test_any_json_is_a_record_or_a_clear_error(value):
    try:
        assert len(parse_record(value, "domain", "here").key) == 16
    except InputError as error:
        assert str(error).startswith("here: ")


@given(st.sampled_from(list(FILES)), st.integers(0, 200), st.binary(max_size=3), st.integers(0, 3))
def test_any_damage_to_a_file_gives_records_or_a_clear_error(tmp_path_factory, name, place, inserted, removed):
    raw, path = FILES[name].encode(), tmp_path_factory.mktemp("damaged") / name
    path.write_bytes(raw[:place] + inserted + raw[place + removed :])
    try:
        assert records(path)
    except InputError as error:
        assert name in str(error)


def test_a_folder_reads_its_text_and_says_what_it_left_out(tmp_path, capsys):
    (tmp_path / ".git").mkdir()
    files = {
        "a.md": b"prose",
        "b.py": b"code",
        "c.png": b"\x89PNG\0",
        "c.bin": b"mostly words\n" * 300 + b"\0\x81",
        ".git/config": b"x",
        "package.json": b'{"a": 1}',
        "sizes.json": b"[1]",
    }
    for name, content in (files | {"d.jsonl": b'{"text": " "}'}).items():
        (tmp_path / name).write_bytes(content)
    domains = {record.content: record.domain for record in records(tmp_path)}
    assert domains == {"prose": f"{tmp_path.name}/a.md", "code": f"{tmp_path.name}/b.py"}
    notes = capsys.readouterr().err
    assert all(name in notes for name in ("c.png", "c.bin", "package.json", "d.jsonl, line 1"))


def test_a_large_file_is_sampled_from_end_to_end_whatever_its_order(tmp_path, monkeypatch):
    monkeypatch.setattr("trimtab.data.files.SAMPLE_CHARACTERS", 40_000)
    numbered = [chat | {"question": str(number)} for number, chat in enumerate(chats(600))]
    first, second = (
        sorted(int(chat[0]["content"]) for chat in contents(write_lines(tmp_path / "a.jsonl", order)))
        for order in (numbered, numbered[::-1] * 2)
    )
    assert first == second
    assert 50 < len(first) < 200
    assert {number // 60 for number in first} == set(range(10))


def test_the_python_sample_has_enough_prose_and_code():
    found = records("sample:python")
    assert all(sum(record.domain == domain for record in found) > 100 for domain in ("prose", "code"))


@given(st.lists(st.sampled_from(["word ", "\n", "x" * 700, " " * 900]), max_size=30))
def test_passages_lose_no_text_however_it_arrives(parts):
    pieces = list(passages(parts))
    assert pieces == list(passages("".join(parts)))
    assert "".join("".join(pieces).split()) == "".join("".join(parts).split())
    assert all(len(piece) <= PASSAGE_CHARACTERS for piece in pieces)


def test_a_folders_json_list_that_goes_wrong_late_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("Some text.")
    (tmp_path / "chats.json").write_text('[{"text": "a"},\n{"text": "b"},\n{"text": ]')
    with pytest.raises(InputError, match="line 3: not valid JSON"):
        read_data([str(tmp_path)])
