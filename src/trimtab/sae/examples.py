"""Streams records as an SAE's examples, in which every token has a role and a topic, and every record a split."""

import hashlib
import json
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from trimtab.data.files import sample
from trimtab.data.groups import grouped
from trimtab.data.records import Record
from trimtab.data.rows import Row, RowMaker
from trimtab.data.splits import Splits, is_drawn, named_split
from trimtab.errors import InputError
from trimtab.sae.tags import NO_TOPIC, closed_names, without_tags
from trimtab.system.progress import counted
from trimtab.system.terminal import note
from trimtab.text.template import Message
from trimtab.text.tokenizer import Tokenizer

ROLES = ("template", "text", "system", "user", "assistant", "tool")
SPLITS = Splits._fields
MOST_TOPICS = 1000
TEST_SHARE = 1 / 10
VALIDATION_SHARE = 1 / 9  # of the rest


class LabelledTurn(NamedTuple):
    role: str
    text: str  # without its tags
    places: dict[int, range]  # for each of its tokens, the characters of that text


@dataclass(frozen=True)
class LabelledText:
    ids: list[int]
    roles: list[int]
    labels: list[int]
    turns: list[LabelledTurn]
    rows: list[Row]  # their scored tokens are the record's, each once
    split: int


@dataclass(frozen=True)
class LabelledTexts:
    records: Callable[[], Iterable[Record]]
    tokenizer: Tokenizer
    maker: RowMaker
    topics: list[str]
    seed: int = 0
    count: int = 0
    digest: str = ""
    has_validation: bool = False
    groups: Mapping[str, str] = field(default_factory=dict)  # by key, for as many records as `sample` keeps

    def __iter__(self) -> Iterator[LabelledText]:
        return (example for example in map(self.example, self.records()) if example.ids)

    def split_of(self, record: Record) -> str:
        """Return the split that the record names, or else its group's, drawn 8:1:1.

        Unless the data names validation records, some of those that it names as train become them.
        """
        named = named_split(record)
        group = self.group_of(record)
        if named in ("test", "validation") or (named and self.has_validation):
            return named
        if not named and is_drawn(group, f"test {self.seed}", TEST_SHARE):
            return "test"
        return "validation" if is_drawn(group, f"validation {self.seed}", VALIDATION_SHARE) else "train"

    def group_of(self, record: Record) -> str:
        return self.groups.get(record.key, record.content_key)

    def sample(self, tokens: int, split: str | None = None, without: Container[str] = ()) -> list[LabelledText]:
        """Return examples of about `tokens` tokens, drawn fairly: from the records with the lowest hashes."""
        records = (replace(record, group=self.group_of(record)) for record in self.records())
        wanted = (record for record in records if not record.is_in(without) and split in (None, self.split_of(record)))
        drawn = sorted(sample("", wanted).records, key=lambda record: record.content_key)
        return next(in_groups(map(self.example, drawn), tokens), [])

    def example(self, record: Record) -> LabelledText:
        """Encode and label a record. A token has the topic of the last tagged character in it."""
        messages = _untagged(record, self.topics, record.origin)
        try:
            content = (
                messages[0][0]["content"] if isinstance(record.content, str) else [message for message, _ in messages]
            )
            text, ids, spans, stretches = self.tokenizer.locate(content, record.tools)
        except InputError as error:
            raise InputError(f"{record.origin}: {error}") from None
        sources: list[tuple[int, int] | None] = [None] * len(text)  # each character's turn, and its place there
        for number, ((message, _), stretch) in enumerate(zip(messages, stretches, strict=True)):
            for place, start, size in _places(message["content"], text, *stretch):
                sources[place : place + size] = [(number, at) for at in range(start, start + size)]
        turns = [LabelledTurn(message["role"], message["content"], {}) for message, _ in messages]
        roles = [0] * len(ids)
        labels = [NO_TOPIC] * len(ids)
        for token, (start, end) in enumerate(spans):  # some tokenizers give a lone space an empty span, after it
            own = list(filter(None, sources[max(0, min(start, end - 1)) : end]))
            if own:
                number, first = own[0]
                last = first + sum(turn == number for turn, _ in own)
                turns[number].places[token] = range(first, last)
                tagged = [label for label in messages[number][1][first:last] if label != NO_TOPIC]
                roles[token] = ROLES.index(turns[number].role)
                labels[token] = tagged[-1] if tagged else NO_TOPIC
        rows = whole_rows(self.maker, record, ids)
        return LabelledText(ids, roles, labels, turns, rows, SPLITS.index(self.split_of(record)))


def survey(
    records: Callable[[], Iterable[Record]], tokenizer: Tokenizer, maker: RowMaker, topics: Sequence[str], seed: int = 0
) -> LabelledTexts:
    """Read all the data, so that a bad tag or split is refused before any long work. No topics means any."""
    topics = list(dict.fromkeys(topics)) or _discover(records(), tokenizer.chat_template or "")
    digest = hashlib.sha256()
    splits = set()
    count = 0
    for count, record in enumerate(counted(records(), "Checking the records"), 1):
        _untagged(record, topics, f"{record.origin} (record {count})")
        splits.add(named_split(record))
        digest.update(json.dumps([record.content_key, record.split, record.tools], default=str).encode())
    if not count:
        raise InputError("The data holds no text; name a file or folder that does.")
    groups = {record.key: record.group for record in grouped(sample("", records()).records)}
    return LabelledTexts(
        records, tokenizer, maker, topics, seed, count, digest.hexdigest(), "validation" in splits, groups
    )


def in_groups(examples: Iterable[LabelledText], tokens: int) -> Iterator[list[LabelledText]]:
    """Yield consecutive examples, each group ending with the one that brings it to `tokens`."""
    group = []
    size = 0
    for example in examples:
        group.append(example)
        size += len(example.roles)
        if size >= tokens:
            yield group
            group = []
            size = 0
    if group:
        yield group


def whole_rows(maker: RowMaker, record: Record, ids: list[int]) -> list[Row]:
    """Return windows that score every token once, the first too."""
    first, *rest = list(maker.windows(record, ids, [True] * len(ids))) or [Row(tuple(ids), ())]
    return [replace(first, scored=(True,) * len(first.ids)), *rest] if ids else []


def users_tokens(examples: Iterable[LabelledText]) -> list[bool]:
    """Return a mask that leaves out the template's tokens, and each record's first, whose states are outliers."""
    return [bool(role and place) for example in examples for place, role in enumerate(example.roles)]


def rows_of(examples: Iterable[LabelledText]) -> list[Row]:
    return [row for example in examples for row in example.rows]


def _discover(records: Iterable[Record], template: str) -> list[str]:
    """Return the tags in the data, but for those that the chat template knows, such as `<think>`."""
    names = set[str]()
    for record in counted(records, "Looking for tags"):
        names.update(*(closed_names(turn["content"]) for turn in _turns(record)))
    topics = sorted(name for name in names if f"</{name}>" not in template)
    if len(topics) > MOST_TOPICS:
        raise InputError(f"The data has {len(topics):,} different tags; name those that are topics with --topics.")
    if topics:
        note(f"These tags are taken as topics, and removed from the text: {', '.join(topics)}")
    return topics


def _turns(record: Record) -> list[Message]:
    return [Message(role="text", content=record.content)] if isinstance(record.content, str) else record.content


def _untagged(record: Record, topics: Sequence[str], origin: str) -> list[tuple[Message, list[int]]]:
    turns = []
    for turn in _turns(record):
        try:
            text, labels = without_tags(turn["content"], topics)
        except InputError as error:
            part = "text" if isinstance(record.content, str) else f"{turn['role']} turn"
            raise InputError(f"{origin}: in its {part}, {error}") from None
        turns.append((turn | {"content": text}, labels))
    return turns


def _places(content: str, text: str, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yield where the content's parts stand in the text, and in the content, and their sizes.

    A template may trim a turn, or drop and respace its reasoning. What is not there whole is found line by line.
    """
    whole = text.find(content.strip(), start, stop) >= 0
    for part in re.finditer(r"\S(?:.*\S)?", content, re.DOTALL if whole else 0):
        place = text.find(part[0], start, stop)
        if place >= 0:
            yield place, part.start(), len(part[0])
            start = place + len(part[0])
