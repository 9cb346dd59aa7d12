import shutil
import unicodedata

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from tests.support.ggufs import export, rewrite
from tests.support.tiny import save_model
from tests.support.tokenizers import (
    ATOMS,
    GEMMA4_FILES,
    SPECIAL,
    byte_level,
    gemma4,
    is_run_as_written,
    keys_of,
    llama_cpps_ends,
    our_ids,
    sentence_piece,
    splitting,
    texts,
    vocabulary_file,
)
from trimtab import InputError
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.gguf.source.tokenizer import tokenizer_files
from trimtab.text.gguf_tokenizer import GgufTokenizer
from trimtab.text.splitting import RULES

# b9222 splits `pixtral` as Llama 3 does, and takes no whole words in `glm4`. Later builds do as the models do.
MENDED_SINCE = {"pixtral": "tekken", "glm4": "llama-bpe"}

pytestmark = pytest.mark.xdist_group("gguf_tokenizer")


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


@pytest.mark.parametrize(
    "names", [[one for one in RULES if RULES[one] == rule] for rule in dict.fromkeys(RULES.values())], ids=min
)
def test_byte_level_ids_are_llama_cpps_and_the_checkpoints(names, llama_cpp, tmp_path):
    rule = RULES[names[0]]
    ends_at_marks = bool({"tekken", "gpt-4o"} & set(names))  # in b9222, and not in the model
    given = [text for text in texts(300) if not (ends_at_marks and any(map(unicodedata.combining, text)))]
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


@pytest.mark.parametrize("name", ["tekken", "gpt-4o"])
def test_a_combining_mark_does_not_end_a_word(name, tmp_path):
    given = ["नमस्ते दुनिया", "สวัสดีครับ ที่นี่"]
    backend = splitting(*RULES[name].patterns)
    backend.train_from_iterator(given, trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet()))
    file = vocabulary_file(tmp_path / "m.gguf", keys_of(backend, tmp_path))
    assert our_ids(file, given) == [backend.encode(text).ids for text in given]
    assert [len(ids) for ids in our_ids(file, given)] == [2, 2]


def test_mistral_smalls_mistaken_split_becomes_tekkens(tmp_path):
    backend = splitting(*RULES["llama-bpe"].patterns)
    backend.add_special_tokens(["[INST]"])
    assert keys_of(backend, tmp_path, config={"model_type": "mistral3"})["tokenizer.ggml.pre"] == "tekken"


def test_text_is_composed_if_the_checkpoint_does_so(tmp_path):
    backend = splitting(*RULES["qwen2"].patterns)
    backend.normalizer = normalizers.NFC()
    file = vocabulary_file(tmp_path / "m.gguf", keys_of(backend, tmp_path))
    assert our_ids(file, ["e\u0301"]) == [backend.encode("\u00e9").ids]


@pytest.mark.parametrize("kind", ["byte level", "sentence piece", "with no space", "gemma4"])
def test_a_tokenizer_that_is_read_from_a_gguf_gives_its_checkpoints_ids(kind, tmp_path):
    makers = {"byte level": lambda: splitting(*RULES["qwen2"].patterns), "gemma4": gemma4}
    backend = makers.get(kind, lambda: sentence_piece(kind == "sentence piece"))()
    backend.add_special_tokens(SPECIAL)
    file = vocabulary_file(tmp_path / "m.gguf", keys_of(backend, tmp_path, **GEMMA4_FILES if kind == "gemma4" else {}))
    read = Tokenizer.from_str(tokenizer_files(read_gguf(file))["tokenizer.json"])
    for text in texts(200):
        assert read.encode(text).ids == backend.encode(text).ids
    for text in texts(50, ATOMS):
        assert read.decode(read.encode(text).ids) == text


def test_a_file_that_names_no_pre_tokenizer_is_read_as_llama_3_if_it_is_and_says_so(tmp_path, capsys):
    backend = splitting(*RULES["llama-bpe"].patterns)
    given = texts(100, ATOMS)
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


def test_gemma_4s_ids_are_llama_cpps_and_the_checkpoints(llama_cpp, tmp_path):
    backend = gemma4()
    backend.add_special_tokens([*SPECIAL, "<|channel>"])
    keys = keys_of(backend, tmp_path, **GEMMA4_FILES)
    given = texts(300)
    assert keys["tokenizer.ggml.model"] == "gemma4"
    file = vocabulary_file(tmp_path / "m.gguf", keys | {"tokenizer.ggml.add_bos_token": False})
    assert our_ids(file, given) == llama_cpp.ids(file, given) == [backend.encode(text).ids for text in given]
    tokenizer = GgufTokenizer(read_gguf(file))
    for text in texts(50, [*ATOMS, "<|channel>"]):
        assert b"".join(map(tokenizer.spell, tokenizer.encode(text))).decode() == text


@pytest.mark.parametrize(("folder", "strips"), [("Phi-3-mini", True), ("small", True), ("phi3", False)])
def test_phi_3s_tokens_drop_the_whitespace_after_them_whatever_the_models_name(folder, strips, llama_cpp, tmp_path):
    backend = sentence_piece(True)
    stripping = ["</s>", "<|end|>", "<|user|>"] if strips else []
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
    backend = splitting(*RULES["gpt-2"].patterns)
    backend.add_special_tokens([*others, *ends])
    expected = set(map(backend.token_to_id, ends))
    keys = keys_of(backend, tmp_path, generation_config={"eos_token_id": sorted(expected)})
    file = vocabulary_file(tmp_path / "m.gguf", keys)
    assert GgufTokenizer(read_gguf(file)).stop_ids == llama_cpps_ends(llama_cpp, file) == expected
    vocabulary_file(file, keys | {f"tokenizer.ggml.{role}_token_id": None for role in ("eom", "eot")})
    assert GgufTokenizer(read_gguf(file)).stop_ids == llama_cpps_ends(llama_cpp, file)


@pytest.mark.parametrize("prefix", [True, False])
def test_sentence_piece_ids_are_llama_cpps_and_the_checkpoints(prefix, with_tokenizer, llama_cpp):
    backend = sentence_piece(prefix)
    file = with_tokenizer(backend)
    given = texts(300)
    expected = llama_cpp.ids(file, given)
    tokenizer = GgufTokenizer(read_gguf(file))
    assert list(map(tokenizer.encode, given)) == expected == [backend.encode(text).ids for text in given]
    for text in texts(50, ATOMS):
        assert b"".join(map(tokenizer.spell, tokenizer.encode(text))).decode() == " " * prefix + text


def test_bytes_spell_the_text_again(exported):
    tokenizer = GgufTokenizer(read_gguf(exported("llama")))
    text = "".join(map(chr, range(1, 0x250))) + "🙂"
    assert b"".join(map(tokenizer.spell, tokenizer.encode(text + "<|end|>"))).decode() == text


def test_a_chat_has_transformers_ids_and_cannot_spell_a_control_token(model, exported):
    tokenizer = GgufTokenizer(read_gguf(exported("llama")))
    chat = [{"role": "user", "content": "a quiet river"}]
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
