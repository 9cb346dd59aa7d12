"""Stores a teacher's likeliest tokens. It runs a layer at a time, and is gone before the student is loaded."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import torch

from trimtab.data.prefixes import Prefixes
from trimtab.data.rows import Row, digest
from trimtab.errors import InputError
from trimtab.evaluate.predictor import Predictor
from trimtab.evaluate.trimmed import Trimmed, comparable, original_ids
from trimtab.layerwise import ranks
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.model import LayerwiseModel
from trimtab.layerwise.predictor import scored_blocks
from trimtab.system.progress import numbered, progress
from trimtab.training.examples import Example, OnDemand
from trimtab.training.next_token import NextTokens, example

TOP_TOKENS = 64
STORED_BYTES = 8 * TOP_TOKENS  # for each scored token
PART_TOKENS = 65_536  # go through the teacher together, and are stored together


class StudentVocabulary(NamedTuple):
    """A student's tokens, which are the teacher's or some of them."""

    ids: Sequence[int]  # the teacher's id for each
    respell: Callable[[Row], Row] = lambda row: row


class _Stored(NamedTuple):
    """Where a row's predictions are."""

    row: int
    part: str
    start: int


def student_vocabulary(teacher: Predictor, student: Predictor) -> StudentVocabulary:
    """Refuse a teacher with another tokenizer."""
    wide = teacher.row_maker.vocabulary
    own = student.row_maker.vocabulary
    with suppress(InputError):
        if comparable(teacher, student) is student and not any(teacher.tokens[own:wide]):
            return StudentVocabulary(range(min(own, wide)))
    ids = original_ids(teacher, student)
    if ids:
        trimmed = Trimmed(student, teacher, ids)
        return StudentVocabulary(ids, lambda row: trimmed.respell_row(row).head(student.context))
    cure = "name the model that it was made from, or one of the same family"
    raise InputError(f"The teacher {teacher.name} has another tokenizer than {student.name}; {cure}.")


def stored_bytes(rows: Iterable[Row]) -> int:
    return STORED_BYTES * sum(sum(row.scored) for row in rows)


def teach(
    teacher: LayerwiseModel, rows: Sequence[Row], vocabulary: StudentVocabulary, journal: Journal
) -> Sequence[Example[NextTokens]]:
    """Return examples that teach the teacher's predictions, among the student's tokens. Those stay on disk."""
    parts = list(_parts(rows))
    tokens = torch.tensor(vocabulary.ids, device=teacher.device)
    tokens_digest = hashlib.sha256(repr(vocabulary.ids).encode()).hexdigest()
    announce = numbered("The teacher's pass", len(parts))
    stored = []
    for places in parts:
        part = [rows[place] for place in places]
        name = f"teacher-{tokens_digest[:12]}-{digest(part)[:12]}"
        if not all(journal.all_gather(journal.load(name, mapped=True) is not None)):
            announce(f"{len(part):,} sequences")
            journal.save(name, _predict(teacher, part, tokens, journal, name))
            journal.forget(f"{name}-pass")
        start = 0
        for place, row in zip(places, part, strict=True):
            if any(vocabulary.respell(row).scored):  # a respelled row may have lost its end
                stored.append(_Stored(place, name, start))
            start += sum(row.scored)

    def taught(number: int) -> Example[NextTokens]:
        place, name, start = stored[number]
        row = vocabulary.respell(rows[place])
        ids, probabilities = journal.load(name, mapped=True)
        own = slice(start, start + sum(row.scored))
        return example(row, ids[own].clone(), probabilities[own].clone())

    return OnDemand(len(stored), taught)


def _parts(rows: Sequence[Row]) -> Iterator[list[int]]:
    """Yield the places of the rows that have scored tokens, in runs of about `PART_TOKENS`."""
    part: list[int] = []
    prefixes = Prefixes()
    tokens = 0
    for place, row in enumerate(rows):
        if any(row.scored):
            part.append(place)
            tokens += len(row.ids) - prefixes.add(row.ids)
        if tokens >= PART_TOKENS:
            yield part
            part = []
            prefixes = Prefixes()
            tokens = 0
    if part:
        yield part


def _predict(
    teacher: LayerwiseModel, rows: Sequence[Row], tokens: torch.Tensor, journal: Journal, name: str
) -> list[torch.Tensor]:
    """Return the ids and probabilities at each scored token. Each rank takes a run of the rows."""
    rank, count = (ranks.rank(), ranks.count()) if journal.together else (0, 1)
    forward = teacher.over(rows[len(rows) * rank // count : len(rows) * (rank + 1) // count])
    states = forward.final_states(journal, f"{name}-pass", "Predicting")
    head = teacher.load_head()
    blocks = math.ceil(sum(len(chunk.predicting) for chunk in forward.chunks) / teacher.head_tokens)
    found = []
    for block in progress(scored_blocks(forward, states), "Finding the likeliest tokens", blocks):
        top = head(block)[:, tokens].softmax(-1).topk(min(TOP_TOKENS, len(tokens)))
        found.append((top.indices.int().cpu(), top.values.cpu()))
    ids, probabilities = zip(*chain.from_iterable(journal.all_gather(found)), strict=True)
    return [torch.cat(ids), torch.cat(probabilities)]
