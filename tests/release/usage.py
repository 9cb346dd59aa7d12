"""Uses trimtab through its public surface alone, so that the same code runs on every release."""

import json
import shutil
import urllib.request
from pathlib import Path

from typer.testing import CliRunner

import trimtab
from trimtab.cli.app import app

HERE = Path(__file__).resolve().parent
ALL = 100_000  # a budget of tokens that takes every record
CHAT = {"messages": [{"role": "user", "content": "the river"}], "max_tokens": 8, "seed": 3}
TOOLS = [{"type": "function", "function": {"name": "time"}}]
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "stop": ["lamp"], "ignore_eos": True}
SAMPLING |= {"presence_penalty": 0.5, "frequency_penalty": 0.5, "logit_bias": {"70": 2}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "thing", "schema": {"enum": ["river", "stone"]}}}
REQUESTS = {
    "chat": ("/v1/chat/completions", CHAT | SAMPLING | {"return_input_ids": True, "return_output_ids": True}),
    "logprobs": ("/v1/chat/completions", CHAT | {"n": 2, "max_tokens": 2, "logprobs": True, "top_logprobs": 1}),
    "schema": ("/v1/chat/completions", CHAT | {"response_format": SCHEMA}),
    "call": ("/v1/chat/completions", CHAT | {"tools": TOOLS, "tool_choice": "required", "max_tokens": 60}),
    "stream": ("/v1/chat/completions", CHAT | {"stream": True, "stream_options": {"include_usage": True}}),
    "completion": ("/v1/completions", {"prompt": ["the", "a river"], "max_tokens": 4, "seed": 3}),
    "generate": ("/generate", {"text": "the", "sampling_params": {"max_new_tokens": 4, "sampling_seed": 3}}),
}
# These differ from run to run, or with the code that ran, and change no answer.
VARYING = {"id", "created", "version", "trimtab_version", "kernels", "seconds", "seconds_before_gate", "timings"}
VARYING |= {"latency_ms", "e2e_latency", "prefill_tokens_per_second", "decode_tokens_per_second"}
VARYING |= {"cached_tokens", "drafted_tokens", "accepted_tokens"}
VARYING |= {"output_tokens"}  # a decider counts the tokens of its answer, digits included


def unpack(release, folder):
    shutil.unpack_archive(HERE / release / "files.tar.xz", folder, filter="data")
    return folder


def command(line):
    """Run a `trimtab` command in this process, and return what it prints under --json."""
    done = CliRunner().invoke(app, [*line.split(), "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def steady(value, *more):
    """Replace the values that vary with their types' names, so that only their keys are pinned."""
    if isinstance(value, dict):
        return {
            key: type(one).__name__ if key in {*VARYING, *more} else steady(one, *more) for key, one in value.items()
        }
    return [steady(one, *more) for one in value] if isinstance(value, list) else value


def pick(result, *keys):
    return {key: result[key] for key in keys}


def read_json(path):
    return json.loads(Path(path).read_text())


def fetch(url, body=None):
    """Return the JSON that a route answers with. A stream gives the list of its chunks."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, body and json.dumps(body).encode()) as response:
        text = response.read().decode()
    if not (body and body.get("stream")):
        return json.loads(text)
    *events, last = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
    assert last == "[DONE]"
    return [json.loads(event) for event in events]


def served(model, requests, **options):
    """Serve the model on a free port, and return the answer to each (path, body)."""
    answers = {}
    trimtab.serve(
        trimtab.ServeOptions(model=model, port=0, threads=1, **options),
        lambda url: answers.update({name: fetch(url + path, body) for name, (path, body) in requests.items()}),
    )
    return answers


def gated(original, candidate, data):
    return pick(command(f"gate {original} {candidate} --data {data} --tokens {ALL}"), "kl", "tokens")


def write_json(path, entries):
    """Write an object with one line for each key."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
