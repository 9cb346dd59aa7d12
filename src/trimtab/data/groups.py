"""Joins records that would give each other away into groups, which splits keep whole and gates count as one.

Records are joined if they share a prompt, continue one conversation, are near-duplicates, or are neighbouring passages
of one document. A template, which is text that many records fill with words of their own, joins nothing.
"""

import json
import re
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from trimtab.data.near_duplicates import NO_SHINGLES, WORD, Shingles, shingles_of, similar_pairs, without_common
from trimtab.data.records import Record, short_hash
from trimtab.text.template import Message

MOST_SHARERS = 10  # text that more records or conversations share is a template
NEARLY_ALL = 0.9  # of the records
FEWEST_OWN_SHINGLES = 5  # a record with fewer outside templates says nothing of its own, and may be a copy
LONG_WORDS = 20  # so many words are never the same by chance
SIMILAR = 0.7  # the Jaccard similarity of near-duplicates
SIMILAR_IF_ANSWERED_ALIKE = 0.5
FEWEST_RUNS = 24  # that passages are cut into, so that enough groups can be held out
LONGEST_RUN = 32  # passages

DIGIT = re.compile(r"\d")

Link = tuple[int, int]


class Parts(NamedTuple):
    """A record's text, in one case and spacing. A plain text is a prompt of one turn."""

    system: str
    turns: list[str]  # of the prompt, without the system's
    answered: list[int]  # the places of the assistant's turns among those
    answer: str


def grouped(records: Iterable[Record]) -> list[Record]:
    """Return the distinct records with their `group`, by hash, but with one of each group before a second of any."""
    by_key: dict[str, Record] = {}
    for record in records:
        by_key.setdefault(record.key, record)
    members = [by_key[key] for key in sorted(by_key)]
    if not members:
        return []

    parts = [_parts_of(record) for record in members]
    most_sharers = max(1, min(MOST_SHARERS, len(members) // 4))
    links = chain(
        _sharing_a_key([_prompt_key(own)] for own in parts),
        _sharing_a_key(_conversation_keys(parts, most_sharers)),
        _sharing_a_key(_numberless_keys(parts)),
        _sharing_a_key(_run_keys(members)),
        similar_pairs(_telling_shingles(parts, most_sharers), SIMILAR),
        similar_pairs([_shingles_by_answer(own) for own in parts], SIMILAR_IF_ANSWERED_ALIKE),
    )

    ranked = []
    for places in _connected(len(members), links):
        # The shortest prompt names the group, so that a conversation that goes on keeps its name.
        _, name = min((len(parts[place].turns), _prompt_key(parts[place])) for place in places)
        ranked += [(rank, name, place) for rank, place in enumerate(places)]
    return [replace(members[place], group=name) for _, name, place in sorted(ranked)]


def _parts_of(record: Record) -> Parts:
    if isinstance(record.content, str):
        return Parts("", [_folded(record.content)], [], "")
    prompt = record.prompt
    system = " ".join(_turn_text(turn) for turn in prompt if turn["role"] == "system")
    spoken = [turn for turn in prompt if turn["role"] != "system"]
    answered = [place for place, turn in enumerate(spoken) if turn["role"] == "assistant"]
    answer = _turn_text(record.answer) if record.answer else ""
    return Parts(system, [_turn_text(turn) for turn in spoken] or [""], answered, answer)


def _turn_text(turn: Message) -> str:
    calls = [json.dumps(call["function"], sort_keys=True, ensure_ascii=False) for call in turn.get("tool_calls", [])]
    return _folded(" ".join([turn["content"], *calls]))


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _wording(text: str) -> list[str]:
    """Return the words without those that hold a digit, as ids, dates and times do."""
    return [word for word in WORD.findall(text) if word.isalpha() or not DIGIT.search(word)]


def _is_long(text: str) -> bool:
    return len(WORD.findall(text)) >= LONG_WORDS


def _prompt_key(parts: Parts) -> str:
    return short_hash(json.dumps(["prompt", parts.system, parts.turns]))


def _conversation_keys(parts: Sequence[Parts], most_sharers: int) -> list[list[str]]:
    """Return keys that records of one conversation share: the prompt of each answer, and each long exchange.

    The system's turns are no part of them. What many conversations have, such as "hi" or worked examples, is left out.
    """
    prompts = [_prompts_within(own) for own in parts]
    keys = [own_prompts + _long_exchanges(own) for own_prompts, own in zip(prompts, parts, strict=True)]
    continued = {prompt for own_prompts in prompts for prompt in own_prompts[:-1]}
    persona_of = cache(lambda system: short_hash(" ".join(_wording(system))))

    conversations = defaultdict(set)
    for own, own_prompts, own_keys in zip(parts, prompts, keys, strict=True):
        if own_prompts[-1] not in continued:
            for key in own_keys:
                conversations[key].add((persona_of(own.system), own_prompts[-1]))
    return [[key for key in own_keys if len(conversations[key]) <= most_sharers] for own_keys in keys]


def _prompts_within(parts: Parts) -> list[str]:
    """Return a hash of the turns before each earlier answer, and last of the whole prompt."""
    hashes = [""]
    for turn in parts.turns:
        hashes.append(short_hash(hashes[-1] + turn))
    return [hashes[place] for place in (*parts.answered, len(parts.turns)) if place]


def _long_exchanges(parts: Parts) -> list[str]:
    """Return a hash of each long turn with its answer, by which a log that drops old turns is followed."""
    exchanges = [f"{parts.turns[place - 1]}\n{parts.turns[place]}" for place in parts.answered if place]
    if parts.answer:
        exchanges.append(f"{parts.turns[-1]}\n{parts.answer}")
    return [short_hash(exchange) for exchange in exchanges if _is_long(exchange)]


def _numberless_keys(parts: Sequence[Parts]) -> list[list[str]]:
    """Return a key that is the same for prompts which differ only in numbers, and got the same answer."""
    wordings = [" ".join(_wording(" ".join(own.turns))) if own.answer else "" for own in parts]
    counts = Counter(wordings)
    keys = []
    for own, wording in zip(parts, wordings, strict=True):
        is_telling = wording and counts[wording] < NEARLY_ALL * len(parts)
        keys.append([short_hash(f"{wording}\n{own.answer}")] if is_telling else [])
    return keys


def _run_keys(records: Sequence[Record]) -> list[list[Hashable]]:
    """Return each passage's run. Its length is a power of two, so that more text seldom moves the runs."""
    passages = sum(record.passage is not None for record in records)
    length = 1
    while length < LONGEST_RUN and passages // (2 * length) >= FEWEST_RUNS:
        length *= 2
    return [[(record.origin, record.passage // length)] if record.passage is not None else [] for record in records]


def _telling_shingles(parts: Sequence[Parts], most_sharers: int) -> list[Shingles]:
    """Return what each prompt is compared by: its own wording, or where it has next to none, its last turn.

    Many copies of a prompt look like a template, and so have no wording of their own.
    """
    wording_of = cache(lambda text: shingles_of(_wording(text)))
    whole = [np.unique(np.concatenate([wording_of(text) for text in (own.system, *own.turns)])) for own in parts]
    own_wordings = without_common(whole, most_sharers)
    last_turns = [shingles_of(WORD.findall(own.turns[-1])) for own in parts]
    last_turns = without_common(last_turns, int(NEARLY_ALL * len(parts)))
    return [
        wording if len(wording) >= FEWEST_OWN_SHINGLES else last_turn
        for wording, last_turn in zip(own_wordings, last_turns, strict=True)
    ]


def _shingles_by_answer(parts: Parts) -> Shingles:
    """Return the last turn's shingles, in a form that only prompts with the same long answer can share."""
    if not _is_long(parts.answer):
        return NO_SHINGLES
    return np.sort(shingles_of(_wording(parts.turns[-1])) ^ np.uint64(zlib.crc32(parts.answer.encode())))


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
