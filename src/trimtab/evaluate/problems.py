"""Chooses the held-out prompts that both models answer, less those that cannot be marked or do not fit."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple

from trimtab.data.records import Record
from trimtab.data.rows import RowMaker
from trimtab.data.splits import is_drawn
from trimtab.errors import InputError
from trimtab.evaluate.answers import ANSWER_TOKENS, Answer, answer_of, prompt_of
from trimtab.evaluate.marking import RULES
from trimtab.evaluate.predictor import Prompt
from trimtab.evaluate.tasks import Task
from trimtab.evaluate.tool_calls import CallReader, called_names, text_or_calls
from trimtab.system.terminal import note
from trimtab.text.chat import BaseTokenizer

DEFAULT_PROBLEMS = 200
CALLING_SHARE = 3 / 4
SAMPLE_TOKENS = 256  # of an answer under --generate
TEXT_PROMPT_TOKENS = 48


class Problem(NamedTuple):
    record: Record
    prompt: Prompt
    reference: str | None  # without reasoning. None if the record has no answer
    tokenizer: BaseTokenizer
    calls: CallReader | None  # under --task tool

    def read(self, ids: list[int], stopped: bool) -> Answer:
        """Return an answer's ids as text. Under --task tool, what is marked is the JSON of its calls."""
        answer = answer_of(self.prompt, ids, stopped, self.tokenizer)
        if self.calls:
            answer.final = self.calls.answered(ids, stopped)
        return answer


class Sample(NamedTuple):
    prompt: Prompt
    is_chat: bool


def choose_records(records: Sequence[Record], task: Task, count: int | None) -> list[Record]:
    """Return one record of each group, so that problems are independent. A larger `count` keeps a smaller one's."""
    chats = [record for record in records if record.prompt]
    if not chats:
        raise InputError(
            "--task needs prompts, and the held-out data is plain text with no references; "
            "give chats or prompts, or name two columns with --prompt-field and --answer-field."
        )
    if task.rule == "tool":
        _check_has_tools(chats)
        chats = [turn for record in chats for turn in _at_each_answer(record)]
    usable = _markable(chats, task)
    if len(usable) < len(chats):
        note(f"--task leaves out {len(chats) - len(usable):,} held-out records that cannot be marked like the rest.")
    by_group: dict[str, Record] = {}
    for record in sorted(usable, key=partial(_preference, task)):
        by_group.setdefault(record.group, record)
    if count and len(by_group) < count:
        note(f"--problems {count}: only {len(by_group):,} distinct held-out records are there to answer.")
    return [by_group[group] for group in sorted(by_group)[: count or DEFAULT_PROBLEMS]]


def _preference(task: Task, record: Record) -> tuple[bool, str]:
    """Order a group's records by hash. Under --task tool, most groups are asked for a call if they have one."""
    is_passed_over = task.rule == "tool" and not (record.answer and record.answer.get("tool_calls"))
    return is_passed_over and is_drawn(record.group, "call", CALLING_SHARE), record.key


def _check_has_tools(chats: Sequence[Record]) -> None:
    if not any(record.tools or called_names(record) for record in chats):
        raise InputError("--task tool needs chats with tools or tool calls, and none has them; choose another --task.")


def _at_each_answer(record: Record) -> list[Record]:
    """Return the chat as it stood after each answer, since a log's calls come before its last one."""
    turns = record.prompt
    ends = [place + 1 for place, turn in enumerate(turns) if place and turn["role"] == "assistant"]
    return [*(replace(record, content=turns[:end]) for end in ends), record]


def _markable(chats: Sequence[Record], task: Task) -> list[Record]:
    """Return the chats whose references the task can read, or if most have none, those."""
    answered = [record for record in chats if record.answer]
    if 2 * len(answered) < len(chats):
        return [record for record in chats if not record.answer]
    usable = [record for record in answered if task.can_mark(task.reference_of(record) or "")]
    if not usable:
        example = task.reference_of(answered[0]) or ""
        raise InputError(
            f"--task {task.name} needs {RULES[task.name].needs} in each reference, and none has it, such as "
            f"{example[:60]!r} at {answered[0].origin}; choose another --task or --answer-field."
        )
    return usable


def problems_of(records: Sequence[Record], maker: RowMaker, task: Task, max_tokens: int | None) -> list[Problem]:
    known_functions = sorted({name for record in records for name in called_names(record)})
    problems = []
    for record in records:
        prompt = prompt_of(record, maker, max_tokens or answer_tokens(record, maker))
        if prompt.max_tokens < 1:
            continue
        reference = task.reference_of(record)
        calls = None
        if task.rule == "tool":
            calls = CallReader.of(record, prompt.ids, maker.tokenizer, known_functions)
            reference = calls.expected(record.answer) if record.answer else None
        problems.append(Problem(record, prompt, reference, maker.tokenizer, calls))
    if not problems:
        raise InputError(f"No prompt leaves room for an answer in a context of {maker.context:,} tokens; shorten them.")
    if len(problems) < len(records):
        note(f"--task leaves out {len(records) - len(problems):,} prompts that fill all of {maker.context:,} tokens.")
    return problems


def answer_tokens(record: Record, maker: RowMaker) -> int:
    """Return an answer's default limit: twice its reference's tokens, in steps so that many problems share one."""
    reference = text_or_calls(record.answer) if record.answer else ""
    return ANSWER_TOKENS * (2 * len(maker.tokenizer.encode_answer(reference)) // ANSWER_TOKENS + 1)


def choose_samples(records: Sequence[Record], maker: RowMaker, count: int, max_tokens: int | None) -> list[Sample]:
    """Return `count` prompts that leave half the context free: a chat up to its first answer, or a text's opening."""

    def opening(record: Record) -> tuple[int, ...]:
        if isinstance(record.content, str):
            ids = maker.tokenizer.encode(record.content[: 50 * TEXT_PROMPT_TOKENS])
            return tuple(ids[: min(TEXT_PROMPT_TOKENS, len(ids) // 2)])
        turns = list(takewhile(lambda turn: turn["role"] != "assistant", record.content))
        return maker.prompt_ids(record, turns) if turns else ()

    openings = (
        (opening(record), bool(record.prompt)) for record in sorted(records, key=lambda record: record.content_key)
    )
    chosen = list(islice((pair for pair in openings if 0 < len(pair[0]) < maker.context // 2), count))
    if len(chosen) < count:
        note(f"--generate {count}: only {len(chosen)} held-out records are there to answer.")
    limit = min([max_tokens or SAMPLE_TOKENS, *(maker.context - len(ids) for ids, _ in chosen)])
    return [Sample(Prompt(ids, limit), is_chat) for ids, is_chat in chosen]
