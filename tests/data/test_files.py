import csv
import gzip
import io
import json
import lzma
import os
import sys
import tracemalloc
from functools import partial

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tiny import chats, write_lines
from trimtab import InputError
from trimtab.data.columns import Columns
from trimtab.data.files import DataFormat, each_record, read_data
from trimtab.data.passages import PASSAGE_CHARACTERS, passages
from trimtab.data.records import MOST_NESTING, MOST_RECORD_CHARACTERS
from trimtab.data.shapes import parse_record
from trimtab.data.tsv import TOP_LINES
from trimtab.decider.files import read_requests
from trimtab.options import TextOptions

ASKED = 'Où est la "rivière"; here, or there?'
ANSWERED = "A café.\nIt costs €3 — naïve."
CHAT = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWERED}]
PAIRS = [{"question": ASKED, "answer": ANSWERED}, {"question": "two", "answer": "2"}]
REQUEST = '{"state": "STATE", "questions": {"q": {"type": "noul"}}}'
NAMES = ["text", "messages", "conversations", "role", "from", "content", "value", "prompt", "Response", "domain"]
NAMES += ["record", "tools", "tool_calls", "function", "name", "arguments", "type", "instruction", "input", "output"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3) | st.just("assistant"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner),
    max_leaves=8,
)


def records(path, field=None, encoding=None):
    return read_data([str(path)], DataFormat(Columns(field), encoding))[0].records


def contents(path, field=None, encoding=None):
    return [record.content for record in records(path, field, encoding)]


def delimited(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".xz": lzma.compress,
    ".zst": partial(pyarrow.compress, codec="zstd", asbytes=True),
}
ROWS = [list(PAIRS[0]), *(list(pair.values()) for pair in PAIRS)]
FILES = {
    "lines.jsonl": "".join(json.dumps(pair, ensure_ascii=False) + "\n\n" for pair in PAIRS),
    "list.JSON": json.dumps(PAIRS, indent=2, ensure_ascii=False),
    "wrapped.json": json.dumps({"version": [1], "data": PAIRS}, indent=2, ensure_ascii=False),
    "list.jsonl": json.dumps(PAIRS, indent=2, ensure_ascii=False),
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
        {"Messages": [{"Role": "USER", "Content": [{"type": "text", "text": ASKED}, ""]}, CHAT[1]]},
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
        *(("utf-8", "\n", ""), ("utf-8-sig", "\r\n", ".gz"), ("utf-8", "\r", ".zst"), ("cp1252", "\r\n", "")),
        *(("utf-16", "\r\n", ".zst"), ("utf-16-be", "\n", ".xz"), ("utf-32", "\n", "")),
    ],
)
@pytest.mark.parametrize("name", [*FILES, "notes.md"])
def test_every_way_of_saving_a_file_gives_the_same_records(tmp_path, name, encoding, newline, packed):
    raw = FILES.get(name, ANSWERED).replace("\n", newline).encode(encoding)
    path = tmp_path / (name + packed)
    path.write_bytes(PACKERS[packed](raw))
    named = encoding if encoding in ("cp1252", "utf-16-be") else None
    assert contents(path, encoding=named) == (
        [parse_record(pair, "", "").content for pair in PAIRS] if name in FILES else [ANSWERED]
    )


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("text", ["é", "€3", "\x1b[31mcafé\x1b[0m", "# coding: cp1252\né", '<meta charset="utf-16">é'])
def test_a_short_or_misleading_text_is_not_misjudged(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert contents(tmp_path / "a.txt", encoding="cp1252") == [text]


def test_json_lines_are_read_in_flat_memory(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_bytes((f'{{"text": "{"x" * 20_000}"}}\n' * 400 + '{"text": "café"}').encode())
    assert contents(path)[-1] == "café"
    tracemalloc.start()
    count = sum(1 for _ in each_record([str(path)]))
    peak = tracemalloc.get_traced_memory()[1]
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
    b"```": "not valid JSON .*at '```'",
    b"7": "not a JSON object",
    b'{"body": "x"}': "has 'body'",
    b'{"text": ["x"]}': '"text" is missing or not a string',
    b'{"text": "\\ud800"}': "surrogate",
    '{"text": "é'.encode() + b'\xe9"}': "not in UTF-8",
    '{"text": "привет мир"}'.encode("cp1251"): "--encoding",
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
    ("a.tsv", b'id\ttext\n1\t"open\n2\tb\n3\tshut"\n', "line 2: .*ambiguous.* 3 lines"),
    ("a.tsv", b'text\na\n"open\nshut"\n', "line 3: .*ambiguous"),
    ("a.tsv", b"id\ttext\n" + b"1\ta\n" * TOP_LINES + b'2\t"b" c\n', f"line {TOP_LINES + 2}: .*quotes"),
    ("a.log", b'{"level": "info"}\n{"level": "debug"}\n', "line 1: .*'level'.*--field"),
    ("a.txt", b'{"text": "a"}\n{"text": "b"}\n{"te', "line 3: not valid JSON"),
    ("a.parquet", b"PAR1", "row 1: .*Parquet"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=range(len(BROKEN)))
def test_what_is_broken_or_ambiguous_is_named_by_file_and_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}, {message}"):
        records(tmp_path / name)


@given(JSON)
def test_any_json_in_an_unknown_field_is_refused_alone_and_ignored_beside_a_text(value):
    assert parse_record({"text": "A text.", "unknown": value}, "domain", "here").content == "A text."
    with pytest.raises(InputError, match=r"^here: "):
        parse_record({"unknown": [value], "other": 1}, "domain", "here")


@given(JSON)
def test_no_json_gives_a_traceback(value):
    try:
        assert len(parse_record(value, "domain", "here").key) == 16
    except InputError as error:
        assert str(error).startswith("here: ")


@given(st.sampled_from(list(FILES)), st.integers(0, 200), st.binary(max_size=3), st.integers(0, 3))
def test_no_damage_to_a_file_gives_a_traceback(tmp_path_factory, name, place, inserted, removed):
    raw = FILES[name].encode()
    path = tmp_path_factory.mktemp("damaged") / name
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


EXPECTED = [parse_record(pair, "", "").content for pair in PAIRS]
RENAMED = {name: FILES[name] for name in FILES if name != "excel.csv"} | {"line": json.dumps(PAIRS)}


@pytest.mark.parametrize("name", ["chats.txt", "chats"])
@pytest.mark.parametrize("kind", RENAMED)
def test_records_under_another_name_are_not_read_as_prose(tmp_path, capsys, kind, name):
    (tmp_path / name).write_text(RENAMED[kind], encoding="utf-8")
    assert contents(tmp_path / name) == contents(tmp_path) == EXPECTED
    assert "not as prose" in capsys.readouterr().err


def test_records_come_through_a_pipe():
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb"):
        with os.fdopen(writing, "w", encoding="utf-8") as pipe:
            pipe.write(FILES["lines.jsonl"])
        assert contents(f"/dev/fd/{reading}") == EXPECTED


@pytest.mark.parametrize(
    "text",
    ['{"a": 1}\nis JSON.\nSo is 2.', "[1] A note.", "text, and so on\nmore, and more", '{\n"a": 1\n}', "{{ x }}"],
)
def test_prose_and_code_that_resemble_records_stay_prose(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert contents(tmp_path / "a.txt") == [text]


def test_links_to_folders_are_read_once_and_those_that_lead_nowhere_are_noted(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("data/own", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "a.txt").write_text(name)
    (tmp_path / "beside.txt").write_text("not under the folder")
    links = {"data/alias": "own", "data/far": "../elsewhere", "data/up": "..", "data/gone": "nothing"}
    for link, target in (links | {"data/knot": "knot", "elsewhere/back": "../data", "elsewhere/self": "."}).items():
        (tmp_path / link).symlink_to(target)
    found = [(record.domain, record.content) for record in each_record(["data"])]
    assert found == [("data/far/a.txt", "elsewhere"), ("data/own/a.txt", "data/own")]
    notes = capsys.readouterr().err
    assert all(f"data/{name} links" in notes for name in ("up", "gone", "knot"))


@pytest.mark.parametrize("header", ["text", "id\ttext"])
@pytest.mark.parametrize(
    "texts", [['"Hi," he said.', "b", '"c"'], ['"never closed', "b"], ['"open', 'a 5" nail', 'shut"'], ['a "b"', '"c"']]
)
def test_a_tsv_with_no_quoting_keeps_its_rows_and_its_quotes(tmp_path, header, texts):
    (tmp_path / "a.tsv").write_text("\n".join([header, *(header.replace("text", text) for text in texts)]))
    assert contents(tmp_path / "a.tsv") == texts


def test_a_tsv_with_quoting_keeps_its_line_ends_wherever_they_fall(tmp_path, capsys):
    texts = [f'"{number}"\nand\nmore' for number in range(TOP_LINES // 2)]
    (tmp_path / "a.tsv").write_text(delimited([["id", "text"], *enumerate(texts)], "\t"))
    assert (contents(tmp_path / "a.tsv"), capsys.readouterr().err) == (texts, "")
    (tmp_path / "a.tsv").write_text('"id"\t"text"\n1\t"def f():\n\treturn"\n')
    assert contents(tmp_path / "a.tsv") == ["def f():\n\treturn"]
    (tmp_path / "a.tsv").write_text('id\ttext\n1\ta\n2\t"b, c"\n')
    assert contents(tmp_path / "a.tsv") == ["a", "b, c"]
    assert "line 3: the quotes" in capsys.readouterr().err


@given(st.lists(st.text('a" ', min_size=1).filter(lambda text: "a" in text), min_size=1, unique=True))
def test_the_rows_of_a_tsv_with_no_quoting_never_merge(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("tsv") / "a.tsv"
    path.write_text("id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    try:
        assert len(list(each_record([str(path)]))) == len(texts)
    except InputError as error:
        assert "ambiguous" in str(error)


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.json", "a.jsonl", "a.txt.gz"])
@pytest.mark.parametrize("rows", [2, 1000])
def test_a_tail_of_nul_bytes_is_damage_even_in_a_folder(tmp_path, name, rows):
    raw = (b"text\n" * (name == "a.csv") + b'"some words"\n' * rows) + bytes(600)
    (tmp_path / name).write_bytes(gzip.compress(raw) if name.endswith(".gz") else raw)
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(InputError, match=f"{name}.* damaged"):
            records(path)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *(("cp1250", "Příliš žluťoučký kůň, PÓŁ"), ("cp1254", "Dağ, şoför, İzmir"), ("cp1257", "Ąžuolas ēd")),
        *(("cp1251", "привет мир"), ("shift_jis", "日本語の文です"), ("gb18030", "这是中文句子")),
        *(("iso2022_jp", "日本語"), ("utf-16-le", "plain 日本語")),
    ],
)
def test_the_named_encoding_reads_each_file_that_is_not_unicode_and_is_noted(tmp_path, capsys, encoding, text):
    (tmp_path / "a.csv").write_text(delimited([["text"], [text]]), encoding=encoding)
    (tmp_path / "b.txt").write_text(f"{text}!", encoding="utf-8")
    options = TextOptions(data=tmp_path, encoding=encoding.upper())
    assert [record.content for record in read_data(options.data, options.columns)[0].records] == [text, f"{text}!"]
    assert capsys.readouterr().err == f"{tmp_path / 'a.csv'} is read as {encoding.upper()}.\n"
    (tmp_path / "c.json").write_text(REQUEST.replace("STATE", text), encoding=encoding)
    assert read_requests([str(tmp_path / "c.json")], encoding)[0].state == text


@pytest.mark.parametrize("packed", [".gz", ".zst", ".xz"])
def test_a_packed_file_that_is_cut_short_is_refused(tmp_path, packed):
    (tmp_path / f"a.txt{packed}").write_bytes(PACKERS[packed](b"words\n" * 9)[:-9])
    with pytest.raises(InputError, match="compression is damaged"):
        records(tmp_path)


def test_no_encoding_is_guessed_and_a_wrong_one_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("one\nDağ", encoding="cp1254")
    for path in (tmp_path / "a.txt", tmp_path):
        with pytest.raises(InputError, match=r"line 2: .*--encoding"):
            records(path)
    with pytest.raises(InputError, match=r"line 2: .*--encoding"):
        records(tmp_path / "a.txt", encoding="utf-8")
    for name in ("klingon", "base64", ""):
        with pytest.raises(InputError, match=r"--encoding: .* not an encoding"):
            TextOptions(data="a.txt", encoding=name)


def test_nan_and_times_stop_nothing_and_null_text_is_left_out(tmp_path, capsys):
    nan = float("nan")
    rows = [{"messages": [CHAT[0] | {"score": nan}, CHAT[1]], "score": nan, "system": nan}, {"messages": nan}]
    assert contents(write_lines(tmp_path / "a.jsonl", rows)) == [CHAT]
    assert "line 2" in capsys.readouterr().err
    times = {"ns": pyarrow.timestamp("ns"), "far": pyarrow.timestamp("ms", "UTC"), "took": pyarrow.duration("ns")}
    values = {"ns": 1, "far": 2**48, "took": 1}
    turn = pyarrow.struct({"role": pyarrow.string(), "content": pyarrow.string(), **times})
    schema = pyarrow.schema({"messages": pyarrow.list_(turn), "score": pyarrow.float64(), **times})
    rows = [{"messages": [one | values for one in CHAT], "score": nan, **values}, {"messages": None}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, schema), tmp_path / "a.parquet")
    assert contents(tmp_path / "a.parquet") == [CHAT]
    with pytest.raises(InputError, match="has only 'messages', 'ns'"):
        records(tmp_path / "a.parquet", "body")


def test_parquet_gives_every_field_that_json_does(tmp_path):
    row = {"Question": "q", "answer": "a", "system": "s", "context": "c", "input": "i", "history": [["h", "g"]]}
    row |= {"tools": '[{"name": "f"}]', "domain": "d", "split": "test", "id": 1}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    [found] = records(tmp_path / "a.parquet")
    assert found == parse_record(row, "", found.origin)
