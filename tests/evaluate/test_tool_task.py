"""`--task tool`: calls are compared as values, in whatever form the model's template writes them."""

import json
import re

import pytest

import trimtab
from tests.support.chat_templates import FAMILIES
from tests.support.ggufs import rewrite
from tests.support.scripted import script_answers
from tests.support.tiny import write_lines
from trimtab.data.records import Record
from trimtab.evaluate.tool_calls import CallReader
from trimtab.formats.gguf.header import read_gguf

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}, "text": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": SCHEMA}}
    for name in ("add", "find")
]


def calling(name, **arguments):
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def logged(number):
    """A third of the chats add, a third find, and a third need no tool."""
    reply = [calling("add", n=number), calling("find", n=str(number)), {"role": "assistant", "content": "Hi"}][
        number % 3
    ]
    return {"messages": [{"role": "user", "content": f"case {number}"}, reply], "tools": TOOLS}


@pytest.fixture
def gate(exported, tmp_path):
    files = [
        rewrite(exported("llama", quant), tmp_path / f"{quant}.gguf", {"llama.context_length": 2000})
        for quant in ("f16", "q4_0")
    ]

    def run(lines, **options):
        data = write_lines(tmp_path / "log.jsonl", lines)
        return trimtab.gate(trimtab.GateOptions(original=files[0], candidate=files[1], data=data, tokens=8, **options))

    return run


def reply(prompt, is_original):
    """The candidate gets every `find` wrong, and calls a tool in one chat that needs none."""
    number = int(re.search(r"case (\d+)", prompt)[1])
    if number % 3 == 2 and (is_original or number > 2):
        return "Good day."
    name = "find" if number % 3 == 1 and is_original else "add"
    return f'<tool_call>\n{{"arguments":{{"n":{number}.0}},"name":"{name}"}}\n</tool_call>'


def test_each_tool_and_each_turn_without_a_call_is_marked(gate, monkeypatch, tmp_path):
    script_answers(monkeypatch, reply)
    result = gate([logged(number) for number in range(12)], out=tmp_path / "report.html")
    task = result.task
    assert (task.name, task.is_chosen, task.solved, task.lost) == ("tool", True, 12, 5)
    assert {name: (part.original, part.candidate) for name, part in task.tools.items()} == {
        "(no call)": (1, 0.75),
        "add": (1, 1),
        "find": (1, 0),
    }
    assert ">find</td>" in (tmp_path / "report.html").read_text()


def test_calls_before_a_chats_last_answer_are_asked_for_too(gate, monkeypatch):
    script_answers(monkeypatch, lambda prompt, _: "Done." if "result" in prompt else reply(prompt, True))
    ending = [{"role": "tool", "content": "result"}, {"role": "assistant", "content": "It is done."}]
    lines = [logged(number) for number in range(0, 60, 3)]
    task = gate([line | {"messages": line["messages"] + ending} for line in lines], task="tool").task
    assert (task.problems, task.solved, list(task.tools)) == (20, 20, ["(no call)", "add"])


def test_a_python_task_gets_the_expected_calls(gate, monkeypatch):
    script_answers(monkeypatch, reply)
    references = []

    def marker(prompt, answer, reference):
        references.append(reference)
        return trimtab.mark("tool", answer, reference)

    task = gate([logged(number) for number in (0, 2, 3, 5)], task=marker).task
    assert (task.solved, task.lost) == (4, 1)
    assert {'[{"name": "add", "arguments": {"n": 3}}]', "Hi"} < set(references)


def test_chats_with_no_tools_are_refused(gate):
    with pytest.raises(trimtab.InputError, match="needs chats with tools"):
        gate([{"prompt": text, "response": "b"} for text in "abc"], task="tool")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_is_read_back_from_each_familys_own_tokens(exported, name):
    tokenizer = FAMILIES[name].tokenizer(read_gguf(exported("llama")))
    turns = [{"role": "user", "content": "case"}, calling("add", n=7, text="7")]
    prompt = tokenizer.encode_prompt(turns[:1], TOOLS)
    ids, scored = tokenizer.encode_chat(turns, TOOLS)
    answer = [token for token in ids[scored.index(True) :] if token not in tokenizer.stop_ids]
    reader = CallReader.of(Record(turns, "", "", TOOLS), prompt, tokenizer, [])
    if reader.format.prompt_ends == "inside":
        answer = tokenizer.encode_piece(reader.format.thought_format.closing) + answer
    assert json.loads(reader.answered(answer, stopped=True)) == [{"name": "add", "arguments": {"n": 7, "text": "7"}}]
    assert reader.answered(answer, stopped=False) == "[]"
