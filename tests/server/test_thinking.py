"""Thoughts, calls and penalties through the server, `run`, `chat` and `verify`. A script stands in for the sampler."""

import json
from contextlib import ExitStack
from dataclasses import replace
from datetime import date
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, SequenceBiasLogitsProcessor
from transformers.utils.chat_template_utils import render_jinja_template

import trimtab
from tests.support.chat_templates import CHANNEL, FAMILIES, NEXT
from tests.support.cli import assert_refused, run_cli
from tests.support.ggufs import rewrite
from tests.support.old_server import writing_format
from tests.support.servers import AS_WEATHER, HELLO, TOOLS, serving
from tests.support.tiny import chats, write_lines
from trimtab.engine.grammar import Grammars
from trimtab.engine.request import GenerationRequest, LogitsProcessor
from trimtab.engine.sampling import SamplingParams
from trimtab.formats.gguf.header import read_gguf
from trimtab.server.requests import ChatRequest
from trimtab.text.gguf_tokenizer import GgufTokenizer

pytestmark = pytest.mark.xdist_group("thinking")

CHAT = "/v1/chat/completions"
ASK = {"messages": HELLO, "max_tokens": 200, "seed": 1}
FORECAST = '{"city": "Oslo", "days": 2}'
THOUGHTS = {  # as each family's model writes one. Granite's tags are plain tokens
    "qwen3.5": "Easy.\n</think>",
    "ministral3": "[THINK]Easy.[/THINK]",
    "granite3": "<think>Easy.</think>",
    "gpt-oss": CHANNEL("analysis") + "Easy." + NEXT + CHANNEL("final"),
}


@pytest.fixture(scope="module")
def family(roomy, tmp_path_factory):
    """`family(name)` has a tiny model's `file` with that family's template, its `tokenizer`, and a `server`."""
    made = {}
    header = read_gguf(roomy)

    def make(name):
        if name not in made:
            keys = FAMILIES[name].metadata(header)
            file = rewrite(roomy, tmp_path_factory.mktemp("family") / "m.gguf", keys)
            server = servers.enter_context(serving(file, toploc_verification=True, draft="off"))
            made[name] = SimpleNamespace(file=file, server=server, tokenizer=GgufTokenizer(read_gguf(file)))
        return made[name]

    with ExitStack() as servers:
        yield make


@pytest.fixture
def script(monkeypatch):
    """Make every answer spell a text and end, as far as the constraints let it. A forced token skips none of it."""

    def follow(model, text):
        ids = [*model.tokenizer.encode_piece(text), 0]
        answer = {"position": -2, "left": []}

        def sample(self, logits, position):
            left = answer["left"] if position == answer["position"] + 1 else list(ids)
            token = left.pop(0) if left and np.isfinite(logits[left[0]]) else int(logits.argmax())
            answer.update(position=position, left=left)
            return token

        monkeypatch.setattr(SamplingParams, "sample", sample)

    return follow


@pytest.fixture
def verify(tmp_path):
    def run(file, *pairs):
        for name, values in zip(("request", "response"), zip(*pairs, strict=True), strict=True):
            (tmp_path / name).write_text("\n".join(one if isinstance(one, str) else json.dumps(one) for one in values))
        paths = {name: tmp_path / name for name in ("request", "response")}
        return trimtab.verify(trimtab.VerifyOptions(model=file, threads=1, **paths))

    return run


def checks(result):
    return [verdict.check for verdict in result.verdicts]


def message_of(model, verify, **fields):
    """Return the answer's message, once it is known to be the same when it is streamed, and to verify both ways."""
    ask = ASK | fields
    streamed = ASK | fields | {"stream": True}
    whole = model.server.json(CHAT, ask)
    stream = model.server.call(CHAT, streamed)[1]
    message = whole["choices"][0]["message"]
    deltas = [json.loads(event[6:])["choices"][0]["delta"] for event in stream.strip().split("\n\n")[:-1]]
    for key in ("content", "reasoning_content"):
        assert "".join(delta.get(key) or "" for delta in deltas) == (message.get(key) or "")
    assert checks(verify(model.file, (ask, whole), (streamed, stream))) == [None, None]
    calls = [tuple(call["function"].values()) for call in message.get("tool_calls", [])]
    return message.get("reasoning_content"), message["content"], calls


@pytest.mark.parametrize("name", THOUGHTS)
def test_a_response_counts_the_tokens_of_its_reasoning(family, script, verify, name):
    model = family(name)
    script(model, THOUGHTS[name] + "So the river.")
    ask = {"model": "m", "input": "the river", "max_output_tokens": 200}
    *_, last = model.server.strict_client.responses.create(**ask, stream=True)
    thought = model.tokenizer.encode_piece("".join(THOUGHTS[name].partition("Easy.")[:2]))
    assert last.response.usage.output_tokens_details.reasoning_tokens == len(thought)
    stream = model.server.call("/v1/responses", ask | {"stream": True})[1]
    assert checks(verify(model.file, (ask, stream))) == [None]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "qwen3.5",
            "So.<tool_call><function=weather><parameter=city>Oslo</parameter><parameter=days>2</parameter></function></tool_call>",
        ),
        ("ministral3", f"So.[TOOL_CALLS]weather[ARGS]{FORECAST}"),
        ("gpt-oss", f"So.{NEXT}{CHANNEL('commentary to=functions.weather <|constrain|>json')}{FORECAST}"),
    ],
    ids=lambda value: value[:10],
)
def test_a_thought_text_and_a_call_arrive_apart(family, script, verify, name, text):
    script(family(name), THOUGHTS[name] + text)
    assert message_of(family(name), verify, tools=TOOLS) == ("Easy.", "So.", [("weather", FORECAST)])


@pytest.mark.parametrize("name", THOUGHTS)
def test_a_schema_and_a_forced_call_bind_after_the_thought(family, script, verify, name):
    model = family(name)
    script(model, THOUGHTS[name] + "No JSON")
    reasoning, content, _ = message_of(model, verify, response_format=AS_WEATHER)
    assert (reasoning, set(json.loads(content))) == ("Easy.", {"city", "days"})
    message = model.server.chat(tools=TOOLS, tool_choice=TOOLS[1], max_tokens=200).choices[0].message
    assert (message.reasoning_content, message.content, message.tool_calls[0].function.name) == ("Easy.", None, "time")


@pytest.mark.parametrize("name", THOUGHTS)
def test_a_budget_closes_the_thought(family, script, name):
    model = family(name)
    script(model, THOUGHTS[name].partition("Easy")[0] + "123456")
    for fields, expected in (
        ({"reasoning_budget_tokens": 2}, ("12", "3456")),
        ({"reasoning_effort": "none"}, (None, "123456")),
    ):
        message = model.server.json(CHAT, ASK | fields)["choices"][0]["message"]
        assert (message.get("reasoning_content"), message["content"]) == expected


def test_the_servers_flag_keeps_the_thought_in_the_content(family, script, verify):
    model = family("ministral3")
    script(model, f"{THOUGHTS['ministral3']}[TOOL_CALLS]weather[ARGS]{FORECAST}")
    with serving(model.file, toploc_verification=True, draft="off", inline_reasoning=True) as server:
        found = message_of(SimpleNamespace(file=model.file, server=server), verify, tools=TOOLS)
    assert found == (None, THOUGHTS["ministral3"], [("weather", FORECAST)])


def test_an_answer_cannot_end_in_its_thought_under_a_schema(family, script):
    model = family("qwen3.5")
    script(model, "Hm")
    choice = model.server.chat(response_format=AS_WEATHER, max_tokens=9).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("", "length")


def test_the_template_gets_its_variables_as_in_transformers(family):
    model = family("qwen3.5")
    off = {"enable_thinking": False}
    for fields, variables in (({}, {}), ({"chat_template_kwargs": off}, off), ({"reasoning_effort": "none"}, off)):
        [expected], _ = render_jinja_template(
            [HELLO],
            chat_template=FAMILIES["qwen3.5"].template,
            add_generation_prompt=True,
            eos_token="<|end|>",
            **variables,
        )
        ids = model.server.json(CHAT, ASK | fields | {"max_tokens": 0, "return_input_ids": True})["input_ids"]
        assert model.tokenizer.decode(ids) == expected
    for fields in ({"chat_template_kwargs": {"messages": []}}, {"reasoning_effort": "some"}, {"repetition_penalty": 0}):
        status, text = model.server.call(CHAT, ASK | fields)
        assert (status, next(iter(fields)) in text) == (400, True)


def test_variables_stay_text_and_system_turns_join_where_only_the_first_may_be_one(roomy, tmp_path):
    template = FAMILIES["qwen3.5"].template.replace(
        "<|turn|>{{", "{{ raise_exception('late') if m.role == 'system' and not loop.first }}<|turn|>{{"
    )
    keys = {"tokenizer.chat_template": "{{ reasoning_effort }}{{ word }}" + template}
    tokenizer = GgufTokenizer(read_gguf(rewrite(roomy, tmp_path / "m.gguf", keys)))
    chat = [{"role": "system", "content": "A"}, *HELLO, {"role": "developer", "content": "B"}]
    body = ChatRequest(messages=chat, reasoning_effort="low", chat_template_kwargs={"word": "<|turn|>"})
    ids = body.generation_request(0, tokenizer, date.today(), 0).prompt_ids
    assert (tokenizer.decode(ids).partition("<|end|>")[0], ids.count(1)) == ("low<|turn|><|turn|>system:A\nB", 3)


def test_receipts_cover_the_thought_and_each_new_field(family, script, verify):
    model = family("qwen3.5")
    script(model, THOUGHTS["qwen3.5"] + "Four.")
    honest = model.server.json(CHAT, ASK)
    [choice] = honest["choices"]
    receipt = honest["receipt"]
    edited = honest | {"choices": [choice | {"message": choice["message"] | {"reasoning_content": "Hard."}}]}
    older = honest | {"receipt": receipt | {"format_version": 2}}
    others = [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "low"}]
    others += [{"reasoning_budget_tokens": 99}, {"repetition_penalty": 1.1}]
    result = verify(model.file, (ASK, edited), (ASK, older), *((ASK | fields, honest) for fields in others))
    assert checks(result) == ["text", "receipt", *["request"] * 4]


def test_an_older_receipt_verifies_with_its_thought_in_the_text_unless_it_ignored_a_switch(family, script, verify):
    model = family("granite3")
    text = THOUGHTS["granite3"] + "Four."
    script(model, text)
    with writing_format(1):
        ask = ASK | {"reasoning_effort": "none"}
        old = model.server.json(CHAT, ask)
    assert (old["choices"][0]["message"]["content"], old["receipt"]["format_version"]) == (text, 1)
    assert verify(model.file, (ASK, old)).passed
    [verdict] = verify(model.file, (ask, old)).verdicts
    assert (verdict.check, "reasoning_effort" in verdict.reason) == ("request", True)


@pytest.mark.parametrize("penalty", [0.7, 1.3])
def test_the_repetition_penalty_is_transformers(family, penalty):
    random = np.random.default_rng(0)
    ids = [5, 9, 9, 70]
    request = GenerationRequest(prompt_ids=list(ids), repetition_penalty=penalty, logit_bias={9: 3, 11: -2})
    processor = LogitsProcessor(request, Grammars(family("qwen3.5").tokenizer, 320))
    stock = SequenceBiasLogitsProcessor({(9,): 3.0, (11,): -2.0}), RepetitionPenaltyLogitsProcessor(penalty)
    for token in (11, 5, 200, 11, 3):
        logits = random.normal(size=320).astype(np.float32)
        expected = stock[1](torch.tensor([ids]), stock[0](torch.tensor([ids]), torch.tensor(logits)[None]))
        assert np.array_equal(processor.process(logits), expected[0].numpy())
        processor.advance(token)
        ids.append(token)


def test_the_repetition_penalty_reaches_every_route_its_receipt_and_run(family, verify):
    model = family("granite3")
    fields = {"temperature": 0, "max_tokens": 12, "repetition_penalty": 50}
    sent = {
        CHAT: ASK | fields,
        "/v1/completions": {"prompt": "a"} | fields,
        "/generate": {"text": "a", "sampling_params": fields},
    }
    pairs = [(body, model.server.json(path, body)) for path, body in sent.items()]
    assert [response["receipt"]["repetition_penalty"] for _, response in pairs] == [50] * 3
    assert checks(verify(model.file, *pairs)) == [None] * 3
    ids = pairs[0][1]["receipt"]["output_ids"]
    options = {"model": model.file, "prompt": "the river", "threads": 1} | fields
    assert trimtab.run(trimtab.RunOptions(**options)).token_ids == ids
    assert trimtab.run(trimtab.RunOptions(**options | {"repetition_penalty": 1})).token_ids != ids


def test_run_shows_the_thought_on_stderr_or_inline(family, script):
    model = family("ministral3")
    text = THOUGHTS["ministral3"] + "Four."
    script(model, text)
    command = ["run", model.file, "--prompt", "a", "--draft", "off", "--threads", 1]
    apart = run_cli(*command)
    assert (apart.stdout, apart.stderr.strip()) == ("Four.\n", "Easy.")
    assert run_cli(*command, "--inline-reasoning").stdout == text + "\n"
    off = run_cli(*command, "--reasoning-effort", "none", "--json")
    assert (json.loads(off.stdout)["reasoning"], "no switch" in off.stderr) == ("", True)
    assert_refused(run_cli(*command, "--raw", "--reasoning-budget", 3), "--reasoning-budget")


@pytest.mark.parametrize("inline", [False, True])
def test_chat_gives_a_thought_back_to_the_template(family, script, inline):
    model = family("qwen3.5")
    script(model, THOUGHTS["qwen3.5"] + "Four.")
    options = trimtab.ChatOptions(model=model.file, draft="off", threads=1, inline_reasoning=inline)
    first, second = trimtab.chat(options, ["the river", "the river"]).answers
    said = {"role": "assistant", "content": "Four.", "reasoning_content": "Easy."}
    assert second.prompt_tokens == len(model.tokenizer.encode_prompt([*HELLO, said, *HELLO]))
    assert (first.reasoning, first.text) == (("", "Easy.\n</think>Four.") if inline else ("Easy.", "Four."))


def test_the_gate_asks_with_thinking_off(family, tmp_path):
    file = family("qwen3.5").file
    data = write_lines(tmp_path / "d.jsonl", chats(4))
    options = {"data": data, "tokens": 64, "generate": 1, "max_tokens": 2, "reasoning_effort": "none"}
    [pair] = trimtab.gate(trimtab.GateOptions(original=file, candidate=file, **options)).generation.answers
    assert (pair.prompt.endswith("<think>\n</think>"), bool(pair.original.final)) == (True, True)


@pytest.mark.parametrize(
    ("shown", "expected"),
    [("{{ m.tools }}", "system:{tools}<|end|>"), ("{{ xml_tools }}", "user:{tools}\nthe river<|end|>")],
)
def test_tools_reach_a_template_that_looks_for_them_elsewhere(roomy, shown, expected):
    header = read_gguf(roomy)
    template = "{% for m in messages %}{{ m.role }}:" + shown + "{{ m.content }}<|end|>{% endfor %}"
    tokenizer = GgufTokenizer(replace(header, metadata=header.metadata | {"tokenizer.chat_template": template}))
    body = ChatRequest(messages=HELLO, tools=TOOLS[1:], tool_choice="required")
    new = body.generation_request(0, tokenizer, date.today(), 0)
    with writing_format(1):
        old = body.generation_request(0, tokenizer, date.today(), 0)
    assert tokenizer.decode(new.prompt_ids).startswith(expected.format(tools=json.dumps(TOOLS[1:])))
    assert (tokenizer.decode(old.prompt_ids), new.chat_format.moves_tools) == ("user:the river<|end|>", True)
