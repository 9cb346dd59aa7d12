"""Small tokenizers of each kind, and texts that tell them apart."""

import functools
import json
import random
import re
import subprocess

import gguf
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from trimtab.formats.gguf.convert.vocabulary import vocabulary_keys
from trimtab.formats.gguf.header import read_gguf
from trimtab.models.source import Source
from trimtab.text.gguf_tokenizer import GgufTokenizer

ATOMS = ["the", "The", "RIVER", "riVer", " ", " ", "  ", "\n", "\r\n", "\t", "'s", "'LL", "1", "2024", "3.14", "é"]
ATOMS += ["e\u0301", "\u3000", "~", "。", "あ"]
ATOMS += ["日本", "🙂", "!", "?!", "/", "<", "=", "\u00a0", "a", "Ω"]
SPECIAL = ["<|end|>", "<|turn|>", "<think>"]
AS_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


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


def gemma4():
    """Its merges stay within a line, or within a run of line breaks."""
    backend = sentence_piece(False, pre_tokenizers.Split(Regex("\n+"), "isolated"))
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    backend.add_special_tokens(["<bos>"])
    opening = [("<bos>", backend.token_to_id("<bos>"))]
    backend.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=opening)
    return backend


GEMMA4_FILES = {"config": {"model_type": "gemma4_text"}, "tokenizer_config": {"bos_token": "<bos>"}}
