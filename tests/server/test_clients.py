"""What harnesses and agents need of the server: a scored prompt, the tokenizer, and the Responses API."""

import json
import re

import openai
import pytest
import torch
from transformers import AutoTokenizer

import trimtab
from tests.support.cli import run_cli
from tests.support.ggufs import stock_logits
from tests.support.old_server import writing_format
from tests.support.servers import HELLO, TOOLS, WEATHER, serving

pytestmark = pytest.mark.xdist_group("clients")

TEXT = "the old river carries seven stones under a lamp. " * 9  # more tokens than one step reads
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS] + [{"type": "web_search"}]


@pytest.fixture(scope="module")
def server(roomy):
    with serving(roomy, context=900, toploc_verification=True) as server:
        yield server


def complete(server, **fields):
    return server.client.completions.create(**{"model": "m", "prompt": TEXT, "echo": True, "temperature": 0} | fields)


def respond(server, **fields):
    usual = {"model": "m", "input": "the river", "temperature": 0, "max_output_tokens": 12}
    return server.strict_client.responses.create(**usual | fields)


def checks(file, folder, response, request):
    (folder / "response").write_text(response, newline="")
    (folder / "request").write_text(json.dumps(request))
    options = trimtab.VerifyOptions(model=file, response=folder / "response", request=folder / "request", threads=1)
    return [verdict.check for verdict in trimtab.verify(options).verdicts]


def prompt_of(response):
    return response.model_extra["receipt"]["prompt_ids"]


def test_echo_scores_the_prompt_as_transformers_does_even_when_it_is_cached(model, exported):
    ids = AutoTokenizer.from_pretrained(model("llama"))(TEXT).input_ids
    expected = torch.tensor(stock_logits(model("llama"), ids)).log_softmax(-1)[:-1]
    with serving(exported("llama")) as server:
        plain = complete(server, echo=False, max_tokens=2).choices[0]
        [choice], [alone] = (complete(server, logprobs=1, max_tokens=count).choices for count in (2, 0))
        pieces = [piece.choices[0] for piece in complete(server, logprobs=1, max_tokens=2, stream=True)]
    scores = choice.logprobs
    assert len(ids) > 128
    assert (choice.text, alone.text) == (TEXT + plain.text, TEXT)
    assert (scores.token_logprobs[0], scores.top_logprobs[0], len(scores.tokens)) == (None, None, len(ids) + 2)
    assert scores.token_logprobs[1:-2] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=0.01)
    assert [max(top.values()) for top in scores.top_logprobs[1:-2]] == pytest.approx(
        expected.amax(1).tolist(), abs=0.01
    )
    assert all(TEXT.startswith(token, at) for token, at in zip(scores.tokens[:-2], scores.text_offset, strict=False))
    assert alone.logprobs.token_logprobs == scores.token_logprobs[:-2]
    assert "".join(piece.text for piece in pieces) == choice.text
    assert [value for piece in pieces for value in piece.logprobs.token_logprobs] == scores.token_logprobs


def test_the_tokenizer_is_served_under_vllms_fields_and_llama_cpps(server, model):
    stock = AutoTokenizer.from_pretrained(model("llama"))
    text = "São<|turn|> lamp"
    ids = stock(text).input_ids
    for body in ({"prompt": text}, {"prompt": text, "add_special_tokens": False}, {"content": text}):
        assert server.json("/tokenize", body) == {"tokens": ids, "count": len(ids), "max_model_len": 900}
    assert server.json("/detokenize", {"tokens": ids}) == {"prompt": text, "content": text}
    tokens = dict.fromkeys(("bos_token", "eos_token"), stock.eos_token)  # the config names the BOS
    assert server.json("/tokenizer_info") == tokens | {"chat_template": stock.chat_template}
    refused = [("/tokenize", {"prompt": "a" * 250_001}), ("/tokenize", {}), ("/detokenize", {"tokens": [320]})]
    assert [server.call(*one)[0] for one in refused] == [400] * 3


def test_a_response_is_the_chats_answer_whole_or_streamed(server):
    messages = [{"role": "system", "content": "a lamp"}, {"role": "user", "content": "the river"}]
    chat = server.chat(messages=messages, temperature=0, max_tokens=12)
    whole = respond(server, instructions="a lamp")
    assert (whole.output_text, whole.status) == (chat.choices[0].message.content, "incomplete")
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (chat.usage.prompt_tokens, 12)
    assert whole.incomplete_details.reason == "max_output_tokens"
    events = list(respond(server, instructions="a lamp", stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(one.delta for one in events if one.type == "response.output_text.delta") == whole.output_text
    assert (events[-1].type, events[-1].response.output_text) == ("response.incomplete", whole.output_text)


def test_a_call_is_streamed_and_goes_back_in_with_its_result(server):
    forced = {"tools": FLAT_TOOLS, "tool_choice": {"type": "function", "name": "weather"}, "max_output_tokens": 200}
    with server.client.responses.stream(model="m", input="the river", temperature=0, **forced) as stream:
        [done] = [event.item for event in stream if event.type == "response.output_item.done"]
        [call] = stream.get_final_response().output
    assert (call.name, call.arguments, set(json.loads(call.arguments))) == ("weather", done.arguments, {"city", "days"})

    question = {"role": "user", "content": [{"type": "input_text", "text": "the river"}]}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    answer = respond(server, input=[question, done.model_dump(), result], tools=FLAT_TOOLS)
    made = {"id": call.call_id, "type": "function", "function": {"name": "weather", "arguments": call.arguments}}
    turns = [{"role": "user", "content": "the river"}, {"role": "assistant", "content": "", "tool_calls": [made]}]
    turns.append({"role": "tool", "tool_call_id": call.call_id, "content": "rain"})
    assert prompt_of(answer) == prompt_of(server.chat(messages=turns, tools=TOOLS, max_tokens=1))


def test_a_namespaces_functions_are_called_under_their_own_names(server, roomy, tmp_path):
    sky = {"type": "namespace", "name": "sky", "description": "Of the sky.", "tools": FLAT_TOOLS[:1]}
    ask = {"input": "the river", "tools": [sky], "max_output_tokens": 200}
    ask["tool_choice"] = {"type": "function", "namespace": "sky", "name": "weather"}
    answer = respond(server, **ask)
    [call] = answer.output
    assert [tool.to_dict() for tool in answer.tools] == [sky]
    assert (call.namespace, call.name, set(json.loads(call.arguments))) == ("sky", "weather", {"city", "days"})
    assert checks(roomy, tmp_path, answer.to_json(), ask | {"temperature": 0}) == [None]

    def prompt_after(made):
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
        return prompt_of(respond(server, input=[{"role": "user", "content": "the river"}, made, result]))

    assert prompt_after(call.to_dict()) == prompt_after(call.to_dict() | {"name": "sky__weather", "namespace": None})
    with pytest.raises(openai.BadRequestError, match="rename one"):
        respond(server, tools=[sky, {"type": "function", "name": "sky__weather"}])


def test_what_an_old_server_ignored_is_refused_or_honoured_and_its_receipts_verify(server, roomy, tmp_path):
    older = {"messages": HELLO, "max_tokens": 2, "functions": [TOOLS[0]["function"]]}
    status, text = server.call("/v1/chat/completions", older)
    assert (status, "send tools" in text) == (400, True)
    plain = {"input": "the river", "max_output_tokens": 2}
    with writing_format(3), serving(roomy, toploc_verification=True) as old:
        chat = old.call("/v1/chat/completions", older | {"functions": None})[1]
        response = old.call("/v1/responses", plain)[1]
    assert checks(roomy, tmp_path, chat, older) == [None]
    namespaced = plain | {"tools": [{"type": "namespace", "name": "sky", "tools": FLAT_TOOLS}]}
    assert checks(roomy, tmp_path, response, namespaced) == [None]
    assert checks(roomy, tmp_path, server.call("/v1/responses", plain)[1], namespaced) == ["request"]


@pytest.mark.parametrize("fields", [{}, {"tools": FLAT_TOOLS, "tool_choice": {"type": "function", "name": "weather"}}])
def test_a_saved_stream_verifies_only_if_every_event_is_true(server, roomy, tmp_path, fields):
    ask = {"input": "the river", "temperature": 0, "max_output_tokens": 200 if fields else 3, "stream": True} | fields
    stream = server.call("/v1/responses", ask)[1]
    assert checks(roomy, tmp_path, f": ping\n\n{stream}{stream}".replace("\n", "\r\n"), ask) == [None, None]
    assert checks(roomy, tmp_path, stream.rpartition("event: ")[0] + stream, ask) == ["receipt", None]
    before, _, last = stream.rpartition("event: ")
    places = [found.end() for found in re.finditer(r'"(?:delta|text|arguments)": "', before)]
    forgeries = "".join(f"{before[:place]}!{before[place:]}event: {last}" for place in places)
    assert len(places) > 3
    assert checks(roomy, tmp_path, forgeries, ask) == ["text"] * len(places)
    events = re.findall(r"event: .*?\n\n", before, re.DOTALL)
    [done] = (event for event in events if "output_item.done" in event)
    delta = next(event for event in events if ".delta" in event)
    hidden = re.sub(r"response\.\w+\.delta", "response.in_progress", delta)
    forgeries = [stream.replace(done, ""), stream.replace(done, 2 * done), stream.replace(delta, hidden)]
    assert checks(roomy, tmp_path, "".join(forgeries), ask) == ["text"] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_fails_if_a_client_would_show_or_bill_it_otherwise(server, roomy, tmp_path, stream):
    ask = {"input": "the river", "temperature": 0, "max_output_tokens": 3, "stream": stream}
    honest = server.call("/v1/responses", ask)[1]
    forgeries = [
        honest.replace('"type": "output_text"', '"type": "refusal"', 1),
        honest.replace('"annotations": []', '"annotations": [{"type": "url_citation"}]', 1),
        honest.replace('"annotations": []', '"refusal": "no"', 1),
        honest.replace('"cache_write_tokens": ', '"cache_write_tokens": 999'),
        honest.replace('"reasoning_tokens": ', '"reasoning_tokens": 999'),
    ]
    found = checks(roomy, tmp_path, "\n".join([honest, *forgeries]), ask)
    assert found == [None, "text", "text", "text", "usage", "usage"]


def test_without_a_request_the_verdict_says_what_it_leaves_open(server, roomy, tmp_path):
    (tmp_path / "response.json").write_text(respond(server).to_json())
    *_, unchecked, verdict = run_cli("verify", roomy, tmp_path / "response.json").stdout.splitlines()
    assert unchecked.startswith("Not checked: that the prompt")
    assert verdict.startswith("Passed")
    assert "not that they answer your request" in verdict


def test_a_responses_format_binds(server):
    answer = respond(
        server, text={"format": {"type": "json_schema", "name": "w", "schema": WEATHER}}, max_output_tokens=99
    )
    assert (answer.status, set(json.loads(answer.output_text))) == ("completed", {"city", "days"})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]}, "input"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
        ({"input": None}, "input"),
        ({"tools": [{"type": "custom", "name": "apply_patch"}]}, "as a function"),
        ({"tools": [{"type": "namespace", "name": "files", "tools": [{"name": "read"}]}]}, "as a function"),
    ],
)
def test_what_needs_state_or_sight_or_another_kind_of_tool_is_refused(server, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        respond(server, **fields)


def test_receipts_cover_an_echo_and_a_response(server, roomy, tmp_path):
    requests = [{"prompt": "the river", "echo": True, "max_tokens": 3}, {"input": "a lamp", "max_output_tokens": 3}]
    honest = [server.json(*one) for one in zip(("/v1/completions", "/v1/responses"), requests, strict=True)]
    forged = json.loads(json.dumps(honest))
    forged[0]["choices"][0]["text"] = forged[0]["choices"][0]["text"].replace("river", "stone")
    forged[1]["output"][0]["content"][0]["text"] += "!"
    forged[1]["id"] += "2"
    for name, values in {"responses": honest + forged, "requests": requests * 2}.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, values)))
    files = {"response": tmp_path / "responses.jsonl", "request": tmp_path / "requests.jsonl"}
    result = trimtab.verify(trimtab.VerifyOptions(model=roomy, **files))
    assert [one.check for one in result.verdicts] == [None, None, "text", "text"]
