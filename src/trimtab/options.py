"""The options that several commands share. Each is defined once, for Python and for the command line."""

import codecs
import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from trimtab.errors import InputError, reason
from trimtab.models.gguf_source import is_gguf
from trimtab.models.hub import hub_name
from trimtab.values import FEWEST_TOKENS, Device, Name, Names, Size

if TYPE_CHECKING:  # reading data and checkpoints takes long to import, and running a GGUF needs neither
    from trimtab.data.files import DataFormat

MODEL = "A Hugging Face checkpoint or a LoRA adapter, as a folder or a hub name."
RUNNABLE = "A GGUF, a checkpoint or a LoRA adapter, as a path or a hub name like OWNER/REPO:Q4_K_M."
MOST_THREADS = 1024
FEWEST_SEQUENCE_TOKENS = 32
THREADS = "CPU threads. By default one for each physical performance core, within any quota."
DATA = "A sample of your work: a file or a folder of chats, tables or text, hf:DATASET, or sample:python."
DROP_MTP = "Leave a multi-token prediction head out of a GGUF. By default it is kept, for llama.cpp to draft from."
DROP_VISION = "Write no mmproj beside the GGUF of a model that sees images."
Q2_0 = "Allow 2-bit Q2_0 where rows are no multiple of 256. Only the newest llama.cpp loads such a file."
NO_DATA = (
    "--data is missing; give a sample of your work (chats, a table or text), or --data sample:python to try it out. "
    "To quantize with no data, use `trimtab export --quant q4_k_m`."
)
HOLDOUT = "Data for the gate alone. By default a fifth of --data is held out."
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


class RevisionOptions(Options):
    """Options that name a model. A revision joins the name, as NAME@REVISION, and so goes wherever that does."""

    revision: str | None = Field(
        default=None,
        min_length=1,
        description="The hub branch, tag or commit of the first model. NAME@REVISION does the same.",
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
        default=None,
        description="The 16-bit model to merge a LoRA adapter into. By default the one that the adapter names.",
    )

    @model_validator(mode="after")
    def _join_base(self) -> Self:
        if not self.base:
            return self
        from trimtab.models.source import WithBase, find_source, is_adapter

        names = {field: getattr(self, field) for field in ADAPTABLE if getattr(self, field, None)}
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
        default=None, description="The text encoding of data files that are not Unicode, like cp1252."
    )


class TextOptions(EncodingOptions):
    data: Names = Field(min_length=1, description=DATA)
    field: str | None = Field(default=None, description="The field or column that holds each record's text or chat.")
    prompt_field: str | None = Field(default=None, description="The field or column that holds each prompt.")
    answer_field: str | None = Field(
        default=None, description="The field or column that holds each answer. Several, like a,b, make a JSON object."
    )
    sequence_length: int | None = Field(
        default=None,
        ge=FEWEST_SEQUENCE_TOKENS,
        description="The most tokens in a sequence. By default the model's context length.",
    )

    @property
    def columns(self) -> "DataFormat":
        """The columns to read, together with the encoding of their text."""
        from trimtab.data.columns import Columns
        from trimtab.data.files import DataFormat

        return DataFormat(Columns(self.field, self.prompt_field, self.answer_field), self.encoding)

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if self.field:
            self.reject_if_set("prompt_field", "answer_field", because="--field reads one field alone")
        if self.prompt_field and self.prompt_field.strip().lower() == (self.answer_field or "").strip().lower():
            raise InputError("--prompt-field and --answer-field name the same field; name two different ones.")
        return self


class DeviceOptions(Options):
    device: Device = Field(
        default="auto", description="Where torch computes: cpu, cuda, cuda:N, or auto for a GPU if one has room."
    )
    state_memory: Size | None = Field(
        default=None,
        description="The device's memory for hidden states. By default 500MB on a CPU, or a third of a GPU's.",
    )


class DataOptions(DeviceOptions, TextOptions):
    pass


class CalibrationOptions(ModelOptions, DataOptions):
    model: Name = Field(description=MODEL)
    holdout: Names = Field(default=[], description=HOLDOUT)
    tokens: int | None = Field(
        default=None,
        ge=FEWEST_TOKENS,
        description="Tokens to calibrate on. By default 16,384 or more, to suit the model and the device.",
    )
