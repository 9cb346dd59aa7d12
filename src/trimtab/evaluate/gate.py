"""The gate: scores a candidate, and any rivals, against the original on the same held-out rows and problems."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from trimtab.data.heldout_rows import heldout_rows
from trimtab.data.records import Record
from trimtab.data.rows import RowMaker, digest
from trimtab.data.sample import general_passages
from trimtab.data.splits import without_seen
from trimtab.errors import InputError
from trimtab.evaluate import negative_control
from trimtab.evaluate.accuracy import score
from trimtab.evaluate.answers import Answers, Generation, answer, answering_maker
from trimtab.evaluate.cache import cached_predictions
from trimtab.evaluate.compare import Scores, compare
from trimtab.evaluate.criteria import Criteria
from trimtab.evaluate.exam import Exam, answer_problems
from trimtab.evaluate.examples import Examples, worst_passages
from trimtab.evaluate.figures import summarize
from trimtab.evaluate.predictor import Predictor
from trimtab.evaluate.problems import Problem, Sample, choose_records, choose_samples, problems_of
from trimtab.evaluate.result import GateResult, as_rival
from trimtab.evaluate.summary import UNKNOWN_CALIBRATION
from trimtab.evaluate.tasks import Task
from trimtab.evaluate.trimmed import Trimmed, comparable
from trimtab.evaluate.verdict import Finding, judge_kl, judge_task, kl_doubt, task_doubt
from trimtab.system.private import SeenRecords
from trimtab.system.terminal import note

GENERAL_TOKENS = 1024


class Measured(BaseModel):
    result: GateResult
    examples: Examples
    faults: list[str]  # that fail a model whatever the limits


class Gate:
    def __init__(
        self,
        original: Predictor,
        records: Sequence[Record],
        criteria: Criteria,
        task: Task | None,
        tokens: int,
        others: Sequence[Predictor] = (),
    ) -> None:
        """Prepare to measure `others`, or a model yet to be made from the original, on records that none has seen.

        About `tokens` are scored. The inputs are validated before any generation, and then the original answers any
        prompts that lack answers.
        """
        for other in others:
            comparable(original, other)
        self.original = original
        self.criteria = criteria
        self.task = task
        seen = SeenRecords(key for model in others or [original] for key in model.seen)
        self._knows_calibration = not seen.has_unreadable
        if seen.has_unreadable:
            note(f"{UNKNOWN_CALIBRATION} Set TRIMTAB_SECRET to a copy of that secret, or give only fresh records.")
        unseen = without_seen(records, seen)
        if len(unseen) < len(records):
            note(
                f"Leaving out {len(records) - len(unseen):,} records that a model was calibrated on, or on their like."
            )

        models = [original, *others]
        longest = min(criteria.sequence_length or original.context, *(model.context for model in models))
        maker = answering_maker(original, longest, criteria.max_tokens, criteria.reasoning_effort)
        self.tokenizer = maker.tokenizer
        self.problems = self._choose_problems(unseen, maker, models)
        self.samples = self._choose_samples(unseen, maker, models)
        self.rows = heldout_rows(unseen, maker, tokens)
        general = [Record(text, "general", "the general sample") for text in general_passages()]
        self.general = maker.take(general, GENERAL_TOKENS)
        self._exam: Exam | None = None

    def _choose_problems(self, records: Sequence[Record], maker: RowMaker, models: list[Predictor]) -> list[Problem]:
        task = self.task
        if not (task and records):
            return []
        try:
            chosen = choose_records(records, task, self.criteria.problems)
            return problems_of(chosen, _generating(maker, models), task, self.criteria.max_tokens)
        except InputError as error:
            if not task.is_chosen or self.criteria.limits.max_drop:
                raise
            note(f"No answers are marked after all. {error}")
            return []

    def _choose_samples(self, records: Sequence[Record], maker: RowMaker, models: list[Predictor]) -> list[Sample]:
        if not self.criteria.generate:
            return []
        try:
            return choose_samples(records, _generating(maker, models), self.criteria.generate, self.criteria.max_tokens)
        except InputError as error:
            note(f"--generate is left out. {error}")
            return []

    def examine_original(self) -> list[str]:
        """Let the original answer the problems. Return why no candidate could pass, if none could."""
        limits = self.criteria.limits
        task = self.task
        doubts = [kl_doubt(limits, len({row.group for row in self.rows}))]
        if task and self.problems:
            exam = self._exam or Exam(task, self.problems, self.original, "the original")
            self._exam = exam
            if not exam.is_agreement:
                note(f"The original gets {exam.solved:,} of {len(exam.problems):,} problems right.")
            if limits.max_drop or not task.is_chosen:
                doubts.append(task_doubt(limits, exam.evidence))
        return [doubt for doubt in doubts if doubt]

    def measure(
        self, candidate: Predictor, work: Path, rivals: Sequence[Predictor] = (), *, timed: bool = True
    ) -> Measured:
        """Score each model in turn, and judge the candidate. A stopped pass over a checkpoint resumes from `work`."""
        if self.problems and not self._exam:
            self.examine_original()
        candidate = comparable(self.original, candidate)
        rivals = [comparable(self.original, rival) for rival in rivals]
        measured = self._score(candidate, "the candidate", work)
        result = measured.result
        if self.samples:
            result.generation = self._generation(candidate)
        for rival in rivals:
            result.rivals.append(as_rival(self._score(rival, rival.name, work).result))
        if timed and not measured.faults:
            self._time(result, candidate, rivals)
        self._judge(measured)
        return measured

    def measure_staged(self, candidate: Predictor, staged: Path, *, timed: bool = True) -> Measured:
        """Measure a model in a work folder, and keep the figures there, so that other limits are judged at once."""
        task = self.task
        if task and task.function:  # which may have changed
            return self.measure(candidate, staged.parent, timed=timed)
        asked = [(problem.prompt, problem.reference) for problem in self.problems]
        marker = task and (task.name, task.is_chosen, task.judge and task.judge.identity)
        inputs = repr((staged.name, candidate.name, digest(self.rows), asked, marker, self.samples, timed))
        path = staged.with_name(f"gate-{hashlib.sha256(inputs.encode()).hexdigest()[:12]}.json")
        with suppress(OSError, ValidationError):
            measured = Measured.model_validate_json(path.read_bytes())
            self._judge(measured)
            return measured
        measured = self.measure(candidate, staged.parent, timed=timed)
        if not (measured.result.task and measured.result.task.unmarked):  # the judge may do better when asked again
            path.write_text(measured.model_dump_json(), encoding="utf-8")
        return measured

    def _judge(self, measured: Measured) -> None:
        result = measured.result
        limits = self.criteria.limits
        result.max_kl = limits.max_kl
        findings = [Finding("failed", fault) for fault in measured.faults]
        findings += judge_kl(limits, result.kl, result.groups)
        if result.task:
            result.task.set_limit(limits.drop_share(result.task.problems))
            findings += judge_task(limits, result.task)
        result.decide(findings)

    def _score(self, model: Predictor, label: str, work: Path) -> Measured:
        rows = self.rows
        changes = negative_control.change_words(rows, self.tokenizer.decode)
        unchanged = rows + self.general + [change.unchanged for change in changes]
        changed = rows + self.general + [change.changed for change in changes]
        expected = cached_predictions(self.original, unchanged, "the original", work)
        scores = compare(expected, model.predict(changed, label, work), unchanged)
        scored_rows = list(zip(rows, scores, strict=False))
        domains = sorted({row.domain for row in rows})
        result = GateResult(
            **dict(summarize(scored_rows)),
            max_kl=None,
            domains={name: summarize([pair for pair in scored_rows if pair[0].domain == name]) for name in domains},
            red_arm=negative_control.judge(changes, scores[-len(changes) :], scores),
            general=summarize(list(zip(self.general, scores[len(rows) :], strict=False))),
            vocabulary=model.trimming(rows, self.general) if isinstance(model, Trimmed) else None,
            name=model.name,
            bytes=model.bytes,
            bytes_original=self.original.bytes,
            knows_calibration=self._knows_calibration,
        )
        examples = Examples(passages=worst_passages(scored_rows, self.tokenizer.decode))
        faults = _unsound_states(scores)
        if self._exam and not faults:
            attempts = self._exam.attempts(answer_problems(model, self._exam.problems, label))
            precisions = self.original.generator.precision, model.generator.precision
            result.task = score(self._exam.task, attempts, self._exam.is_agreement, precisions)
            examples.lost = [attempt for attempt in attempts if attempt.is_lost]
        if not faults and not result.red_arm.caught:
            faults.append("the negative control was missed, so the comparison does not see the text")
        return Measured(result=result, examples=examples, faults=faults)

    def _time(self, result: GateResult, candidate: Predictor, rivals: Sequence[Predictor]) -> None:
        """Time the models back to back, so that a machine whose speed drifts treats all alike."""
        result.decode_tokens_per_second_original = _decode_speed(self.original)
        result.decode_tokens_per_second = _decode_speed(candidate)
        for line, rival in zip(result.rivals, rivals, strict=True):
            line.decode_tokens_per_second = _decode_speed(rival)
        if result.decode_tokens_per_second:
            result.timed_as = self.original.generator.precision, candidate.generator.precision

    def _generation(self, model: Predictor) -> Generation | None:
        prompts = [sample.prompt for sample in self.samples]
        try:
            originals = answer(self.original, prompts, self.tokenizer, "the original")
            candidates = answer(model, prompts, self.tokenizer, "the candidate")
        except InputError as error:  # the gate's figures matter more than its samples
            note(f"--generate is left out. {error}")
            return None
        answers = []
        for sample, before, after in zip(self.samples, originals, candidates, strict=True):
            if not sample.is_chat:
                before.never_stops = False
                after.never_stops = False
            answers.append(Answers(prompt=self.tokenizer.decode(sample.prompt.ids), original=before, candidate=after))
        return Generation.of(answers, self.samples[0].prompt.max_tokens)


def _generating(maker: RowMaker, models: Sequence[Predictor]) -> RowMaker:
    """Return the maker of prompts that all the models can answer. Raise if one of them cannot answer at all."""
    for model in models:
        model.generator.check()
    return replace(maker, context=min(maker.context, *(model.generator.context for model in models)))


def _unsound_states(scores: Sequence[Scores]) -> list[str]:
    tokens = np.concatenate(scores)
    return [
        f"the {model} gave non-finite or all-zero states on {(~sound).sum()} tokens"
        for model, sound in (("original", tokens["sound_original"]), ("candidate", tokens["sound"]))
        if not sound.all()
    ]


def _decode_speed(model: Predictor) -> float | None:
    try:
        return model.generator.decode_speed()
    except InputError as error:
        note(f"{model.name} is not timed. {error}")
        return None
