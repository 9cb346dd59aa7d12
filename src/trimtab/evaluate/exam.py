"""Puts a task's problems to the original, and then marks other models' answers beside its own."""

from collections.abc import Sequence

from trimtab.evaluate.accuracy import Attempt
from trimtab.evaluate.answers import Answer
from trimtab.evaluate.cache import cached_answers
from trimtab.evaluate.predictor import Predictor
from trimtab.evaluate.problems import Problem
from trimtab.evaluate.tasks import Submission, Task, last_question
from trimtab.evaluate.verdict import Evidence
from trimtab.system.terminal import note


def answer_problems(model: Predictor, problems: Sequence[Problem], label: str) -> list[Answer]:
    completions = cached_answers(model.generator, [problem.prompt for problem in problems], label)
    return [problem.read(done.ids, done.stopped) for problem, done in zip(problems, completions, strict=True)]


class Exam:
    def __init__(self, task: Task, problems: Sequence[Problem], original: Predictor, label: str) -> None:
        """Answer with the original, and mark it. Where the records have no answers, its own become the references."""
        self.task = task
        self.is_agreement = problems[0].reference is None and not task.judge
        answered = list(zip(problems, answer_problems(original, problems, label), strict=True))
        if self.is_agreement:
            answered = [(problem._replace(reference=answer.final), answer) for problem, answer in answered]
            readable = [(problem, answer) for problem, answer in answered if task.can_mark(answer.final)]
            if 0 < len(readable) < len(answered):  # if none can be read, the result says how few are right
                note(
                    f"Leaving out {len(answered) - len(readable)} prompts to which {label} gave no {task.name} answer."
                )
                answered = readable
        self.problems = [problem for problem, _ in answered]
        self._answers = [answer for _, answer in answered]
        self._marks = self._mark(self._answers)

    @property
    def solved(self) -> int:
        return self._marks.count(True)

    @property
    def evidence(self) -> Evidence:
        pairs = zip(self.problems, self._marks, strict=True)
        calling = [mark for problem, mark in pairs if self.task.should_call(problem.reference)]
        marks = calling or self._marks
        return Evidence(marks.count(True), len(marks), marks.count(None), is_of_calls=bool(calling))

    def attempts(self, answers: Sequence[Answer]) -> list[Attempt]:
        """Mark another model's answers to `problems`."""
        marked = zip(self.problems, self._answers, answers, self._marks, self._mark(answers), strict=True)
        return [
            Attempt(last_question(problem.record), problem.reference or "", original, candidate, was_right, is_right)
            for problem, original, candidate, was_right, is_right in marked
        ]

    def _mark(self, answers: Sequence[Answer]) -> list[bool | None]:
        pairs = zip(self.problems, answers, strict=True)
        submissions = [Submission(problem.record, answer.final, problem.reference) for problem, answer in pairs]
        return self.task.marks(submissions)
