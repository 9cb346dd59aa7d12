"""Chooses the held-out prompts that both models answer, and refuses those that cannot be marked or do not fit."""

from collections.abc import Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from trimtab.data.records import Record
from trimtab.data.rows import RowMaker
from trimtab.errors import InputError
from trimtab.evaluate.answers import ANSWER_TOKENS, prompt_of
from trimtab.evaluate.marking import TASKS, Marker, TaskName
from trimtab.evaluate.predictor import Prompt
from trimtab.terminal import note
from trimtab.text.reasoning import without_reasoning

DEFAULT_PROBLEMS = 200
SAMPLE_TOKENS = 256  # of an answer under --generate
TEXT_PROMPT_TOKENS = 48


class Problem(NamedTuple):
    question: str  # the user's last turn
    prompt: Prompt
    reference: str | None  # without reasoning. None if the original's answer is to stand for it


class Sample(NamedTuple):
    prompt: Prompt
    is_chat: bool


def choose_problems(
    records: Sequence[Record], maker: RowMaker, task: TaskName | Marker, count: int | None, max_tokens: int | None
) -> list[Problem]:
    return [problem_of(record, maker, max_tokens) for record in choose_records(records, task, count)]


def choose_records(records: Sequence[Record], task: TaskName | Marker, count: int | None) -> list[Record]:
    """Return those with the lowest hashes that can be marked, so that a larger `count` keeps a smaller one's."""
    chats = sorted((one for one in records if one.prompt), key=lambda one: one.content_key)
    if not chats:
        raise InputError(
            "--task needs prompts, and the held-out data is plain text with no references; "
            "give chats or prompts, or name two columns with --prompt-field and --answer-field."
        )
    answered = [one for one in chats if one.reference is not None]
    if 2 * len(answered) >= len(chats):
        usable = [one for one in answered if callable(task) or TASKS[task].read(_reference(one)) is not None]
    else:
        usable = [one for one in chats if one.reference is None]
    if not usable and not callable(task):
        raise InputError(
            f"--task {task} needs {TASKS[task].needs} in each reference, and none has it, such as "
            f"{_reference(answered[0])[:60]!r} at {answered[0].origin}; choose another --task or --answer-field."
        )
    if len(usable) < len(chats):
        note(f"--task leaves out {len(chats) - len(usable):,} held-out records that cannot be marked like the rest.")
    if count and len(usable) < count:
        note(f"--problems {count}: only {len(usable):,} held-out records are there to answer.")
    return usable[: count or DEFAULT_PROBLEMS]


def choose_samples(records: Sequence[Record], maker: RowMaker, count: int, max_tokens: int | None) -> list[Sample]:
    """Return `count` prompts that leave half the context free: a chat up to its first answer, or a text's opening."""

    def opening(record: Record) -> tuple[int, ...]:
        if isinstance(record.content, str):
            ids = maker.tokenizer.encode(record.content[: 50 * TEXT_PROMPT_TOKENS])
            return tuple(ids[: min(TEXT_PROMPT_TOKENS, len(ids) // 2)])
        turns = list(takewhile(lambda turn: turn["role"] != "assistant", record.content))
        return maker.prompt_ids(record, turns) if turns else ()

    openings = ((opening(one), bool(one.prompt)) for one in sorted(records, key=lambda one: one.content_key))
    chosen = list(islice((pair for pair in openings if 0 < len(pair[0]) < maker.context // 2), count))
    if len(chosen) < count:
        note(f"--generate {count}: only {len(chosen)} held-out records are there to answer.")
    limit = min([max_tokens or SAMPLE_TOKENS, *(maker.context - len(ids) for ids, _ in chosen)])
    return [Sample(Prompt(ids, limit), is_chat) for ids, is_chat in chosen]


def answer_tokens(record: Record, maker: RowMaker) -> int:
    """Return an answer's default limit: twice its reference's tokens, in steps so that many problems share one."""
    return ANSWER_TOKENS * (2 * len(maker.tokenizer.encode_answer(record.reference or "")) // ANSWER_TOKENS + 1)


def problem_of(record: Record, maker: RowMaker, max_tokens: int | None) -> Problem:
    prompt = prompt_of(record, maker, max_tokens or answer_tokens(record, maker))
    if prompt.max_tokens < 1:
        raise InputError(
            f"{record.origin}: the prompt has {len(prompt.ids):,} tokens, which leaves no room for an answer in the "
            f"context of {maker.context:,}; shorten it, or remove the record."
        )
    asked = [turn["content"] for turn in record.prompt if turn["role"] == "user"]
    return Problem(asked[-1] if asked else "", prompt, None if record.reference is None else _reference(record))


def _reference(record: Record) -> str:
    return without_reasoning(record.reference or "")
