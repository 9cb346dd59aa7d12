"""`trimtab run` and `trimtab chat`: answers in the terminal, from the scheduler that the server uses too."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, StringConstraints, model_validator

from trimtab.commands.engine_options import (
    INLINE_REASONING,
    ROUTABLE,
    DecodingOptions,
    load_stage,
    model_name,
    open_stages,
)
from trimtab.engine.lossy_config import LossyConfig
from trimtab.errors import InputError
from trimtab.system.terminal import note
from trimtab.text.reasoning import Effort
from trimtab.text.sandbox import SANDBOX
from trimtab.text.template import Message
from trimtab.values import Name, OneOrMore

if TYPE_CHECKING:
    from trimtab.engine.request import GenerationRequest
    from trimtab.engine.scheduler import Scheduler
    from trimtab.engine.sequence import Sequence
    from trimtab.routing.file import Stage
    from trimtab.text.chat import BaseTokenizer
    from trimtab.text.gguf_tokenizer import GgufTokenizer

Listener = Callable[[str], object]
FALLBACKS = {"temperature": 0.7, "top_k": 0, "top_p": 1.0, "min_p": 0.05, "repetition_penalty": 1.0}
THINKING_FLAGS = ("reasoning_effort", "reasoning_budget", "inline_reasoning")


class SamplingOptions(DecodingOptions):
    model: Name = Field(description=ROUTABLE)
    system: str | None = Field(default=None, description="A system message.")
    max_tokens: int | None = Field(
        default=None, ge=1, description="The most tokens in an answer. By default until the context is full."
    )
    temperature: float | None = Field(
        default=None,
        ge=0,
        description="Sampling temperature. 0 always takes the likeliest token. By default the model's own, or 0.7.",
    )
    top_k: int | None = Field(
        default=None,
        ge=0,
        description="Sample from this many of the likeliest tokens. 0 allows all. By default the model's own, or 0.",
    )
    top_p: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="Sample from the likeliest tokens that together have this probability. "
        "By default the model's own, or 1.",
    )
    min_p: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="Sample from the tokens with at least this share of the likeliest one's probability. "
        "By default the model's own, or 0.05.",
    )
    seed: int | None = Field(
        default=None, description="The sampling seed. By default a new one, which the result states."
    )
    stop: Annotated[list[Annotated[str, StringConstraints(min_length=1)]], OneOrMore] = Field(
        default=[], description="End an answer before this text."
    )
    repetition_penalty: float | None = Field(
        default=None,
        ge=0.01,
        le=100,
        description="Above 1, tokens of the prompt and the answer become less likely. "
        "By default the model's own, or 1.",
    )
    reasoning_effort: Effort | None = Field(
        default=None,
        description="How hard the model reasons. none turns reasoning off. By default as its chat template has it.",
    )
    reasoning_budget: int | None = Field(default=None, ge=0, description="Close the reasoning after this many tokens.")
    inline_reasoning: bool = Field(default=False, description=INLINE_REASONING)


class RunOptions(SamplingOptions):
    prompt: str = Field(description="The user's message, or with --raw the text to continue.")
    raw: bool = Field(default=False, description="Use no chat template.")

    @model_validator(mode="after")
    def _check_raw(self) -> Self:
        if self.raw and self.system is not None:
            raise InputError("--system needs the chat template, which --raw turns off; give one of them.")
        if self.raw:
            self.reject_if_set(*THINKING_FLAGS, because="--raw continues text, and looks for no reasoning in it")
        return self


class ChatOptions(SamplingOptions):
    pass


class RunResult(BaseModel):
    text: str
    reasoning: str = ""  # the reasoning that came before the text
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
    model: str = ""  # the name of the one that wrote it


class ChatResult(BaseModel):
    answers: list[RunResult]


class _Loaded(NamedTuple):
    stage: "Stage"
    scheduler: "Scheduler"
    tokenizer: "GgufTokenizer"  # at the options' reasoning effort


class _Attempt(NamedTuple):
    """One model's answer to a prompt. Under a route there may be two."""

    model: str
    scheduler: "Scheduler"
    sequence: "Sequence"


def run(
    options: RunOptions, on_text: Listener = lambda text: None, on_reasoning: Listener = lambda text: None
) -> RunResult:
    """Answer one prompt. `on_text` gets the answer piece by piece, and `on_reasoning` the reasoning before it."""
    if not options.raw:
        SANDBOX.warm_up()
    from trimtab.routing.file import sending_on_if_too_long

    for stage in _open_stages(options):  # a route's large model is loaded only if it is needed
        _, scheduler, tokenizer = _load(options, stage)
        with sending_on_if_too_long(stage.rule):
            sequence = scheduler.new_sequence(_run_request(options, tokenizer), rule=stage.rule)
            attempt = _Attempt(stage.name, scheduler, sequence)
            _stream(attempt, options, on_text, on_reasoning)
            if sequence.is_kept:
                break
    return _result(attempt)


def chat(
    options: ChatOptions,
    turns: Iterable[str],
    on_text: Listener = lambda text: None,
    on_reasoning: Listener = lambda text: None,
) -> ChatResult:
    """Answer each of the user's turns, which is taken once the last is answered. Ctrl-C ends only the answer."""
    loaded = [_load(options, stage) for stage in _open_stages(options)]
    for model in loaded:
        model.tokenizer.require_template()
    messages = _system(options)
    seed = options.seed
    answers = []
    for turn in turns:
        try:
            kept, attempts = _chat_attempts(options, loaded, [*messages, Message(role="user", content=turn)], seed)
        except InputError as error:
            note(f"That message is left out. {error}")
            continue
        except KeyboardInterrupt:
            continue
        for attempt in attempts:
            with suppress(KeyboardInterrupt):
                _stream(attempt, options, on_text, on_reasoning)
            if attempt.sequence.is_kept is not False:
                break
        if attempt.sequence.is_kept:  # or else it was interrupted before any of it could be shown
            answer = _result(attempt)
            answers.append(answer)
            messages = [*kept, _as_turn(attempt.sequence)]
            seed = answer.seed
    return ChatResult(answers=answers)


def _open_stages(options: SamplingOptions) -> list["Stage"]:
    stages = open_stages(options)
    if len(stages) > 1 and options.temperature != 0:
        note("The route was measured on greedy answers, so its figures hold at --temperature 0.")
    return stages


def _load(options: SamplingOptions, stage: "Stage") -> _Loaded:
    from trimtab.engine.scheduler import Scheduler

    decoder, tokenizer = load_stage(options, stage)
    if options.reasoning_effort and tokenizer.template:
        tokenizer = tokenizer.at_effort(options.reasoning_effort)
    return _Loaded(stage, Scheduler(decoder, tokenizer), tokenizer)


def _run_request(options: RunOptions, tokenizer: "GgufTokenizer") -> "GenerationRequest":
    if options.raw or not (tokenizer.template or _system(options)):
        if not options.raw:
            note("The model has no chat template, so it continues the prompt as text.")
            options.reject_if_set(*THINKING_FLAGS, because="Without a chat template there is no reasoning")
        return _request(options, tokenizer, tokenizer.encode(options.prompt), options.seed, is_chat=False)
    messages = [*_system(options), Message(role="user", content=options.prompt)]
    return _request(options, tokenizer, tokenizer.encode_prompt(messages, None, date.today()), options.seed)


def _chat_attempts(
    options: ChatOptions, loaded: list[_Loaded], messages: list[Message], seed: int | None
) -> tuple[list[Message], list[_Attempt]]:
    """Return the messages that the last model has room for, and an attempt for each model that can take them."""
    from trimtab.engine.history import trim
    from trimtab.routing.file import sending_on_if_too_long

    attempts = []
    for stage, scheduler, tokenizer in loaded:
        with sending_on_if_too_long(stage.rule):
            kept, prompt = trim(messages, tokenizer, scheduler.engine, options.max_tokens, date.today())
            request = _request(options, tokenizer, prompt, seed)
            attempts.append(_Attempt(stage.name, scheduler, scheduler.new_sequence(request, rule=stage.rule)))
    return kept, attempts


def _system(options: SamplingOptions) -> list[Message]:
    return [] if options.system is None else [{"role": "system", "content": options.system}]


def _request(
    options: SamplingOptions, tokenizer: "BaseTokenizer", prompt: list[int], seed: int | None, is_chat: bool = True
) -> "GenerationRequest":
    from trimtab.engine.request import GenerationRequest
    from trimtab.engine.sampling import SamplingParams, new_seed
    from trimtab.text.chat_format import ChatFormat

    seed = new_seed() if seed is None else seed
    sampling = tokenizer.generation_defaults.sampling(options.model_dump(include=set(FALLBACKS)), FALLBACKS)
    budget = 0 if options.reasoning_effort == "none" else options.reasoning_budget  # some templates have no switch
    request = GenerationRequest(
        prompt_ids=prompt,
        repetition_penalty=sampling.pop("repetition_penalty"),
        sampler=SamplingParams(**sampling, seed=seed),
        chat_format=ChatFormat.of(tokenizer, prompt, reasoning_budget=budget) if is_chat else None,
        max_tokens=options.max_tokens,
        stop=options.stop,
    )
    return request.with_inline_reasoning() if options.inline_reasoning else request


def _stream(attempt: _Attempt, options: SamplingOptions, on_text: Listener, on_reasoning: Listener) -> None:
    """Generate the answer, and pass it on from the moment that it is known to be kept."""
    from trimtab.engine.request import finish_of, settled_of

    model, scheduler, sequence = attempt
    sent = {"reasoning": 0, "text": 0}
    is_named = model == model_name(options.model)

    def send(reasoning: str, text: str) -> None:
        nonlocal is_named
        if not sequence.is_kept:
            return
        if not is_named:
            is_named = True
            note(f"{model} answers:")
        for name, so_far, listener in (("reasoning", reasoning, on_reasoning), ("text", text, on_text)):
            more = so_far[sent[name] :]
            if more:
                sent[name] = len(so_far)
                listener(more)

    scheduler.stream(sequence, lambda _: send(*settled_of(sequence.request, sequence.output)))
    finish = finish_of(sequence.request, sequence.output)
    send(finish.reasoning, finish.text)


def _as_turn(sequence: "Sequence") -> Message:
    """Return an answer as the next prompt takes it, with its reasoning apart even if that was shown inline."""
    assert sequence.request.chat_format
    format = sequence.request.chat_format.model_copy(update={"inline_reasoning": False})
    reasoning, content, _ = format.parse(sequence.output.text, {}, "cut")
    turn = Message(role="assistant", content=content)
    return turn | {"reasoning_content": reasoning} if reasoning else turn


def _result(attempt: _Attempt) -> RunResult:
    from trimtab.engine.request import finish_of

    model, scheduler, sequence = attempt
    finish = finish_of(sequence.request, sequence.output)
    output = sequence.output
    prompt_tokens = len(sequence.request.prompt_ids)
    read = prompt_tokens - sequence.cached_tokens
    decoded = len(output.token_ids) - 1
    return RunResult(
        text=finish.text,
        reasoning=finish.reasoning,
        token_ids=output.token_ids,
        ending=output.ending or "interrupted",
        seed=sequence.request.sampler.seed,
        prompt_tokens=prompt_tokens,
        cached_tokens=sequence.cached_tokens,
        prefill_tokens_per_second=read / sequence.prefill_seconds if sequence.prefill_seconds else None,
        decode_tokens_per_second=decoded / sequence.decode_seconds if sequence.decode_seconds else None,
        drafted_tokens=sequence.drafted_tokens,
        accepted_tokens=sequence.accepted_tokens,
        setting=scheduler.decoder.lossy_config,
        model=model,
    )
