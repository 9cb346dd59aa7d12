"""How byte-level tokenizers split text before merging, by the names that GGUF gives these pre-tokenizers."""

from typing import NamedTuple

DIGIT = r"\p{N}"
NUMBER = r"\p{N}+"
THREE_DIGITS = r"\p{N}{1,3}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # the one character that may come before a word's letters
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{THREE_DIGITS}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACE}"
# LFM2.5's spelling of that, which llama.cpp runs as Llama 3's.
LFM25 = rf"'(?i:[sdmt]|ll|ve|re)|{_LEAD}\p{{L}}+|{THREE_DIGITS}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s"
QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{DIGIT}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACE}"
QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|{DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACE}"

# The letters of the scripts that have two cases, as DeepSeek's first tokenizer lists them.
_CASED = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_PUNCTUATION = "!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002"
_CJK = "\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff"


class SplitRule(NamedTuple):
    patterns: tuple[str, ...]  # applied in turn, and written as tokenizer.json has them
    whole_words: bool = False  # a word that is a token is taken as it is, which tokenizer.json calls `ignore_merges`
    opens: bool = False  # a text starts with BOS, unless the file says otherwise
    as_run: tuple[str, ...] = ()  # what llama.cpp runs instead, where that splits some texts otherwise


def _by_case(digits: str, suffix: str = "") -> SplitRule:
    """Return a rule under which a capital starts a new word. llama.cpp knows only ASCII's cases."""

    def pattern(upper: str, lower: str) -> tuple[str]:
        words = (_LEAD + cases + suffix for cases in (f"{upper}*{lower}+", f"{upper}+{lower}*"))
        return ("|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACE]),)

    return SplitRule(
        pattern(r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"),
        as_run=pattern(r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"),
    )


def _without_spaces(ranges: str) -> str:
    """Return the class that llama.cpp makes of a range of characters, which never holds a space outside ASCII."""
    return rf"[{ranges}&&\S]"


DEEPSEEK_LLM = SplitRule(
    (r"[\r\n]", rf"\s?[{_CASED}]+", rf"\s?[{_PUNCTUATION}]+", r"\s+$", f"[{_CJK}]+", DIGIT),
    as_run=(
        *(r"[\r\n]", rf"\s?[{_CASED}]+", rf"\s?{_without_spaces(_PUNCTUATION)}+"),
        *(r"\s+$", f"{_without_spaces(_CJK)}+", NUMBER),
    ),
)
DEEPSEEK_CODER = SplitRule(
    (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", f"[{_CJK}]+", DIGIT),
    as_run=(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", f"{_without_spaces(_CJK)}+", DIGIT),
)
_DEEPSEEK_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACE}"
)
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
DEEPSEEK_V3 = SplitRule(
    (THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_WORDS),
    as_run=(THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_WORDS.replace(r"\p{S}", r"[\p{S}&&[^~]]")),
)

# An export takes the first name that fits.
RULES = {
    **dict.fromkeys(("gpt-2", "olmo", "mpt"), SplitRule((GPT2,))),
    **dict.fromkeys(("smollm", "refact", "starcoder", "command-r"), SplitRule((DIGIT, GPT2))),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), SplitRule((LLAMA3,), whole_words=True, opens=True)),
    "lfm2": SplitRule((LFM25,), whole_words=True, opens=True, as_run=(LLAMA3,)),
    **dict.fromkeys(("dbrx", "smaug-bpe"), SplitRule((LLAMA3,))),
    "glm4": SplitRule((LLAMA3,), whole_words=True),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), SplitRule((QWEN2,))),
    "qwen35": SplitRule((QWEN35,)),
    **dict.fromkeys(("tekken", "pixtral"), _by_case(DIGIT)._replace(whole_words=True, opens=True)),
    **dict.fromkeys(("gpt-4o", "llama4", "minimax-m2"), _by_case(THREE_DIGITS, _CONTRACTION + "?")),
    "deepseek-llm": DEEPSEEK_LLM,
    "deepseek-coder": DEEPSEEK_CODER,
    "deepseek-v3": DEEPSEEK_V3,
    "falcon": SplitRule((r"[\p{P}\$\+<=>\^~\|`]+", GPT2.removesuffix(r"|\s+"), "[0-9][0-9][0-9]")),
    "default": SplitRule((r"[\p{P}\$\+<=>\^~\|]+", GPT2.removesuffix(r"|\s+"), NUMBER, "[0-9][0-9][0-9]")),
}
