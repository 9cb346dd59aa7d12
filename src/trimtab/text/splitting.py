"""How byte-level tokenizers split text before merging, by the names that GGUF gives the rules."""

from typing import NamedTuple

DIGIT = r"\p{N}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = rf"{_WORD}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACE}"
QWEN2 = rf"{_WORD}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACE}"


def _tekken(upper: str, lower: str) -> tuple[str]:
    words = (rf"[^\r\n\p{{L}}\p{{N}}]?{cases}" for cases in (f"{upper}*{lower}+", f"{upper}+{lower}*"))
    return ("|".join([*words, DIGIT, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACE]),)


class Rule(NamedTuple):
    patterns: tuple[str, ...]  # applied in turn
    whole_words: bool = False  # a word that is a token is taken as it is. These also add an opening token by default
    as_run: tuple[str, ...] = ()  # what llama.cpp runs instead, if it cannot run the patterns


TEKKEN = Rule(
    _tekken(r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"),
    whole_words=True,
    as_run=_tekken(r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"),
)
# An export takes the first name that fits.
RULES = {
    **dict.fromkeys(("gpt-2", "olmo", "mpt"), Rule((GPT2,))),
    **dict.fromkeys(("smollm", "refact", "starcoder"), Rule((DIGIT, GPT2))),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), Rule((LLAMA3,), whole_words=True)),
    **dict.fromkeys(("dbrx", "smaug-bpe"), Rule((LLAMA3,))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Rule((QWEN2,))),
    "tekken": TEKKEN,
    "default": Rule((r"[\p{P}\$\+<=>\^~\|]+", GPT2.removesuffix(r"|\s+"), r"\p{N}+", "[0-9][0-9][0-9]")),
}
