"""Maps a checkpoint's tokenizer to llama.cpp's keys."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from trimtab.errors import InputError
from trimtab.models.source import Source
from trimtab.text.conventions import END_IDS, KEY, NFC, PHI3_NAME, PHI3_UNSTRIPPED, TEMPLATE, Kind, endings_in
from trimtab.text.mistral_split import mended_description
from trimtab.text.pieces import BYTE_TOKEN, SPACE
from trimtab.text.splitting import DIGIT, GPT2, RULES
from trimtab.text.tokenizer import Tokenizer

ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
MESSAGE_ENDS = ("<|eom|>", "<|observation|>")  # which end a tool call, and not a turn
KEEP_MATCHES = (("Isolated", False), ("Removed", True))  # the ways to write a split in which each match is a word
# llama.cpp makes control tokens of these whatever the file says, and calls the file faulty if it says otherwise.
INFILL = ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<fim_prefix>", "<fim_middle>", "<fim_suffix>")
# Its parser of Gemma 4's reasoning and calls needs these in the text, so they must not be control tokens.
GEMMA4_SHOWN = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>')


def vocabulary_keys(source: Source, rows: int) -> dict[str, Any]:
    """Return the keys for an embedding of `rows`. Spare rows get placeholders, and tokens with no row are dropped."""
    tokenizer = Tokenizer(source)
    if source.tokenizer_keys and "tokenizer.json" not in source.changed:
        return source.tokenizer_keys | _name(source, tokenizer, tokenizer.vocabulary)
    description = mended_description(source) or source.read_json("tokenizer.json")
    model = description["model"]
    ids = {text: id_ for text, id_ in tokenizer.vocabulary.items() if id_ < rows}
    if model.get("type", "BPE") != "BPE":
        raise _refusal(source)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    byte_fallback = bool(model.get("byte_fallback"))

    tokens = [f"[PAD{number}]" for number in range(rows)]
    kinds = [Kind.UNUSED] * rows
    for text, number in ids.items():
        tokens[number] = text
        kinds[number] = Kind.BYTE if byte_fallback and BYTE_TOKEN.fullmatch(text) else Kind.NORMAL
    controls = tokenizer.specials.difference(GEMMA4_SHOWN).union(endings_in(ids), INFILL)
    for number, added in tokenizer.added.items():
        if number < rows:
            kind = Kind.CONTROL if added.content in controls else Kind.USER_DEFINED
            kinds[number] = Kind.UNKNOWN if added.content == model.get("unk_token") else kind
            if byte_fallback and kind == Kind.USER_DEFINED:  # llama.cpp looks for these before it replaces spaces
                tokens[number] = added.content.replace(SPACE, " ")

    if not byte_fallback:
        keys = _byte_level(source, description, merges)
    elif _is_gemma4(source, description, tokenizer, tokens):
        keys = {"model": "gemma4", "merges": list(map(" ".join, merges)), "add_space_prefix": False}
    else:
        keys = _sentence_piece(description, merges, tokens)
    keys |= {"tokens": tokens, "token_type": list(map(int, kinds))}
    keys = {KEY + key: value for key, value in keys.items()} | _named_ids(source, tokenizer, ids, rows)
    if any(step["type"] == "NFC" for step in _steps(description["normalizer"])):
        keys[NFC] = True
    keys |= tokenizer.generation_defaults.gguf_keys()
    return keys | _templates(tokenizer.chat_templates) | _name(source, tokenizer, ids)


def _named_ids(source: Source, tokenizer: Tokenizer, ids: dict[str, int], rows: int) -> dict[str, Any]:
    texts = {role: tokenizer.named.get(key, "") for key, role in ROLES.items()}
    named = {role: ids[text] for role, text in texts.items() if text in ids}
    from_config = {"padding": "pad_token_id"}
    if "bos_token" not in (tokenizer.chat_template or ""):  # which would then write one where the checkpoint's does not
        from_config["bos"] = "bos_token_id"
    for role, key in from_config.items():
        number = source.config.get(key, (source.config.get("text_config") or {}).get(key))
        if type(number) is int and 0 <= number < rows:
            named.setdefault(role, number)
    opening = tokenizer.opening
    if opening:
        named["bos"] = opening[0]
    stops = sorted(number for number in tokenizer.stop_ids if number < rows)
    if stops:
        named.setdefault("eos", stops[0])
    # llama.cpp finds the usual end tokens by their text, and knows which of them ends a turn.
    known = {named.get("eos"), *(ids[text] for text in endings_in(ids))}
    unusual = [number for number in stops if number not in known]
    # It also stops at three tokens of infill, whose keys are free in a model that cannot do that.
    roles = ("eot", "eom") if ids.keys() & INFILL else ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
    message_ends = {ids.get(text) for text in MESSAGE_ENDS}
    unusual.sort(key=lambda number: number in message_ends)
    named |= dict(zip(roles, unusual, strict=False))
    keys = {f"{KEY}{role}_token_id": number for role, number in named.items()} | {KEY + "add_bos_token": bool(opening)}
    return keys | ({END_IDS: stops} if len(unusual) > len(roles) else {})


def _templates(templates: Mapping[str, str]) -> dict[str, Any]:
    others = {re.sub("[^0-9A-Za-z]", "_", name): text for name, text in templates.items() if name != "default"}
    keys: dict[str, Any] = {TEMPLATE: templates.get("default"), f"{TEMPLATE}s": list(others)}
    keys |= {f"{TEMPLATE}.{name}": text for name, text in others.items()}
    return {key: value for key, value in keys.items() if value}


def _name(source: Source, tokenizer: Tokenizer, ids: dict[str, int]) -> dict[str, str]:
    """Return a name that has "phi3" only if the tokenizer is Phi-3's, since llama.cpp knows it by nothing else."""
    is_phi3 = ids.keys() >= {"</s>", *PHI3_UNSTRIPPED} and any(added.rstrip for added in tokenizer.added.values())
    name = source.public_name
    if is_phi3 == bool(PHI3_NAME.search(name)):
        return {}
    return {"general.name": f"{name} (Phi-3)" if is_phi3 else PHI3_NAME.sub(r"\1 \2", name)}


def _is_gemma4(source: Source, description: dict[str, Any], tokenizer: Tokenizer, tokens: list[str]) -> bool:
    """Say whether llama.cpp's `gemma4` fits: it adds no space, always opens a text, and never merges across lines."""
    if not str(source.config.get("model_type")).startswith("gemma4") or "bos_token" not in tokenizer.named:
        return False
    return not _adds_space(description) and not any("\n" in token and token.strip("\n") for token in tokens)


def _adds_space(description: dict[str, Any]) -> bool:
    steps = (*_steps(description["normalizer"]), *_steps(description["pre_tokenizer"]))
    return any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)


def _sentence_piece(description: dict[str, Any], merges: list[list[str]], tokens: list[str]) -> dict[str, Any]:
    """Return SentencePiece's keys. Scores only order the merges, so a merge's rank serves as one."""
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": _adds_space(description)}


def _byte_level(source: Source, description: dict[str, Any], merges: list[list[str]]) -> dict[str, Any]:
    steps = list(_steps(description["pre_tokenizer"]))
    patterns = []
    for step in steps:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            if step.get("use_regex", True):
                patterns.append(GPT2)
        elif step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(DIGIT)
        elif step["type"] == "Split" and (step["behavior"], step["invert"]) in KEEP_MATCHES:
            patterns.append(step["pattern"].get("Regex", "unknown"))
        else:
            raise _refusal(source)
    whole_words = bool(description["model"].get("ignore_merges"))
    names = [name for name, rule in RULES.items() if _canonical(rule.patterns) == _canonical(patterns)]
    # llama.cpp applies no normalizers. NFC changes only text that came decomposed.
    normalizers = {step["type"] for step in _steps(description["normalizer"])} - {"NFC"}
    if not names or normalizers or steps[-1]["type"] != "ByteLevel":
        raise _refusal(source)
    name = min(names, key=lambda name: RULES[name].whole_words != whole_words)
    return {"model": "gpt2", "pre": name, "merges": list(map(" ".join, merges))}


def _canonical(patterns: Iterable[str]) -> list[str]:
    """Return patterns in one spelling. Some files have line breaks where others have their escapes."""
    return [unicodedata.normalize("NFC", pattern).replace("\r", r"\r").replace("\n", r"\n") for pattern in patterns]


def _steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if stage and stage["type"] == "Sequence":
        for inner in stage.get("normalizers", stage.get("pretokenizers", [])):
            yield from _steps(inner)
    elif stage:
        yield stage


def _refusal(source: Source) -> InputError:
    return InputError(
        f"{source.name}'s tokenizer is not of a kind whose name in llama.cpp is known here; use llama.cpp's converter."
    )
