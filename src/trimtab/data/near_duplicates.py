"""Finds texts that are nearly the same, by the Jaccard similarity of their shingles and MinHash (Broder, 1997).

It is written here so that a split never changes with a library's version, and takes linear time on templated logs.
"""

import re
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

SHINGLE_WORDS = 3
BANDS = 16
BAND_HASHES = 3  # with 16 bands, two sets of similarity 0.7 meet 99.9% of the time
MULTIPLIERS = np.random.RandomState(0).randint(2**63, size=BANDS * BAND_HASHES + SHINGLE_WORDS, dtype=np.uint64) * 2 + 1

UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # scripts that put no space between words
)
LETTERS = rf"[^\W{UNSPACED}]+"
WORD = re.compile(rf"[{UNSPACED}]|{LETTERS}(?:[-:./@]{LETTERS})*")  # an id, a date or an address is one word

Shingles = NDArray[np.uint64]  # sorted and distinct
NO_SHINGLES: Shingles = np.empty(0, np.uint64)


def shingles_of(words: Sequence[str]) -> Shingles:
    """Return a hash of each run of three words. Fewer words make one shingle."""
    if not words:
        return NO_SHINGLES
    hashes = np.array([zlib.crc32(word.encode()) for word in words], np.uint64)
    width = min(SHINGLE_WORDS, len(hashes))
    count = len(hashes) - width + 1
    mixed = np.zeros(count, np.uint64)
    for offset in range(width):
        mixed += hashes[offset : offset + count] * MULTIPLIERS[-1 - offset]
    return np.unique(mixed ^ (mixed >> 32))


def without_common(sets: Sequence[Shingles], most: int) -> list[Shingles]:
    """Return each set without the shingles that more than `most` of the sets have."""
    joined = np.concatenate(sets)
    _, places, counts = np.unique(joined, return_inverse=True, return_counts=True)
    ends = np.cumsum([len(shingles) for shingles in sets])
    masks = np.split(counts[places] <= most, ends[:-1])
    return [shingles[mask] for shingles, mask in zip(sets, masks, strict=True)]


def similar_pairs(sets: Sequence[Shingles], least: float) -> Iterator[tuple[int, int]]:
    """Yield places of sets whose Jaccard similarity is at least `least`: enough pairs to connect them, and not all."""
    first_in_bucket: list[dict[int, int]] = [{} for _ in range(BANDS)]
    for place, shingles in enumerate(sets):
        if not len(shingles):
            continue
        bands = zip(first_in_bucket, _band_hashes(shingles), strict=True)
        candidates = {buckets.setdefault(band, place) for buckets, band in bands}
        for other in candidates - {place}:
            if _jaccard(shingles, sets[other]) >= least:
                yield place, other


def _band_hashes(shingles: Shingles) -> list[int]:
    signature = np.multiply.outer(MULTIPLIERS[: BANDS * BAND_HASHES], shingles).min(1)
    return signature.reshape(BANDS, BAND_HASHES).sum(1).tolist()


def _jaccard(first: Shingles, second: Shingles) -> float:
    shared = len(np.intersect1d(first, second, assume_unique=True))
    return shared / (len(first) + len(second) - shared)
