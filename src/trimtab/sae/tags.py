"""Parses topics that are marked in the text itself, like `<math>2 + 2</math>`."""

import re
from collections.abc import Sequence

from trimtab.errors import InputError

NAME = r"[^\W\d][\w.-]*"
TAG = re.compile(rf"<(/?)({NAME})>")
NO_TOPIC = -1


def closed_names(text: str) -> set[str]:
    """Return the names that the text opens and later closes."""
    opened = set()
    closed = set()
    for slash, name in TAG.findall(text):
        if not slash:
            opened.add(name)
        elif name in opened:
            closed.add(name)
    return closed


def without_tags(text: str, topics: Sequence[str]) -> tuple[str, list[int]]:
    """Return the text without the topics' tags, and for each character the index of its innermost topic."""
    pieces = list[str]()
    labels = list[int]()
    opened = list[re.Match[str]]()
    done = 0
    for tag in TAG.finditer(text):
        if tag[2] not in topics:
            continue
        pieces.append(text[done : tag.start()])
        labels += [topics.index(opened[-1][2]) if opened else NO_TOPIC] * len(pieces[-1])
        done = tag.end()
        if not tag[1]:
            opened.append(tag)
        elif not opened:
            raise _unbalanced(tag, "closes nothing")
        elif (inner := opened.pop())[2] != tag[2]:
            raise _unbalanced(tag, f"comes while {inner[0]} is open")
    if opened:
        raise _unbalanced(opened[-1], "is never closed")
    return "".join(pieces) + text[done:], labels + [NO_TOPIC] * (len(text) - done)


def _unbalanced(tag: re.Match[str], fault: str) -> InputError:
    line = tag.string.count("\n", 0, tag.start()) + 1
    return InputError(f"{tag[0]} on line {line} {fault}; balance the tags, or name only the real ones with --topics.")
