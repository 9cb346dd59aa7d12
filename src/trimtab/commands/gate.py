"""`trimtab gate`: measure what a candidate lost, beside its original and any rivals."""

from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from trimtab.commands.gating import TASK_FLAGS, GatingOptions
from trimtab.data.files import Dataset, read_data
from trimtab.data.splits import for_gate
from trimtab.decider.parity import DecisionGateResult
from trimtab.errors import InputError
from trimtab.evaluate.criteria import DEFAULT_TOKENS
from trimtab.evaluate.result import GateResult
from trimtab.models.gguf_source import is_gguf
from trimtab.options import FIELDS, RUNNABLE, ModelOptions
from trimtab.sae.options import SAE, SaeOptions
from trimtab.system.outputs import check_free, publish_text
from trimtab.system.paths import expanded
from trimtab.system.progress import Steps, overall
from trimtab.system.terminal import note
from trimtab.values import Location, Name, Names

if TYPE_CHECKING:
    from trimtab.layerwise.vision.sight import Sight
    from trimtab.sae.audit import Auditor

ON_THE_ENGINE = "GGUFs run on the engine, on the CPU"


class GateOptions(ModelOptions, SaeOptions, GatingOptions):
    sae: Names = Field(default=[], description=f"{SAE} The features that faded are then reported.")
    original: Name = Field(description=f"The model to compare with. {RUNNABLE}")
    candidate: Name = Field(
        description="The model to judge, named like ORIGINAL. For a decider, also a LiteRT bundle or a device's "
        "results."
    )
    against: Names = Field(default=[], description="A rival GGUF, to score on the same sequences and problems.")
    tokens: int | None = Field(
        default=None, ge=1, description="Tokens to score. By default 4096, or for a decider all."
    )
    out: Location | None = Field(default=None, description="The HTML report to write.")

    @model_validator(mode="after")
    def _check_report(self) -> Self:
        if self.examples and not self.out:
            raise InputError("--examples puts quotations into the report; give --out too.")
        return self


def gate(options: GateOptions) -> GateResult | DecisionGateResult:
    """Measure how far the candidate is from the original, on records that it was not calibrated on.

    Deciders are compared by their answers to requests, and give a `DecisionGateResult`.
    """
    from trimtab.decider.gate import applies, gate_decider

    if applies(options.original, options.candidate):
        because = "A decider is judged by fixed limits on its requests"
        options.reject_if_set(
            "max_kl", "generate", "sae", "against", "examples", "sequence_length", *FIELDS, *TASK_FLAGS, because=because
        )
        return gate_decider(
            options.original,
            options.candidate,
            options.data,
            options.tokens,
            options.device,
            options.out,
            options.encoding,
        )

    with overall("prepare", "measure") as steps:
        return _gate_language_models(options, steps)


def _gate_language_models(options: GateOptions, steps: Steps) -> GateResult:
    from trimtab.evaluate.gate import Gate
    from trimtab.evaluate.report import render_report
    from trimtab.pipeline.predictors import open_predictors

    names = [options.original, options.candidate, *options.against]
    other = next((name for name in options.against if not is_gguf(name)), None)
    if other:
        raise InputError(f"--against {other} is not a GGUF; export it first, or gate it as the candidate.")
    if options.out:
        check_free(options.out, *filter(Path.is_dir, map(expanded, names)))
    device = _device(options, names)
    datasets, sight = _read_data(options, device)
    records = for_gate(datasets)
    original, candidate, *rivals = open_predictors(names, device, sight)
    auditor = _open_auditor(options, device) if options.sae else None
    scratch = _scratch(options, names, device)
    criteria = options.criteria(default_limits=False)
    task = criteria.open_task(records)
    gating = Gate(original, records, criteria, task, options.tokens or DEFAULT_TOKENS, [candidate, *rivals])
    for doubt in gating.examine_original():
        note(f"This cannot pass: {doubt}.")

    steps.begin("measure")
    with scratch as work:
        measured = gating.measure(candidate, Path(work), rivals, timed=bool(options.out or rivals))
        result = measured.result
        if auditor:
            domains = [row.domain for row in gating.rows for flag in row.scored if flag]
            result.features = auditor.audit(gating.rows, domains)
    if options.out:
        title = f"{candidate.name} against {original.name}"
        summary = f"The candidate has {candidate.parameters:,} parameters, and the original {original.parameters:,}."
        report = render_report(result, measured.examples if options.examples else None, title, summary)
        result.report = str(publish_text(report, options.out, private=options.examples))
    return result


def _read_data(options: GateOptions, device: str) -> tuple[list[Dataset], "Sight | None"]:
    """Images are read if the original is a checkpoint that sees."""
    if is_gguf(options.original) or options.sae:
        return read_data(options.data, options.columns), None
    from trimtab.layerwise.loading import open_model

    model = open_model(options.original, device)
    datasets = read_data(options.data, options.columns._replace(reads_images=model.sees))
    return datasets, model.for_images_in(datasets).sight


def _device(options: GateOptions, names: list[str]) -> str:
    """Return the one device of all the models, which the first checkpoint decides."""
    checkpoints = [name for name in names if not is_gguf(name)]
    if not checkpoints:
        if options.device != "cpu":
            options.reject_if_set("device", because=ON_THE_ENGINE)
        return "cpu"
    from trimtab.layerwise.loading import open_model

    return str(open_model(checkpoints[0], options.device).device)


def _open_auditor(options: GateOptions, device: str) -> "Auditor":
    if is_gguf(options.original) or is_gguf(options.candidate):
        raise InputError("--sae reads each layer's states, which a GGUF does not give; name both checkpoints.")
    from trimtab.layerwise.loading import check_vocabulary, open_model
    from trimtab.sae.inputs import open_auditor, selection_of

    models = [open_model(name, device) for name in (options.original, options.candidate)]
    check_vocabulary(*models)
    return open_auditor(selection_of(options), *models)


def _scratch(options: GateOptions, names: list[str], device: str) -> AbstractContextManager[str | Path]:
    """Return a folder to work in, into which checkpoints' states spill."""
    if all(map(is_gguf, names)):
        options.reject_if_set("state_memory", because=ON_THE_ENGINE)
        return TemporaryDirectory(prefix="trimtab-")
    from trimtab.layerwise.devices import find_device
    from trimtab.layerwise.workspace import scratch, state_budget

    return scratch(state_budget(options.state_memory, find_device(device)))
