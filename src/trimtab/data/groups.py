"""Joins records that would give each other away into groups, which splits keep whole and gates count as one.

Records are joined if they continue one conversation, share a prompt or an image, are near-duplicates, or are
neighbouring passages of one document. A template, which is text that many records fill with their own, joins nothing.
"""

import json
import re
import string
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from trimtab.data.near_duplicates import NO_SHINGLES, WORD, Shingles, shingles_of, similar_pairs, without_common
from trimtab.data.records import Record, short_hash
from trimtab.text.images import MARK
from trimtab.text.template import Message

MOST_SHARERS = 10  # text that more conversations share is a template, in those that have words of their own
MOST_COPIES = 100  # or a fifth of the conversations. Text that more share is a template in any case
FEWEST_OWN_SHINGLES = 5  # a prompt with fewer outside templates says nothing of its own, and may be a copy
LONG_WORDS = 20  # so many words are never the same by chance
TELLING_WORDS = 5  # an answer of so many, which few records give, names its conversation
SIMILAR = 0.7  # the Jaccard similarity of near-duplicates
SIMILAR_IF_ANSWERED_ALIKE = 0.5
FEWEST_RUNS = 24  # that passages are cut into, so that enough groups can be held out
LONGEST_RUN = 32  # passages

DIGITS_AS_LETTERS = str.maketrans(string.digits, "ghijklmnop")
DIGIT = re.compile(r"\d")

Link = tuple[int, int]  # two records' places. Where one continues the other, that one comes second


class Parts(NamedTuple):
    """A record's text, in one case and spacing. A plain text is a prompt of one turn."""

    system: str
    turns: list[str]  # of the prompt, without the system's
    asked: list[str]  # the user's among those
    last_answer: str  # the assistant's last among those
    answer: str
    openings: list[str]  # a hash of the turns up to each one


def grouped(records: Iterable[Record]) -> list[Record]:
    """Return the distinct records with their `group`, by hash, but with one of each group before a second of any."""
    by_key: dict[str, Record] = {}
    for record in records:
        by_key.setdefault(record.key, record)
    members = [by_key[key] for key in sorted(by_key)]
    if not members:
        return []
    parts = [_parts_of(record) for record in members]

    # A log may hold every step of a conversation, so text is counted and compared by conversations' last steps.
    continuations = [*_continuing_an_answer(parts), *_continuing_a_text(parts)]
    continued = {earlier for earlier, _ in continuations}
    passed = {opening for own in parts for opening in own.openings[:-1]}
    ends = [place for place, own in enumerate(parts) if place not in continued and own.openings[-1] not in passed]
    most_sharers = max(1, min(MOST_SHARERS, len(ends) // 4))
    greetings = _common_openings([parts[place] for place in ends], most_sharers)
    openers = greetings & passed
    names = [_name(own, is_greeting=own.openings[-1] in openers) for own in parts]
    compared = list({names[place]: place for place in ends}.values())

    links = chain(
        continuations,
        _sharing_a_key([name] for name in names),
        _sharing_a_key(set(own.openings) - greetings for own in parts),
        _sharing_a_key(_run_keys(members)),
        _sharing_an_image(members),
        ((compared[a], compared[b]) for a, b in _near_duplicates([parts[place] for place in compared], most_sharers)),
    )
    ranked = []
    for places in _connected(len(members), links):
        # The shortest prompt names the group, so that a conversation that goes on keeps its name.
        _, name = min((len(parts[place].turns), names[place]) for place in places)
        ranked += [(rank, name, place) for rank, place in enumerate(places)]
    return [replace(members[place], group=name) for _, name, place in sorted(ranked)]


def _parts_of(record: Record) -> Parts:
    prompt = [Message(role="user", content=record.content)] if isinstance(record.content, str) else record.prompt
    by_role = defaultdict(list)
    turns = []
    openings = [""]
    for turn in prompt:
        text = _turn_text(turn)
        by_role[turn["role"]].append(text)
        if turn["role"] != "system":
            turns.append(text)
            openings.append(short_hash(openings[-1] + text))
    return Parts(
        system=" ".join(by_role["system"]),
        turns=turns or [""],
        asked=by_role["user"] or [""],
        last_answer=by_role["assistant"][-1] if by_role["assistant"] else "",
        answer=_turn_text(record.answer) if record.answer else "",
        openings=openings[1:] or [""],
    )


def _turn_text(turn: Message) -> str:
    calls = [json.dumps(call["function"], sort_keys=True, ensure_ascii=False) for call in turn.get("tool_calls", [])]
    return _folded(" ".join([MARK.sub(_image_words, turn["content"]), *calls]))


def _image_words(mark: re.Match[str]) -> str:
    """Spell an image as words of its own, so that one question about several images makes no near-duplicates."""
    word = mark[1].translate(DIGITS_AS_LETTERS)
    return "".join(f" {word}{ending} " for ending in string.ascii_lowercase[:LONG_WORDS])


@lru_cache(maxsize=16)  # for the system prompts
def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _wording(text: str) -> list[str]:
    """Return the words without those that hold a digit, as ids, dates and times do."""
    return [word for word in WORD.findall(text) if word.isalpha() or not DIGIT.search(word)]


def _count_words(text: str) -> int:
    return len(WORD.findall(text))


def _name(parts: Parts, is_greeting: bool) -> str:
    """Return the hash of a record's prompt. One that opens many conversations is told apart by its answer."""
    return short_hash(json.dumps(["prompt", parts.system, parts.turns, parts.answer if is_greeting else ""]))


def _continuing_an_answer(parts: Sequence[Parts]) -> Iterator[Link]:
    """Link a record to those whose prompts last quote its answer, however the log has trimmed or rewritten the rest."""
    given = defaultdict(list)
    quoting = defaultdict(list)
    for place, own in enumerate(parts):
        given[own.answer].append(place)
        quoting[own.last_answer].append(place)
    for answer, places in quoting.items():
        is_rare = len(given[answer]) == 1 and len(places) <= MOST_SHARERS
        if is_rare and _count_words(answer) >= TELLING_WORDS:
            yield from ((given[answer][0], place) for place in places if place != given[answer][0])


def _continuing_a_text(parts: Sequence[Parts]) -> Iterator[Link]:
    """Link a prompt of one turn to one that goes on from it, as where a log writes each history as one text."""
    alone = sorted((own.turns[0], place) for place, own in enumerate(parts) if len(own.turns) == 1)
    for (text, place), (following, other) in pairwise(alone):
        if following.startswith(f"{text} ") and _count_words(text) >= TELLING_WORDS:
            yield place, other


def _common_openings(ends: Sequence[Parts], most_sharers: int) -> set[str]:
    """Return the openings that many conversations have, such as "hi" or worked examples."""
    persona_of = cache(lambda system: short_hash(" ".join(_wording(system))))
    conversations = defaultdict(set)
    for own in ends:
        for opening in own.openings:
            conversations[opening].add((persona_of(own.system), own.openings[-1]))
    return {opening for opening, sharers in conversations.items() if len(sharers) > most_sharers}


def _near_duplicates(parts: Sequence[Parts], most_sharers: int) -> Iterator[Link]:
    if not parts:
        return
    most_copies = max(min(MOST_SHARERS, len(parts) - 1), min(MOST_COPIES, len(parts) // 5))
    yield from _sharing_a_key(_copy_keys(parts, most_copies))
    yield from similar_pairs(_telling_shingles(parts, most_sharers, most_copies), SIMILAR)
    yield from similar_pairs([_shingles_by_answer(own) for own in parts], SIMILAR_IF_ANSWERED_ALIKE)


def _copy_keys(parts: Sequence[Parts], most_copies: int) -> list[list[str]]:
    """Return keys for the same long prompt under any system prompt, and the same answer to one with other numbers."""
    prompts = Counter(own.openings[-1] for own in parts)
    wordings = [short_hash(" ".join(_wording(" ".join(own.turns)))) for own in parts]
    wording_counts = Counter(wordings)
    keys = []
    for own, wording in zip(parts, wordings, strict=True):
        own_keys = []
        if 1 < prompts[own.openings[-1]] <= most_copies and _count_words(" ".join(own.asked)) >= LONG_WORDS:
            own_keys.append(own.openings[-1])
        if own.answer and wording_counts[wording] <= most_copies:
            own_keys.append(short_hash(wording + own.answer))
        keys.append(own_keys)
    return keys


def _telling_shingles(parts: Sequence[Parts], most_sharers: int, most_copies: int) -> list[Shingles]:
    """Return what each prompt is compared by: its own wording, or where it has next to none, all that the user said.

    Many copies of a prompt look like a template, and so have no wording of their own.
    """
    wording_of = lru_cache(maxsize=16)(lambda text: shingles_of(_wording(text)))
    whole = [np.unique(np.concatenate([wording_of(text) for text in (own.system, *own.turns)])) for own in parts]
    own_wordings = without_common(whole, most_sharers)
    said = without_common([shingles_of(WORD.findall(" ".join(own.asked))) for own in parts], most_copies)
    return [
        wording if len(wording) >= FEWEST_OWN_SHINGLES else own_said
        for wording, own_said in zip(own_wordings, said, strict=True)
    ]


def _shingles_by_answer(parts: Parts) -> Shingles:
    """Return the shingles of what the user said, in a form that only prompts with the same long answer can share."""
    if _count_words(parts.answer) < LONG_WORDS:
        return NO_SHINGLES
    return np.sort(shingles_of(_wording(" ".join(parts.asked))) ^ np.uint64(zlib.crc32(parts.answer.encode())))


def _run_keys(records: Sequence[Record]) -> list[list[Hashable]]:
    """Return each passage's run. Its length is a power of two, so that more text seldom moves the runs."""
    passages = sum(record.passage is not None for record in records)
    length = 1
    while length < LONGEST_RUN and passages // (2 * length) >= FEWEST_RUNS:
        length *= 2
    return [[(record.origin, record.passage // length)] if record.passage is not None else [] for record in records]


def _sharing_an_image(records: Sequence[Record]) -> Iterator[Link]:
    """An image that a fifth of many records show, such as a logo in the system prompt, is part of a template."""
    counts = Counter(key for record in records for key in record.images)
    most = max(MOST_SHARERS, len(records) // 5)
    return _sharing_a_key([key for key in record.images if counts[key] <= most] for record in records)


def _sharing_a_key(keys: Iterable[Iterable[Hashable]]) -> Iterator[Link]:
    first_with: dict[Hashable, int] = {}
    for place, own_keys in enumerate(keys):
        for key in own_keys:
            yield place, first_with.setdefault(key, place)


def _connected(count: int, links: Iterable[Link]) -> list[list[int]]:
    """Return the connected components of the places up to `count`, by union-find."""
    parents = list(range(count))

    def root(place: int) -> int:
        while parents[place] != place:
            parents[place] = parents[parents[place]]
            place = parents[place]
        return place

    for first, second in links:
        parents[root(first)] = root(second)
    components = defaultdict(list)
    for place in range(count):
        components[root(place)].append(place)
    return list(components.values())
