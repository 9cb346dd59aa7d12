"""Request bodies, and the `GenerationRequest`s that they make. `verify` reads saved ones with the same code.

A null counts as absent. An unknown field is ignored, and a known one that cannot be honoured is refused.
"""

from abc import abstractmethod
from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from trimtab.data.chats import parse_turns, structured
from trimtab.engine.grammar import Schema, json_grammar
from trimtab.engine.request import Bias, GenerationRequest, Penalty, RepetitionPenalty, Stops, TokenId
from trimtab.engine.sampling import SamplingParams
from trimtab.errors import InputError
from trimtab.server.fail_fast import FailsFast
from trimtab.text.chat import BaseTokenizer
from trimtab.text.chat_format import ChatFormat
from trimtab.text.reasoning import Effort
from trimtab.text.template import Message
from trimtab.values import listed

MOST_LOGPROBS = 20
FALLBACKS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}  # OpenAI's
SET_BY_SERVER = {"messages", "tools", "add_generation_prompt"}  # of a template's variables

Prompt = str | list[TokenId]
Logprobs = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]


class Body(FailsFast, BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        return {key: value for key, value in fields.items() if value is not None} if type(fields) is dict else fields


class Sampling(Body):
    n: int = Field(default=1, ge=1)
    max_tokens: int | None = Field(
        default=None, ge=0, validation_alias=AliasChoices("max_completion_tokens", "max_new_tokens", "max_tokens")
    )
    temperature: float | None = Field(default=None, ge=0)
    top_k: int | None = Field(default=None, ge=-1)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = Field(
        default=None, gt=-(2**64), lt=2**64, validation_alias=AliasChoices("seed", "sampling_seed")
    )
    stop: Annotated[Stops, BeforeValidator(lambda stop: [] if stop == "" else listed(stop))] = []
    ignore_eos: bool = False
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Bias = Field(default_factory=dict)
    repetition_penalty: RepetitionPenalty | None = None

    def _for_prompt(
        self,
        vocabulary: BaseTokenizer,
        prompt: list[int],
        number: int,
        seed: int,
        default_tokens: int | None,
        **more: Any,
    ) -> GenerationRequest:
        """Return the request for a prompt's answer `number`. Its answers take seeds in a row."""
        seed = seed if self.seed is None else self.seed + number
        sampling = vocabulary.generation_defaults.sampling(self.model_dump(include=set(FALLBACKS)), FALLBACKS)
        sampling["top_k"] = max(0, sampling["top_k"])
        return GenerationRequest(
            prompt_ids=prompt,
            repetition_penalty=sampling.pop("repetition_penalty"),
            sampler=SamplingParams(**sampling, seed=seed),
            max_tokens=default_tokens if self.max_tokens is None else self.max_tokens,
            **self.model_dump(include={"stop", "ignore_eos", "presence_penalty", "frequency_penalty", "logit_bias"}),
            **more,
        )


class ApiRequest(Body):
    stream: bool = False
    cache_salt: Any = None  # vLLM's. Requests with different salts share no prefix

    @property
    @abstractmethod
    def count(self) -> int:
        """The number of answers that the body asks for."""

    @abstractmethod
    def generation_request(self, index: int, vocabulary: BaseTokenizer, day: date, seed: int) -> GenerationRequest:
        """Return the request for one of the answers. `seed` is for a body that names none."""

    @property
    @abstractmethod
    def names_token_ids(self) -> bool:
        """Whether the body has ids, which hold for one tokenizer."""

    @property
    def replays_text(self) -> bool:
        """Whether the body asks what a model makes of given text, by its logprobs or a fingerprint."""
        return any(self.fingerprint(index) is not None for index in range(self.count))

    def check_servable(self) -> None:
        """Refuse what 0.1 ignored. `verify` must still read such a body."""

    def as_chat(self) -> "ChatRequest | None":
        return None

    def top_logprobs_wanted(self) -> int | None:
        return None

    def fingerprint(self, index: int) -> str | None:
        """Return the fingerprint that this answer is asked to validate."""
        return None


class StreamOptions(Body):
    include_usage: bool = False


class JsonSchema(Body):
    body: Schema = Field(default={}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def wanted(self) -> Schema | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if not self.json_schema:
            raise InputError('response_format has no json_schema; add one like {"name": "...", "schema": {...}}.')
        return self.json_schema.body


class OpenAiRequest(ApiRequest, Sampling):
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()


class Function(Body):
    name: str = Field(min_length=1)
    parameters: Schema = {"type": "object", "additionalProperties": False}

    @property
    def strings(self) -> list[str]:
        properties = self.parameters.get("properties")
        named = properties.items() if isinstance(properties, dict) else ()
        return sorted(name for name, schema in named if isinstance(schema, dict) and schema.get("type") == "string")


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ChatRequest(OpenAiRequest):
    messages: list[Any] = Field(min_length=1)
    tools: list[Any] = []  # as sent, for the template
    checked_tools: list[Tool] = Field(default=[], validation_alias="tools")
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    functions: Any = None
    function_call: Any = "none"
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None
    reasoning_budget_tokens: int = Field(default=-1, ge=-1)  # -1 is no limit, as in llama.cpp
    logprobs: bool = False
    top_logprobs: Logprobs = 0
    return_input_ids: bool = False
    return_output_ids: bool = False
    toploc_verification_fingerprint_to_validate: str | None = None

    @property
    def count(self) -> int:
        return self.n

    @property
    def names_token_ids(self) -> bool:
        return bool(self.logit_bias)

    def generation_request(self, index: int, vocabulary: BaseTokenizer, day: date, seed: int) -> GenerationRequest:
        taken = sorted(SET_BY_SERVER & self.chat_template_kwargs.keys())
        if taken:
            raise InputError(f"chat_template_kwargs has {taken[0]}, which the server sets itself; leave it out.")
        variables = vocabulary.variables_for(self.reasoning_effort) | self.chat_template_kwargs
        vocabulary = vocabulary.with_variables(variables)
        request = self.request_for(self._prompt(vocabulary, day), vocabulary, index, seed)
        budget = None if self.reasoning_budget_tokens < 0 else self.reasoning_budget_tokens
        if self.reasoning_effort == "none" and not variables["enable_thinking"]:  # some templates have no switch
            budget = 0
        free = {} if request.grammar else {function.name: function.parameters for function in self._functions()}
        format = ChatFormat.of(vocabulary, request.prompt_ids, self.tools or None, free, budget)
        return request.model_copy(update={"chat_format": format})

    def check_servable(self) -> None:
        if self.functions or self.function_call not in ("none", "auto"):
            raise InputError("functions and function_call are OpenAI's older fields; send tools and tool_choice.")

    def as_chat(self) -> Self:
        return self

    def without_namespaces(self) -> Self:
        """Return the request as 0.1 read it, which ignored the tools in a namespace."""
        return self

    def request_for(self, prompt_ids: list[int], vocabulary: BaseTokenizer, index: int, seed: int) -> GenerationRequest:
        """Return the request for a prompt that is rendered already, with no chat format."""
        functions = self._functions()
        schema = self.response_format.wanted()
        forced = self.tool_choice not in ("auto", "none")
        grammar = None
        several = self.parallel_tool_calls and not isinstance(self.tool_choice, Tool)
        if forced or schema is not None:
            grammar = json_grammar(
                None if forced else schema, {function.name: function.parameters for function in functions}, several
            )
        calls = {
            "functions": {function.name: function.strings for function in functions},
            "most_calls": None if several else 1,
        }
        return self._for_prompt(vocabulary, prompt_ids, index, seed, None, grammar=grammar, **calls)

    def top_logprobs_wanted(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    def fingerprint(self, index: int) -> str | None:
        return self.toploc_verification_fingerprint_to_validate

    def turns_and_replayed_text(self) -> tuple[list[Message], str]:
        """A last answer that has a fingerprint to validate is replayed as it was generated, with no end of turn."""
        turns = parse_turns(self.messages, "messages")
        if self.fingerprint(0) is not None and len(turns) > 1 and turns[-1]["role"] == "assistant":
            return turns[:-1], turns[-1]["content"]
        return turns, ""

    def _prompt(self, vocabulary: BaseTokenizer, day: date) -> list[int]:
        turns, replayed = self.turns_and_replayed_text()
        return vocabulary.encode_prompt(turns, self.tools or None, day) + vocabulary.encode_answer(replayed)

    def _functions(self) -> list[Function]:
        choice = self.tool_choice
        functions = [tool.function for tool in self.checked_tools]
        if isinstance(choice, Tool):
            functions = [function for function in functions if function.name == choice.function.name]
        if not functions and choice not in ("auto", "none"):
            raise InputError("tool_choice asks for a function that is not in tools; list it there.")
        return [] if choice == "none" else functions


class CompletionRequest(OpenAiRequest):
    prompt: Prompt | list[Prompt]
    logprobs: Logprobs | None = None
    echo: bool = False
    suffix: Literal[""] = ""
    best_of: Literal[1] = 1

    @property
    def count(self) -> int:
        return self.n * len(_batch(self.prompt))

    @property
    def names_token_ids(self) -> bool:
        return bool(self.logit_bias) or _has_ids(self.prompt)

    @property
    def replays_text(self) -> bool:
        return self.echo and self.logprobs is not None

    def generation_request(self, index: int, vocabulary: BaseTokenizer, day: date, seed: int) -> GenerationRequest:
        prompt = _ids(_batch(self.prompt)[index // self.n], vocabulary)
        schema = self.response_format.wanted()
        grammar = None if schema is None else json_grammar(schema)
        return self._for_prompt(vocabulary, prompt, index % self.n, seed, 16, grammar=grammar, echo=self.echo)

    def top_logprobs_wanted(self) -> int | None:
        return self.logprobs


class SglangParams(Sampling):
    json_schema: Annotated[Schema, BeforeValidator(structured)] | None = None
    regex: None = None
    ebnf: None = None
    stop_token_ids: list[int] = Field(default=[], max_length=0)


class SglangRequest(ApiRequest):
    """The body of SGLang's `/generate`. A batch has a list of prompts, and a list or one value of each other field."""

    prompt: Prompt | list[Prompt] = Field(validation_alias=AliasChoices("text", "input_ids"))
    sampling_params: Annotated[
        list[SglangParams],
        Field(min_length=1, max_length=4096),
        BeforeValidator(lambda given: given if isinstance(given, list) else [given]),
    ] = [SglangParams()]
    return_logprob: Literal[False] = False
    toploc_verification_fingerprint_to_validate: str | list[str | None] | None = None

    @model_validator(mode="after")
    def _check_batch(self) -> Self:
        prompts = len(_batch(self.prompt))
        fingerprints = self.toploc_verification_fingerprint_to_validate
        if len(self.sampling_params) not in (1, prompts) or len({params.n for params in self.sampling_params}) > 1:
            raise InputError("sampling_params does not match the prompts; give one, or one for each with the same n.")
        if isinstance(fingerprints, list) and len(fingerprints) != prompts:
            raise InputError(f"There are {len(fingerprints)} fingerprints for {prompts} prompts; give one for each.")
        return self

    @property
    def count(self) -> int:
        return self.sampling_params[0].n * len(_batch(self.prompt))

    @property
    def names_token_ids(self) -> bool:
        return any(params.logit_bias for params in self.sampling_params) or _has_ids(self.prompt)

    @property
    def is_batch(self) -> bool:
        return self.count > 1 or _batch(self.prompt) is self.prompt

    def generation_request(self, index: int, vocabulary: BaseTokenizer, day: date, seed: int) -> GenerationRequest:
        which, number = divmod(index, self.sampling_params[0].n)
        sampling = self.sampling_params[which % len(self.sampling_params)]
        grammar = None if sampling.json_schema is None else json_grammar(sampling.json_schema)
        prompt = _ids(_batch(self.prompt)[which], vocabulary)
        return sampling._for_prompt(vocabulary, prompt, number, seed, 128, grammar=grammar)

    def fingerprint(self, index: int) -> str | None:
        given = self.toploc_verification_fingerprint_to_validate
        return given[index // self.sampling_params[0].n] if isinstance(given, list) else given


def _batch(prompt: Any) -> list[Prompt]:
    return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]


def _has_ids(prompt: Any) -> bool:
    return not all(isinstance(member, str) for member in _batch(prompt))


def _ids(prompt: Prompt, vocabulary: BaseTokenizer) -> list[int]:
    return vocabulary.encode(prompt) if isinstance(prompt, str) else prompt
