"""Cuts running text into passages."""

from collections.abc import Iterable, Iterator

PASSAGE_CHARACTERS = 1600


def passages(text: str | Iterable[str]) -> Iterator[str]:
    """Yield consecutive pieces of the text, ending at a line's end, or else a word's, wherever one is near.

    The text may arrive in parts, and where they end changes nothing.
    """
    rest = ""
    for part in [text] if isinstance(text, str) else text:
        rest = rest + part
        start = 0
        while start + PASSAGE_CHARACTERS < len(rest):
            end = start + PASSAGE_CHARACTERS
            near = start + PASSAGE_CHARACTERS // 2
            end = rest.rfind("\n", near, end) + 1 or max(rest.rfind(" ", near, end), 0) or end
            if rest[start:end].strip():
                yield rest[start:end]
            start = end
        rest = rest[start:]
    if rest.strip():
        yield rest
