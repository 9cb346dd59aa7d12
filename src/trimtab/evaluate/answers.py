"""Greedy answers as text. Damage often shows first as output that loops or never stops."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice

from pydantic import BaseModel

from trimtab.data.records import Record
from trimtab.data.rows import RowMaker
from trimtab.errors import InputError
from trimtab.evaluate.cache import cached_answers
from trimtab.evaluate.predictor import Predictor, Prompt
from trimtab.system.terminal import note
from trimtab.text.chat import BaseTokenizer
from trimtab.text.reasoning import Effort, without_reasoning

ANSWER_TOKENS = 384
UNANSWERED = "Some records have no answer, so the original answers them; --answer-field names one of theirs."
LOOP_REPEATS = 3
LOOP_TOKENS = 24
# How many records are answered together, when it is not known how many are needed.
FIRST_WAVE = 16
LARGEST_WAVE = 64


class Answer(BaseModel):
    text: str
    loops: bool
    never_stops: bool  # it was cut off. False for plain text, which has no end to reach
    final: str = ""  # the text without its reasoning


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

    @classmethod
    def of(cls, pairs: list[Answers], max_tokens: int) -> "Generation":
        return cls(
            max_tokens=max_tokens,
            answers=pairs,
            loops_original=sum(pair.original.loops for pair in pairs),
            loops=sum(pair.candidate.loops for pair in pairs),
            never_stops_original=sum(pair.original.never_stops for pair in pairs),
            never_stops=sum(pair.candidate.never_stops for pair in pairs),
        )

    def describe(self) -> str:
        return (
            f"Of {len(self.answers)} greedy answers of up to {self.max_tokens} tokens, the original has "
            f"{self.loops_original} that loop and {self.never_stops_original} that never stop; "
            f"the candidate has {self.loops} and {self.never_stops}."
        )


def loops(ids: Sequence[int]) -> bool:
    """Say whether the answer ends in one phrase, said `LOOP_REPEATS` times over at least `LOOP_TOKENS` tokens."""
    for period in range(1, len(ids) // LOOP_REPEATS + 1):
        span = max(period * LOOP_REPEATS, LOOP_TOKENS)
        if span <= len(ids) and ids[-span:-period] == ids[period - span :]:
            return True
    return False


def answer(model: Predictor, prompts: Sequence[Prompt], tokenizer: BaseTokenizer, label: str) -> list[Answer]:
    """Return the model's greedy answers, from the cache where it has them."""
    completions = zip(prompts, cached_answers(model.generator, prompts, label), strict=True)
    return [answer_of(prompt, completion.ids, completion.stopped, tokenizer) for prompt, completion in completions]


def answer_of(prompt: Prompt, ids: list[int], stopped: bool, tokenizer: BaseTokenizer) -> Answer:
    text = tokenizer.decode(ids)
    final = without_reasoning(text, tokenizer.decode(prompt.ids[-8:]))
    return Answer(text=text, final=final, loops=loops(ids), never_stops=not stopped)


def answering_maker(
    model: Predictor,
    longest: int | None,
    max_tokens: int | None = None,
    effort: Effort | None = None,
    why: str = UNANSWERED,
) -> RowMaker:
    """Return the model's row maker, for which the model answers the chats that have no answer.

    `longest` lowers its context.
    """
    maker = model.row_maker.within(longest)
    say_once = cache(note)
    maker = replace(maker, tokenizer=maker.tokenizer.at_effort(effort))

    def own_answers(records: list[Record]) -> dict[str, str]:
        try:
            model.generator.check()
        except InputError as error:
            if not all(record.has_answers for record in records):
                raise
            say_once(f"Chats that end on the user's turn are scored on their earlier answers. {error}")
            return {}
        say_once(why)
        asking = replace(maker, context=min(maker.context, model.generator.context))
        by_key = {record.key: prompt_of(record, asking, max_tokens or ANSWER_TOKENS) for record in records}
        prompts = {key: prompt for key, prompt in by_key.items() if prompt.max_tokens > 0}
        found = answer(model, list(prompts.values()), maker.tokenizer, "the original") if prompts else []
        return {key: answered.text for key, answered in zip(prompts, found, strict=True)}

    def complete(records: Iterable[Record]) -> Iterator[Record]:
        remaining = iter(records)
        size = FIRST_WAVE
        while wave := list(islice(remaining, size)):
            size = min(2 * size, LARGEST_WAVE)
            asked = [record for record in wave if record.prompt and record.reference is None]
            texts = own_answers(asked) if asked else {}
            for record in wave:
                if record.prompt and not record.has_answers and record.key not in texts:
                    note(f"{record.origin} is left out, because its prompt fills a whole sequence.")
                else:
                    yield replace(record, own_answer=texts.get(record.key))

    return replace(maker, complete=complete)


def prompt_of(record: Record, maker: RowMaker, max_tokens: int) -> Prompt:
    """Return a chat's prompt. Its answer gets no more tokens than the context has left, which may be none."""
    ids = maker.prompt_ids(record, record.prompt)
    return Prompt(ids, min(max_tokens, maker.context - len(ids)))
