"""The gate: scores a candidate, and any rivals, against the original on the same held-out rows and problems."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from trimtab.data.records import Record
from trimtab.data.sample import general_passages
from trimtab.data.splits import heldout_rows
from trimtab.errors import InputError
from trimtab.evaluate import negative_control
from trimtab.evaluate.accuracy import Attempt, TaskResult, drop_limit, score
from trimtab.evaluate.answers import Answer, Answers, Generation, answer, answering_maker
from trimtab.evaluate.cache import cached_predictions
from trimtab.evaluate.compare import compare
from trimtab.evaluate.figures import summarize
from trimtab.evaluate.marking import TASKS, Marker, TaskName
from trimtab.evaluate.predictor import Predictor, Prompt
from trimtab.evaluate.problems import choose_problems, choose_samples
from trimtab.evaluate.report import Evidence, worst_passages
from trimtab.evaluate.trimmed import Trimmed, original_ids
from trimtab.evaluate.verdict import GateResult, as_rival, judge
from trimtab.terminal import note
from trimtab.text.pieces import SPACE
from trimtab.text.reasoning import Effort

GENERAL_TOKENS = 1024
LEAST_SHARED = 0.99  # of the original's tokens. Converters drop those for images, which come last


@dataclass(frozen=True)
class Criteria:
    """What the gate measures, and its limits. The fields are the flags of the same names."""

    tokens: int
    max_kl: float | None = None
    task: TaskName | Marker | None = None
    problems: int | None = None
    max_drop: str | None = None
    generate: int = 0
    max_tokens: int | None = None
    reasoning_effort: Effort | None = None


class Measured(NamedTuple):
    result: GateResult
    evidence: Evidence


class Gate:
    """Making one refuses all that can be refused. Only then does the original answer any prompts that lack answers."""

    def __init__(
        self, original: Predictor, records: Sequence[Record], criteria: Criteria, others: Sequence[Predictor] = ()
    ) -> None:
        """Prepare to measure `others`, or a model yet to be made from the original, on records that none has seen."""
        for other in others:
            comparable(original, other)
        seen = set[str]().union(*(model.seen for model in others or [original]))
        unseen = [record for record in records if not record.is_in(seen)]
        if len(unseen) < len(records):
            note(f"Leaving out {len(records) - len(unseen):,} records that a model was calibrated on.")
        maker = answering_maker(original, criteria.max_tokens, criteria.reasoning_effort)
        maker = replace(maker, context=min(model.context for model in (original, *others)))
        self.original, self.criteria, self.tokenizer = original, criteria, maker.tokenizer
        task, limit = criteria.task, criteria.max_tokens
        generators = [model.generator for model in (original, *others)] if task or criteria.generate else []
        asking = replace(maker, context=min([maker.context, *(generator.context for generator in generators)]))
        self.problems = choose_problems(unseen, asking, task, criteria.problems, limit) if task and unseen else []
        self.samples = choose_samples(unseen, asking, criteria.generate, limit) if criteria.generate else []
        try:
            for generator in generators:
                generator.check()
        except InputError as error:
            if self.problems:
                raise
            note(f"--generate is left out. {error}")
            self.samples = []
        self.rows = heldout_rows(unseen, maker, criteria.tokens)
        general = [Record(text, "general", "the general sample") for text in general_passages()]
        self.general = maker.take(general, GENERAL_TOKENS)

    def measure(self, candidate: Predictor, work: Path, rivals: Sequence[Predictor] = ()) -> Measured:
        """Score each model in turn. `work` is a folder from which a stopped pass over a checkpoint resumes."""
        candidate, *rivals = (comparable(self.original, model) for model in (candidate, *rivals))
        result, evidence = self._score(candidate, "the candidate", work, self.criteria.max_drop)
        if self.samples:
            result.generation = self._generation(candidate)
        for rival in rivals:
            result.rivals.append(as_rival(self._score(rival, rival.name, work, max_drop=None).result))
        if rivals:  # timed back to back, so that a machine whose speed drifts treats all alike
            result.decode_tokens_per_second = candidate.decode_speed()
            for line, rival in zip(result.rivals, rivals, strict=True):
                line.decode_tokens_per_second = rival.decode_speed()
        return Measured(result, evidence)

    def _score(self, model: Predictor, label: str, work: Path, max_drop: str | None) -> Measured:
        rows, changes = self.rows, negative_control.change_words(self.rows, self.tokenizer.decode)
        unchanged = rows + self.general + [change.unchanged for change in changes]
        changed = rows + self.general + [change.changed for change in changes]
        expected = cached_predictions(self.original, unchanged, "the original", work)
        scores = compare(expected, model.predict(changed, label, work), unchanged)
        scored_rows = list(zip(rows, scores, strict=False))
        domains = sorted({row.domain for row in rows})
        result = GateResult(
            **dict(summarize(scored_rows)),
            passed=None,
            max_kl=self.criteria.max_kl,
            failures=[],
            domains={name: summarize([pair for pair in scored_rows if pair[0].domain == name]) for name in domains},
            red_arm=negative_control.judge(changes, scores[-len(changes) :], scores),
            general=summarize(list(zip(self.general, scores[len(rows) :], strict=False))),
            vocabulary=model.trimming(rows, self.general) if isinstance(model, Trimmed) else None,
            name=model.name,
            bytes=model.bytes,
            bytes_original=self.original.bytes,
        )
        lost = list[Attempt]()
        if self.criteria.task and all(one["sound"].all() and one["sound_original"].all() for one in scores):
            result.task, lost = self._accuracy(model, label, self.criteria.task, max_drop)
        judge(result, scores[: len(rows)])
        return Measured(result, Evidence(lost, worst_passages(scored_rows, self.tokenizer.decode)))

    def _accuracy(
        self, model: Predictor, label: str, task: TaskName | Marker, max_drop: str | None
    ) -> tuple[TaskResult, list[Attempt]]:
        pairs = self._answers(model, label, [problem.prompt for problem in self.problems])
        attempts = [
            Attempt(problem.question, before.final if problem.reference is None else problem.reference, before, after)
            for problem, (before, after) in zip(self.problems, pairs, strict=True)
        ]
        is_agreement = self.problems[0].reference is None
        if is_agreement and not callable(task):  # if none can be read, all stay, and the result says how few are right
            readable = [one for one in attempts if TASKS[task].read(one.reference) is not None] or attempts
            if len(readable) < len(attempts):
                note(
                    f"Leaving out {len(attempts) - len(readable)} prompts to which the original gave no {task} answer."
                )
            attempts = readable
        limit = None if max_drop is None else drop_limit(max_drop, len(attempts))
        precisions = self.original.generator.precision, model.generator.precision
        return score(task, attempts, is_agreement, limit, precisions)

    def _generation(self, model: Predictor) -> Generation | None:
        try:
            pairs = self._answers(model, "the candidate", [sample.prompt for sample in self.samples])
        except InputError as error:  # the gate's figures matter more than its samples
            note(f"--generate is left out. {error}")
            return None
        answers = []
        for sample, (before, after) in zip(self.samples, pairs, strict=True):
            if not sample.is_chat:
                before.never_stops = after.never_stops = False
            answers.append(Answers(prompt=self.tokenizer.decode(sample.prompt.ids), original=before, candidate=after))
        return Generation.of(answers, self.samples[0].prompt.max_tokens)

    def _answers(self, model: Predictor, label: str, prompts: Sequence[Prompt]) -> list[tuple[Answer, Answer]]:
        expected = answer(self.original, prompts, self.tokenizer, "the original")
        return list(zip(expected, answer(model, prompts, self.tokenizer, label), strict=True))


def comparable(original: Predictor, other: Predictor) -> Predictor:
    """Return the other model as one with the original's tokens, or refuse it."""
    ours, theirs = ([token.replace(" ", SPACE) for token in model.tokens] for model in (original, other))
    pairs = [pair for pair in zip(ours, theirs, strict=False) if all(pair)]
    if len(pairs) >= LEAST_SHARED * sum(map(bool, ours)) and all(one == two for one, two in pairs):
        return other
    if ids := original_ids(original, other):
        return Trimmed(other, original, ids)
    raise InputError(
        f"{other.name} and {original.name} have different vocabularies, so their predictions cannot be compared; "
        "name a model that was made from the original."
    )
