"""Opens the examples and SAEs that a command was given, or that a cache or probe names."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from trimtab.data.files import each_record
from trimtab.errors import InputError
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.layerwise.loading import Model, open_model
from trimtab.models.provenance import RECORD, seen_records
from trimtab.options import TextOptions
from trimtab.sae.audit import Auditor, matching_site
from trimtab.sae.caching import Encoder
from trimtab.sae.examples import LabelledTexts, survey
from trimtab.sae.finding import find_saes
from trimtab.sae.manifest import FeatureOrigin, SaeSelection
from trimtab.sae.options import SaeOptions
from trimtab.sae.sites import width_at
from trimtab.system.outputs import check_free
from trimtab.system.paths import expanded, file_sha256
from trimtab.system.progress import counted


def open_model_for(out: Path, name: str, device: str) -> Model:
    """Open a model, and refuse an output that is taken or lies inside it."""
    check_free(out)
    model = open_model(name, device)
    check_free(out, model.checkpoint.source.folder)
    return model


def open_examples(model: Model, options: TextOptions, topics: list[str], seed: int = 0) -> LabelledTexts:
    records = partial(each_record, options.data, options.columns)
    return survey(records, model.tokenizer, model.row_maker.within(options.sequence_length), topics, seed)


def check_tokenizable(examples: LabelledTexts) -> None:
    """Tokenize every record once, so that one which the chat template refuses does not end a long run."""
    for _ in counted(examples, "Tokenizing the records"):
        pass


def selection_of(options: SaeOptions) -> SaeSelection:
    names = list(map(_absolute, options.sae))
    return SaeSelection(sae=names, layers=options.layers, width=options.width, l0=options.l0)


def origin_of(encoder: Encoder, selection: SaeSelection) -> FeatureOrigin:
    source = encoder.layerwise.checkpoint.source
    return FeatureOrigin(
        model=_absolute(source.name),
        revision=source.revision,
        fingerprint=source.fingerprint,
        choice=selection.model_copy(update={"layers": [file.spec.site.layer for file in encoder.saes]}),
        sae_sha256=[file_sha256(file.path) for file in encoder.saes],
        top_k=encoder.top_k,
    )


def reopen(
    origin: FeatureOrigin, model_name: str | None, saes: list[str], device: str
) -> tuple[Model, Encoder, FeatureOrigin]:
    """Open the model and SAEs that `origin` names, or the same ones where they have moved to."""
    selection = origin.choice.model_copy(update={"sae": list(map(_absolute, saes)) or origin.choice.sae})
    try:
        model = open_model(model_name or origin.model + (f"@{origin.revision}" if origin.revision else ""), device)
        encoder = Encoder(model.layerwise, find_saes(selection, model.checkpoint), origin.top_k)
    except InputError as error:
        raise InputError(f"{error} If the model or the SAEs have moved, give --model or --sae.") from None
    now = origin_of(encoder, selection)
    if now.fingerprint != origin.fingerprint:
        raise InputError(f"{now.model} is not the model that made these features; name that one with --model.")
    if now.sae_sha256 != origin.sae_sha256:
        names = ", ".join(selection.sae)
        raise InputError(f"{names} are not the SAEs that made these features; name those with --sae.")
    return model, encoder, now


def _absolute(name: str) -> str:
    path = expanded(name)
    return str(path.absolute()) if path.exists() else name


def original_layers(original: Checkpoint, candidate: Checkpoint) -> list[int]:
    """Return, for each of the candidate's layers, the original's in whose place it stands."""
    count = len(candidate.layers)
    record = candidate.source.read_json(RECORD)
    if count == len(original.layers):
        return list(range(count))
    seen_records(candidate.source)  # this checks the version
    with suppress(KeyError, TypeError, ValueError):
        layers = [int(layer["layer"]) for layer in record["kept"]]
        if record["source"]["fingerprint"] == original.source.fingerprint and len(layers) == count:
            return layers
    raise InputError(
        f"The two models differ in depth, and no {RECORD} says that the candidate was shrunk from this original; "
        "name the model that it was made from."
    )


def open_auditor(selection: SaeSelection, original: Model, candidate: Model) -> Auditor:
    kept = original_layers(original.checkpoint, candidate.checkpoint)
    saes = find_saes(selection, original.checkpoint)
    matches = [matching_site(file.spec.site, kept) for file in saes]
    for file, match in zip(saes, matches, strict=True):
        if match and width_at(candidate.checkpoint, match) != width_at(original.checkpoint, file.spec.site):
            raise InputError("The two models differ in width; name a candidate that was made from the original.")
    return Auditor(original.layerwise, candidate.layerwise, saes, matches, original.tokenizer.decode)
