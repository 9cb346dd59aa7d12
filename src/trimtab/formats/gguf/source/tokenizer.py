"""Maps llama.cpp's tokenizer keys back to the files that transformers reads."""

import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from trimtab.formats.gguf.convert.vocabulary import ROLES
from trimtab.formats.gguf.header import Gguf
from trimtab.text.conventions import KEY, PHI3_UNSTRIPPED, Conventions, Kind
from trimtab.text.gguf_tokenizer import GgufTokenizer
from trimtab.text.pieces import SPACE


def tokenizer_files(file: Gguf) -> dict[str, str]:
    """Return each file's text, by its name."""
    own = GgufTokenizer(file)  # which refuses a kind that is not known
    conventions = Conventions.of(file)
    kinds = file.array(f"{KEY}token_type", int, [Kind.NORMAL.value] * len(own.tokens))
    ids = {token: number for number, token in enumerate(own.used_tokens) if token}
    is_byte_level = file.get(f"{KEY}model", str) == "gpt2"
    tokenizer = _byte_level(file, ids, conventions) if is_byte_level else _byte_fallback(file, ids, kinds)

    for token, kind in zip(own.tokens, kinds, strict=True):
        is_special = kind in (Kind.CONTROL, Kind.UNKNOWN) or token in conventions.endings
        if token and (is_special or kind == Kind.USER_DEFINED):
            strips = conventions.strips and token not in PHI3_UNSTRIPPED
            tokenizer.add_tokens([AddedToken(token, rstrip=strips, normalized=False, special=is_special)])
    for number in own.opening:
        template = {"single": ["bos", "$A"], "pair": ["bos", "$A", "$B:1"]}
        bos = {"id": "bos", "ids": [number], "tokens": [own.tokens[number]]}
        tokenizer.post_processor = processors.TemplateProcessing(**template, special_tokens=[bos])

    numbers = {name: file.get(f"{KEY}{role}_token_id", int, -1) for name, role in ROLES.items()}
    named = {name: own.tokens[number] for name, number in numbers.items() if 0 <= number < len(own.tokens)}
    sampling = conventions.generation_defaults.model_dump(exclude_defaults=True)
    if sampling.keys() - {"suppress_tokens", "repetition_penalty"}:
        sampling["do_sample"] = True
    files = {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"} | named),
        "generation_config.json": json.dumps({"eos_token_id": sorted(own.stop_ids)} | sampling),
    }
    for name, template_text in conventions.templates.items():
        files["chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"] = template_text
    return files


def _byte_level(file: Gguf, ids: dict[str, int], conventions: Conventions) -> Tokenizer:
    rule = conventions.rules[conventions.pre]
    merges = _usable_merges(file, ids)
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=rule.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if conventions.composes:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _byte_fallback(file: Gguf, ids: dict[str, int], kinds: list[int]) -> Tokenizer:
    """SentencePiece's or Gemma 4's, which merge characters and spell one that is no token in bytes."""
    is_gemma4 = file.get(f"{KEY}model", str) == "gemma4"
    if is_gemma4:
        merges = _usable_merges(file, ids)
    else:
        merges = _merges_by_score(ids, kinds, file.array(f"{KEY}scores", float, [0.0] * len(kinds)))
    unknown = next((token for token, number in ids.items() if kinds[number] == Kind.UNKNOWN), None)
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True, unk_token=unknown))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if not is_gemma4 and file.get(f"{KEY}add_space_prefix", bool, True):
        encoding.insert(0, normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _merges_by_score(ids: dict[str, int], kinds: list[int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins any two pieces that make a token, the best-scored token first."""
    plain = [token for token, number in ids.items() if kinds[number] == Kind.NORMAL]
    plain.sort(key=lambda token: -scores[ids[token]])
    halves = ((token[:middle], token[middle:]) for token in plain for middle in range(len(token) - 1, 0, -1))
    return [(left, right) for left, right in halves if left in ids and right in ids]


def _usable_merges(file: Gguf, ids: dict[str, int]) -> list[tuple[str, str]]:
    """Return the merges of tokens into tokens. The library refuses any other."""
    pairs = ((left, right) for left, _, right in (merge.partition(" ") for merge in file.array(f"{KEY}merges", str)))
    return [(left, right) for left, right in pairs if left + right in ids and left in ids and right in ids]
