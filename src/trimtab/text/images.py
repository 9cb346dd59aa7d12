"""How images stand in a chat: as marks in a turn's text, then as a template's parts, and last as negative token ids.

An image's token ids follow from its content. So rows and prompts stay plain ids, which are hashed, cached and compared
for shared prefixes like any others.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

MARK = re.compile("\ufffc([0-9a-f]{16})\ufffc")
SPACED_MARK = re.compile(f"\n?{MARK.pattern}\n?")  # with the line ends that join a turn's parts


class ImageTexts(NamedTuple):
    placeholder: str  # what the template writes for any image
    by_key: Mapping[str, str]  # what the model's processor puts in its place


def mark(key: str) -> str:
    return f"\ufffc{key}\ufffc"


def is_image_token(token: int) -> bool:
    return token < 0


def keys_in(turns: Iterable[Mapping[str, Any]], known: Mapping[str, object]) -> list[str]:
    """Return the keys of the turns' images, in order."""
    return [key for turn in turns for key in MARK.findall(turn["content"]) if key in known]


def as_parts(content: str, known: Mapping[str, object]) -> list[dict[str, str]]:
    parts = []
    done = 0
    for found in SPACED_MARK.finditer(content):
        if found[1] in known:
            parts += [{"type": "text", "text": content[done : found.start()]}, {"type": "image"}]
            done = found.end()
    parts.append({"type": "text", "text": content[done:]})
    return [part for part in parts if part.get("text") != ""] or parts
