"""Both models' marked answers, with the small one's confidence in each token. Each model answers a prompt once."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from trimtab.data.records import Record, short_hash
from trimtab.engine.confidence import Confidence, ConfidenceRule
from trimtab.engine.predictor import EngineGenerator, GgufPredictor, completion_of
from trimtab.evaluate.accuracy import Attempt
from trimtab.evaluate.answers import answering_maker
from trimtab.evaluate.exam import Exam
from trimtab.evaluate.predictor import Prompt
from trimtab.evaluate.problems import answer_tokens, problems_of
from trimtab.evaluate.tasks import Task
from trimtab.routing.problems import check_enough
from trimtab.system.caches import cache_entry
from trimtab.system.outputs import publish_text
from trimtab.system.progress import progress
from trimtab.system.terminal import note
from trimtab.text.reasoning import Effort


class ScoredCompletion(BaseModel):
    """One file of the cache."""

    format_version: Literal[1] = 1
    ids: list[int]
    stopped: bool
    confidences: list[Confidence]  # with the end token's


class AnswerOutcome(NamedTuple):
    small_prompt: Prompt
    large_prompt: Prompt
    attempt: Attempt  # the large model is its original, and the small one its candidate
    confidences: list[Confidence]

    @property
    def small_is_right(self) -> bool:
        return bool(self.attempt.is_right)

    @property
    def large_is_right(self) -> bool:
        return bool(self.attempt.was_right)

    def score(self, rule: ConfidenceRule) -> float:
        return rule.score_of(self.confidences, self.attempt.candidate.never_stops)

    def is_sent_on(self, rule: ConfidenceRule) -> bool:
        return self.score(rule) < rule.threshold

    def routed(self, rule: ConfidenceRule) -> Attempt:
        """Return the attempt in which the route is the candidate."""
        if self.is_sent_on(rule):
            return self.attempt._replace(candidate=self.attempt.original, is_right=self.attempt.was_right)
        return self.attempt


class Pair:
    """Puts the same records to both models, each in its own template and tokens. Making one runs neither."""

    def __init__(
        self,
        small: GgufPredictor,
        large: GgufPredictor,
        task: Task,
        records: Sequence[Record],
        max_tokens: int | None,
        effort: Effort | None,
        longest: int | None,
    ) -> None:
        self._small = small
        self._large = large
        self._task = task
        makers = [answering_maker(model, longest, effort=effort) for model in (small, large)]
        # One limit for all, because a rule cannot know how long a new prompt's reference is.
        self.max_tokens = max_tokens or max(answer_tokens(record, maker) for record in records for maker in makers)
        self._small_problems, self._large_problems = (
            {problem.record.key: problem for problem in problems_of(records, maker, task, self.max_tokens)}
            for maker in makers
        )

    def examine_large(self, records: Sequence[Record]) -> Exam:
        fitting = self._small_problems.keys() & self._large_problems.keys()
        problems = [self._large_problems[record.key] for record in records if record.key in fitting]
        check_enough(len(problems), len(problems))
        return Exam(self._task, problems, self._large, "the large model")

    def outcomes(self, exam: Exam) -> list[AnswerOutcome]:
        """Answer an exam's problems with the small model."""
        problems = [self._small_problems[problem.record.key] for problem in exam.problems]
        completions = cached_completions(self._small.generator, [problem.prompt for problem in problems])
        answers = [problem.read(done.ids, done.stopped) for problem, done in zip(problems, completions, strict=True)]
        answered = zip(problems, exam.problems, exam.attempts(answers), completions, strict=True)
        return [
            AnswerOutcome(small.prompt, large.prompt, attempt, done.confidences)
            for small, large, attempt, done in answered
        ]


def cached_completions(generator: EngineGenerator, prompts: Sequence[Prompt]) -> list[ScoredCompletion]:
    """Return each prompt's greedy answer. Each is stored as it finishes, and a damaged one is computed again."""
    folder = cache_entry("confidences", generator.identity)

    def path_of(prompt: Prompt) -> Path:
        return folder / f"{short_hash(repr(tuple(prompt)))}.json"

    known = {}
    for prompt in prompts:
        with suppress(OSError, ValidationError):
            known[prompt] = ScoredCompletion.model_validate_json(path_of(prompt).read_bytes())
    if known:
        note(f"Reusing {len(known):,} cached answers of the small model")
    missing = [prompt for prompt in dict.fromkeys(prompts) if prompt not in known]
    if missing:
        finishing = generator.sequences(missing, keeps_confidences=True)
        for prompt, sequence in progress(finishing, "Answering with the small model", len(missing)):
            ids, stopped = completion_of(sequence)
            known[prompt] = ScoredCompletion(ids=ids, stopped=stopped, confidences=sequence.confidences)
            path_of(prompt).unlink(missing_ok=True)
            publish_text(known[prompt].model_dump_json(), path_of(prompt))
    return [known[prompt] for prompt in prompts]
