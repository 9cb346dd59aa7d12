"""Each command's options, defined once for Python and for the command line. Bad values are refused on construction."""

import math
import os
import re
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from trimtab.corpus.splits import FEWEST_TOKENS
from trimtab.errors import InputError, reason

NUMBER = r"\d+(?:\.\d+)?"
UNITS = {"B": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("KMGT", 1)
    for suffix, base in (("B", 1000), ("IB", 1024))
}


def count_of(amount: str, total: int, rounding: Callable[[Fraction], int] = math.floor) -> int:
    """What a count or a share comes to. By default a share rounds down, so that it is never exceeded."""
    return rounding(Fraction(amount[:-1]) * total / 100) if amount.endswith("%") else int(amount)


def bytes_of(size: str) -> int:
    found = re.fullmatch(rf"({NUMBER}) ?([A-Z]+)", size.upper())
    if not found or found[2] not in UNITS:
        raise ValueError(f"{size!r} is not a size; write it with a unit, like 1.5GB or 800MiB")
    return int(Fraction(found[1]) * UNITS[found[2]])


def _amount(value: Any) -> str:
    text = str(value).strip()
    if not re.fullmatch(rf"\d+|{NUMBER}%", text):
        raise ValueError(f"{text!r} is ambiguous; write a count like 16 or a share like 50%")
    if text.endswith("%") and Fraction(text[:-1]) > 100:
        raise ValueError(f"{text} is more than the model has; write a share up to 100%")
    return text


def _size(size: str) -> str:
    bytes_of(size)
    return size


def _device(name: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise ValueError(f"{name!r} is not a device; use cpu, cuda or cuda:N")
    return name


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


Name = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]
Names = Annotated[list[Name], BeforeValidator(_listed)]
Amount = Annotated[str, BeforeValidator(_amount)]
Size = Annotated[str, AfterValidator(_size)]
Location = Annotated[Path, AfterValidator(Path.expanduser)]
MODEL = "A folder or a hub name."
DATA = "A file, a folder, hf:NAME or sample:python. Repeats."


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    data: Names = Field(min_length=1, description=DATA)
    field: str | None = Field(default=None, description="The field or column that holds each record's text or chat.")
    device: Annotated[str, AfterValidator(_device)] = Field(default="cpu", description="cpu, cuda or cuda:N.")
    state_memory: Size | None = Field(
        default=None, description="Memory for working states, past which they go to disk. By default 500MB on a CPU."
    )

    @model_validator(mode="wrap")
    @classmethod
    def _explain(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        try:
            return validate(values)
        except ValidationError as error:
            name, _, problem = reason(error).replace("Value error, ", "").partition(": ")
            raise InputError(f"--{name.replace('_', '-')}: {problem}.") from None


class CalibrationOptions(Options):
    model: Name = Field(description=MODEL)
    holdout: Names = Field(default=[], description="Data for the gate alone, in place of a fifth of --data. Repeats.")
    tokens: int | None = Field(
        default=None, ge=FEWEST_TOKENS, description="Calibration tokens. The default suits the model and the device."
    )


class GatingOptions(Options):
    max_kl: float | None = Field(default=None, ge=0, description="Fail if the mean KL, in nats, is above this.")
    generate: int = Field(default=0, ge=0, description="Also answer this many held-out prompts with each model.")


class ObserveOptions(CalibrationOptions):
    out: Location = Field(description="The observations file to write.")


class GateOptions(GatingOptions):
    original: Name = Field(description=MODEL)
    candidate: Name = Field(description=MODEL)
    tokens: int = Field(default=4096, ge=1, description="Tokens to score.")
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
