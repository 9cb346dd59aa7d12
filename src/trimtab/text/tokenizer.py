"""A checkpoint's tokenizer, read from its tokenizer.json."""

import bisect
import functools
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import tokenizers

from trimtab.errors import InputError, reason
from trimtab.models.source import VOCABULARIES, Source
from trimtab.system.lfs import reject_lfs_pointer
from trimtab.text.chat import BaseTokenizer, any_of
from trimtab.text.generation_defaults import GenerationDefaults
from trimtab.text.images import is_image_token
from trimtab.text.mistral_split import mended_description
from trimtab.text.pieces import BytePairs, SentencePieces
from trimtab.text.spans import GUARD, Span, common_prefix_length, marked_turns
from trimtab.text.template import PLAIN, Message, Tools

LONER = "\x02"  # a character that merges with no other
FEW_TURNS = 16  # are each located by a rendering without them, which is quadratic
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")  # of an added token


class Located(NamedTuple):
    text: str
    ids: list[int]
    spans: list[Span]  # of the text, for each token
    turns: list[Span]  # the stretch that holds what the template made of each turn's content


class Tokenizer(BaseTokenizer):
    def __init__(self, source: Source) -> None:
        changed = mended_description(source) or source.changed.get("tokenizer.json")
        path = source.folder / "tokenizer.json"
        for file in [path] if path.exists() else source.files(VOCABULARIES).values():
            reject_lfs_pointer(file)
        try:
            self._backend = tokenizers.Tokenizer.from_buffer(
                json.dumps(changed).encode() if changed else path.read_bytes()
            )
        except Exception as error:  # tokenizers raises nothing narrower
            raise InputError(
                f"{source.name} has no usable tokenizer.json ({reason(error)}); "
                "save its tokenizer there with transformers' save_pretrained."
            ) from None
        self._backend.no_padding()
        self._backend.no_truncation()
        self._pieces = BytePairs if "ByteLevel" in repr(self._backend.decoder) else SentencePieces

        settings = source.read_json("special_tokens_map.json") | source.read_json("tokenizer_config.json")
        self.named = named = {
            key: token["content"] if isinstance(token, dict) else token
            for key, token in settings.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }
        try:
            self._add_configured_tokens(settings)
        except (LookupError, TypeError, ValueError):
            raise InputError(f"{source.name}'s tokenizer_config.json lists its tokens wrongly; restore it.") from None
        self.added = self._backend.get_added_tokens_decoder()
        self.specials = {token.content for token in self.added.values() if token.special}
        self._control = any_of(self.specials)
        self._separator = _with_stripped_space(token for token in self.added.values() if token.special)

        super().__init__(source.name, _read_templates(source, settings), named)
        self.opening = self._find_opening(source)
        self._plain = self.decode(self.opening) + PLAIN
        self.template_for(None)  # a broken one is reported before any long work
        ends = [*_configured_ends(source), self._backend.token_to_id(named.get("eos_token", ""))]
        self.stop_ids = {token for token in ends if token is not None}
        self.generation_defaults = GenerationDefaults.of_config(source.read_json("generation_config.json"))

    def _find_opening(self, source: Source) -> list[int]:
        """Return the BOS that the tokenizer adds. llama.cpp gives Gemma 4 one even where only its template does."""
        bos = self._backend.token_to_id(self.named.get("bos_token", ""))
        eos = self._backend.token_to_id(self.named.get("eos_token", ""))
        if bos is not None and str(source.config.get("model_type")).startswith("gemma4"):
            return [bos]
        return [token for token in self._backend.encode("").ids[:1] if token != eos or token == bos]

    def _add_configured_tokens(self, settings: dict[str, Any]) -> None:
        """As transformers does, add the tokens that only the settings list, and make special those that they say."""
        by_id = settings.get("added_tokens_decoder") or {}
        special = set(self.named.values())
        for token in (by_id[number] for number in sorted(by_id, key=int)):
            if self._backend.token_to_id(token["content"]) is None:
                flags = {flag: token[flag] for flag in FLAGS if flag in token}
                self._backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
            if token.get("special"):
                special.add(token["content"])
        for token in settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or ():
            special.add(token["content"] if isinstance(token, dict) else token)
        added = self._backend.get_added_tokens_decoder().values()
        self._backend.add_special_tokens([token for token in added if token.content in special and not token.special])

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([token for token in ids if not is_image_token(token)], skip_special_tokens=False)

    def encode(self, text: str) -> list[int]:
        ids = self._backend.encode(text).ids
        return ids if self._backend.encode("").ids[:1] == self.opening else self.opening + ids

    def encode_piece(self, text: str) -> list[int]:
        """Return the text's ids, with no token added around them."""
        return self._backend.encode(text, add_special_tokens=False).ids

    @functools.cached_property
    def tokens(self) -> list[str]:  # type: ignore[override]
        return [self._backend.id_to_token(number) or "" for number in range(max(self.vocabulary.values()) + 1)]

    def spell(self, number: int) -> bytes:
        added = self.added.get(number)
        if added:
            return b"" if added.special else added.content.encode()
        return self._pieces.spell(self._backend.id_to_token(number) or "")

    def encode_answer(self, text: str) -> list[int]:
        """Return the ids of text that continues a prompt. `LONER` takes the space that may open a text."""
        alone = self.encode_piece(LONER + "")
        both = self.encode_piece(LONER + text)
        return both[len(alone) :]

    def locate(self, content: str | Sequence[Message], tools: Tools | None = None) -> Located:
        """Return a document or a chat as the model reads it, with the place of each token and each turn."""
        if isinstance(content, str):
            encoding = self._backend.encode(content)
            return Located(content, encoding.ids, encoding.offsets, [(0, len(content))])

        def render(messages: Sequence[Message]) -> str:
            return self._render(*self._prepare(messages, tools)[:2])

        whole = render(content)
        text = whole.replace(GUARD, "")

        def changed_without(number: int) -> Span:
            other = render([*content[:number], content[number] | {"content": LONER}, *content[number + 1 :]])
            other = other.replace(GUARD, "")
            return common_prefix_length(text, other), len(text) - common_prefix_length(text[::-1], other[::-1])

        known = marked_turns(content, render, text) if len(content) > FEW_TURNS else {}
        turns = [known.get(number) or changed_without(number) for number in range(len(content))]
        return Located(text, *self._encode_guarded(whole), turns)

    def _encode_rendered(self, text: str, answers: Sequence[Span] = ()) -> tuple[list[int], list[bool]]:
        guards = [found.start() for found in re.finditer(GUARD, text)]
        ends_in_answer = bytearray(len(text) + 1)
        for answer in answers:
            start, stop = (place - bisect.bisect_left(guards, place) for place in answer)
            ends_in_answer[start + 1 : stop + 1] = b"\1" * (stop - start)
        ids, spans = self._encode_guarded(text)
        opening = [] if ids[:1] == self.opening else self.opening
        return opening + ids, [False] * len(opening) + [bool(ends_in_answer[end]) for _, end in spans]

    def _encode_guarded(self, text: str) -> tuple[list[int], list[Span]]:
        """Return the ids, and each one's span of the text without its guards."""
        ids = list[int]()
        spans = list[Span]()
        start = 0
        for piece in self._separator.split(text) if GUARD in text else [text]:
            self._backend.encode_special_tokens = GUARD in piece
            encoding = self._backend.encode(piece.replace(GUARD, ""), add_special_tokens=False)
            ids += encoding.ids
            spans += [(start + first, start + end) for first, end in encoding.offsets]
            start += len(piece) - piece.count(GUARD)
        self._backend.encode_special_tokens = False
        return ids, spans


def _with_stripped_space(tokens: Iterable[tokenizers.AddedToken]) -> re.Pattern[str]:
    """Return a pattern whose one group matches any of the tokens, with the whitespace beside it that it drops."""
    patterns = []
    for token in sorted(tokens, key=lambda token: len(token.content), reverse=True):
        before = r"(?:(?<!\s)\s+)?" if token.lstrip else ""
        after = r"\s*" if token.rstrip else ""
        patterns.append(before + re.escape(token.content) + after)
    return re.compile(f"({'|'.join(patterns) or '(?!)'})")


def _configured_ends(source: Source) -> list[int]:
    configs = (source.read_json("generation_config.json"), source.config, source.config.get("text_config") or {})
    ends: int | list[int] = next(
        (config["eos_token_id"] for config in configs if config.get("eos_token_id") is not None), []
    )
    return ends if isinstance(ends, list) else [ends]


def _read_templates(source: Source, settings: dict[str, Any]) -> dict[str, str]:
    """Return the chat templates by name, from the first place that has any. The tokenizer's precede a processor's."""
    paths = {path.stem: path for path in sorted(source.folder.glob("additional_chat_templates/*.jinja"))}
    paths["default"] = source.folder / "chat_template.jinja"
    for path in paths.values():
        reject_lfs_pointer(path)
    try:
        in_files = {name: path.read_text(encoding="utf-8") for name, path in paths.items() if path.exists()}
    except UnicodeDecodeError:
        raise InputError(f"{source.name} has a chat template that is not UTF-8; restore it.") from None
    if "default" in in_files:
        return in_files
    configs = itertools.chain([settings], map(source.read_json, ("chat_template.json", "processor_config.json")))
    found: Any = next(filter(None, (config.get("chat_template") for config in configs)), {})
    match found:
        case list(entries) if all(isinstance(entry, dict) and isinstance(entry.get("name"), str) for entry in entries):
            configured = {entry["name"]: entry.get("template") for entry in entries}
        case dict(by_name):
            configured = by_name
        case _:
            configured = {"default": found}
    if not all(isinstance(template, str) for template in configured.values()):
        raise InputError(f"{source.name}'s chat_template is neither text nor a list of named templates; restore it.")
    return configured | in_files
