import functools
import json
import random
import re
import shutil
import subprocess

import gguf
import pytest
from ggufs import export, rewrite
from tiny import save_model
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from trimtab import InputError
from trimtab.checkpoint.gguf_vocabulary import vocabulary_keys
from trimtab.gguf.header import read_gguf
from trimtab.models.source import Source
from trimtab.text.gguf_tokenizer import GgufTokenizer
from trimtab.text.splitting import RULES

ATOMS = ["the", "The", "RIVER", "riVer", " ", " ", "  ", "\n", "\r\n", "\t", "'s", "'LL", "1", "2024", "3.14", "é"]
ATOMS += ["e\u0301", "\u3000", "~", "。", "あ"]
ATOMS += ["日本", "🙂", "!", "?!", "/", "<", "=", "\u00a0", "a", "Ω"]
SPECIAL = ["<|end|>", "<|turn|>", "<think>"]
# b9222 splits `pixtral` as Llama 3 does, and takes no whole words in `glm4`. Later builds do as the models do.
MENDED_SINCE = {"pixtral": "tekken", "glm4": "llama-bpe"}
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


def sentence_piece(prefix, splits=None):
    backend = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence([*[normalizers.Prepend("▁")] * prefix, normalizers.Replace(" ", "▁")])
    if splits:
        backend.pre_tokenizer = splits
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


def keys_of(backend, folder, **files):
    """Return what an export would store of this tokenizer. Other JSON files are given by their stems."""
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return vocabulary_keys(Source(folder.name, folder), backend.get_vocab_size())


def vocabulary_file(path, keys):
    """Write a GGUF that has no weights. None leaves a key out."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def our_ids(file, given):
    return list(map(GgufTokenizer(read_gguf(file)).encode, given))


def llama_cpps_ends(llama_cpp, file):
    log = subprocess.run([llama_cpp._oracle, "ids", file], input=b"", capture_output=True, check=True).stderr
    return set(map(int, re.findall(rb"EOG token\s*= (\d+)", log)))


def is_run_as_written(text):
    """Say whether a text avoids all that llama.cpp splits otherwise than some checkpoint does."""
    return text.isascii() and not re.search(r"~|\d\d", text)


def splitting(*patterns):
    return byte_level([pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns])


@pytest.mark.parametrize(
    "names", [[one for one in RULES if RULES[one] == rule] for rule in dict.fromkeys(RULES.values())], ids=min
)
def test_byte_level_ids_are_llama_cpps_and_the_checkpoints(names, llama_cpp, tmp_path):
    rule, given = RULES[names[0]], texts(300)
    backend = splitting(*rule.patterns)
    backend.model.ignore_merges = rule.whole_words
    backend.add_special_tokens(SPECIAL[:2])
    backend.add_tokens([AddedToken(SPECIAL[2], normalized=False)])
    keys = keys_of(backend, tmp_path)
    faithful = [text for text in given if is_run_as_written(text) or not rule.as_run]
    file = vocabulary_file(tmp_path / "m.gguf", keys)
    assert llama_cpp.ids(file, faithful) == [backend.encode(text).ids for text in faithful]
    for name in names:
        as_others_write = keys | {
            "tokenizer.ggml.pre": name,
            "tokenizer.ggml.add_bos_token": None,
            "tokenizer.ggml.bos_token_id": 5,
            "tokenizer.ggml.add_eos_token": name == "olmo",
            "tokenizer.ggml.eos_token_id": 6,
        }
        ours = our_ids(vocabulary_file(file, as_others_write), given)
        if name in MENDED_SINCE:
            mended = {"tokenizer.ggml.pre": MENDED_SINCE[name], "tokenizer.ggml.add_bos_token": name != "glm4"}
            vocabulary_file(file, as_others_write | mended)
        assert ours == llama_cpp.ids(file, given), name


def test_patterns_are_recognised_as_checkpoints_write_them(tmp_path):
    written = {name: [GGUF_PRE_TOKENIZER_SPLITS[name]] for name in ("tekken", "gpt-4o")} | {
        "qwen35": [PRETOKENIZE_REGEX]
    }
    written["deepseek-v3"] = [one.replace(r"\r\n", "\r\n") for one in RULES["deepseek-v3"].patterns]
    for name, patterns in written.items():
        assert keys_of(splitting(*patterns), tmp_path)["tokenizer.ggml.pre"] == name
    llama3 = Regex(GGUF_PRE_TOKENIZER_SPLITS["llama3"])
    as_granite = byte_level([pre_tokenizers.Split(llama3, "removed", invert=True)])
    assert keys_of(as_granite, tmp_path)["tokenizer.ggml.pre"] == "dbrx"
    with pytest.raises(InputError, match="tokenizer is not of a kind"):
        keys_of(byte_level([pre_tokenizers.Split(llama3, "contiguous")]), tmp_path)


def test_a_file_that_names_no_pre_tokenizer_is_read_as_llama_3_if_it_is_and_says_so(tmp_path, capsys):
    backend, given = splitting(*RULES["llama-bpe"].patterns), texts(100, ATOMS)
    backend.model.ignore_merges = True
    for tokens, said in (
        ([], "may be split wrongly"),
        (["begin_of_text", "end_of_text", "start_header_id"], "llama-bpe"),
    ):
        backend.add_special_tokens([f"<|{token}|>" for token in tokens])
        keys = keys_of(backend, tmp_path) | {"tokenizer.ggml.pre": None}
        ids = our_ids(vocabulary_file(tmp_path / f"{len(tokens)}.gguf", keys), given)
        assert (ids == [backend.encode(text).ids for text in given]) == bool(tokens)
        assert said in capsys.readouterr().err


def gemma4():
    """Its merges stay within a line, or within a run of line breaks."""
    backend = sentence_piece(False, pre_tokenizers.Split(Regex("\n+"), "isolated"))
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    backend.add_special_tokens(["<bos>"])
    opening = [("<bos>", backend.token_to_id("<bos>"))]
    backend.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=opening)
    return backend


GEMMA4_FILES = {"config": {"model_type": "gemma4_text"}, "tokenizer_config": {"bos_token": "<bos>"}}


def test_gemma_4s_ids_are_llama_cpps_and_the_checkpoints(llama_cpp, tmp_path):
    (backend := gemma4()).add_special_tokens([*SPECIAL, "<|channel>"])
    keys, given = keys_of(backend, tmp_path, **GEMMA4_FILES), texts(300)
    assert keys["tokenizer.ggml.model"] == "gemma4"
    file = vocabulary_file(tmp_path / "m.gguf", keys | {"tokenizer.ggml.add_bos_token": False})
    assert our_ids(file, given) == llama_cpp.ids(file, given) == [backend.encode(text).ids for text in given]
    tokenizer = GgufTokenizer(read_gguf(file))
    for text in texts(50, [*ATOMS, "<|channel>"]):
        assert b"".join(map(tokenizer.spell, tokenizer.encode(text))).decode() == text


@pytest.mark.parametrize(("folder", "strips"), [("Phi-3-mini", True), ("small", True), ("phi3", False)])
def test_phi_3s_tokens_drop_the_whitespace_after_them_whatever_the_models_name(folder, strips, llama_cpp, tmp_path):
    backend, stripping = sentence_piece(True), ["</s>", "<|end|>", "<|user|>"] if strips else []
    backend.add_special_tokens(["<s>", "<|endoftext|>", *(AddedToken(text, rstrip=True) for text in stripping)])
    file = vocabulary_file(tmp_path / "m.gguf", {"general.name": folder} | keys_of(backend, tmp_path / folder))
    given = texts(200, ["<s>", "<|endoftext|>", *stripping, " ", "\n", "\t", "the", "é"])
    assert our_ids(file, given) == llama_cpp.ids(file, given) == [backend.encode(text).ids for text in given]


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|return|>", "<|call|>", "<|endoftext|>"], ["<|end|>", "<|channel|>"]),  # gpt-oss
        (["<|endoftext|>", "<|end|>"], ["<|user|>"]),  # Phi
        (["<eos>", "<turn|>", "<|tool_response>"], ["</s>", "<tool_call|>"]),  # Gemma 4
        (["<|endoftext|>", "<|user|>", "<|observation|>"], ["<|assistant|>"]),  # GLM
        (["<|end_of_text|>", "<|eom|>", "<|eot|>"], ["<|header_end|>"]),  # Llama 4
        (["<\uff5cend▁of▁sentence\uff5c>"], ["<\uff5cUser\uff5c>"]),  # DeepSeek
        (["<|im_end|>", "<e1>", "<e2>", "<e3>", "<e4>", "<e5>"], ["<e6>"]),
    ],
)
def test_the_same_tokens_end_an_answer_as_in_llama_cpp(ends, others, llama_cpp, tmp_path):
    (backend := splitting(*RULES["gpt-2"].patterns)).add_special_tokens([*others, *ends])
    expected = set(map(backend.token_to_id, ends))
    keys = keys_of(backend, tmp_path, generation_config={"eos_token_id": sorted(expected)})
    file = vocabulary_file(tmp_path / "m.gguf", keys)
    assert GgufTokenizer(read_gguf(file)).stop_ids == llama_cpps_ends(llama_cpp, file) == expected
    vocabulary_file(file, keys | {f"tokenizer.ggml.{role}_token_id": None for role in ("eom", "eot")})
    assert GgufTokenizer(read_gguf(file)).stop_ids == llama_cpps_ends(llama_cpp, file)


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
