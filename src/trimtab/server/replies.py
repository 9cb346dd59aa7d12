"""Writes answers as JSON, whole or streamed. An object that ends exactly one answer carries its receipt."""

import itertools
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

from trimtab.engine.request import Finish, finish_of, settled_of
from trimtab.engine.sequence import Logprob, Sequence
from trimtab.proofs.receipt import ProofEvidence
from trimtab.server.requests import ChatRequest, OpenAiRequest, SglangRequest
from trimtab.server.service import ServedModel, Update

Json = dict[str, Any]


class Reply(ABC):
    prefix = ""

    def __init__(self, model: ServedModel, sequences: list[Sequence], request: Any) -> None:
        self.model = model
        self.sequences = sequences
        self.request = request
        self.id = self.prefix + uuid.uuid4().hex
        self.created = int(time.time())
        # What each answer has been sent so far: characters, logprobs, and the characters of those logprobs' tokens.
        self._characters = Counter[int]()
        self._logprobs = Counter[int]()
        self._offsets = Counter[int]()
        self._thought = Counter[int]()  # and the characters of its reasoning

    @abstractmethod
    def whole(self, updates: list[Update]) -> Json | list[Json]: ...

    @abstractmethod
    def pieces(self, update: Update) -> list[Json]:
        """Return the events of a stream for what an answer has gained."""

    def opening(self) -> list[Json]:
        return []

    def closing(self) -> list[Json]:
        return []

    def failure(self, body: Json) -> Json:
        """Return the last event of a stream that an error ends."""
        return body

    def _delta(self, update: Update) -> tuple[str, list[Logprob], Finish | None]:
        """Return what the answer has gained since the last call."""
        number = update.number
        sequence = update.sequence
        finish = finish_of(sequence.request, sequence.output) if update.is_last else None
        text = finish.text if finish else settled_of(sequence.request, sequence.output)[1]
        text = text[self._characters[number] :]
        logprobs = sequence.logprobs[self._logprobs[number] :]
        self._characters[number] += len(text)
        self._logprobs[number] += len(logprobs)
        return text, logprobs, finish

    def _new_reasoning(self, update: Update, finish: Finish | None) -> str:
        reasoning = finish.reasoning if finish else settled_of(update.sequence.request, update.sequence.output)[0]
        return reasoning[self._thought[update.number] :]


class OpenAiReply(Reply):
    kinds: tuple[str, str]  # of a whole response, and of a piece
    request: OpenAiRequest

    @property
    def _heading(self) -> Json:
        kind = self.kinds[self.request.stream]
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model.name}

    def whole(self, updates: list[Update]) -> Json:
        choices = [self._choice(update, *self._delta(update)) for update in updates]
        response = self._heading | {"choices": choices, "usage": self._usage()} | self._extras(updates[0])
        for holder, update in zip(choices if len(choices) > 1 else [response], updates, strict=True):
            holder |= _receipt(update.evidence)
        return response

    def pieces(self, update: Update) -> list[Json]:
        delta = self._delta(update)
        if not (any(delta) or self._new_reasoning(update, None)):
            return []
        piece = self._heading | {"choices": [self._choice(update, *delta)]}
        return [piece | self._extras(update) | _receipt(update.evidence) if update.is_last else piece]

    def closing(self) -> list[Json]:
        usage = self._heading | {"choices": [], "usage": self._usage()}
        return [usage] if self.request.stream_options.include_usage else []

    def _choice(self, update: Update, text: str, logprobs: list[Logprob], finish: Finish | None) -> Json:
        listed = None if update.sequence.top_logprobs is None else self._logprobs_json(update.number, logprobs)
        fields = {"index": update.number, "logprobs": listed, "finish_reason": finish.reason if finish else None}
        return fields | self._content(text, finish, update.evidence)

    @abstractmethod
    def _content(self, text: str, finish: Finish | None, evidence: ProofEvidence | None) -> Json: ...

    @abstractmethod
    def _logprobs_json(self, number: int, logprobs: list[Logprob]) -> Json: ...

    def _extras(self, update: Update) -> Json:
        return {}

    def _usage(self) -> Json:
        firsts = self.sequences[:: self.request.n]  # a prompt counts once
        read = sum(len(sequence.request.prompt_ids) for sequence in firsts)
        written = sum(len(sequence.output.token_ids) for sequence in self.sequences)
        details = {"prompt_tokens_details": {"cached_tokens": sum(sequence.cached_tokens for sequence in firsts)}}
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written} | details

    def _token(self, token: int) -> str:
        tokenizer = self.model.tokenizer
        return tokenizer.decode([token])


class ChatReply(OpenAiReply):
    prefix = "chatcmpl-"
    kinds = ("chat.completion", "chat.completion.chunk")
    request: ChatRequest

    def opening(self) -> list[Json]:
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._heading | {"choices": [{"index": number} | choice]} for number in range(len(self.sequences))]

    def _choice(self, update: Update, text: str, logprobs: list[Logprob], finish: Finish | None) -> Json:
        choice = super()._choice(update, text, logprobs, finish)
        more = self._new_reasoning(update, finish)
        if more:
            choice["delta" if self.request.stream else "message"]["reasoning_content"] = more
            self._thought[update.number] += len(more)
        return choice

    def _content(self, text: str, finish: Finish | None, evidence: ProofEvidence | None) -> Json:
        message: Json = {"content": text}
        if finish and finish.calls:
            message["content"] = text or None
            message["tool_calls"] = [
                # Mistral's template takes back only ids of nine letters and digits.
                {"id": uuid.uuid4().hex[:9], "type": "function", "function": call._asdict()}
                | ({"index": number} if self.request.stream else {})
                for number, call in enumerate(finish.calls)
            ]
        if evidence:
            message |= _fork_fields(list(filter(None, evidence.fingerprints)), evidence)
        return {"delta": message} if self.request.stream else {"message": {"role": "assistant"} | message}

    def _logprobs_json(self, number: int, logprobs: list[Logprob]) -> Json:
        def entry(token: int, value: float) -> Json:
            return {"token": self._token(token), "logprob": value, "bytes": list(self.model.tokenizer.spell(token))}

        said = [entry for entry in logprobs if entry.token not in self.model.tokenizer.stop_ids]
        content = [
            entry(token, value) | {"top_logprobs": [entry(*rival) for rival in top]} for token, value, top in said
        ]
        return {"content": content}

    def _extras(self, update: Update) -> Json:
        listed = {"input_ids": update.sequence.request.prompt_ids, "output_ids": update.sequence.output.token_ids}
        return {name: ids for name, ids in listed.items() if getattr(self.request, f"return_{name}")}


class CompletionReply(OpenAiReply):
    prefix = "cmpl-"
    kinds = ("text_completion", "text_completion")

    def __init__(self, model: ServedModel, sequences: list[Sequence], request: Any) -> None:
        super().__init__(model, sequences, request)
        self._to_echo = {number for number, sequence in enumerate(sequences) if sequence.request.echo}

    def _choice(self, update: Update, *delta: Any) -> Json:
        """Put the prompt before an answer's first piece."""
        if update.number not in self._to_echo:
            return super()._choice(update, *delta)
        self._to_echo.remove(update.number)
        prompt = update.sequence.request.prompt_ids
        tokenizer = self.model.tokenizer
        echoed = tokenizer.echo(prompt)
        first = self._token(prompt[0])
        self._offsets[update.number] = len(tokenizer.echo(prompt[:1]))
        scored = self._logprobs_json(update.number, update.sequence.prompt_logprobs)
        self._offsets[update.number] = len(echoed)
        choice = super()._choice(update, *delta)
        listed = choice["logprobs"]
        if listed:
            unscored = {"tokens": first, "token_logprobs": None, "top_logprobs": None, "text_offset": 0}
            choice["logprobs"] = {key: [unscored[key], *scored[key], *own] for key, own in listed.items()}
        return choice | {"text": echoed + choice["text"]}

    def _content(self, text: str, finish: Finish | None, evidence: ProofEvidence | None) -> Json:
        return {"text": text}

    def _logprobs_json(self, number: int, logprobs: list[Logprob]) -> Json:
        tokens = [self._token(entry.token) for entry in logprobs]
        *offsets, self._offsets[number] = itertools.accumulate(map(len, tokens), initial=self._offsets[number])
        return {
            "tokens": tokens,
            "token_logprobs": [entry.value for entry in logprobs],
            "top_logprobs": [{self._token(token): value for token, value in entry.likeliest} for entry in logprobs],
            "text_offset": offsets,
        }


class SglangReply(Reply):
    request: SglangRequest

    def whole(self, updates: list[Update]) -> Json | list[Json]:
        return list(map(self._so_far, updates)) if self.request.is_batch else self._so_far(updates[0])

    def pieces(self, update: Update) -> list[Json]:
        return [self._so_far(update)] if any(self._delta(update)) else []

    def _so_far(self, update: Update) -> Json:
        sequence = update.sequence
        output = update.sequence.output
        meta: Json = {
            "id": self.id,
            "model": self.model.name,
            "finish_reason": None,
            "cached_tokens": sequence.cached_tokens,
        }
        meta |= {"prompt_tokens": len(sequence.request.prompt_ids), "completion_tokens": len(output.token_ids)}
        if update.is_last:
            meta["finish_reason"] = (
                {"type": "stop", "matched": output.stopped_at or output.token_ids[-1]}
                if finish_of(sequence.request, output).reason == "stop"
                else {"type": "length", "length": len(output.token_ids)}
            )
            meta |= {"origin_input_ids": sequence.request.prompt_ids, "output_token_ids": output.token_ids}
        if update.evidence:
            meta |= _fork_fields(update.evidence.fingerprints, update.evidence)
        return {"text": output.text, "index": update.number, "meta_info": meta} | _receipt(update.evidence)


def _fork_fields(fingerprints: list[str | None], evidence: ProofEvidence) -> Json:
    """Return the fields that the TOPLOC fork of SGLang adds."""
    return {
        "toploc_verification_fingerprints": fingerprints,
        "toploc_verification_fingerprint_validation_result": evidence.validation,
    }


def _receipt(evidence: ProofEvidence | None) -> Json:
    return {"receipt": evidence.receipt.model_dump(mode="json")} if evidence else {}
