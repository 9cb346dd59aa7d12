"""Maps a checkpoint's tokenizer to llama.cpp's keys."""

import re
from collections.abc import Iterator
from typing import Any

from trimtab.errors import InputError
from trimtab.models.source import Source
from trimtab.text.gguf_tokenizer import ENDINGS, KEY, Kind
from trimtab.text.pieces import BYTE_TOKEN, SPACE
from trimtab.text.splitting import DIGIT, GPT2, RULES
from trimtab.text.tokenizer import Tokenizer

ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def vocabulary_keys(source: Source, rows: int) -> dict[str, Any]:
    """Return the keys for an embedding of `rows`. Spare rows get placeholders, and tokens with no row are dropped."""
    tokenizer, description = Tokenizer(source), source.read_json("tokenizer.json")
    model, ids = description["model"], {text: id_ for text, id_ in tokenizer.vocabulary.items() if id_ < rows}
    if model.get("type", "BPE") != "BPE":
        raise _refusal(source)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    sentence_piece = bool(model.get("byte_fallback"))

    tokens, kinds = [f"[PAD{number}]" for number in range(rows)], [Kind.UNUSED] * rows
    for text, number in ids.items():
        tokens[number] = text
        kinds[number] = Kind.BYTE if sentence_piece and BYTE_TOKEN.fullmatch(text) else Kind.NORMAL
    for added in description.get("added_tokens", []):
        if (number := ids.get(text := added["content"], -1)) >= 0:
            control = added["special"] or re.fullmatch(r"<\|.+\|>", text)
            kind = Kind.CONTROL if control else Kind.USER_DEFINED
            kinds[number] = Kind.UNKNOWN if text == model.get("unk_token") else kind
            if sentence_piece and not control:  # llama.cpp looks for these before it replaces spaces
                tokens[number] = text.replace(SPACE, " ")

    keys = _sentence_piece(description, merges, tokens) if sentence_piece else _byte_level(source, description, merges)
    keys |= {"tokens": tokens, "token_type": list(map(int, kinds)), **_named_ids(tokenizer, ids, tokens)}
    template = {"tokenizer.chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}
    return {KEY + key: value for key, value in keys.items()} | template


def _named_ids(tokenizer: Tokenizer, ids: dict[str, int], tokens: list[str]) -> dict[str, Any]:
    named = {role: ids[text] for key, role in ROLES.items() if (text := tokenizer.named.get(key, "")) in ids}
    opening = [id_ for id_ in tokenizer.encode("")[:1] if id_ != named.get("eos") or id_ == named.get("bos")]
    if opening:
        named["bos"] = opening[0]
    stops = sorted(number for number in tokenizer.stop_ids if number < len(tokens))
    if stops:
        named.setdefault("eos", stops[0])
    # llama.cpp finds the usual end tokens by their text, and knows which of them ends a turn.
    unusual = (number for number in stops if number != named["eos"] and tokens[number] not in ENDINGS)
    named |= dict(zip(("eom", "eot"), unusual, strict=False))
    return {f"{role}_token_id": number for role, number in named.items()} | {"add_bos_token": bool(opening)}


def _sentence_piece(description: dict[str, Any], merges: list[list[str]], tokens: list[str]) -> dict[str, Any]:
    """Return SentencePiece's keys. Scores only order the merges, so a merge's rank serves as one."""
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    steps = (*_steps(description["normalizer"]), *_steps(description["pre_tokenizer"]))
    prefixed = any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefixed}


def _byte_level(source: Source, description: dict[str, Any], merges: list[list[str]]) -> dict[str, Any]:
    steps, patterns = list(_steps(description["pre_tokenizer"])), []
    for step in steps:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            if step.get("use_regex", True):
                patterns.append(GPT2)
        elif step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(DIGIT)
        else:
            patterns.append(step.get("pattern", {}).get("Regex", "unknown"))
    whole_words = bool(description["model"].get("ignore_merges"))
    names = [name for name, rule in RULES.items() if rule.patterns == tuple(patterns)]
    # llama.cpp has no normalizers. NFC changes only text that came decomposed.
    normalizers = {step["type"] for step in _steps(description["normalizer"])} - {"NFC"}
    if not names or normalizers or steps[-1]["type"] != "ByteLevel":
        raise _refusal(source)
    name = min(names, key=lambda name: RULES[name].whole_words != whole_words)
    return {"model": "gpt2", "pre": name, "merges": list(map(" ".join, merges))}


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
