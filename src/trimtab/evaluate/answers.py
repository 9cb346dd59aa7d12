"""Generated answers side by side. Damage often shows first as output that loops or never stops."""

from collections.abc import Sequence

from pydantic import BaseModel

from trimtab.data.rows import Row
from trimtab.text.tokenizer import Tokenizer

ANSWER_TOKENS = 256
TEXT_PROMPT_TOKENS = 48
LOOP_REPEATS = 3
LOOP_TOKENS = 24


class Answer(BaseModel):
    text: str
    loops: bool
    never_stops: bool  # false for plain text, which has no end to reach


class Answers(BaseModel):
    prompt: str
    original: Answer
    candidate: Answer


class Generation(BaseModel):
    max_tokens: int
    answers: list[Answers]
    loops_original: int
    loops: int
    never_stops_original: int
    never_stops: int

    def describe(self) -> str:
        return (
            f"Of {len(self.answers)} greedy answers of up to {self.max_tokens} tokens, the original has "
            f"{self.loops_original} that loop and {self.never_stops_original} that never stop; "
            f"the candidate has {self.loops} and {self.never_stops}."
        )


def prompt_of(row: Row) -> tuple[int, ...]:
    """Return a chat up to the assistant's first token, or the opening of a text."""
    return row.ids[: row.scored.index(True) if _is_chat(row) else min(TEXT_PROMPT_TOKENS, len(row.ids) // 2)]


def loops(ids: Sequence[int]) -> bool:
    """Say whether the answer ends in one phrase, said `LOOP_REPEATS` times over at least `LOOP_TOKENS` tokens."""
    for period in range(1, len(ids) // LOOP_REPEATS + 1):
        span = max(period * LOOP_REPEATS, LOOP_TOKENS)
        if span <= len(ids) and ids[-span:-period] == ids[period - span :]:
            return True
    return False


def pair_answers(
    rows: Sequence[Row], original: Sequence[list[int]], candidate: Sequence[list[int]], limit: int, tokenizer: Tokenizer
) -> Generation:
    def read(row: Row, ids: list[int]) -> Answer:
        stopped = ids[-1] in tokenizer.stop_ids
        ids = ids[:-1] if stopped else ids
        return Answer(text=tokenizer.decode(ids), loops=loops(ids), never_stops=_is_chat(row) and not stopped)

    pairs = [
        Answers(prompt=tokenizer.decode(prompt_of(row)), original=read(row, expected), candidate=read(row, actual))
        for row, expected, actual in zip(rows, original, candidate, strict=True)
    ]
    return Generation(
        max_tokens=limit,
        answers=pairs,
        loops_original=sum(pair.original.loops for pair in pairs),
        loops=sum(pair.candidate.loops for pair in pairs),
        never_stops_original=sum(pair.original.never_stops for pair in pairs),
        never_stops=sum(pair.candidate.never_stops for pair in pairs),
    )


def _is_chat(row: Row) -> bool:
    return not row.scored[1]
