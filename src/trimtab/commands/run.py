"""`trimtab run`."""

from collections.abc import Callable, Iterable
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, StringConstraints, model_validator

from trimtab.commands.engine_options import DecodingOptions
from trimtab.engine.lossy_config import LossyConfig
from trimtab.errors import InputError
from trimtab.values import OneOrMore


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


class RunResult(BaseModel):
    text: str
    token_ids: list[int]  # the generated ones, with the end token if one came
    ending: Literal["end", "stop", "max_tokens", "context", "interrupted"]
    seed: int
    prompt_tokens: int
    cached_tokens: int  # of the prompt's, those that were not run again
    prefill_tokens_per_second: float | None
    decode_tokens_per_second: float | None  # None if there was only one token, which prefill gives
    drafted_tokens: int
    accepted_tokens: int
    setting: LossyConfig | None  # None if the model ran exactly


class ChatResult(BaseModel):
    answers: list[RunResult]


def run(options: RunOptions, on_text: Callable[[str], object] = lambda text: None) -> RunResult:
    """Answer one prompt. `on_text` gets the answer piece by piece."""
    from trimtab.commands._run import run

    return run(options, on_text)


def chat(
    options: ChatOptions, turns: Iterable[str], on_text: Callable[[str], object] = lambda text: None
) -> ChatResult:
    """Answer each of the user's turns, which is taken once the last is answered. Ctrl-C ends only the answer."""
    from trimtab.commands._run import chat

    return chat(options, turns, on_text)
