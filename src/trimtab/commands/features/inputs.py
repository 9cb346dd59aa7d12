"""Opens the examples and SAEs that a command was given, or that a cache or probe names."""

from functools import partial

from trimtab.commands.features.options import MovedOptions, TaggedOptions
from trimtab.commands.inputs import Model, open_model
from trimtab.commands.options import SaeOptions
from trimtab.corpus.examples import Examples, survey
from trimtab.corpus.files import each_record
from trimtab.errors import InputError
from trimtab.features.caching import Encoder
from trimtab.features.finding import find_saes
from trimtab.features.manifest import Choice, Origin
from trimtab.paths import expanded, file_sha256


def open_examples(options: TaggedOptions, model: Model, seed: int = 0) -> Examples:
    records = partial(each_record, options.data, options.field)
    return survey(records, model.tokenizer, model.row_maker, options.topics, seed)


def choice_of(options: SaeOptions) -> Choice:
    return Choice(sae=list(map(_absolute, options.sae)), layers=options.layers, width=options.width, l0=options.l0)


def origin_of(encoder: Encoder, choice: Choice) -> Origin:
    source = encoder.stream.checkpoint.source
    return Origin(
        model=_absolute(source.name),
        revision=source.revision,
        fingerprint=source.fingerprint,
        choice=choice.model_copy(update={"layers": [file.layout.site.layer for file in encoder.saes]}),
        sae_sha256=[file_sha256(file.path) for file in encoder.saes],
        top_k=encoder.top_k,
    )


def reopen(origin: Origin, options: MovedOptions) -> tuple[Model, Encoder, Origin]:
    """The same model and SAEs, wherever they are now."""
    choice = origin.choice.model_copy(update={"sae": list(map(_absolute, options.sae)) or origin.choice.sae})
    try:
        model = open_model(options.model or origin.model, options.device)
        encoder = Encoder(model.stream, find_saes(choice, model.checkpoint), origin.top_k)
    except InputError as error:
        raise InputError(f"{error} If the model or the SAEs have moved, give --model or --sae.") from None
    now = origin_of(encoder, choice)
    if now.fingerprint != origin.fingerprint:
        raise InputError(f"{now.model} is not the model that made these features; name that one with --model.")
    if now.sae_sha256 != origin.sae_sha256:
        raise InputError(f"{', '.join(choice.sae)} are not the SAEs that made these features; name those with --sae.")
    return model, encoder, now


def _absolute(name: str) -> str:
    return str(path.absolute()) if (path := expanded(name)).exists() else name
