"""Each command's options, defined once for Python and for the command line. Bad values are refused on construction."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, model_validator

from trimtab.commands.values import (
    Amount,
    Device,
    Layers,
    Lengths,
    Location,
    Name,
    Names,
    OneOrMore,
    Share,
    Size,
    share_of,
)
from trimtab.corpus.splits import FEWEST_TOKENS
from trimtab.engine.setting import Strategy
from trimtab.errors import InputError, reason
from trimtab.hub.gguf_types import Quant

MODEL = "A folder or a hub name."
RUNNABLE = "A GGUF, a checkpoint's folder or a hub name."
MOST_THREADS = 1024
SAE = "A folder of SAEs, a hub name, or a Gemma Scope release. Repeats."
DATA = "A file, a folder, hf:NAME or sample:python. Repeats."


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="wrap")
    @classmethod
    def _explain(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        try:
            return validate(values)
        except ValidationError as error:
            name, _, problem = reason(error).replace("Value error, ", "").partition(": ")
            raise InputError(f"--{name.replace('_', '-')}: {problem}.") from None

    def refuse(self, why: str, *names: str) -> None:
        """Options that would change nothing in this case."""
        for name in sorted(names):
            if getattr(self, name) != type(self).model_fields[name].default:
                raise InputError(f"{why}; leave --{name.replace('_', '-')} out.")


class TextOptions(Options):
    data: Names = Field(min_length=1, description=DATA)
    field: str | None = Field(default=None, description="The field or column that holds each record's text or chat.")


class DeviceOptions(Options):
    device: Device = Field(default="cpu", description="cpu, cuda or cuda:N.")
    state_memory: Size | None = Field(
        default=None, description="Memory for working states, past which they go to disk. By default 500MB on a CPU."
    )


class DataOptions(DeviceOptions, TextOptions):
    pass


class CalibrationOptions(DataOptions):
    model: Name = Field(description=MODEL)
    holdout: Names = Field(default=[], description="Data for the gate alone, in place of a fifth of --data. Repeats.")
    tokens: int | None = Field(
        default=None, ge=FEWEST_TOKENS, description="Calibration tokens. The default suits the model and the device."
    )


class GatingOptions(DataOptions):
    max_kl: float | None = Field(default=None, ge=0, description="Fail if the mean KL, in nats, is above this.")
    generate: int = Field(default=0, ge=0, description="Also answer this many held-out prompts with each model.")


class ObserveOptions(CalibrationOptions):
    out: Location = Field(description="The observations file to write.")


class SaeOptions(Options):
    sae: Names = Field(min_length=1, description=SAE)
    layers: Layers = Field(default=[], description="The SAEs' layers, like 4,8,16-25. By default all that have one.")
    width: str | None = Field(default=None, description="Of Gemma Scope's SAEs. By default 16k.")
    l0: str | None = Field(
        default=None, pattern=r"^(small|medium|big|\d{1,6})$", description="Likewise: small, medium, big or a number."
    )

    @model_validator(mode="after")
    def _check_sae(self) -> Self:
        if not self.sae and (self.layers or self.width or self.l0):
            raise InputError("--layers, --width and --l0 choose among SAEs; give --sae too.")
        return self


class GateOptions(SaeOptions, GatingOptions):
    sae: Names = Field(default=[], description=f"{SAE} The features that faded are then reported.")
    original: Name = Field(description=MODEL)
    candidate: Name = Field(description=f"{RUNNABLE} For a decider, also a LiteRT bundle or a device's results.")
    tokens: int | None = Field(default=None, ge=1, description="Tokens to score. By default 4096, or a decider's all.")
    out: Location | None = Field(default=None, description="The HTML report to write.")


class ShrinkOptions(GatingOptions, CalibrationOptions):
    data: Names = Field(default=[], description=f"{DATA} Only a plain cut from --observations goes without.")
    out: Location | None = Field(default=None, description="The folder to write. Only a dry run goes without.")
    keep: Amount | None = Field(default=None, description="Parameters to keep, like 70%. trimtab chooses the mix.")
    size: Size | None = Field(
        default=None, description="The most that the weights may take, like 1.5GB. trimtab chooses the mix."
    )
    experts: Amount | None = Field(default=None, description="Experts to keep in each layer: a count or a share.")
    neurons: Amount | None = Field(default=None, description="Neurons to keep in each MLP or expert, likewise.")
    layers: Amount | None = Field(default=None, description="Layers to keep, likewise.")
    protect: Amount = Field(default="15%", description="Layers at each end that are never removed, likewise.")
    score: Names = Field(
        default=[], description="Rank one axis by another score, such as reap or block-influence. Repeats."
    )
    no_repair: bool = Field(default=False, description="Cut only: every kept weight keeps its value.")
    observations: Location | None = Field(
        default=None, description="Reuse a file that `trimtab observe` or REAP wrote."
    )
    reference: Name | None = Field(
        default=None, description="A checkpoint that REAP pruned, which must keep the same experts."
    )
    balance_groups: bool = Field(default=False, description="Apply REAP's scores within each routing group.")
    pad_to: int | None = Field(default=None, ge=1, description="Add experts that no token can reach, up to this count.")
    keep_mtp: bool = Field(
        default=False, description="Cut the multi-token prediction head to match, instead of dropping it."
    )
    dry_run: bool = Field(default=False, description="Print the plan and write nothing.")

    @property
    def searches(self) -> bool:
        """Whether trimtab chooses the shape."""
        return bool(self.keep or self.size) or not (self.experts or self.neurons or self.layers)

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if self.keep and self.size:
            raise InputError("--keep and --size both set the size; give one of them.")
        if not (self.keep or self.size or self.experts or self.neurons or self.layers) and self.max_kl is None:
            raise InputError("There is no target; give --keep, --size, --experts, --neurons, --layers or --max-kl.")
        if (self.pad_to or self.reference) and (self.searches or not self.experts):
            raise InputError("--pad-to and --reference need a fixed shape; give --experts, and no --keep or --size.")
        if self.reference and self.layers:
            raise InputError("--reference compares every layer, so none can go; leave --layers out.")
        if not self.data and not (self.observations and self.no_repair and not self.searches):
            raise InputError(
                "--data is missing; only a cut of named counts, with --observations and --no-repair, goes without."
            )
        if not (self.data or self.holdout) and (self.max_kl is not None or self.generate or self.tokens or self.field):
            raise InputError("--max-kl, --generate, --tokens and --field need text; give --data or --holdout.")
        if self.out is None and not self.dry_run:
            raise InputError("--out is missing; name the folder to write.")
        return self


class ExportOptions(CalibrationOptions):
    data: Names = Field(default=[], description=f"{DATA} Rounding then compensates its own error on this text.")
    to: Literal["gguf", "litert"] = Field(default="gguf", description="The format: gguf, or for a decider litert.")
    quant: Literal[Quant, "int8", "int4"] | None = Field(
        default=None,
        description="For gguf: f16, q8_0 (the default) or q4_0. For litert: f16 (the default), int8 or int4.",
    )
    lengths: Lengths = Field(default=[], description="For litert: the graphs' lengths. By default 512,1024,2048.")
    out: Location | None = Field(default=None, description="By default NAME-QUANT.gguf or NAME-litert, here.")

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        quants = get_args(Quant) if self.to == "gguf" else ("f16", "int8", "int4")
        if self.quant not in (None, *quants):
            raise InputError(f"--to {self.to} has no {self.quant}; give --quant one of {', '.join(quants)}.")
        if self.to == "gguf":
            self.refuse("A GGUF takes any length", "lengths")
        else:
            self.refuse("--to litert reads requests, and loads the model whole", "field", "state_memory")
            self.refuse("--data chooses each matrix's precision", *["quant"] * bool(self.data))
        return self

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        if self.data and self.quant == "f16":
            raise InputError("--data guides rounding, and f16 needs none; leave it out, or use q8_0 or q4_0.")
        if not self.data and (self.tokens or self.field or self.holdout):
            raise InputError("--tokens, --field and --holdout are for calibration; give --data too.")
        return self


class EngineOptions(Options):
    model: Name = Field(description=RUNNABLE)
    quant: Quant | None = Field(default=None, description="For a checkpoint: f16, q8_0 (the default) or q4_0.")
    context: int | None = Field(
        default=None, ge=1, description="Tokens to make room for. By default the model's own limit, up to 8192."
    )
    threads: int | None = Field(default=None, ge=1, le=MOST_THREADS, description="By default, one for each core.")


class LossyOptions(EngineOptions):
    sparsity: Share | None = Field(default=None, description="Skip this share of each projection's inputs, like 40%.")
    skip_layers: Literal[Strategy, "off"] | None = Field(
        default=None, description="static, calibrated, adaptive or off."
    )
    max_skip_rate: Amount | None = Field(
        default=None, description="The most layers that a token skips: a count or a share. By default 10%."
    )
    skip_experts: Share | None = Field(
        default=None, description="Drop the experts with less than this share of a token's gates, like 8%."
    )
    shortlist: int | None = Field(
        default=None, ge=0, description="Score all tokens cheaply, and this many exactly, like 1024; 0 is off."
    )

    @property
    def turns_a_technique_on(self) -> bool:
        shares = (share_of(share) for share in (self.sparsity, self.skip_experts) if share)
        return any(shares) or bool(self.shortlist) or self.skip_layers not in (None, "off")


class TuneOptions(LossyOptions, TextOptions):
    holdout: Names = Field(default=[], description="Data to confirm on, in place of a fifth of --data. Repeats.")
    max_kl: float = Field(default=0.05, gt=0, description="The most mean KL, in nats, from the file run exactly.")
    tokens: int = Field(default=1024, ge=FEWEST_TOKENS, description="Tokens on which each setting is measured.")
    out: Location = Field(description="The GGUF to write.")


class DecodingOptions(LossyOptions):
    draft: Name = Field(default="lookup", description="lookup, off, or a smaller model. It changes no output.")
    exact: bool = Field(default=False, description="Ignore the setting that `trimtab tune` stored.")

    @model_validator(mode="after")
    def _check_exact(self) -> Self:
        if self.exact and self.turns_a_technique_on:
            raise InputError("--exact turns every lossy technique off, and another flag turns one on; give only one.")
        return self


class SamplingOptions(DecodingOptions):
    system: str | None = Field(default=None, description="A system message.")
    max_tokens: int | None = Field(default=None, ge=1, description="An answer's most tokens. By default, the context.")
    temperature: float = Field(default=0.7, ge=0, description="0 always takes the likeliest token.")
    top_k: int = Field(default=0, ge=0, description="Keep this many of the likeliest tokens; 0 keeps all.")
    top_p: float = Field(default=1, gt=0, le=1, description="Keep the likeliest tokens that hold this probability.")
    min_p: float = Field(default=0.05, ge=0, le=1, description="Keep tokens this likely, against the likeliest.")
    seed: int | None = Field(default=None, description="By default a new one, which the result states.")
    stop: Annotated[list[Annotated[str, StringConstraints(min_length=1)]], OneOrMore] = Field(
        default=[], description="End an answer before this text. Repeats."
    )


class RunOptions(SamplingOptions):
    prompt: str = Field(description="The user's message, or with --raw the text to continue.")
    raw: bool = Field(default=False, description="Use no chat template.")

    @model_validator(mode="after")
    def _check_raw(self) -> Self:
        if self.raw and self.system is not None:
            raise InputError("--system needs the chat template, which --raw turns off; give one of them.")
        return self


class ChatOptions(SamplingOptions):
    pass


class BenchOptions(DecodingOptions):
    draft: Name = Field(default="off", description="lookup, off, or a smaller model.")
    prompt_tokens: int | None = Field(default=None, ge=1, description="Tokens to prefill. By default 512.")
    max_tokens: int | None = Field(default=None, ge=1, description="Tokens to decode after them. By default 128.")
    repeats: int = Field(default=5, ge=1, description="Timed runs, after one to warm up.")


class ServeOptions(DecodingOptions):
    host: str = Field(default="127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="0 takes any free one.")
    api_key: str | None = Field(
        default=None, min_length=1, repr=False, description="Demand this bearer token. By default $TRIMTAB_API_KEY."
    )
    parallel: int = Field(default=8, ge=1, le=256, description="Answers that are decoded together.")
    max_queue: int = Field(default=64, ge=0, description="Answers that may wait besides. More get a 429.")
    max_body: Size = Field(default="2MB", description="A request's largest body. A larger one gets a 413.")
    toploc_verification: bool = Field(default=False, description="Add a receipt and fingerprints to each answer.")
    toploc_verification_topk: int | None = Field(
        default=None, ge=1, description="Values in a fingerprint. By default 128, which receipts always take."
    )

    @model_validator(mode="after")
    def _check_topk(self) -> Self:
        if self.toploc_verification_topk and not self.toploc_verification:
            raise InputError("--toploc-verification-topk is for fingerprints; give --toploc-verification too.")
        return self


class VerifyOptions(Options):
    model: Name = Field(description=RUNNABLE)
    response: Location = Field(description="A response with its receipt, a saved stream, or a JSON Lines log of them.")
    request: Location | None = Field(default=None, description="The body that was sent, or one for each response.")
    tolerant: bool = Field(default=False, description="Use the TOPLOC paper's limits, for answers of other engines.")
    allow_lossy: bool = Field(default=False, description="Accept a lossy engine setting that a receipt names.")
    quant: Quant | None = Field(default=None, description="What a checkpoint was served as: f16, q8_0 or q4_0.")
    threads: int | None = Field(default=None, ge=1, le=MOST_THREADS, description="By default, one for each core.")

    @model_validator(mode="after")
    def _check_quant(self) -> Self:
        if self.quant and self.tolerant:
            raise InputError("--tolerant runs a model as it is stored; leave --quant out.")
        return self


class FitOptions(EngineOptions):
    quant: Quant | None = Field(default=None, description="The one to judge. By default q8_0, or a GGUF as it is.")
    memory: Size | None = Field(default=None, description="Judge against this much memory, and not what is free here.")
