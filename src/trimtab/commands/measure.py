"""Compares a candidate with its original on held-out rows, for `trimtab gate` and `trimtab shrink`."""

from collections.abc import Callable
from pathlib import Path

from trimtab.commands.gate import GatingOptions
from trimtab.data.rows import Row
from trimtab.evaluate.answers import ANSWER_TOKENS, Generation, pair_answers, prompt_of
from trimtab.evaluate.predictor import Generator
from trimtab.evaluate.report import Passage, worst_passages
from trimtab.evaluate.verdict import GateResult, run_gate
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.loading import Model
from trimtab.layerwise.predictor import LayerwisePredictor
from trimtab.terminal import note


def streamed(model: Model) -> Callable[[Journal], Generator]:
    return lambda journal: LayerwisePredictor(model.layerwise, "candidate", journal)


def measure(
    original: Model,
    candidate: Callable[[Journal], Generator],
    rows: list[Row],
    prompts: list[Row],
    options: GatingOptions,
    work: Path,
) -> tuple[GateResult, list[Passage]]:
    journal = Journal(work, together=False)
    predictors = LayerwisePredictor(original.layerwise, "original", journal), candidate(journal)
    result, scored_rows = run_gate(*predictors, rows, original.tokenizer.decode, options.max_kl)
    if prompts:
        result.generation = _generate(predictors, prompts, original)
    return result, worst_passages(scored_rows, original.tokenizer.decode)


def _generate(predictors: tuple[Generator, Generator], rows: list[Row], model: Model) -> Generation | None:
    if why := predictors[0].why_not_generate() or predictors[1].why_not_generate():
        note(f"--generate is left out: it loads each model whole, and {why}.")
        return None
    prompts = [prompt_of(row) for row in rows]
    limit = min(ANSWER_TOKENS, model.row_maker.context - max(map(len, prompts)))
    expected, actual = (predictor.generate(prompts, limit, model.tokenizer.stop_ids) for predictor in predictors)
    return pair_answers(rows, expected, actual, limit, model.tokenizer)
