"""Uses of the release's files, through the public surface alone.

Each case runs in its own copy of what `files.tar.xz` holds, and returns plain data. `make.py` stores what the release
returned in `expected.json`, and the tests compare today's code with that.
"""

import hashlib
import json
import shutil
import urllib.request
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file
from typer.testing import CliRunner

import trimtab
import trimtab.proofs
from trimtab.cli.app import app

ARCHIVE = Path(__file__).with_name("files.tar.xz")
ALL = 100_000  # a budget of tokens that takes every record
CASES = {}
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


def case(function):
    CASES[function.__name__] = function
    return function


def unpack(folder):
    shutil.unpack_archive(ARCHIVE, folder, filter="data")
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


@case
def observations_give_the_same_cut():
    found = {}
    for score in ("reap", "frequency"):
        flags = f"--experts 2 --neurons 8 --score {score} --no-repair --out {score}"
        found[score] = steady(command(f"shrink moe --observations observations.safetensors {flags}"), "out")
        found[f"{score} kept"] = read_json(f"{score}/trimtab.json")["kept"]
        found[f"{score} selection"] = read_json(f"{score}/reap_selection.json")
    return found


@case
def the_gate_leaves_out_what_observations_saw():
    """The observations list chats that have tools, under keys that do not cover the tools."""
    flags = "--data data/text.jsonl --holdout data/tools.jsonl --experts 2 --no-repair --out cut"
    result = command(f"shrink moe --observations observations.safetensors {flags}")
    return pick(result, "tokens", "kl") | pick(read_json("cut/trimtab.json"), "calibration_records")


@case
def the_gate_leaves_out_what_a_shrunk_model_saw():
    """Its `trimtab.json` lists chats that have tools, under keys that do not cover the tools."""
    return {data: gated("moe", "shrunk", f"data/{data}.jsonl") for data in ("tools", "chats")}


@case
def the_gate_leaves_out_what_an_exported_gguf_saw():
    return {data: gated("dense", "gguf/Q4_0.gguf", f"data/{data}.jsonl") for data in ("tools", "chats")}


@case
def an_export_inherits_the_records_of_a_shrunk_model():
    command("export shrunk --quant f16 --out shrunk.gguf")
    fields = gguf.GGUFReader("shrunk.gguf").fields
    keys = ("calibration_records", "calibration_tokens", "source_fingerprint")
    return {key: fields[f"trimtab.{key}"].contents() for key in keys} | gated("moe", "shrunk.gguf", "data/tools.jsonl")


@case
def exported_and_tuned_ggufs_write_the_same_tokens():
    flags = "--raw --prompt river --max-tokens 24 --seed 1 --threads 1"
    models = ("gguf/Q4_0.gguf", "gguf/Q8_0.gguf", "gguf/Q8_0.gguf --exact")
    return {model: steady(command(f"run {model} {flags}")) for model in models}


@case
def export_without_data_gives_the_same_tensor_bytes():
    """These checkpoints are wide enough for K-quants, so they are drawn here from NumPy's frozen random stream."""
    found = {}
    for name, recipe in read_json("wide.json").items():
        shutil.copytree("dense", name, ignore=shutil.ignore_patterns("*.safetensors"))
        Path(name, "config.json").write_text(json.dumps(recipe["config"]))
        random = np.random.RandomState(0)
        weights = {
            key: random.randint(-2000, 2000, (3, *shape)).sum(0) / 2**15 for key, shape in recipe["shapes"].items()
        }
        save_file({key: one.astype(np.float32) for key, one in weights.items()}, f"{name}/model.safetensors")
        for quant in ("f16", "q8_0", "q4_0"):
            tensors = gguf.GGUFReader(
                command(f"export {name} --quant {quant} --out {name}-{quant}.gguf")["out"]
            ).tensors
            found[f"{name} {quant}"] = {
                one.name: f"{one.tensor_type.name} {hashlib.sha256(one.data.tobytes()).hexdigest()[:12]}"
                for one in tensors
            }
    return found


@case
def a_feature_cache_holds_the_same_arrays():
    def digests(holder, *more):
        names = ("col", "val", "tok_ptr", "ids", "labels", "roles", "lengths", "splits", *more)
        return {name: hashlib.sha256(getattr(holder, name).numpy().tobytes()).hexdigest()[:12] for name in names}

    cache = trimtab.FeatureCache.open("cache").to("cpu")
    return {
        "arrays": digests(cache, "layer", "feature"),
        "batch": digests(next(cache.batches("train", records=3)), "tokens"),
        "topics": cache.topics,
        "manifest": cache.manifest.model_dump(mode="json"),
        "sums": [float(cache.to_torch().to_dense().sum()), float(cache.to_scipy().sum())],
    }


@case
def a_feature_cache_trains_a_probe():
    result = command("features probe cache --model dense --sae sae --out new-probe")
    return {name: topic["tokens"] for name, topic in result["topics"].items()}


@case
def a_probe_finds_the_same_topics():
    options = {"probe": "probe", "model": "dense", "sae": "sae", "text": "the river stone finds a quiet lamp seven"}
    return trimtab.features_tag(trimtab.FeaturesTagOptions(**options)).model_dump(mode="json")


@case
def a_decider_answers_the_same_in_each_form():
    request = json.loads(Path("data/requests.jsonl").read_text().splitlines()[0])
    forms = ("decider", "decider.gguf", "bundle")
    return {one: steady(trimtab.open_decider(trimtab.DeciderOptions(decider=one, threads=1))(request)) for one in forms}


@case
def device_rows_run_and_are_judged_the_same():
    ran = command("device run bundle --data rows --threads 1 --out new-results.json")
    judged = {one: command(f"gate decider {one} --data rows") for one in ("results.json", "new-results.json", "bundle")}
    return steady({"run": ran} | judged, "out")


@case
def a_bundle_finds_its_checkpoint_and_gives_the_same_rows():
    result = command("device rows bundle --data data/requests.jsonl --out new-rows")
    return steady(result, "out") | {"rows": read_json("new-rows/rows_L64.json")}


@case
def routes_answer_the_same():
    """The model's template prints no date, so these answers are the same on any day."""
    paths = {path: (path, None) for path in ("/health", "/v1/models", "/v1/models/F16.gguf")}
    answers = served("gguf/F16.gguf", paths | REQUESTS, toploc_verification=True, toploc_verification_topk=4)
    chunks = answers.pop("stream")  # how much text is in each chunk depends on timing
    text = "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    return steady(answers | {"stream": {"first": chunks[0], "text": text, "last": chunks[-1]}}, "day")


@case
def a_deciders_route_answers_the_same():
    request = json.loads(Path("data/requests.jsonl").read_text().splitlines()[0])
    return steady(served("decider.gguf", {"answer": ("/v1/systemone", request), "health": ("/health", None)}))


@case
def proofs_have_the_same_bytes():
    bits = np.random.RandomState(0).randint(0x3000, 0x4000, (4, 64)).astype(np.uint16)
    proof = trimtab.proofs.build_proof(bits, 16)
    return {"proof": proof.hex(), "check": vars(trimtab.proofs.check_proof(bits ^ 1, proof))}
