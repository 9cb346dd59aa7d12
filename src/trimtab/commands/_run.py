"""`trimtab run` and `trimtab chat`."""

from collections.abc import Callable, Iterable

from trimtab.commands.run import ChatOptions, ChatResult, RunOptions, RunResult, SamplingOptions
from trimtab.commands.runtime import load, sampler_of
from trimtab.engine.answer import Answer
from trimtab.engine.history import trim
from trimtab.errors import InputError
from trimtab.terminal import note
from trimtab.text.template import Message

Listener = Callable[[str], object]


def run(options: RunOptions, on_text: Listener) -> RunResult:
    decoder, tokenizer = load(options)
    if not options.raw and not tokenizer.template and options.system is None:
        note("The model has no chat template, so it continues the prompt as text.")
    if options.raw or (not tokenizer.template and options.system is None):
        prompt = tokenizer.encode(options.prompt)
    else:
        prompt = tokenizer.encode_prompt([*_opening(options), Message(role="user", content=options.prompt)])
    answer, sampler = Answer(decoder, tokenizer, prompt), sampler_of(options)
    answer.write(sampler, options.max_tokens, options.stop, on_text)
    return _result(answer, sampler.seed)


def chat(options: ChatOptions, turns: Iterable[str], on_text: Listener) -> ChatResult:
    decoder, tokenizer = load(options)
    tokenizer.require_template()
    messages, sampler, answers = _opening(options), sampler_of(options), []
    for turn in turns:
        answer, asked = None, [*messages, Message(role="user", content=turn)]
        try:
            kept, prompt = trim(asked, tokenizer, decoder.engine.context, options.max_tokens)
            decoder.engine.check_room(len(prompt))
            if dropped := (len(asked) - len(kept)) // 2:
                note(f"The context is full, so the {dropped} oldest of this chat's exchanges are forgotten.")
            answer = Answer(decoder, tokenizer, prompt)
            answer.write(sampler, options.max_tokens, options.stop, on_text)
        except InputError as error:
            if answer:
                raise
            note(f"That message is left out. {error}")
        except KeyboardInterrupt:
            pass
        if answer:
            messages = [*kept, Message(role="assistant", content=answer.text)]
            answers.append(_result(answer, sampler.seed))
    return ChatResult(answers=answers)


def _opening(options: SamplingOptions) -> list[Message]:
    return [] if options.system is None else [Message(role="system", content=options.system)]


def _result(answer: Answer, seed: int) -> RunResult:
    read, decoded = len(answer.prompt) - answer.cached_tokens, len(answer.token_ids) - 1
    return RunResult(
        text=answer.text,
        token_ids=answer.token_ids,
        ending=answer.ending,
        seed=seed,
        prompt_tokens=len(answer.prompt),
        cached_tokens=answer.cached_tokens,
        prefill_tokens_per_second=read / answer.prefill_seconds if answer.prefill_seconds else None,
        decode_tokens_per_second=decoded / answer.decode_seconds if answer.decode_seconds else None,
        drafted_tokens=answer.drafts.drafted,
        accepted_tokens=answer.drafts.accepted,
        setting=answer.decoder.setting,
    )
