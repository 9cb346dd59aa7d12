"""Whatever transformers reads beside tokenizer.json must hold for the checkpoint, and for its GGUF alone."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
from transformers import AutoTokenizer

from tests.support.ggufs import export
from tests.support.tiny import change_json
from tests.support.tokenizers import (
    GEMMA4_FILES,
    gemma4,
    is_run_as_written,
    keys_of,
    llama_cpps_ends,
    our_ids,
    splitting,
    texts,
    vocabulary_file,
)
from trimtab import InputError
from trimtab.formats.gguf.convert.vocabulary import vocabulary_keys
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.safetensors.vocabulary import Vocabulary
from trimtab.models.source import Source
from trimtab.text.gguf_tokenizer import GgufTokenizer
from trimtab.text.splitting import RULES
from trimtab.text.tokenizer import Tokenizer

SETTINGS = "tokenizer_config.json"
CHAT = [{"role": "user", "content": "the river"}]
TOOLS = [{"type": "function", "function": {"name": "lamp"}}]
DEFAULT = "D{{ messages[0].content }}"
TOOL_USE = "T{{ tools|length }}"
NAMED = [{"name": "default", "template": DEFAULT}, {"name": "tool_use", "template": TOOL_USE}]


@pytest.fixture
def folder(model, tmp_path):
    """It holds a tokenizer with no chat template."""
    return shutil.copytree(model("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja", "model.*"))


def both(folder):
    source = Source("model", folder)
    file = vocabulary_file(folder.with_suffix(".gguf"), vocabulary_keys(source, 400))
    return Tokenizer(source), GgufTokenizer(read_gguf(file))


def add_tokens(folder, texts, special):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens([tokenizers.AddedToken(text, special=special) for text in texts])
    backend.save(str(folder / "tokenizer.json"))
    return list(map(backend.token_to_id, texts))


def in_files(folder):
    change_json(folder, {"chat_template": "stale"}, SETTINGS)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(TOOL_USE)
    (folder / "chat_template.jinja").write_text(DEFAULT)


@pytest.mark.parametrize("store", [in_files, lambda folder: change_json(folder, {"chat_template": NAMED}, SETTINGS)])
def test_a_template_named_tool_use_takes_the_chats_that_offer_tools(folder, store):
    store(folder)
    stock = AutoTokenizer.from_pretrained(folder)
    for tokenizer in both(folder):
        for tools, text in ((None, "Dthe river"), (TOOLS, "T1")):
            expected = stock.apply_chat_template(CHAT, tools=tools).input_ids
            assert tokenizer.encode_prompt(CHAT, tools) == tokenizer.encode_chat(CHAT, tools)[0] == expected
            assert tokenizer.decode(expected) == text
    assert read_gguf(folder.with_suffix(".gguf")).metadata["tokenizer.chat_templates"] == ["tool_use"]


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_used_unless_the_tokenizer_has_one(folder, name):
    (folder / name).write_text(json.dumps({"chat_template": "Q: {{ messages[0].content }} A:"}))
    assert [one.decode(one.encode_prompt(CHAT)) for one in both(folder)] == ["Q: the river A:"] * 2
    change_json(folder, {"chat_template": DEFAULT}, SETTINGS)
    assert [one.decode(one.encode_prompt(CHAT)) for one in both(folder)] == ["Dthe river"] * 2


@pytest.mark.parametrize(
    "changes",
    [{"chat_template": 7}, {"chat_template": ["a"]}, {"chat_template": [{"name": "a"}]}, {"added_tokens_decoder": [1]}],
)
def test_malformed_settings_are_refused(folder, changes):
    change_json(folder, changes, SETTINGS)
    with pytest.raises(InputError, match="restore it"):
        both(folder)


def test_added_tokens_leave_text_unless_they_are_special(folder):
    *_, last = add_tokens(folder, ["<|sep|>", "<b>", " é ", "<|quiet|>"], special=False)
    listed = {last: {"content": "<|quiet|>", "special": True}}
    listed |= {last + 1: {"content": "<|late|>", "special": False}, last + 2: {"content": "<hush>", "special": True}}
    change_json(folder, {"added_tokens_decoder": listed}, SETTINGS)
    stock = AutoTokenizer.from_pretrained(folder)
    text = "a<|sep|>b<b> é <|late|><|quiet|><hush><|turn|>c"
    ids = stock.encode(text)
    assert stock.decode(ids, skip_special_tokens=True) == "a<|sep|>b<b> é <|late|>c"
    for tokenizer in both(folder):
        assert tokenizer.encode(text) == ids
        assert b"".join(map(tokenizer.spell, ids)).decode() == "a<|sep|>b<b> é <|late|>c"


def test_a_message_cannot_spell_its_templates_marker_though_that_is_not_special(folder):
    [marker] = add_tokens(folder, ["<|user|>"], special=False)
    (folder / "chat_template.jinja").write_text("<|user|>{{ messages[0].content }}")
    assert both(folder)[1].encode_prompt([{"role": "user", "content": "a<|user|>"}]).count(marker) == 1


@pytest.mark.parametrize("side", ["lstrip", "rstrip"])
def test_a_control_token_drops_its_whitespace_also_in_a_chat_that_quotes_one(folder, side):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens([tokenizers.AddedToken("<|user|>", **{side: True})])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }} <|user|> {% endfor %}")
    tokenizer = both(folder)[0]
    plain, quoting = (
        tokenizer.decode(tokenizer.encode_prompt([{"role": "user", "content": said}] * 2)) for said in ("a", "<|user|>")
    )
    assert plain.count(" ") == 2
    assert quoting == plain.replace("a", "<|user|>")


@pytest.mark.parametrize("count", [1, 3, 20])
def test_every_listed_end_token_ends_an_answer(folder, count):
    ends = add_tokens(folder, [f"<e{number}>" for number in range(count)], special=True)
    change_json(folder, {"eos_token_id": ends}, "generation_config.json")
    assert [one.stop_ids for one in both(folder)] == [{0, *ends}] * 2
    (folder / "generation_config.json").unlink()
    (folder / "config.json").write_text(json.dumps({"text_config": {"eos_token_id": ends}}))
    assert [one.stop_ids for one in both(folder)] == [{0, *ends}] * 2


def test_an_export_carries_them_in_keys_that_llama_cpp_accepts(model, llama_cpp, tmp_path):
    folder = shutil.copytree(model("llama"), tmp_path / "not-phi3")
    in_files(folder)
    change_json(folder, {"eos_token_id": list(range(8))}, "generation_config.json")
    file = export(folder, tmp_path / "m.gguf")
    tokenizer = GgufTokenizer(read_gguf(file))
    assert tokenizer.decode(tokenizer.encode_prompt(CHAT, TOOLS)) == "T1"
    assert (tokenizer.stop_ids, llama_cpps_ends(llama_cpp, file)) == (set(range(8)), set(range(6)))


@pytest.mark.parametrize("name", ["gemma4", "gpt-4o", "deepseek-v3"])
def test_a_trimmed_vocabulary_keeps_its_kind_and_llama_cpps_ids(name, llama_cpp, tmp_path):
    backend = gemma4() if name == "gemma4" else splitting(*RULES[name].patterns)
    whole = keys_of(backend, tmp_path, **GEMMA4_FILES if name == "gemma4" else {})
    source = Source("model", tmp_path)
    rows = backend.get_vocab_size()
    vocabulary = Vocabulary(SimpleNamespace(source=source, config=SimpleNamespace(vocab_size=rows)))
    kept = sorted(vocabulary.ranked(np.random.default_rng(0).random(rows))[: rows - 150])
    trimmed = replace(source, changed=vocabulary.files(kept, source.config))
    keys = vocabulary_keys(trimmed, len(kept))
    given = list(filter(is_run_as_written, texts(500)))
    assert name in (keys["tokenizer.ggml.model"], keys.get("tokenizer.ggml.pre"))
    assert keys["tokenizer.ggml.tokens"] == [whole["tokenizer.ggml.tokens"][number] for number in kept]
    file = vocabulary_file(tmp_path / "m.gguf", keys)
    assert our_ids(file, given) == llama_cpp.ids(file, given) == list(map(Tokenizer(trimmed).encode, given))
