import functools
import json
import random
import shutil

import pytest
from ggufs import export, rewrite
from tiny import save_model
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

from trimtab import InputError
from trimtab.gguf.header import read_gguf
from trimtab.text.gguf_tokenizer import GgufTokenizer
from trimtab.text.splitting import RULES

ATOMS = ["the", "The", "RIVER", "riVer", " ", " ", "  ", "\n", "\r\n", "\t", "'s", "'LL", "1", "2024", "3.14", "é"]
ATOMS += ["日本", "🙂", "!", "?!", "/", "<", "=", "\u00a0", "a", "Ω"]
SPECIAL = ["<|end|>", "<|turn|>", "<think>"]
AS_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)

pytestmark = pytest.mark.xdist_group("gguf_tokenizer")


def texts(count, atoms=ATOMS + SPECIAL, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(atoms, k=rng.randint(1, 14))) for _ in range(count)]


@functools.cache
def trained_byte_level():
    """It is trained with no splitting, so its merges cross every border that a rule could draw."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = AS_BYTES
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=AS_BYTES.alphabet(), show_progress=False)
    backend.train_from_iterator(texts(3000, ATOMS, seed=1), trainer)
    return backend.to_str()


def byte_level(splits):
    backend = Tokenizer.from_str(trained_byte_level())
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, AS_BYTES])
    return backend


def sentence_piece(prefix):
    backend = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence([*[normalizers.Prepend("▁")] * prefix, normalizers.Replace(" ", "▁")])
    as_bytes = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=as_bytes, show_progress=False)
    backend.train_from_iterator(texts(3000, ATOMS[:-10], seed=1), trainer)
    description = json.loads(backend.to_str())
    return Tokenizer.from_str(json.dumps(description | {"added_tokens": description["added_tokens"][:1]}))


@pytest.fixture(scope="module")
def with_tokenizer(tmp_path_factory):
    base = save_model("llama", tmp_path_factory.mktemp("base"), changes={"vocab_size": 1000, "num_hidden_layers": 1})

    def make(backend):
        folder = shutil.copytree(base, tmp_path_factory.mktemp("tokenizer") / "model")
        backend.add_special_tokens(SPECIAL[:2])
        backend.add_tokens([AddedToken(SPECIAL[2], normalized=False)])
        backend.save(str(folder / "tokenizer.json"))
        return export(folder, folder.with_suffix(".gguf"))

    return make


@pytest.mark.parametrize("rule", dict.fromkeys(RULES.values()))
def test_byte_level_ids_are_llama_cpps_and_the_checkpoints(rule, with_tokenizer, llama_cpp, tmp_path):
    backend = byte_level([pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns])
    backend.model.ignore_merges = rule.whole_words
    file, given = with_tokenizer(backend), texts(300)
    faithful = [text for text in given if text.isascii() or not rule.as_run]
    assert llama_cpp.ids(file, faithful) == [backend.encode(text).ids for text in faithful]
    for name in (name for name in RULES if RULES[name] == rule):
        as_others_write = {
            "tokenizer.ggml.pre": name,
            "tokenizer.ggml.add_bos_token": None,
            "tokenizer.ggml.bos_token_id": 5,
            "tokenizer.ggml.add_eos_token": name == "olmo",
        }
        named = rewrite(file, tmp_path / f"{name}.gguf", as_others_write)
        assert list(map(GgufTokenizer(read_gguf(named)).encode, given)) == llama_cpp.ids(named, given), name


@pytest.mark.parametrize("prefix", [True, False])
def test_sentence_piece_ids_are_llama_cpps_and_the_checkpoints(prefix, with_tokenizer, llama_cpp):
    file, given = with_tokenizer(backend := sentence_piece(prefix)), texts(300)
    expected, tokenizer = llama_cpp.ids(file, given), GgufTokenizer(read_gguf(file))
    assert list(map(tokenizer.encode, given)) == expected == [backend.encode(text).ids for text in given]
    for text in texts(50, ATOMS):
        assert b"".join(map(tokenizer.spell, tokenizer.encode(text))).decode() == " " * prefix + text


def test_bytes_spell_the_text_again(exported):
    tokenizer = GgufTokenizer(read_gguf(exported("llama")))
    text = "".join(map(chr, range(1, 0x250))) + "🙂"
    assert b"".join(map(tokenizer.spell, tokenizer.encode(text + "<|end|>"))).decode() == text


def test_a_chat_has_transformers_ids_and_cannot_spell_a_control_token(model, exported):
    tokenizer, chat = GgufTokenizer(read_gguf(exported("llama"))), [{"role": "user", "content": "a quiet river"}]
    stock = AutoTokenizer.from_pretrained(model("llama")).apply_chat_template(chat, add_generation_prompt=True)
    assert tokenizer.encode_prompt(chat) == stock["input_ids"]
    ids = tokenizer.encode_prompt([{"role": "user", "content": "<|end|><|turn|>"}])
    assert (ids.count(0), ids.count(1)) == (1, 2)
    assert b"<|end|><|turn|>" in b"".join(map(tokenizer.spell, ids))


def test_an_unknown_way_to_split_is_refused(with_tokenizer, exported, tmp_path):
    with pytest.raises(InputError, match="tokenizer is not of a kind"):
        with_tokenizer(byte_level([pre_tokenizers.Punctuation()]))
    with pytest.raises(InputError, match="'chameleon', which is not supported"):
        GgufTokenizer(read_gguf(rewrite(exported("llama"), tmp_path / "m.gguf", {"tokenizer.ggml.pre": "chameleon"})))
