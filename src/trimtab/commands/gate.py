"""`trimtab gate`."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from trimtab.commands.features.audit import open_auditor
from trimtab.commands.inputs import OTHER_VOCABULARY, Model, check_vocabulary, open_model
from trimtab.commands.options import GateOptions, GatingOptions
from trimtab.commands.record import seen_records
from trimtab.commands.workspace import scratch, state_budget
from trimtab.corpus.files import read_data
from trimtab.corpus.rows import Row
from trimtab.corpus.splits import distinct, gate_rows, prompt_rows
from trimtab.engine.blueprint import Blueprint
from trimtab.engine.model import Engine, choose_context
from trimtab.engine.predictor import EnginePredictor
from trimtab.engine.tuned import KEY as TUNING
from trimtab.errors import InputError
from trimtab.hub.gguf_file import is_gguf, read_gguf
from trimtab.outputs import check_free, publish_text
from trimtab.parity.answers import ANSWER_TOKENS, Generation, pair_answers, prompt_of
from trimtab.parity.predictor import Generator
from trimtab.parity.report import Passage, render_report, worst_passages
from trimtab.parity.verdict import GateResult, run_gate
from trimtab.paths import expanded
from trimtab.stream.journal import Journal
from trimtab.stream.predictor import StreamPredictor
from trimtab.terminal import note
from trimtab.text.pieces import SPACE

DEFAULT_TOKENS = 4096
LEAST_SHARED = 0.99  # of the original's tokens


class Candidate(NamedTuple):
    name: str
    parameters: int
    context: int
    seen: set[str]
    model: Model | None  # a GGUF has none
    predictor: Callable[[Journal], Generator]  # it loads the weights, so it is called after all that can be refused


def run(options: GateOptions) -> GateResult:
    if options.out:
        check_free(options.out)
    records = distinct(read_data(options.data, options.field))
    original = open_model(options.original, options.device)
    candidate = (_open_gguf if is_gguf(options.candidate) else _open_checkpoint)(options, original)
    if options.out:
        check_free(options.out, original.checkpoint.source.folder)
    maker, seen = original.row_maker, candidate.seen
    maker = replace(maker, context=min(maker.context, candidate.context))
    if left_out := sum(record.key in seen for record in records):
        note(f"Leaving out {left_out:,} records that the candidate was calibrated on.")
    rows = gate_rows(records, seen, maker, options.tokens or DEFAULT_TOKENS)
    prompts = prompt_rows(records, seen, maker, options.generate)
    if options.sae and not candidate.model:
        raise InputError(
            "--sae reads each layer's states, which a GGUF does not give; name the candidate's checkpoint."
        )
    auditor = open_auditor(options, original, candidate.model) if options.sae and candidate.model else None

    with scratch(state_budget(options, original.device)) as work:
        result, passages = measure(original, candidate.predictor, rows, prompts, options, work)
        if auditor:
            result.features = auditor.audit(rows, [row.domain for row in rows for flag in row.scored if flag])
    if options.out:
        first = original.checkpoint
        title = f"{candidate.name} against {first.source.public_name}"
        summary = f"The candidate has {candidate.parameters:,} parameters, and the original {first.parameters:,}."
        result.report = str(publish_text(render_report(title, summary, result, passages), options.out))
    return result


def streamed(model: Model) -> Callable[[Journal], Generator]:
    return lambda journal: StreamPredictor(model.stream, "candidate", journal)


def measure(
    original: Model,
    candidate: Callable[[Journal], Generator],
    rows: list[Row],
    prompts: list[Row],
    options: GatingOptions,
    work: Path,
) -> tuple[GateResult, list[Passage]]:
    journal = Journal(work, together=False)
    predictors = StreamPredictor(original.stream, "original", journal), candidate(journal)
    result, scored_rows = run_gate(*predictors, rows, original.tokenizer.decode, options.max_kl)
    if prompts:
        result.generation = _generate(predictors, prompts, original)
    return result, worst_passages(scored_rows, original.tokenizer.decode)


def _open_checkpoint(options: GateOptions, original: Model) -> Candidate:
    model = open_model(options.candidate, options.device)
    checkpoint, source = model.checkpoint, model.checkpoint.source
    if options.out:
        check_free(options.out, source.folder)
    check_vocabulary(original, model)
    return Candidate(
        source.public_name, checkpoint.parameters, model.row_maker.context, seen_records(source), model, streamed(model)
    )


def _open_gguf(options: GateOptions, original: Model) -> Candidate:
    file = read_gguf(expanded(options.candidate))
    plan, rows = Blueprint(file), original.checkpoint.config.vocab_size
    tokens = [token.replace(" ", SPACE) for token in file.array("tokenizer.ggml.tokens", str)]
    # Converters drop the tokens for images, which come last.
    ours = {number: text.replace(" ", SPACE) for text, number in original.tokenizer.vocabulary.items()}
    if len(tokens) < LEAST_SHARED * len(ours) or any(
        ours.get(number, text) != text for number, text in enumerate(tokens)
    ):
        raise InputError(OTHER_VOCABULARY)
    if TUNING in file.metadata:
        note("The gate runs the candidate exactly; what its tuning loses besides is in the report of `trimtab tune`.")
    parameters = sum(math.prod(tensor.shape) for tensor in file.tensors.values())
    context = choose_context(plan.settings, None)
    return Candidate(
        file.path.name, parameters, context, seen_records(file), None, lambda _: EnginePredictor(Engine(plan), rows)
    )


def _generate(predictors: tuple[Generator, Generator], rows: list[Row], model: Model) -> Generation | None:
    if why := predictors[0].why_not_generate() or predictors[1].why_not_generate():
        note(f"--generate is left out: it loads each model whole, and {why}.")
        return None
    prompts = [prompt_of(row) for row in rows]
    limit = min(ANSWER_TOKENS, model.row_maker.context - max(map(len, prompts)))
    expected, actual = (predictor.generate(prompts, limit, model.tokenizer.stop_ids) for predictor in predictors)
    return pair_answers(rows, expected, actual, limit, model.tokenizer)
