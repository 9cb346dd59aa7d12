"""`trimtab gate`."""

from pathlib import Path

from trimtab.commands.inputs import Model, open_model
from trimtab.commands.options import GateOptions, GatingOptions
from trimtab.commands.record import seen_records
from trimtab.commands.workspace import scratch, state_budget
from trimtab.corpus.files import read_data
from trimtab.corpus.rows import Row
from trimtab.corpus.splits import distinct, gate_rows, prompt_rows
from trimtab.errors import InputError
from trimtab.outputs import check_free, publish_text
from trimtab.parity.answers import ANSWER_TOKENS, Generation, pair_answers, prompt_of
from trimtab.parity.report import Passage, render_report, worst_passages
from trimtab.parity.verdict import GateResult, run_gate
from trimtab.stream.journal import Journal
from trimtab.stream.predictor import StreamPredictor
from trimtab.terminal import note


def run(options: GateOptions) -> GateResult:
    if options.out:
        check_free(options.out)
    records = distinct(read_data(options.data, options.field))
    original, candidate = open_model(options.original, options.device), open_model(options.candidate, options.device)
    first, second = original.checkpoint, candidate.checkpoint
    if options.out:
        check_free(options.out, first.source.folder, second.source.folder)
    if (
        original.tokenizer.vocabulary != candidate.tokenizer.vocabulary
        or first.config.vocab_size != second.config.vocab_size
    ):
        raise InputError(
            "The two models have different vocabularies; name a candidate that was made from the original."
        )
    maker = min(original.row_maker, candidate.row_maker, key=lambda maker: maker.context)
    seen = seen_records(second.source)
    if left_out := sum(record.key in seen for record in records):
        note(f"Leaving out {left_out:,} records that the candidate was calibrated on.")
    rows = gate_rows(records, seen, maker, options.tokens)
    prompts = prompt_rows(records, seen, maker, options.generate)

    with scratch(state_budget(options, original.device)) as work:
        result, passages = measure(original, candidate, rows, prompts, options, work)
    if options.out:
        title = f"{second.source.public_name} against {first.source.public_name}"
        summary = f"The candidate has {second.parameters:,} parameters, and the original {first.parameters:,}."
        result.report = str(publish_text(render_report(title, summary, result, passages), options.out))
    return result


def measure(
    original: Model, candidate: Model, rows: list[Row], prompts: list[Row], options: GatingOptions, work: Path
) -> tuple[GateResult, list[Passage]]:
    journal = Journal(work, together=False)
    predictors = (
        StreamPredictor(original.stream, "original", journal),
        StreamPredictor(candidate.stream, "candidate", journal),
    )
    result, scored_rows = run_gate(*predictors, rows, original.tokenizer.decode, options.max_kl)
    if prompts:
        result.generation = _generate(predictors, prompts, original)
    return result, worst_passages(scored_rows, original.tokenizer.decode)


def _generate(predictors: tuple[StreamPredictor, StreamPredictor], rows: list[Row], model: Model) -> Generation | None:
    if why := predictors[0].why_not_generate() or predictors[1].why_not_generate():
        note(f"--generate is left out: it loads each model whole, and {why}.")
        return None
    prompts = [prompt_of(row) for row in rows]
    limit = min(ANSWER_TOKENS, model.row_maker.context - max(map(len, prompts)))
    expected, actual = (predictor.generate(prompts, limit, model.tokenizer.stop_ids) for predictor in predictors)
    return pair_answers(rows, expected, actual, limit, model.tokenizer)
