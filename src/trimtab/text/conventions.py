"""What a GGUF leaves to its reader, who must tell it from the tokens' texts or from the model's name."""

import itertools
import re
from collections.abc import Container, Mapping
from enum import IntEnum
from typing import NamedTuple, Self

from trimtab.formats.gguf.header import Gguf
from trimtab.text.generation_defaults import GenerationDefaults
from trimtab.text.splitting import RULES, SplitRule

KEY = "tokenizer.ggml."
END_IDS = KEY + "eos_token_ids"  # any number of end tokens. llama.cpp does not read it
NFC = KEY + "normalizer.nfc"  # llama.cpp reads it, and applies it to no tokenizer of these kinds
TEMPLATE = "tokenizer.chat_template"

# Files often name only one of a model's end tokens, so llama.cpp also knows them by their text.
ENDINGS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>"),
    *("<end_of_turn>", "<eos>", "</s>"),
    *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<fim_pad>", "<reponame>"),
    *("<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "<\uff5cend▁of▁sentence\uff5c>"),
)
LLAMA3_TOKENS = {"<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>"}
# Under such a name, llama.cpp drops the whitespace after every special token but these. It fails without them.
PHI3_NAME = re.compile("(phi)-?(3)", re.IGNORECASE)
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
MARKER = re.compile(r"<\|[^|\s]+\|>")


class Kind(IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def endings_in(tokens: Container[str]) -> set[str]:
    """Return the tokens that llama.cpp takes to end an answer, even if the file does not name them."""
    found = {text for text in ENDINGS if text in tokens}
    if {"<|return|>", "<|call|>"} <= found:  # in gpt-oss, it closes one channel of the answer
        found.discard("<|end|>")
    if "<|tool_response>" in found:  # in Gemma 4, it is HTML
        found.discard("</s>")
    return found


class Conventions(NamedTuple):
    pre: str  # the pre-tokenizer's name
    endings: set[str]  # the end tokens that are known by their text
    end_ids: list[int]  # those that the file lists
    templates: dict[str, str]  # by name
    markers: set[str]  # user-defined tokens like `<|user|>` that a template writes, and so no message may
    strips: bool  # whitespace after a special token is dropped
    composes: bool  # text is normalized to NFC
    rules: Mapping[str, SplitRule]  # by the pre-tokenizers' names
    generation_defaults: GenerationDefaults

    @classmethod
    def of(cls, file: Gguf) -> Self:
        listed = file.array(KEY + "tokens", str)
        pre = file.get(KEY + "pre", str, "")
        tokens = {*ENDINGS, *LLAMA3_TOKENS}.intersection(listed)
        sources = {"default": file.get(TEMPLATE, str, ""), "tool_use": file.get(f"{TEMPLATE}.tool_use", str, "")}
        templates = {name: source for name, source in sources.items() if source}
        kinds = file.array(KEY + "token_type", int, [])
        user_defined = set(itertools.compress(listed, map(Kind.USER_DEFINED.__eq__, kinds)))
        is_llama3 = tokens >= LLAMA3_TOKENS
        return cls(
            pre=pre or ("llama-bpe" if is_llama3 else "default"),
            endings=endings_in(tokens),
            end_ids=file.array(END_IDS, int, []),
            templates=templates,
            markers=user_defined.intersection(MARKER.findall("".join(templates.values()))),
            strips=bool(PHI3_NAME.search(str(file.metadata.get("general.name")))),
            composes=file.metadata.get(NFC) is True,
            rules=RULES,
            generation_defaults=GenerationDefaults.of_gguf(file.metadata),
        )
