"""Both models' marked answers, with the small one's confidence in each token. Each model answers a prompt once."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from trimtab.data.records import Record, short_hash
from trimtab.engine.confidence import Confidence, Rule
from trimtab.engine.predictor import EngineGenerator, GgufPredictor, completion_of
from trimtab.evaluate.accuracy import Attempt
from trimtab.evaluate.answers import answer, answer_of
from trimtab.evaluate.marking import TASKS, Marker, TaskName, is_right
from trimtab.evaluate.predictor import Prompt
from trimtab.evaluate.problems import Problem, answer_tokens, problem_of
from trimtab.outputs import publish_text
from trimtab.paths import cache_folder
from trimtab.terminal import note, progress
from trimtab.text.reasoning import Effort


class ScoredCompletion(BaseModel):
    """One file of the cache."""

    format_version: Literal[1] = 1
    ids: list[int]
    stopped: bool
    confidences: list[Confidence]  # with the end token's


class Outcome(NamedTuple):
    small_prompt: Prompt
    large_prompt: Prompt
    attempt: Attempt  # the large model is its original, and the small one its candidate
    confidences: list[Confidence]
    small_is_right: bool
    large_is_right: bool
    is_agreement: bool  # the large model's answer stands for the reference

    def score(self, rule: Rule) -> float:
        return rule.score_of(self.confidences, self.attempt.candidate.never_stops)

    def is_sent_on(self, rule: Rule) -> bool:
        return self.score(rule) < rule.threshold


class Exam:
    """Puts the same records to both models, each in its own template and tokens. Making one runs neither."""

    def __init__(
        self,
        small: GgufPredictor,
        large: GgufPredictor,
        records: Sequence[Record],
        max_tokens: int | None,
        effort: Effort | None,
    ) -> None:
        self._small, self._large = small, large
        self._small_maker, self._large_maker = makers = [
            replace(model.row_maker, tokenizer=model.row_maker.tokenizer.at_effort(effort)) for model in (small, large)
        ]
        # One limit for all, because a rule cannot know how long a new prompt's reference is.
        self.max_tokens = max_tokens or max(answer_tokens(one, maker) for one in records for maker in makers)
        self._problems = {one.key: [problem_of(one, maker, self.max_tokens) for maker in makers] for one in records}

    def outcomes(self, records: Sequence[Record], task: TaskName | Marker) -> list[Outcome]:
        """Return the records' outcomes, less those that have no reference and no readable answer to stand for one."""
        pairs = [self._problems[one.key] for one in records]
        completions = cached_completions(self._small.generator, [small.prompt for small, _ in pairs])
        larges = answer(self._large, [one.prompt for _, one in pairs], self._large_maker.tokenizer, "the large model")
        outcomes = []
        for (small, large), completion, expected in zip(pairs, completions, larges, strict=True):
            given = answer_of(small.prompt, completion.ids, completion.stopped, self._small_maker.tokenizer)
            reference = expected.final if large.reference is None else large.reference
            if callable(task) or TASKS[task].read(reference) is not None:
                attempt = Attempt(large.question, reference, expected, given)
                outcomes.append(_marked(small, large, attempt, completion.confidences, task))
        if left_out := len(records) - len(outcomes):
            note(f"Leaving out {left_out:,} prompts to which the large model gave no {task} answer.")
        return outcomes


def _marked(
    small: Problem, large: Problem, attempt: Attempt, confidences: list[Confidence], task: TaskName | Marker
) -> Outcome:
    small_is_right, large_is_right = (
        is_right(task, attempt.question, one.final, attempt.reference) for one in (attempt.candidate, attempt.original)
    )
    is_agreement = large.reference is None
    return Outcome(small.prompt, large.prompt, attempt, confidences, small_is_right, large_is_right, is_agreement)


def cached_completions(generator: EngineGenerator, prompts: Sequence[Prompt]) -> list[ScoredCompletion]:
    """Return each prompt's greedy answer. Each is stored as it finishes, and a damaged one is computed again."""

    def path_of(prompt: Prompt) -> Path:
        return cache_folder() / "confidences" / generator.identity[:24] / f"{short_hash(repr(tuple(prompt)))}.json"

    known = {}
    for prompt in prompts:
        with suppress(OSError, ValidationError):
            known[prompt] = ScoredCompletion.model_validate_json(path_of(prompt).read_bytes())
    if known:
        note(f"Reusing {len(known):,} cached answers of the small model")
    if missing := [prompt for prompt in dict.fromkeys(prompts) if prompt not in known]:
        finishing = generator.sequences(missing, keeps_confidences=True)
        for prompt, sequence in progress(finishing, "Answering with the small model", len(missing)):
            ids, stopped = completion_of(sequence)
            known[prompt] = ScoredCompletion(ids=ids, stopped=stopped, confidences=sequence.confidences)
            path_of(prompt).unlink(missing_ok=True)
            publish_text(known[prompt].model_dump_json(), path_of(prompt))
    return [known[prompt] for prompt in prompts]
