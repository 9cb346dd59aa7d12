"""`trimtab gate`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from trimtab.commands.gate import GateOptions
from trimtab.commands.measure import measure, streamed
from trimtab.data.files import read_data
from trimtab.data.splits import distinct, heldout_rows, prompt_rows
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.model import Engine, choose_context
from trimtab.engine.predictor import EnginePredictor
from trimtab.engine.tuned import KEY as TUNING
from trimtab.errors import InputError
from trimtab.evaluate.predictor import Generator
from trimtab.evaluate.report import render_report
from trimtab.evaluate.verdict import GateResult
from trimtab.gguf.header import is_gguf, read_gguf
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.loading import OTHER_VOCABULARY, Model, check_vocabulary, open_model
from trimtab.layerwise.workspace import scratch, state_budget
from trimtab.models.provenance import seen_records
from trimtab.outputs import check_free, publish_text
from trimtab.paths import expanded
from trimtab.sae.inputs import open_auditor, selection_of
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
    if left_out := sum(record.is_in(seen) for record in records):
        note(f"Leaving out {left_out:,} records that the candidate was calibrated on.")
    rows = heldout_rows(records, seen, maker, options.tokens or DEFAULT_TOKENS)
    prompts = prompt_rows(records, seen, maker, options.generate)
    if options.sae and not candidate.model:
        raise InputError(
            "--sae reads each layer's states, which a GGUF does not give; name the candidate's checkpoint."
        )
    auditor = (
        open_auditor(selection_of(options), original, candidate.model) if options.sae and candidate.model else None
    )

    with scratch(state_budget(options.state_memory, original.device)) as work:
        result, passages = measure(original, candidate.predictor, rows, prompts, options, work)
        if auditor:
            result.features = auditor.audit(rows, [row.domain for row in rows for flag in row.scored if flag])
    if options.out:
        first = original.checkpoint
        title = f"{candidate.name} against {first.source.public_name}"
        summary = f"The candidate has {candidate.parameters:,} parameters, and the original {first.parameters:,}."
        result.report = str(publish_text(render_report(title, summary, result, passages), options.out))
    return result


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
    plan, rows = GgufModel(file), original.checkpoint.config.vocab_size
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
    context = choose_context(plan.hparams, None)
    return Candidate(
        file.path.name, parameters, context, seen_records(file), None, lambda _: EnginePredictor(Engine(plan), rows)
    )
