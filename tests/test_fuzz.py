"""Fuzzes the parsers, each with what reads its result. Whatever is not a result must be an `InputError`.

Each takes a few seeded inputs. With FUZZ_SECONDS set, each runs for that long from FUZZ_SEED, on more models.
"""

import collections
import io
import itertools
import json
import os
import random
import re
import resource
import shutil
import signal
import struct
import time
import traceback
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch

import trimtab
from tests.support.calls import ANY_FORMAT, FUNCTIONS, LAMP, ON
from tests.support.mutations import FLOATS, INTEGERS, TEXTS, changed, damaged, parts_of, spliced
from tests.support.reap import observations as reaps
from tests.support.servers import AS_WEATHER, HELLO, TOOLS, serving
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.model import Engine
from trimtab.engine.tuned import read_tuning
from trimtab.formats.gguf.digest import check_digest
from trimtab.formats.gguf.header import ALIGNMENT, ARRAY, MAGIC, STRING, read_gguf
from trimtab.formats.gguf.types import block_of
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.models.gguf_source import find_gguf
from trimtab.models.provenance import seen_records
from trimtab.models.source import find_model
from trimtab.pipeline.observations_file import HEADER_KEY
from trimtab.pipeline.reap import open_observations
from trimtab.proofs.legacy import split_calls
from trimtab.text.call_formats import CALL_FORMATS
from trimtab.text.gguf_tokenizer import GgufTokenizer
from trimtab.text.reasoning import THOUGHT_FORMATS
from trimtab.text.schemas import parameter_types

SECONDS = float(os.environ.get("FUZZ_SECONDS", 0))
SEED = int(os.environ.get("FUZZ_SEED", 0))
# Limits for one input: CPU time, and memory besides what the process has.
MOST_SECONDS = 5
MOST_BYTES = 2 << 30


class Hang(BaseException):
    """No `except Exception` catches this."""


@pytest.fixture
def fuzz(tmp_path):
    """`fuzz(make, read, count)` reads files with the bytes of `make(rng)`, and keeps the first that fails each way."""

    def hang(*_):
        raise Hang

    def run(make, read, count):
        path = tmp_path / "input"
        started = time.monotonic()
        outcomes = collections.Counter()
        findings = {}
        for seed in itertools.count(SEED):
            if time.monotonic() - started > SECONDS if SECONDS else outcomes.total() == count:
                break
            path.unlink(missing_ok=True)  # it may be still mapped
            rng = random.Random(seed)
            path.write_bytes(make(rng))
            signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
            try:
                read(path, rng)
                outcomes["read"] += 1
            except trimtab.InputError:
                outcomes["refused"] += 1
            except (Exception, Hang) as error:
                outcomes["failed"] += 1
                ours = [one for one in traceback.extract_tb(error.__traceback__) if "/src/trimtab/" in one.filename]
                place = " < ".join(f"{Path(one.filename).name}:{one.lineno}" for one in ours[:-3:-1])
                kind = (type(error), place)
                if kind not in findings:
                    findings[kind] = f"{path.rename(tmp_path / f'seed-{seed}')}: {place}: {error!r:.200}"
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        print(dict(outcomes))
        assert not findings, "\n".join(findings.values())
        assert outcomes["read"]

    limits = resource.getrlimit(resource.RLIMIT_AS)
    handler = signal.signal(signal.SIGPROF, hang)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MOST_BYTES, limits[1]))
    yield run
    resource.setrlimit(resource.RLIMIT_AS, limits)
    signal.signal(signal.SIGPROF, handler)


def gguf_value(value):
    """Return a value's type and its bytes in a GGUF. A list takes the type of its first item."""
    match value:
        case bool():
            return 7, struct.pack("<?", value)
        case int():
            return 11, struct.pack("<Q", value % 2**64)
        case float():
            return 12, struct.pack("<d", value)
        case list():
            items = list(map(gguf_value, value))
            kind = items[0][0] if items else STRING
            alike = [content for own, content in items if own == kind]
            return ARRAY, struct.pack("<IQ", kind, len(alike)) + b"".join(alike)
    text = str(value).encode(errors="surrogatepass")
    return STRING, struct.pack("<Q", len(text)) + text


def gguf_header(keys, tensors):
    parts = [MAGIC, struct.pack("<IQQ", 3, len(tensors), len(keys))]
    for key, (kind, content) in zip(keys, map(gguf_value, keys.values()), strict=True):
        parts += [gguf_value(key)[1], struct.pack("<I", kind), content]
    for name, (shape, type, start) in tensors.items():
        numbers = (len(shape), *(side % 2**64 for side in shape[::-1]), type, start)
        parts += [gguf_value(name)[1], struct.pack(f"<I{len(shape)}QIQ", *numbers)]
    header = b"".join(parts)
    return header + bytes(-len(header) % ALIGNMENT)


def test_gguf_headers(fuzz, exported):
    more = ["llama", "gemma3_text", "gemma4", "gemma4_text", "qwen3_5_moe_text", "lfm2_moe", "gpt_oss", "ministral3"]
    files = [read_gguf(exported(name, "q4_0")) for name in ["granitemoe", *(more if SECONDS else ())]]
    # Any string in the readers' source may be a key, or a value that they look for.
    readers = ("engine/hparams", "engine/keys", "engine/rope", "text/gguf_tokenizer", "text/conventions")
    source = "".join(Path(trimtab.__file__).parent.joinpath(f"{name}.py").read_text() for name in readers)
    words = sorted(set(re.findall(r'"([\w.<|>/-]+)"', source)))
    others = ["split.count", "general.alignment", "general.name", "trimtab.tuning", "tokenizer.chat_template.tool_use"]
    tokenizers = [{}, {}, {"tokenizer.ggml.model": "llama"}, {"tokenizer.ggml.model": "gemma4"}]

    def make(rng):
        file = rng.choice(files)
        keys = dict(file.metadata) | rng.choice(tokenizers)
        first = min(one.start for one in file.tensors.values())
        tensors = {
            name: (one.shape, block_of(one.type).number, one.start - first) for name, one in file.tensors.items()
        }
        for _ in range(rng.randint(1, 3)):
            draw = rng.random()
            if draw < 0.5:
                key = rng.choice(list(keys))
                keys[key] = changed(rng, keys[key], words)
            elif draw < 0.55:
                del keys[rng.choice(list(keys))]
            elif draw < 0.85:
                prefix = rng.choice([file.metadata["general.architecture"] + "."] * 2 + ["tokenizer.ggml."])
                key = rng.choice([prefix + rng.choice(words)] * 9 + [rng.choice(others)])
                value = rng.choice(rng.choice([INTEGERS, FLOATS, words, [True, False]]))
                keys[key] = rng.choice([value, value, value, [value] * rng.choice([0, 1, 6, 320])])
            else:
                name = rng.choice(list(tensors))
                shape, type, start = tensors.pop(name)
                shapes = [shape, shape[::-1], (1, *shape), shape[1:], (0, *shape), (rng.choice(INTEGERS), *shape[1:])]
                name = rng.choice([name, name, spliced(rng, name, TEXTS)])
                tensors[name] = rng.choice(shapes), rng.choice([type, rng.randrange(42)]), start
        header = gguf_header(keys, tensors)
        return (damaged(rng, header) if rng.random() < 0.2 else header) + file.path.read_bytes()[first:]

    def read_tokenizer(file):
        tokenizer = GgufTokenizer(file)
        tokenizer.decode([*tokenizer.encode("a river\n\né😀<|turn|>"), *range(len(tokenizer.tokens))])
        tokenizer.encode_prompt(HELLO, TOOLS)
        tokenizer.encode_chat([*HELLO, {"role": "assistant", "content": "a stone"}])

    def read_model(file):
        file.bytes_by_part(), check_digest(file), seen_records(file), read_tuning(model := GgufModel(file))
        engine = Engine(model, threads=1)
        engine.logits(engine.feed([0, 0, 0]))

    fuzz(make, lambda path, rng: rng.choice([read_tokenizer, read_model])(find_gguf(str(path))), 100)


CALLS = [
    f"<think>Hm.</think>So: <tool_call>{ON}</tool_call> Done.",
    f"```json\n[{ON}, {ON}]\n```",
    '{"type": "function", "function": {"name": "lamp", "arguments": "{\\"level\\": \\"1.5\\"}"}}',
    "<tool_call><function=lamp><parameter=on>\nTrue\n</parameter><parameter=list>['a']</parameter></function>",
    "<tool_call>lamp<arg_key>level</arg_key><arg_value>7</arg_value></tool_call>",
    '[TOOL_CALLS]lamp[CALL_ID]a1[ARGS]{"more": {"k": [1]}}',
    '<|tool_call>call:lamp{note:<|"|>a<|"|>,more:{k:[1,null]}}<tool_call|>',
    "<|tool_call_start|>[lamp(note='a\\u00e9\\U0001F600', list=[1, {'k': None}]), get-time()]<|tool_call_end|>",
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.lamp<|message|>{}",
    "<\uff5ctool▁call▁begin\uff5c>function<\uff5ctool▁sep\uff5c>lamp\n```json\n{}\n```",
]


def test_tool_calls(fuzz):
    markers = [marker for _, *kinds in CALL_FORMATS.values() for kind in kinds for marker in kind]
    markers += [marker for one in THOUGHT_FORMATS.values() for marker in one[:2]]
    pieces = [*markers, *TEXTS[:-1], *"[]{}()<>\"'\\,:=\n9", "NaN", "\\ud800", "\\U00ffffff", "lamp"]

    def make(rng):
        text = "".join(rng.choices(CALLS, k=rng.choice([1, 1, 2])))
        for _ in range(rng.randint(1, 3)):
            text = spliced(rng, text, pieces)[:100_000]  # about the longest answer
        return json.dumps([text, changed(rng, LAMP, list(parts_of(LAMP)))]).encode()

    def read(path, rng):
        text, schema = json.loads(path.read_bytes())
        types = {"lamp": parameter_types(schema if isinstance(schema, dict) else LAMP)}
        fields = {"thoughts": rng.choice(list(THOUGHT_FORMATS)), "prompt_ends": rng.choice(["before"] * 4 + ["inside"])}
        format = ANY_FORMAT.model_copy(update=fields | {"types": types})
        format.parse(text, FUNCTIONS, "growing")
        for call in format.parse(text, FUNCTIONS, "ended").calls + split_calls(text, {"lamp": ["note"]})[1]:
            assert call.name in FUNCTIONS
            assert isinstance(json.loads(call.arguments), dict)

    fuzz(make, read, 40)


def test_receipts(fuzz, roomy):
    chat = {"messages": HELLO, "max_tokens": 4, "seed": 3, "temperature": 0.7, "top_p": 0.9, "logit_bias": {"9": 2}}
    sent = [
        ("/v1/chat/completions", chat | {"tools": TOOLS, "reasoning_budget_tokens": 2, "repetition_penalty": 1.1}),
        ("/v1/chat/completions", chat | {"n": 2, "stream": True, "stream_options": {"include_usage": True}}),
        ("/v1/completions", {"prompt": "the", "max_tokens": 4, "echo": True, "stop": ["old"], "seed": 1}),
        ("/generate", {"text": "the", "sampling_params": {"max_new_tokens": 3, "temperature": 0}}),
        ("/v1/responses", {"input": "the", "max_output_tokens": 16, "temperature": 0}),
        *[("/v1/chat/completions", chat | {"response_format": AS_WEATHER})] * bool(SECONDS),
    ]
    responses = []
    for lossy in [{}, {"sparsity": "30%", "kv_cache": "int8"}] if SECONDS else [{}]:
        with serving(roomy, toploc_verification=True, **lossy) as server:
            texts = [server.call(path, body)[1] for path, body in sent]
        responses += [list(map(json.loads, re.findall(r"^(?:data: )?(\{.*)", text, re.MULTILINE))) for text in texts]
    others = list(parts_of(responses))

    def make(rng):
        events = json.loads(json.dumps(rng.choice(responses)))
        holder = rng.choice(
            [one for event in events for one in parts_of(event) if isinstance(one, dict) and one.get("receipt")]
        )
        for _ in range(rng.randint(1, 2)):
            if rng.random() < 0.7:
                holder["receipt"] = changed(rng, holder["receipt"], others)
            else:
                events = changed(rng, events, others)
        content = json.dumps(events).encode()
        return damaged(rng, content) if rng.random() < 0.1 else content

    def read(path, rng):
        options = trimtab.VerifyOptions(
            model=roomy, response=path, threads=1, allow_lossy=True, tolerant=rng.random() < 0.5
        )
        trimtab.verify(options).model_dump_json()

    fuzz(make, read, 30)


def other_tensor(rng, tensor):
    types = [torch.bool, torch.uint8, torch.int64, torch.uint32, torch.half, torch.complex64, torch.float8_e4m3fn]
    filled = torch.full(tensor.shape, rng.choice(FLOATS))
    reshaped = [tensor[None], tensor.flatten()[1:], tensor.flatten()[:0], filled.sum()]
    return rng.choice([*reshaped, filled, filled, tensor.to(rng.choice(types)), tensor.to(rng.choice(types))]).clone()


@pytest.fixture
def read_observations(model, tmp_path):
    folder = model("granitemoe")
    checkpoint = Checkpoint(find_model(str(folder)))

    def read(path, rng):
        saved = open_observations(path, checkpoint)
        cuts = [{"score": score} for score in ("reap", "frequency", "max-activation")]
        cuts += [{"score": "mean-output"}] if saved.imported else [{"neurons": 64}, {"layers": 5}]
        options = {"observations": path, "no_repair": True, "experts": 4, "out": tmp_path / "out"} | rng.choice(cuts)
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        trimtab.shrink(trimtab.ShrinkOptions(model=folder, **options))

    return read


def test_our_observations(fuzz, read_observations, model, data, tmp_path):
    trimtab.observe(trimtab.ObserveOptions(model=model("granitemoe"), data=data, tokens=256, out=tmp_path / "seen"))
    with safetensors.safe_open(tmp_path / "seen", "pt") as file:
        seen = safetensors.torch.load_file(tmp_path / "seen")
        origin = json.loads(file.metadata()[HEADER_KEY])

    def make(rng):
        tensors = dict(seen)
        header = changed(rng, origin) if rng.random() < 0.3 else origin
        for name in rng.sample(sorted(seen), rng.choice([0, 1, 1, 9])):
            tensor = tensors.pop(name)
            tensors |= rng.choice([{}, {spliced(rng, name, "0.-a"): tensor}, *[{name: other_tensor(rng, tensor)}] * 3])
        content = safetensors.torch.save(tensors, {HEADER_KEY: json.dumps(header)})
        return damaged(rng, content) if rng.random() < 0.2 else content

    fuzz(make, read_observations, 12)


def test_reaps_observations(fuzz, read_observations):
    def other(rng, tensor):
        odd = [tensor.to_sparse(), tensor.to("meta"), torch.nn.Parameter(tensor.float())]
        return rng.choice(odd) if rng.random() < 0.2 else other_tensor(rng, tensor)

    def make(rng):
        torch.save(changed(rng, reaps(), leaf=other), file := io.BytesIO())
        return damaged(rng, file.getvalue()) if rng.random() < 0.2 else file.getvalue()

    fuzz(make, read_observations, 8)
