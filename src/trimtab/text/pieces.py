"""GGUF's three ways to cut plain text into tokens, and to turn a token back into bytes."""

import heapq
import re
from collections.abc import Callable, Mapping, Sequence

from tokenizers import Regex, pre_tokenizers

from trimtab.text.splitting import SplitRule

SPACE = "\u2581"
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level tokens spell a printable byte as itself, and the others as the characters from 256 up.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_BYTE = {256 + number: byte for number, byte in enumerate(_UNPRINTABLE)}

Rank = Callable[[str, str], float | None]  # of two neighbours' merge. The least goes first, and None never


class BytePairs:
    def __init__(self, ids: dict[str, int], merges: Sequence[str], rule: SplitRule) -> None:
        self._ids = ids
        self._rank = _rank_in(merges, ids)
        self._takes_whole_words = rule.whole_words
        splits = (pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.as_run or rule.patterns)
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self._splitter = pre_tokenizers.Sequence([*splits, as_bytes])

    def encode(self, text: str, opens: bool = True) -> list[int]:
        words = [word for word, _ in self._splitter.pre_tokenize_str(text)]
        encoded = {word: self._encode_word(word) for word in set(words)}
        return [number for word in words for number in encoded[word]]

    def _encode_word(self, word: str) -> list[int]:
        if self._takes_whole_words and word in self._ids:
            return [self._ids[word]]
        known = "".join(character for character in word if character in self._ids)
        return [self._ids[piece] for piece in _merged(known, self._rank)]

    @staticmethod
    def spell(token: str) -> bytes:
        return token.translate(_TO_BYTE).encode("latin-1", errors="replace")


class CharacterPairs:
    """Gemma 4's BPE merges characters by rank within each line, and spells one that is no token in bytes."""

    def __init__(self, ids: dict[str, int], merges: Sequence[str]) -> None:
        self._ids = ids
        self._rank = _rank_in(merges, ids)

    def encode(self, text: str, opens: bool = True) -> list[int]:
        found = []
        for run in re.findall(r"\n+|[^\n]+", text.replace(" ", SPACE)):
            whole = run[0] == "\n" and run in self._ids
            found += _ids_or_bytes([run] if whole else _merged(run, self._rank), self._ids)
        return found

    @staticmethod
    def spell(token: str) -> bytes:
        return SentencePieces.spell(token)


class SentencePieces:
    """SentencePiece's BPE merges the neighbours that make the best-scored token, leftmost first, while any do."""

    def __init__(self, ids: Mapping[str, int], scores: Sequence[float], adds_space: bool) -> None:
        self._ids = ids
        self._scores = scores
        self._prefix = " " if adds_space else ""

    def encode(self, text: str, opens: bool = True) -> list[int]:
        spaced = (self._prefix + text if opens else text).replace(" ", SPACE)
        return _ids_or_bytes(_merged(spaced, self._rank), self._ids)

    def _rank(self, left: str, right: str) -> float | None:
        token = self._ids.get(left + right)
        return None if token is None else -self._scores[token]

    @staticmethod
    def spell(token: str) -> bytes:
        byte = BYTE_TOKEN.fullmatch(token)
        return bytes.fromhex(byte[1]) if byte else token.replace(SPACE, " ").encode()


def _rank_in(merges: Sequence[str], ids: Mapping[str, int]) -> Rank:
    """Rank merges by their places in a list. The library's BPE would take a fifth of a start's time to build."""
    places = {merge: place for place, merge in enumerate(merges)}
    return lambda left, right: places.get(f"{left} {right}") if left + right in ids else None


def _merged(text: str, rank: Rank) -> list[str]:
    """Merge a text's characters by rank, the leftmost first among equals, while any neighbours can be."""
    ends = {start: start + 1 for start in range(len(text))}  # of the pieces, by their starts
    starts = {end: start for start, end in ends.items()}
    offers: list[tuple[float, int, int, int]] = []

    def offer(middle: int) -> None:
        if middle in starts and middle in ends:
            start = starts[middle]
            end = ends[middle]
            ranked = rank(text[start:middle], text[middle:end])
            if ranked is not None:
                heapq.heappush(offers, (ranked, start, middle, end))

    for middle in range(len(text)):
        offer(middle)
    while offers:
        _, start, middle, end = heapq.heappop(offers)
        if ends.get(start) == middle and ends.get(middle) == end:
            del starts[middle], ends[middle]
            ends[start] = end
            starts[end] = start
            offer(start)
            offer(end)
    return [text[start:end] for start, end in ends.items()]


def _ids_or_bytes(pieces: Sequence[str], ids: Mapping[str, int]) -> list[int]:
    """Return the pieces' ids. One that is no token is spelled in bytes."""
    found = []
    for piece in pieces:
        spelled = [piece] if piece in ids else (f"<0x{byte:02X}>" for byte in piece.encode())
        found += [ids[token] for token in spelled if token in ids]
    return found
