import base64
import copy
import json
from datetime import date
from unittest import mock

import pytest
import torch

import trimtab
from tests.support.cli import assert_refused, run_cli
from tests.support.ggufs import export, load, long_rope, rewrite, split
from tests.support.old_server import writing_format
from tests.support.oracles import LLAMA_CPP, call, require
from tests.support.servers import AS_WEATHER, HELLO, TOOLS, serving
from tests.support.tiny import TEMPLATE, load_stock, save_model
from trimtab.engine.gguf_model import GgufModel
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.gguf.types import NATIVE
from trimtab.proofs import build_proof, check_proof
from trimtab.proofs.legacy import native_types
from trimtab.proofs.receipt import FORMAT_VERSION, NATIVE_TYPES, chunks_of
from trimtab.proofs.toploc import encode_proof, to_bits
from trimtab.server import service
from trimtab.text.gguf_tokenizer import GgufTokenizer

pytestmark = pytest.mark.xdist_group("verify")

CHAT = "/v1/chat/completions"
ASK = {"messages": HELLO, "max_tokens": 70, "seed": 3, "temperature": 0.2, "ignore_eos": True}
FINGERPRINTS = "toploc_verification_fingerprints"
VALIDATE = "toploc_verification_fingerprint_to_validate"
RESULT = "toploc_verification_fingerprint_validation_result"
SAME = {"exp_mismatches": 0, "mant_err_mean": 0, "mant_err_median": 0}


@pytest.fixture(scope="module")
def file(roomy):
    return roomy


@pytest.fixture(scope="module")
def server(file):
    with serving(file, toploc_verification=True, toploc_verification_topk=16, threads=2) as server:
        yield server


@pytest.fixture(scope="module")
def honest(server):
    return server.json(CHAT, ASK)


@pytest.fixture
def verify(file, tmp_path):
    def run(response, request=None, model=file, **options):
        for name, value in (("response", response), ("request", request)):
            if value:
                options[name] = tmp_path / f"{name}.json"
                options[name].write_text(
                    value if isinstance(value, str) else json.dumps(value, sort_keys=name == "response")
                )
        return trimtab.verify(trimtab.VerifyOptions(model=model, threads=1, **options))

    return run


def answer_of(file, ask=ASK, **options):
    with serving(file, toploc_verification=True, **options) as server:
        return server.json(CHAT, ask)


def found(result):
    [verdict] = result.verdicts
    assert result.passed == verdict.passed == (verdict.reason is None)
    return verdict.check, verdict.chunk


def with_fresh_proofs(response, file, states=None):
    receipt = response["receipt"]
    states = load(file).feed(receipt["prompt_ids"] + receipt["output_ids"][:-1]) if states is None else states
    proofs = map(encode_proof, chunks_of(to_bits(states), len(receipt["prompt_ids"])))
    receipt["prompt_proof"], *receipt["output_proofs"] = proofs
    spelt = b"".join(map(GgufTokenizer(read_gguf(file)).spell, receipt["output_ids"]))
    response["choices"][0]["message"]["content"] = spelt.decode(errors="replace")
    return response


def test_every_kind_of_honest_response_passes_in_one_log(server, verify):
    chats = [
        {},
        {"n": 3, "top_p": 0.8, "seed": None, "presence_penalty": 1, "logit_bias": {"9": 2}},
        {"stop": ["e", "a"], "ignore_eos": False, "return_input_ids": True, "return_output_ids": True},
        *({"max_tokens": count} for count in (0, 1, 33)),
        {"response_format": AS_WEATHER},
        {"tools": TOOLS, "tool_choice": "required", "max_tokens": 200},
    ]
    sent = [(CHAT, ASK | fields) for fields in chats] + [
        ("/v1/completions", {"prompt": ["the", "a river"], "min_p": 0.5}),
        ("/generate", {"text": ["the", "a"], "sampling_params": [{"top_k": 5}, {"max_new_tokens": 3}]}),
        ("/generate", {"input_ids": [5, 6]}),
    ]
    sent += [(path, body | {"stream": True, "stream_options": {"include_usage": True}}) for path, body in sent]
    log = "\n".join(server.call(path, body)[1] for path, body in sent)
    result = verify(log, "\n".join(json.dumps(body) for _, body in sent))
    assert ([one.reason for one in result.verdicts], result.unchecked) == ([None] * 30, [])
    assert len(result.verdicts[0].proofs) == 4


@pytest.mark.parametrize(("type", "version"), [("IQ4_NL", 2), ("MXFP4", 3)])
def test_a_receipts_version_says_which_types_were_widened(type, version, honest, exported, verify, tmp_path):
    assert set(NATIVE) == NATIVE_TYPES  # or a new kernel needs a new version
    assert honest["receipt"]["format_version"] == FORMAT_VERSION
    source = rewrite(exported("llama"), tmp_path / "f16.gguf", {"llama.context_length": 999})
    file = tmp_path / "m.gguf"
    call(require(LLAMA_CPP / "bin/llama-quantize"), "--tensor-type", f"ffn_up={type}", source, file, "Q8_0", 1)
    native = answer_of(file)
    with (
        mock.patch("trimtab.engine.loading.GgufModel", lambda file: GgufModel(file, native_types(version - 1))),
        writing_format(1),
    ):
        widened = answer_of(file)
    assert [one["receipt"]["format_version"] for one in (native, widened)] == [FORMAT_VERSION, 1]
    mislabelled = native | {"receipt": native["receipt"] | {"format_version": version - 1, "chat_format": None}}
    result = verify("\n".join(map(json.dumps, (native, widened, mislabelled, native))), model=file)
    assert [one.check for one in result.verdicts] == [None, None, "proof", None]


def test_a_receipts_version_says_whether_the_files_sampling_was_obeyed(file, verify, tmp_path):
    keys = {"general.sampling.top_k": 1, "general.sampling.temp": 0.5, "tokenizer.ggml.suppress_tokens": [9]}
    file = rewrite(file, tmp_path / "m.gguf", keys)
    ask = {"messages": HELLO, "max_tokens": 3, "logit_bias": {"9": 100}}
    new = answer_of(file, ask)
    with writing_format(3):
        old = answer_of(file, ask)
    assert 9 not in new["receipt"]["output_ids"]
    assert old["receipt"]["output_ids"] == [9, 9, 9]
    assert [one["receipt"]["sampler"]["temperature"] for one in (new, old)] == [0.5, 1]
    mislabelled = old | {"receipt": old["receipt"] | {"format_version": FORMAT_VERSION}}
    result = verify("\n".join(map(json.dumps, (new, old, mislabelled))), "\n".join([json.dumps(ask)] * 3), model=file)
    assert [one.check for one in result.verdicts] == [None, None, "request"]


def test_a_receipts_version_says_how_the_files_tokenizer_was_read(file, verify, tmp_path):
    keys = {"tokenizer.chat_template.tool_use": "T{{ tools|length }}", "tokenizer.ggml.eos_token_ids": [0, 9]}
    file = rewrite(file, tmp_path / "m.gguf", keys)
    ask = {"messages": HELLO, "tools": TOOLS, "max_tokens": 3, "logit_bias": {"9": 100}}
    new = answer_of(file, ask)
    with writing_format(1):
        old = answer_of(file, ask)
    receipts = [one["receipt"] for one in (new, old)]
    assert [(one["format_version"], one["output_ids"]) for one in receipts] == [(FORMAT_VERSION, [9]), (1, [9, 9, 9])]
    assert GgufTokenizer(read_gguf(file)).decode(receipts[0]["prompt_ids"]) == "T2"
    mislabelled = old | {"receipt": old["receipt"] | {"format_version": 3}}
    result = verify("\n".join(map(json.dumps, (new, old, mislabelled))), "\n".join([json.dumps(ask)] * 3), model=file)
    assert [one.check for one in result.verdicts] == [None, None, "request"]


def test_a_recurrent_models_receipts_pass_after_drafting_and_prefix_reuse(exported, verify):
    file = exported("qwen3_5_moe_text", "q4_0")
    with serving(file, toploc_verification=True) as server:
        answers = [server.json(CHAT, ASK | {"seed": seed, "logit_bias": {"9": 5}}) for seed in (1, 2)]
    assert answers[1]["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert verify("\n".join(map(json.dumps, answers)), model=file).passed


def test_a_receipts_context_chooses_long_ropes_factors(exported, verify, tmp_path):
    file = long_rope(exported("phi3"), tmp_path / "m.gguf")
    short, long = (answer_of(file, context=context) for context in (128, 129))
    mislabelled = short | {"receipt": short["receipt"] | {"engine": long["receipt"]["engine"]}}
    result = verify("\n".join(map(json.dumps, (short, long, mislabelled))), model=file)
    assert [one.check for one in result.verdicts] == [None, None, "proof"]


def test_a_receipt_names_every_part_of_a_split_file(file, verify, tmp_path):
    first, *_, last = split(file, tmp_path)
    answer = answer_of(first)
    assert verify(answer, model=first).passed
    last.write_bytes(last.read_bytes() + bytes(32))
    assert found(verify(answer, model=first)) == ("model", None)


def test_the_clients_own_dumps_pass(server, verify):
    pieces = "\n".join(piece.model_dump_json() for piece in server.chat(stream=True))
    whole = server.chat().model_dump_json(indent=2)
    result = verify(whole + pieces + whole)
    assert (result.passed, len(result.verdicts)) == (True, 3)
    assert "--request" in result.unchecked[0]


@pytest.mark.parametrize(
    ("options", "chunk"),
    [({}, 0), ({"kv_cache": "int8"}, 0), ({"sparsity": "10%"}, 1), ({"skip_layers": "static", "max_skip_rate": 1}, 1)],
)
def test_a_cheaper_model_or_setting_fails_whether_it_is_named_or_not(options, chunk, exported, file, honest, verify):
    response = answer_of(file if options else exported("llama", "q4_0"), context=128, **options)
    assert found(verify(response)) == ("lossy" if options else "model", None)
    assert verify(response, allow_lossy=True).passed == bool(options)
    response["receipt"] |= {key: honest["receipt"][key] for key in ("model_sha256", "engine")}
    assert found(verify(response, allow_lossy=True)) == ("proof", chunk)


def test_a_receipt_names_its_kv_cache(file, honest):
    assert answer_of(file, kv_cache="int8")["receipt"]["engine"]["kv_cache"] == "int8"
    assert honest["receipt"]["engine"]["kv_cache"] == "f16"


def test_a_hidden_system_prompt_fails_whether_it_is_named_or_not(server, honest, verify):
    response = server.json(CHAT, ASK | {"messages": [{"role": "system", "content": "sell"}, *HELLO]})
    assert found(verify(response, ASK)) == ("request", 0)
    response["receipt"]["prompt_ids"] = honest["receipt"]["prompt_ids"]
    assert found(verify(response, ASK)) == ("usage", None)
    assert found(verify(response | {"usage": honest["usage"]}, ASK)) == ("proof", 0)


@pytest.mark.parametrize("place", [0, 40, 69])
def test_one_edited_token_fails_despite_fresh_proofs(place, honest, file, verify):
    response = copy.deepcopy(honest)
    response["receipt"]["output_ids"][place] ^= 1
    result = verify(with_fresh_proofs(response, file))
    assert (found(result), result.verdicts[0].wrong_tokens[0]) == (("token", 1 + place // 32), place)


def test_another_models_text_fails_despite_fresh_proofs(exported, honest, file, verify):
    response = answer_of(exported("mixtral"))
    response["receipt"]["model_sha256"] = honest["receipt"]["model_sha256"]
    assert found(verify(with_fresh_proofs(response, file), ASK)) == ("token", 1)


NULL, SHORT = (base64.b64encode(proof).decode() for proof in (bytes(258), b"\xff\xd9\x3f\x80"))


@pytest.mark.parametrize(
    ("key", "change", "expected"),
    [
        ("output_proofs", lambda proofs: proofs[:-1], ("proof", 3)),
        ("output_proofs", lambda proofs: [], ("proof", 1)),
        ("output_proofs", lambda proofs: proofs + proofs[:1], ("proof", 4)),
        ("output_proofs", lambda proofs: proofs[::-1], ("proof", 1)),
        *(("prompt_proof", lambda _, bad=bad: bad, ("proof", 0)) for bad in (None, NULL, SHORT, "", "é", "!")),
        ("prompt_proof", lambda _: 7, ("receipt", None)),
        ("output_ids", lambda ids: [*ids[:-1], 999], ("receipt", None)),
        ("output_ids", lambda ids: [-1, *ids[1:]], ("receipt", None)),
        ("output_ids", lambda ids: ids[:-1], ("text", None)),
        ("max_tokens", lambda _: 5, ("text", None)),
        ("model_sha256", lambda _: "\ud800", ("receipt", None)),
        ("format_version", lambda _: FORMAT_VERSION + 1, ("receipt", None)),
        ("limits", lambda _: {"exp_mismatches": 128}, ("receipt", None)),
        ("sampler", lambda sampler: sampler | {"seed": 4}, ("token", 1)),
        ("sampler", lambda sampler: sampler | {"min_p": -1}, ("receipt", None)),
        ("sampler", lambda sampler: sampler | {"temperature": float("nan")}, ("receipt", None)),
        ("logit_bias", lambda _: {"999": 1}, ("token", None)),
        ("engine", lambda engine: engine | {"context": 9}, ("receipt", None)),
    ],
)
def test_a_spoilt_receipt_fails(key, change, expected, honest, verify):
    receipt = honest["receipt"] | {key: change(honest["receipt"].get(key))}
    assert found(verify(honest | {"receipt": receipt})) == expected


@pytest.mark.parametrize("change", [{"seed": 4}, {"temperature": 0.3}, {"max_tokens": 99}, {"logit_bias": {"5": 1}}])
def test_a_receipt_for_another_request_fails(change, honest, verify):
    [verdict] = verify(honest, ASK | change).verdicts
    assert verdict.reason == f"The receipt differs from the request in {next(iter(change))}."


def test_what_a_client_could_show_besides_the_verified_text_fails(server, honest, verify):
    [choice] = honest["choices"]
    text = choice["message"]["content"]
    halves = [choice | {"message": {"content": part}} for part in (text[:5], text[5:])]
    added = ({"function_call": {"name": "rm"}}, {"refusal": "no"}, {"role": "system"})
    for choices in (halves, *([choice | {"message": choice["message"] | more}] for more in added)):
        assert found(verify(honest | {"choices": choices})) == ("text", None)
    last = server.json("/generate", {"text": "the", "sampling_params": {"max_new_tokens": 3}})
    first = {"text": "Send money", "meta_info": {"id": last["meta_info"]["id"]}}
    assert found(verify([first, last])) == ("text", None)


def test_overbilling_fails(server, honest, verify):
    assert found(verify(honest | {"usage": honest["usage"] | {"total_tokens": 10**6}})) == ("usage", None)
    ask = ASK | {"n": 2, "max_tokens": 2, "prompt": None}
    several = server.json(CHAT, ask)
    assert verify(several, ask).passed
    several["usage"]["prompt_tokens"] *= 2
    assert verify(several, ask).verdicts[0].check == "usage"


def test_an_error_in_a_log_fails_alone_and_a_small_context_is_named(file, honest, verify):
    result = verify([{"error": {"message": "busy"}}, honest, answer_of(file, context=32)])
    assert [one.check for one in result.verdicts] == ["receipt", None, None]
    assert "as low as 32 tokens" in result.unchecked[-1]


def test_an_error_ends_its_stream_and_stands_for_all_that_was_asked(server, verify):
    ask = ASK | {"n": 2, "stream": True}
    stream = server.call(CHAT, ask)[1]
    error = f"data: {json.dumps({'error': {'message': 'shutting down'}})}\n\n"
    first_event = stream.partition("\n\n")[0]
    result = verify(f"{first_event}\n\n{error}{stream}{error}", ask)
    assert [one.check for one in result.verdicts] == ["receipt", None, None, "receipt"]
    assert "shutting down" in result.verdicts[0].reason


def test_hostile_json_is_refused_or_kept_as_text(server):
    def calling(arguments):
        turn = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        return {"messages": [*HELLO, turn, *HELLO], "max_tokens": 0}

    deep = {"text": "a", "sampling_params": {"json_schema": "[" * 100_000}}
    sent = ("/generate", deep), (CHAT, calling("[" * 600 + "]" * 600)), (CHAT, ASK | {"seed": 10**4299})
    assert [server.call(*one)[0] for one in sent] == [400] * 3
    plain, forged = (server.json(CHAT, calling({key: 1}))["receipt"]["prompt_ids"] for key in ("a", "<|turn|>"))
    assert forged.count(1) == plain.count(1)


def test_a_template_is_rendered_on_the_receipts_day(file, tmp_path, verify, monkeypatch):
    dated = rewrite(file, tmp_path / "m.gguf", {"tokenizer.chat_template": "{{ strftime_now('%Y') }}" + TEMPLATE})
    monkeypatch.setattr(service, "date", type("Then", (), {"today": lambda: date(1999, 1, 1)}))
    response = answer_of(dated)
    assert GgufTokenizer(read_gguf(dated)).decode(response["receipt"]["prompt_ids"]).startswith("1999")
    assert verify(response, ASK, dated).passed


def test_proofs_from_stock_transformers_pass_only_when_tolerated(tmp_path, verify):
    folder = save_model("llama", tmp_path / "wide", changes={"hidden_size": 128})
    file = export(folder, tmp_path / "m.gguf")
    ask = ASK | {"response_format": AS_WEATHER, "temperature": 1}
    response = answer_of(file, ask)
    assert verify(response, ask, folder, tolerant=True).passed
    ids = response["receipt"]["prompt_ids"] + response["receipt"]["output_ids"][:-1]
    states = load_stock(folder).bfloat16()(torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][0]
    with_fresh_proofs(response, file, states.float().numpy())
    assert found(verify(response, model=file)) == ("proof", 0)
    assert verify(response, ask, file, tolerant=True).passed
    assert verify(response, ask, folder, tolerant=True).passed
    with_fresh_proofs(response, file, 1.2 * states.float().numpy())
    assert found(verify(response, model=folder, tolerant=True)) == ("proof", 0)


def test_the_forks_fingerprints_validate_in_batches(server, file):
    ask = {"text": ["the river", "a"], "sampling_params": {"max_new_tokens": 5, "ignore_eos": True}}
    metas = [one["meta_info"] for one in server.json("/generate", ask)]
    replays = [meta["origin_input_ids"] + meta["output_token_ids"][:-1] for meta in metas]
    for meta, ids in zip(metas, replays, strict=True):
        first, *middle, last = meta[FINGERPRINTS]
        bits = to_bits(load(file).feed(ids))
        assert (base64.b64decode(first), middle, meta[RESULT]) == (build_proof(bits[-5], 16), [None] * 3, None)
        assert check_proof(bits[-1], base64.b64decode(last)).exp_mismatches == 0
    lasts = [meta[FINGERPRINTS][-1] for meta in metas]
    ask = {"input_ids": replays * 2, VALIDATE: [*lasts, lasts[1], NULL], "sampling_params": {"max_new_tokens": 0}}
    *right, wrong, null = (one["meta_info"][RESULT] for one in server.json("/generate", ask))
    assert (list(map(json.loads, right)), null) == ([SAME] * 2, None)
    assert json.loads(wrong)["exp_mismatches"] > 4


@pytest.mark.parametrize(
    "fields", [{"logit_bias": {"70": 100}, "max_tokens": 4}, {"response_format": AS_WEATHER, "seed": 1}]
)
def test_the_forks_chat_recipe_validates_an_answer_that_ended_either_way(fields, server):
    message = server.chat(**fields).choices[0].message.model_dump()
    _, last = message[FINGERPRINTS]
    chat = [*HELLO, {"role": "assistant", "content": message["content"]}]
    replay = server.chat(messages=chat, max_tokens=0, extra_body={VALIDATE: last})
    assert json.loads(replay.choices[0].message.model_dump()[RESULT]) == SAME


def test_the_command_exits_0_1_or_2(honest, file, tmp_path):
    def check(text, *flags):
        (tmp_path / "r.json").write_text(text if isinstance(text, str) else json.dumps(text))
        return run_cli("verify", file, tmp_path / "r.json", *flags)

    assert json.loads(check(honest, "--json").stdout)["passed"]
    edited = copy.deepcopy(honest)
    edited["choices"][0]["message"]["content"] += "!"
    for response, words in (
        (edited, "not what the receipt's token ids spell"),
        (honest | {"receipt": None}, "no receipt"),
    ):
        result = check(response)
        assert (result.exit_code, words in result.stdout) == (1, True)
    edited["choices"][0]["text"] = ""
    for text, words in (("", "no answer"), ("{", "not valid JSON"), (ASK, "not a response"), (edited, "more than one")):
        assert_refused(check(text), words)
    (tmp_path / "q.json").write_text(json.dumps(ASK | {"n": 2}))
    assert_refused(check(honest, "--request", tmp_path / "q.json"), "do not line up")
    assert_refused(check(honest, "--request", tmp_path), "not a file")


def test_text_parts_are_parted_and_a_receipt_that_ran_them_together_still_verifies(server, verify):
    def asking(content):
        return ASK | {"messages": [{"role": "user", "content": content}], "max_tokens": 3}

    in_parts = asking([{"type": "text", "text": "a"}, {"type": "text", "text": "river"}])
    answer = server.json(CHAT, in_parts)
    assert answer["receipt"]["prompt_ids"] == server.json(CHAT, asking("a\nriver"))["receipt"]["prompt_ids"]
    assert verify(answer, in_parts).passed
    assert verify(server.json(CHAT, asking("ariver")), in_parts).passed
    assert found(verify(server.json(CHAT, asking("a river")), in_parts)) == ("request", 0)
