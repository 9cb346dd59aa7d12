"""The options that several commands share. Each is defined once, for Python and for the command line."""

import codecs
import io
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from trimtab.data.calibration import FEWEST_TOKENS
from trimtab.data.columns import Columns
from trimtab.data.files import DataFormat
from trimtab.errors import InputError, reason
from trimtab.models.gguf_source import is_gguf
from trimtab.models.hub import hub_name
from trimtab.models.source import WithBase, find_source, is_adapter
from trimtab.values import Device, Name, Names, Size

MODEL = "A folder or a hub name, of a checkpoint or a LoRA adapter."
RUNNABLE = "A GGUF, a checkpoint's or an adapter's folder, or a hub name, like OWNER/REPO:Q4_K_M."
MOST_THREADS = 1024
FEWEST_SEQUENCE_TOKENS = 32
DATA = "A file, a folder, hf:NAME or sample:python. Repeats."
NAMING = ("original", "decider", "bundle", "model")  # --revision is for the first of these that a command has
ADAPTABLE = ("model", "original", "candidate", "teacher")
FIELDS = ("field", "prompt_field", "answer_field")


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

    def reject_if_set(self, *names: str, because: str) -> None:
        """Raise if any of these options differs from its default, in a case where it would change nothing."""
        for name in sorted(names):
            if getattr(self, name) != type(self).model_fields[name].default:
                raise InputError(f"{because}; leave --{name.replace('_', '-')} out.")

    def refuse(self, why: str, *names: str) -> None:
        """Do as `reject_if_set`. Released programs may call it by this name."""
        self.reject_if_set(*names, because=why)


class RevisionOptions(Options):
    """Options that name a model. A revision joins the name, as NAME@REVISION, and so goes wherever that does."""

    revision: str | None = Field(
        default=None, min_length=1, description="The first model's branch, tag or commit on the hub, as NAME@REVISION."
    )

    @model_validator(mode="after")
    def _pin(self) -> Self:
        if not self.revision:
            return self
        field = next(field for field in NAMING if field in type(self).model_fields)
        name = getattr(self, field)
        if not name:
            raise InputError(f"--revision needs a hub name; give --{field} too.")
        named = hub_name(name)
        if not named:
            raise InputError(f"--revision is for a hub name, and {name} is a path; leave it out.")
        if named.revision not in (None, self.revision):
            raise InputError(f"{name} and --revision name different revisions; give one of them.")
        if not named.revision:
            object.__setattr__(self, field, f"{name}@{self.revision}")  # frozen once it is validated
        return self


class ModelOptions(RevisionOptions):
    """Options whose models may be adapters. The base joins each adapter's name, and so goes wherever that does."""

    base: Name | None = Field(
        default=None, description="The 16-bit model to merge an adapter into, in place of the one that it names."
    )

    @model_validator(mode="after")
    def _join_base(self) -> Self:
        if not self.base:
            return self
        names = {field: name for field in ADAPTABLE if (name := getattr(self, field, None))}
        adapters = {field: name for field, name in names.items() if not is_gguf(name) and is_adapter(find_source(name))}
        if not adapters:
            raise InputError("--base is for a LoRA adapter, and none is named; leave it out.")
        for field, name in adapters.items():
            object.__setattr__(self, field, WithBase.of(name, self.base))  # frozen once it is validated
        return self


def _codec(name: str) -> str:
    try:
        return codecs.lookup(io.TextIOWrapper(io.BytesIO(), name).encoding).name  # the wrapper refuses base64 and such
    except LookupError:
        raise ValueError(f"{name!r} is not an encoding of text; name one like cp1250, shift_jis or gb18030") from None


class EncodingOptions(Options):
    encoding: Annotated[str, AfterValidator(_codec)] | None = Field(
        default=None, description="Of the data files that are not UTF-8 and have no byte-order mark, like cp1252."
    )


class TextOptions(EncodingOptions):
    data: Names = Field(min_length=1, description=DATA)
    field: str | None = Field(default=None, description="The field or column that holds each record's text or chat.")
    prompt_field: str | None = Field(default=None, description="The field or column that holds each prompt.")
    answer_field: str | None = Field(
        default=None, description="The field or column that holds each answer. Several, like a,b, make a JSON object."
    )
    sequence_length: int | None = Field(
        default=None, ge=FEWEST_SEQUENCE_TOKENS, description="A sequence's most tokens. By default the model's context."
    )

    @property
    def columns(self) -> DataFormat:
        """The columns to read, together with the encoding of their text."""
        return DataFormat(Columns(self.field, self.prompt_field, self.answer_field), self.encoding)

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if self.field:
            self.reject_if_set("prompt_field", "answer_field", because="--field reads one field alone")
        if self.prompt_field and self.prompt_field.strip().lower() == (self.answer_field or "").strip().lower():
            raise InputError("--prompt-field and --answer-field name the same field; name two different ones.")
        return self


class DeviceOptions(Options):
    device: Device = Field(default="cpu", description="cpu, cuda or cuda:N.")
    state_memory: Size | None = Field(
        default=None, description="Memory for working states, past which they go to disk. By default 500MB on a CPU."
    )


class DataOptions(DeviceOptions, TextOptions):
    pass


class CalibrationOptions(ModelOptions, DataOptions):
    model: Name = Field(description=MODEL)
    holdout: Names = Field(default=[], description="Data for the gate alone, in place of a fifth of --data. Repeats.")
    tokens: int | None = Field(
        default=None, ge=FEWEST_TOKENS, description="Calibration tokens. The default suits the model and the device."
    )
