"""The options that the commands which run a model share."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from trimtab.engine.lossy_config import KVType, Strategy
from trimtab.errors import InputError
from trimtab.formats.gguf.types import Quant
from trimtab.options import MOST_THREADS, RUNNABLE, THREADS, ModelOptions
from trimtab.system.paths import expanded
from trimtab.system.terminal import note
from trimtab.values import Amount, Name, Share, share_of

if TYPE_CHECKING:
    from trimtab.engine.decoding import Decoder
    from trimtab.engine.gguf_model import GgufModel
    from trimtab.engine.lossy import LossyFlags
    from trimtab.routing.file import Stage
    from trimtab.text.gguf_tokenizer import GgufTokenizer

KV_CACHE = "The type of the KV cache. int8 takes about half the memory, and loses a little."
ROUTABLE = f"{RUNNABLE} Or a route file."
INLINE_REASONING = "Leave the reasoning in the answer's text, with its tags."


class EngineOptions(ModelOptions):
    model: Name = Field(description=RUNNABLE)
    quant: Quant | None = Field(
        default=None, description="The type that a checkpoint is exported in to run. By default q8_0."
    )
    context: int | None = Field(
        default=None, ge=1, description="Context length in tokens. By default the model's own, up to 8192."
    )
    threads: int | None = Field(default=None, ge=1, le=MOST_THREADS, description=THREADS)


class LossyOptions(EngineOptions):
    sparsity: Share | None = Field(
        default=None, description="Activation sparsity: skip this percentage of each projection's inputs, like 40%."
    )
    skip_layers: Literal[Strategy, "off"] | None = Field(
        default=None, description="How to choose the layers that a token skips."
    )
    max_skip_rate: Amount | None = Field(
        default=None, description="The most layers that a token skips: a count or a percentage. By default 10%."
    )
    skip_experts: Share | None = Field(
        default=None, description="Skip the experts with less than this percentage of a token's gate weights, like 8%."
    )
    shortlist: int | None = Field(
        default=None,
        ge=0,
        description="Score all tokens cheaply, and only this many exactly, like 1024. 0 turns that off.",
    )

    @property
    def turns_a_technique_on(self) -> bool:
        shares = (share_of(share) for share in (self.sparsity, self.skip_experts) if share)
        return any(shares) or bool(self.shortlist) or self.skip_layers not in (None, "off")


class DecodingOptions(LossyOptions):
    draft: Name = Field(
        default="lookup",
        description="Speculative decoding: lookup, off, or a smaller model's name. It changes no output.",
    )
    exact: bool = Field(default=False, description="Ignore the lossy setting that `trimtab tune` stored in the file.")
    kv_cache: KVType = Field(default="f16", description=KV_CACHE)
    no_mmap: bool = Field(default=False, description="Pack the weights afresh, and keep no copy of them in the cache.")

    @model_validator(mode="after")
    def _check_exact(self) -> Self:
        if self.exact and self.turns_a_technique_on:
            raise InputError("--exact turns every lossy technique off, and another flag turns one on; give only one.")
        return self


def lossy_flags(options: LossyOptions) -> "LossyFlags":
    from trimtab.engine.lossy import LossyFlags

    return LossyFlags(**options.model_dump(include=set(LossyFlags._fields)))


def model_name(model: str) -> str:
    """Return what replies call a model: its file's or folder's name, or its name on the hub."""
    path = expanded(model)
    return path.absolute().name if path.exists() else model


def open_stages(options: DecodingOptions) -> list["Stage"]:
    """Return the model that the options name, or a route's models in the order that they are tried. No weights load."""
    from trimtab.engine.loading import open_gguf
    from trimtab.engine.model import choose_context
    from trimtab.routing.file import Stage, is_route, open_route

    if not is_route(options.model):
        return [Stage(model_name(options.model), open_gguf(options.model, options.quant))]
    changes = LossyOptions.model_fields.keys() - EngineOptions.model_fields.keys()
    because = "A route's rule holds only for its two models run exactly, as they were when it was fitted"
    options.reject_if_set("quant", "kv_cache", *changes, because=because)
    if options.draft not in ("lookup", "off"):
        raise InputError("A route has two models, and a draft model serves one; give --draft lookup or off.")
    stages = open_route(expanded(options.model))
    choose_context(stages[-1].model.hparams, options.context)
    effort = stages[0].reasoning_effort
    if effort and effort != getattr(options, "reasoning_effort", None):
        note(f"The route was fitted at a reasoning effort of {effort}; ask for the same, or its figures do not hold.")
    return stages


def load_stage(options: DecodingOptions, stage: "Stage") -> tuple["Decoder", "GgufTokenizer"]:
    """Load one of `open_stages`. A route's models ignore any tuning, and its small one may have less context."""
    from trimtab.routing.file import is_route

    if is_route(options.model):
        context = options.context and min(options.context, stage.model.hparams.trained_context)
        options = options.model_copy(update={"exact": True, "context": context})
    return load(options, stage.model)


def load(options: DecodingOptions, model: "GgufModel | None" = None) -> tuple["Decoder", "GgufTokenizer"]:
    """Load the model that the options name, or one whose header has been read already."""
    from trimtab.engine.loading import load_decoder, open_gguf

    model = model or open_gguf(options.model, options.quant)
    flags = lossy_flags(options)
    return load_decoder(
        model,
        options.threads,
        options.context,
        flags,
        options.exact,
        options.draft,
        options.quant,
        options.kv_cache,
        maps=not options.no_mmap,
    )
