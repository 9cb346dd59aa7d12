"""GGUF's three ways to cut plain text into tokens, and to turn a token back into bytes."""

import heapq
import re
from collections.abc import Mapping, Sequence

from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from trimtab.text.splitting import SplitRule

SPACE = "\u2581"
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level tokens spell a printable byte as itself, and the others as the characters from 256 up.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_BYTE = {256 + number: byte for number, byte in enumerate(_UNPRINTABLE)}


class BytePairs:
    def __init__(self, ids: dict[str, int], merges: Sequence[str], rule: SplitRule) -> None:
        self._backend = Tokenizer(models.BPE(ids, usable_merges(merges, ids), ignore_merges=rule.whole_words))
        splits = (pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.as_run or rule.patterns)
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self._backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])

    def encode(self, text: str, opens: bool = True) -> list[int]:
        return self._backend.encode(text).ids

    @staticmethod
    def spell(token: str) -> bytes:
        return token.translate(_TO_BYTE).encode("latin-1", errors="replace")


class CharacterPairs:
    """Gemma 4's BPE merges characters by rank within each line, and spells one that is no token in bytes."""

    def __init__(self, ids: dict[str, int], merges: Sequence[str]) -> None:
        self._ids = ids
        self._backend = models.BPE(ids, usable_merges(merges, ids), byte_fallback=True)

    def encode(self, text: str, opens: bool = True) -> list[int]:
        found = []
        for run in re.findall(r"\n+|[^\n]+", text.replace(" ", SPACE)):
            whole = run[0] == "\n" and run in self._ids
            found += [self._ids[run]] if whole else [token.id for token in self._backend.tokenize(run)]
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
        found = []
        for piece in self._join((self._prefix + text if opens else text).replace(" ", SPACE)):
            spelled = [piece] if piece in self._ids else (f"<0x{byte:02X}>" for byte in piece.encode())
            found += [self._ids[token] for token in spelled if token in self._ids]
        return found

    @staticmethod
    def spell(token: str) -> bytes:
        byte = BYTE_TOKEN.fullmatch(token)
        return bytes.fromhex(byte[1]) if byte else token.replace(SPACE, " ").encode()

    def _join(self, text: str) -> list[str]:
        ends = {start: start + 1 for start in range(len(text))}  # of the pieces, by their starts
        starts = {end: start for start, end in ends.items()}
        offers: list[tuple[float, int, int, int]] = []

        def offer(middle: int) -> None:
            if middle in starts and middle in ends:
                start = starts[middle]
                end = ends[middle]
                token = self._ids.get(text[start:end])
                if token is not None:
                    heapq.heappush(offers, (-self._scores[token], start, middle, end))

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


def usable_merges(merges: Sequence[str], ids: Mapping[str, int]) -> list[tuple[str, str]]:
    pairs = ((left, right) for left, _, right in (merge.partition(" ") for merge in merges))
    return [(left, right) for left, right in pairs if left + right in ids and left in ids and right in ids]
