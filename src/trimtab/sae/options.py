"""The options of `trimtab features`."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from trimtab.errors import InputError
from trimtab.options import DATA, FIELDS, MODEL, DeviceOptions, ModelOptions, Options, TextOptions
from trimtab.sae.tags import NAME
from trimtab.values import Device, Layers, Location, Name, Names, listed


def _topics(value: Any) -> list[str]:
    value = listed(value)
    if not isinstance(value, Iterable):
        raise ValueError(f"{value!r} is not a list of tags' names; write them like math,code")
    names = [name.strip() for topic in value for name in str(topic).split(",")]
    bad = [name for name in names if not re.fullmatch(NAME, name)]
    if bad:
        raise ValueError(f"{bad[0]!r} is not a tag's name; write them like math,code")
    return names


Topics = Annotated[list[str], BeforeValidator(_topics)]
SAE = "A folder of SAEs, a hub name, or a Gemma Scope release."


class SaeOptions(Options):
    sae: Names = Field(min_length=1, description=SAE)
    layers: Layers = Field(default=[], description="The SAEs' layers, like 4,8,16-25. By default all that have one.")
    width: str | None = Field(default=None, description="The width of Gemma Scope's SAEs. By default 16k.")
    l0: str | None = Field(
        default=None,
        pattern=r"^(small|medium|big|\d{1,6})$",
        description="The sparsity of Gemma Scope's SAEs: small (the default), medium, big or a number.",
    )

    @model_validator(mode="after")
    def _check_sae(self) -> Self:
        if not self.sae and (self.layers or self.width or self.l0):
            raise InputError("--layers, --width and --l0 choose among SAEs; give --sae too.")
        return self


class CpuFirstOptions(DeviceOptions):
    device: Device = Field(default="cpu", description="Where torch computes: auto, cpu, cuda or cuda:N.")


class TaggedOptions(CpuFirstOptions, TextOptions):
    topics: Topics = Field(default=[], description="The tags that are topics, like math,code. By default all.")


class SplitOptions(ModelOptions, TaggedOptions):
    model: Name = Field(description=MODEL)
    seed: int = Field(default=0, description="Seeds the split of the records that name none.")


class MovedOptions(ModelOptions, CpuFirstOptions):
    model: Name | None = Field(default=None, description="Where the model is, if it has moved since it was cached.")
    sae: Names = Field(default=[], description="Where the SAEs are, if they have moved since they were cached.")


class FeaturesTrainOptions(SplitOptions):
    layers: Layers = Field(min_length=1, description="The layers whose outputs get an SAE, like 4,8,16-25.")
    width: int | None = Field(
        default=None, ge=1, description="Features in each SAE. By default 8 times the hidden size."
    )
    top_k: int = Field(default=32, ge=1, description="Features that a token keeps.")
    tokens: int = Field(default=262_144, ge=1, description="The most tokens to train on.")
    epochs: int = Field(default=8, ge=1, description="Passes over the tokens.")
    out: Location = Field(description="The folder to write.")


class FeaturesCacheOptions(SaeOptions, SplitOptions):
    top_k: int = Field(default=150, ge=1, description="Features that a token keeps in each layer.")
    cap: int = Field(
        default=6000, ge=1, description="The most features to cache for each layer. The most frequent are kept."
    )
    out: Location = Field(description="The folder to write.")


class FeaturesProbeOptions(MovedOptions):
    cache: Location = Field(description="A folder that `features cache` wrote.")
    out: Location | None = Field(default=None, description="The folder to write. By default CACHE-probe.")


class FeaturesTagOptions(MovedOptions, TextOptions):
    probe: Location = Field(description="A folder that `features probe` wrote.")
    text: str | None = Field(default=None, description="The text to tag, in place of --data.")
    data: Names = Field(default=[], description=DATA)
    out: Location | None = Field(default=None, description="The HTML page to write.")

    @model_validator(mode="after")
    def _check_text(self) -> Self:
        if bool(self.text and self.text.strip()) == bool(self.data):
            raise InputError("There must be one thing to tag; give either --text or --data.")
        if not self.data:
            self.reject_if_set("encoding", *FIELDS, because="--text is not read from a file")
        return self


class FeaturesAuditOptions(ModelOptions, SaeOptions, TaggedOptions):
    original: Name = Field(description=MODEL)
    candidate: Name = Field(description=MODEL)
    tokens: int = Field(default=32_768, ge=1, description="About how many tokens to compare on.")
    out: Location | None = Field(default=None, description="The HTML report to write.")
