import json
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

import trimtab
from tests.support.cli import assert_refused, run_cli
from tests.support.generation import run
from tests.support.ggufs import rewrite, stock_logits
from tests.support.servers import AS_WEATHER, HELLO, TOOLS, Server, serving
from tests.support.tiny import TEMPLATE
from trimtab.engine.model import Engine
from trimtab.server import hosting
from trimtab.text.pieces import BytePairs

pytestmark = pytest.mark.xdist_group("server")

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
FORECASTS = [{"city": city, "days": days} for city in ("Oslo", "São Paulo") for days in range(1, 10)]


@pytest.fixture(scope="module")
def server(roomy):
    with serving(roomy, parallel=3, context=400, max_body="20KB") as server:
        yield server


@pytest.fixture
def batches(monkeypatch):
    """Record how many sequences each batch had. The engine stands still while `go` is cleared."""
    seen = SimpleNamespace(sizes=[], go=threading.Event())
    feed_each = Engine.feed_each

    def watched(self, runs, *rest, **named):
        seen.sizes.append(len(runs))
        assert seen.go.wait(60)
        return feed_each(self, runs, *rest, **named)

    monkeypatch.setattr(Engine, "feed_each", watched)
    return seen


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def admitted(server):
    health = server.json("/health")
    return health["running"] + health["waiting"]


def test_an_answer_is_what_run_gives_whole_or_streamed(server, roomy):
    expected = run(roomy, temperature=1, min_p=0, seed=5, max_tokens=40)
    whole = server.chat(seed=5)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected.text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (expected.prompt_tokens, 40)
    assert not whole.model_extra
    *pieces, last = server.chat(seed=5, stream=True, stream_options={"include_usage": True})
    assert "".join(piece.choices[0].delta.content for piece in pieces) == expected.text
    assert (pieces[0].choices[0].delta.role, pieces[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    stop = expected.text[20:23]
    stopped = server.chat(seed=5, stop=stop).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (expected.text.partition(stop)[0], "stop")
    assert server.client.models.retrieve(server.client.models.list().data[0].id).id == whole.model == "m.gguf"


def test_completions_take_batches_and_give_stock_logprobs(server, model):
    prompts = [[5, 6, 7], [9]]
    ask = {"model": "m", "max_tokens": 1, "temperature": 0, "logprobs": 3, "n": 2}
    response = server.client.completions.create(prompt=prompts, **ask)
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (4, 4)
    for choice in response.choices:
        expected = torch.tensor(stock_logits(model("llama"), prompts[choice.index // 2])[-1]).log_softmax(-1)
        assert choice.logprobs.token_logprobs == pytest.approx([float(expected.max())], abs=0.01)
    pieces = list(server.client.completions.create(prompt="the", model="m", seed=1, logprobs=0, stream=True))
    whole = server.client.completions.create(prompt="the", model="m", seed=1, logprobs=0).choices[0]
    assert "".join(piece.choices[0].text for piece in pieces) == whole.text
    assert [at for piece in pieces for at in piece.choices[0].logprobs.text_offset] == whole.logprobs.text_offset


def test_chat_logprobs_spell_the_answer(server):
    choice = server.chat(temperature=0, logprobs=True, top_logprobs=4).choices[0]
    spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelled.decode(errors="replace") == choice.message.content
    for entry in choice.logprobs.content:
        values = [one.logprob for one in entry.top_logprobs]
        assert (len(values), values[0], sorted(values, reverse=True)) == (4, entry.logprob, values)


def test_bias_and_penalties_change_the_tokens(server):
    def ids(**fields):
        return server.chat(temperature=0, max_tokens=6, extra_body={"return_output_ids": True}, **fields).output_ids

    assert ids(logit_bias={"70": 100}) == [70] * 6
    assert sorted(ids(logit_bias={"70": 100, "71": 100}, frequency_penalty=2)) == [70] * 3 + [71] * 3
    assert len(set(ids(presence_penalty=2))) == 6
    assert ids(logit_bias={"0": 100}) == [0]
    assert server.chat(logit_bias={"0": 100}, extra_body={"ignore_eos": True}).usage.completion_tokens == 40


@pytest.mark.parametrize("seed", range(3))
def test_a_schema_and_a_forced_call_hold_even_a_random_model(server, seed):
    choice = server.chat(seed=seed, response_format=AS_WEATHER, max_tokens=99).choices[0]
    assert json.loads(choice.message.content) in FORECASTS
    ask = {"seed": seed, "tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 99}
    choice = server.chat(**ask).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments) in FORECASTS
    with server.client.chat.completions.stream(model="m", messages=HELLO, **ask) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.content, message.tool_calls[0].function.arguments) == ("", call.function.arguments)


def test_tools_and_their_results_go_through_the_template(exported, tmp_path):
    calls = "{% for call in m.tool_calls or [] %}<{{ call.function.name }}>{% endfor %}"
    template = "{% for t in tools %}[{{ t.function.name }}]{% endfor %}" + TEMPLATE.replace("{{ eos", calls + "{{ eos")
    with serving(rewrite(exported("llama"), tmp_path / "m.gguf", {"tokenizer.chat_template": template})) as server:
        message = (
            server.chat(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "time"}}).choices[0].message
        )
        chat = [*HELLO, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "noon"}]
        ids = server.chat(tools=TOOLS, messages=chat, extra_body={"return_input_ids": True}).input_ids
        text = "[weather][time]<|turn|>user\nthe river<|end|>\n<|turn|>assistant\n<time><|end|>\n<|turn|>tool\n"
        text += "noon<|end|>\n<|turn|>assistant\n"
        expected = server.json("/generate", {"text": text})["meta_info"]["origin_input_ids"]
    assert ids == expected


def test_concurrent_requests_share_batches_and_prefixes_and_change_no_answer(server, batches):
    def ask(number):
        chat = [{"role": "system", "content": "long words " * 20}, {"role": "user", "content": "the " * number}]
        return server.chat(messages=chat, seed=number, max_tokens=10 + 3 * number, logprobs=True)

    with ThreadPoolExecutor(8) as pool:
        together = pool.map(ask, range(8))
        wait_until(lambda: admitted(server) == 8)
        batches.go.set()
    together = list(together)
    assert max(batches.sizes) == 3
    assert sum(one.usage.prompt_tokens_details.cached_tokens > 100 for one in together) == 7
    assert [one.choices for one in together] == [ask(number).choices for number in range(8)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_clients_who_leave_free_it(stream, exported, batches):
    with serving(exported("llama"), parallel=1, max_queue=1) as server:
        body = json.dumps({"messages": HELLO, "stream": stream, "ignore_eos": True})
        clients = [socket.create_connection(server.url.removeprefix("http://").split(":")) for _ in range(2)]
        for client in clients:
            client.sendall(
                f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
        wait_until(lambda: admitted(server) == 2 and batches.sizes)
        with pytest.raises(openai.RateLimitError):
            server.chat()
        for client in clients:
            client.close()
        wait_until(lambda: server.call(CHAT, {"messages": [3], "n": 2})[0] == 400)  # there is room to look at it
        batches.go.set()
        assert server.chat(max_tokens=1).usage.completion_tokens == 1
    assert len(batches.sizes) <= 3


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (CHAT, b"{", 400, "Invalid JSON"),
        (CHAT, b"[" * 5000, 400, "recursion"),
        (CHAT, b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "Invalid JSON"),
        (CHAT, {"messages": [{"role": "king", "content": ""}]}, 400, "role"),
        (CHAT, {"messages": HELLO, "temperature": float("nan")}, 400, "temperature"),
        (CHAT, {"messages": HELLO, "n": 10**12}, 400, "split it"),
        (CHAT, {"messages": HELLO, "tool_choice": "required"}, 400, "tool_choice"),
        (CHAT, {"messages": HELLO, "logit_bias": {"999": 1}}, 400, "token id"),
        (CHAT, {"messages": HELLO, "toploc_verification_fingerprint_to_validate": ""}, 400, "--toploc-verification"),
        (
            CHAT,
            {"messages": HELLO, "response_format": AS_WEATHER | {"json_schema": {"schema": {"type": 1}}}},
            400,
            "schema",
        ),
        (COMPLETIONS, {"prompt": "a" * 500, "stream": True}, 400, "context holds 400"),
        (COMPLETIONS, {"prompt": ""}, 400, "no tokens"),
        (COMPLETIONS, {"prompt": [999]}, 400, "token id"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        (COMPLETIONS, {"prompt": "a" * 20_000}, 413, "--max-body"),
        (COMPLETIONS, [b" " * 9000] * 3, 413, "--max-body"),
        ("/generate", {"text": ["a"] * 3, "sampling_params": [{}, {}]}, 400, "sampling_params"),
        ("/v1/models/other", None, 404, "m.gguf"),
        ("/nowhere", None, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_take_openais_shape(server, path, body, status, words):
    got, text = server.call(path, body)
    error = json.loads(text)["error"]
    assert (got, set(error)) == (status, {"message", "type", "param", "code"})
    assert words in error["message"]


FIELDS = "messages prompt text input_ids tools tool_choice response_format stop seed top_p top_k temperature logit_bias"
VALUES = st.recursive(
    st.sampled_from([None, True, -1, 0, 2, 1e308, 1e-320, 10**30, "", "user", "{", "json_object", HELLO, TOOLS]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "function", "json_schema", "n", "5"]), inner)
    ),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from([*FIELDS.split(), "sampling_params"]), VALUES, min_size=1, max_size=2))
def test_no_body_gets_a_server_error(server, fields):
    body = {"messages": HELLO, "prompt": "a", "text": "a", "max_tokens": 2, "sampling_params": {"max_new_tokens": 2}}
    assert {server.call(path, body | fields)[0] for path in (CHAT, COMPLETIONS, "/generate")} <= {200, 400}


def test_a_failure_in_the_engine_reaches_the_client_and_the_server_goes_on(server, monkeypatch):
    expected = server.chat(seed=1).choices
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "logits", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError):
            server.chat()
        with pytest.raises(openai.APIError, match="failed to answer"):
            list(server.chat(stream=True))
    assert server.chat(seed=1).choices == expected


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": "word " * 3900}),
        ("/generate", {"text": ["a", "word " * 3900]}),
        (CHAT, {"messages": [{"role": "user", "content": "word " * 20}] * 140}),
    ],
    ids=["prompt", "batch", "turns"],
)
def test_a_text_far_past_the_context_is_refused_from_its_start(server, monkeypatch, path, body):
    read = []
    encode = BytePairs.encode
    monkeypatch.setattr(BytePairs, "encode", lambda self, text: read.append(len(text)) or encode(self, text))
    status, text = server.call(path, body)
    assert (status, json.loads(text)["error"]["code"]) == (400, "context_length_exceeded")
    assert 0 < sum(read) < 5000


def test_metrics_count_what_clients_were_told(server):
    def scrape():
        families = text_string_to_metric_families(server.call("/metrics")[1])
        return Counter({(one.name, *one.labels.values()): one.value for each in families for one in each.samples})

    wait_until(lambda: not admitted(server))
    before = scrape()
    usages = [server.chat(seed=1).usage for _ in range(2)]
    server.call(CHAT, b"{")
    server.call("/made/up")
    gained = scrape() - before
    assert gained["trimtab_prompt_tokens_total",] == sum(usage.prompt_tokens for usage in usages)
    assert gained["trimtab_cached_tokens_total",] == sum(usage.prompt_tokens_details.cached_tokens for usage in usages)
    assert gained["trimtab_generation_tokens_total",] == sum(usage.completion_tokens for usage in usages)
    assert gained["trimtab_time_to_first_token_seconds_count",] == 2
    responses = {key[1:]: count for key, count in gained.items() if key[0] == "trimtab_responses_total"}
    assert responses == {(CHAT, "200"): 2, (CHAT, "400"): 1, ("", "404"): 1, ("/metrics", "200"): 1}


def test_only_pages_from_the_named_origins_may_call(server, roomy):
    page = "http://localhost:3000"
    allowed = "access-control-allow-origin"
    preflight = {"access_control_request_method": "POST", "access_control_request_headers": "authorization"}
    assert allowed not in server.headers("GET", "/health", origin=page)[1]
    assert allowed not in server.headers("OPTIONS", CHAT, origin=page, **preflight)[1]
    with serving(roomy, cors_origin="http://LOCALHOST:3000/", api_key="k") as named:
        status, headers = named.headers("OPTIONS", CHAT, origin=page, **preflight)
        assert (status, headers[allowed], headers["access-control-allow-headers"]) == (200, page, "authorization")
        status, headers = named.headers("GET", "/metrics", origin=page)
        assert (status, headers[allowed]) == (401, page)
        assert allowed not in named.headers("OPTIONS", CHAT, origin="http://localhost:3001", **preflight)[1]
    with pytest.raises(trimtab.InputError, match="not an origin"):
        trimtab.ServeOptions(model=roomy, cors_origin="localhost:3000")


@pytest.mark.parametrize("grace", [0, 60])
def test_stopping_gives_a_503_to_new_requests_and_to_those_that_outlast_the_grace(grace, roomy, batches, monkeypatch):
    monkeypatch.setattr(hosting, "GRACE_SECONDS", grace)

    def meanwhile():
        try:
            if not grace:
                return [answer.result() for answer in answers]
            wait_until(lambda: server.call("/health")[0] == 503)
            return server.call(CHAT, ask)
        finally:
            batches.go.set()

    ask = {"messages": HELLO, "max_tokens": 2}
    with ThreadPoolExecutor(3) as pool, serving(roomy) as server:
        answers = [pool.submit(server.call, CHAT, ask | {"stream": stream}) for stream in (False, True)]
        wait_until(lambda: admitted(server) == 2 and batches.sizes)
        time.sleep(0.1)  # for the stream to begin
        late = pool.submit(meanwhile)
    whole, (_, stream) = (answer.result() for answer in answers)
    status, text = late.result() if grace else whole
    assert (status, json.loads(text)["error"]["type"]) == (503, "server_error")
    assert stream.endswith(f"data: {'[DONE]' if grace else text}\n\n")
    assert whole[0] == (200 if grace else 503)


def test_the_command_demands_its_key_needs_no_torch_and_stops_on_ctrl_c(exported):
    program = "import sys; sys.modules['torch'] = None; from trimtab.cli.main import main; main()"
    flags = ["--port", "0", "--api-key", "secret", "--toploc-verification", "--threads", "1"]
    with subprocess.Popen(
        [sys.executable, "-c", program, "serve", exported("llama"), *flags], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = next(line for line in process.stderr if "Serving" in line).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            assert Server(url, "secret").chat().receipt
            stranger = Server(url, "wrong")
            assert stranger.json("/health")["status"] == "ok"
            for ask in (stranger.chat, stranger.client.models.list):
                with pytest.raises(openai.AuthenticationError):
                    ask()
            assert_refused(
                run_cli("serve", exported("llama"), "--port", url.rpartition(":")[2]), "another --host or --port"
            )
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (0, "")
