"""How a model's makers want it sampled, from its `generation_config.json` or from a GGUF's keys."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, OnErrorOmit, ValidationError

# llama.cpp's keys, by transformers' names.
KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "suppress_tokens": "tokenizer.ggml.suppress_tokens",
}

Decimal = Annotated[float, AfterValidator(lambda value: round(value, 6))]  # as it was before float32 stored it


class GenerationDefaults(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    temperature: Decimal | None = Field(default=None, ge=0)
    top_k: int | None = Field(default=None, ge=0, lt=2**31)
    top_p: Decimal | None = Field(default=None, gt=0, le=1)
    min_p: Decimal | None = Field(default=None, ge=0, le=1)
    repetition_penalty: Decimal | None = Field(default=None, ge=0.01, le=100)
    suppress_tokens: list[OnErrorOmit[Annotated[int, Field(ge=0, lt=2**31)]]] = []  # which are never generated

    @classmethod
    def of_config(cls, config: Mapping[str, Any]) -> Self:
        """A value that no sampler could take is left out, since the model itself is sound."""
        try:
            return cls.model_validate(config)
        except ValidationError as error:
            unusable = {problem["loc"][0] for problem in error.errors()}
            return cls.model_validate({name: value for name, value in config.items() if name not in unusable})

    @classmethod
    def of_gguf(cls, metadata: Mapping[str, Any]) -> Self:
        return cls.of_config({name: metadata[key] for name, key in KEYS.items() if key in metadata})

    def gguf_keys(self) -> dict[str, Any]:
        return {KEYS[name]: value for name, value in self.model_dump(exclude_defaults=True).items()}

    def sampling(self, asked: Mapping[str, Any], fallbacks: Mapping[str, Any]) -> dict[str, Any]:
        """Return each setting as it was `asked` for, or else as the model has it, or else its fallback.

        A temperature of 0 asks for the answers that the gate measures, so it takes nothing from the model.
        """
        asked = {name: value for name, value in asked.items() if value is not None}
        own = {} if asked.get("temperature") == 0 else self.model_dump(include=set(fallbacks), exclude_none=True)
        return {**fallbacks, **own, **asked}
