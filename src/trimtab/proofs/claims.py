"""Reads what a server said from saved responses. A whole response is read as a stream of one piece."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError, model_validator

from trimtab.data.json_files import read_values
from trimtab.errors import InputError, reason
from trimtab.proofs.events import ENDINGS, Event, WholeResponse, grouped_by_stream, is_event, tell_the_same
from trimtab.text.calls import Call, qualified_name

COVERED = ("role", "content", "reasoning_content", "tool_calls")  # the fields of a message that are verified


@dataclass
class Claim:
    """What a response states about one of its answers."""

    origin: str
    text: str = ""
    reasoning: str = ""
    so_far: str = ""
    calls: dict[int, Call] = field(default_factory=dict)
    finish_reason: str | None = None
    ids: dict[str, list[int]] = field(default_factory=dict)  # any that stand outside the receipt, by its names
    receipt: Any = None
    oddity: str | None = None  # something that a client could show, and no receipt covers
    error: str | None = None  # the server's words, if it gave up


@dataclass
class SavedResponse:
    claims: dict[int, Claim] = field(default_factory=dict)
    billed: dict[int | None, "_Usage"] = field(default_factory=dict)  # for each answer, or under None for all

    @property
    def unfinished(self) -> list[Claim]:
        return [claim for claim in self.claims.values() if not claim.finish_reason]

    def could_answer(self, count: int) -> bool:
        """Say whether it fits a request for so many answers. An error can come before some of them have begun."""
        has_failed = any(claim.error for claim in self.claims.values())
        return len(self.claims) == count or (has_failed and len(self.claims) < count)


def read_responses(path: Path) -> list[SavedResponse]:
    responses: list[SavedResponse] = []
    latest: dict[str | None, SavedResponse] = {}
    for origin, piece in _pieces(path):
        if piece._error and responses and responses[-1].unfinished:  # the error ends that stream
            for claim in responses[-1].unfinished:
                claim.finish_reason = "error"
                claim.error = piece._error
            continue
        response = latest.get(piece.id)
        # An answer that starts again belongs to another response with the same id.
        if not response or any(response.claims.get(other.index, Claim("")).finish_reason for other in piece.choices):
            response = SavedResponse()
            responses.append(response)
            latest[piece.id] = response
        if piece.usage:
            response.billed[piece.choices[0].index if isinstance(piece.usage, _Meta) else None] = piece.usage
        for choice in piece.choices:
            _extend(response.claims.setdefault(choice.index, Claim(origin)), choice, piece)
    if not responses or not all(response.claims for response in responses):
        raise InputError(f"{path} holds no answer, or a response without one; save each response's whole JSON.")
    return responses


class _Function(BaseModel):
    name: str | None = None
    arguments: str | None = None


class _SavedCall(BaseModel):
    index: int | None = None
    function: _Function


class _SavedMessage(BaseModel):
    role: str | None = None
    content: str | None = None
    tool_calls: list[_SavedCall] | None = None
    function_call: Any = None
    refusal: Any = None
    reasoning_content: str | None = None
    reasoning: Any = None
    audio: Any = None


class _Choice(BaseModel):
    index: int = 0
    text: str | None = None
    message: _SavedMessage | None = None
    delta: _SavedMessage | None = None
    finish_reason: str | None = None
    receipt: Any = None
    so_far: str | None = None  # in `/generate`'s stream

    @model_validator(mode="after")
    def _check_one_text(self) -> Self:
        # Otherwise the text that a client shows could be only a part of what is verified.
        if [self.text, self.message, self.delta].count(None) < 2:
            raise ValueError("a choice has more than one of text, message and delta")
        return self


class _Usage(BaseModel):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    total_tokens: int = 0


class _Piece(BaseModel):
    id: str | None = None
    choices: list[_Choice]
    usage: _Usage | None = None
    input_ids: list[int] | None = None
    output_ids: list[int] | None = None
    receipt: Any = None
    _oddity: str | None = None
    _error: str | None = None  # the server's words, if it sent those in place of an answer


class _Finish(BaseModel):
    type: str


class _Meta(_Usage):
    id: str | None = None
    finish_reason: _Finish | None = None
    origin_input_ids: list[int] | None = None
    output_token_ids: list[int] | None = None


class _Generated(BaseModel):
    """A response of `/generate`, where each piece of a stream repeats the text so far."""

    text: str
    index: int = 0
    meta_info: _Meta
    receipt: Any = None

    def as_piece(self) -> _Piece:
        meta = self.meta_info
        choice = _Choice(index=self.index, receipt=self.receipt, so_far=self.text)
        if meta.finish_reason:
            choice.text = self.text
            choice.finish_reason = meta.finish_reason.type
        return _Piece(
            id=meta.id, choices=[choice], usage=meta, input_ids=meta.origin_input_ids, output_ids=meta.output_token_ids
        )


def _as_piece(response: WholeResponse) -> _Piece:
    def text(type: str) -> str:
        return "".join(item.text for item in response.output if item.type == type)

    calls = [
        _SavedCall(function=_Function(name=qualified_name(item.namespace, item.name or ""), arguments=item.arguments))
        for item in response.output
        if item.type == "function_call"
    ]
    role = next((item.role for item in response.output if item.role not in (None, "assistant")), None)
    message = _SavedMessage(role=role, content=text("message"), reasoning_content=text("reasoning"), tool_calls=calls)
    reason = "length" if response.status != "completed" else "tool_calls" if calls else "stop"
    usage = None
    if response.usage:
        usage = _Usage(
            prompt_tokens=max(response.usage.input_tokens, response.usage.cache_write_tokens),
            completion_tokens=max(response.usage.output_tokens, response.usage.reasoning_tokens),
            total_tokens=response.usage.total_tokens,
        )
    choice = _Choice(message=message, finish_reason=reason)
    piece = _Piece(id=response.id, choices=[choice], usage=usage, receipt=response.receipt)
    if not all(item.is_plain for item in response.output):
        piece._oddity = "a part that is not plain text"
    return piece


def _failed(origin: str, error: Any = None) -> _Piece:
    """Return an answer that fails alone, for want of a receipt."""
    piece = _Piece(id=origin, choices=[_Choice(finish_reason="error")])
    if error:
        piece._error = str(error.get("message", error) if isinstance(error, dict) else error)
    return piece


def _piece_of(origin: str, value: Any) -> _Piece:
    fields = value.keys() if isinstance(value, dict) and "choices" not in value else set()
    if fields == {"error"}:
        return _failed(origin, value["error"])
    if "meta_info" in fields:
        return _Generated.model_validate(value).as_piece()
    if "output" in fields:
        return _as_piece(WholeResponse.model_validate(value))
    return _Piece.model_validate(value)


def _piece_of_stream(origin: str, values: list[Any]) -> _Piece:
    *before, last = map(Event.model_validate, values)
    if last.type not in ENDINGS or not last.response:
        return _failed(origin)
    piece = _as_piece(last.response)
    if before and not tell_the_same(before, last.response.output):
        piece._oddity = "events that say otherwise than the last"
    return piece


def _pieces(path: Path) -> Iterator[tuple[str, _Piece]]:
    for origin, values in grouped_by_stream(read_values(path)):
        try:
            yield origin, _piece_of_stream(origin, values) if is_event(values[0]) else _piece_of(origin, values[0])
        except ValidationError as error:
            raise InputError(f"{origin}: not a response ({reason(error)}); save the server's JSON as it is.") from None


def _extend(claim: Claim, choice: _Choice, piece: _Piece) -> None:
    has_begun = claim.text or claim.reasoning or claim.calls
    if sum(other.index == choice.index for other in piece.choices) > 1 or (choice.message and has_begun):
        claim.oddity = "a second choice with the same index"
    claim.oddity = piece._oddity or claim.oddity
    claim.error = piece._error
    if choice.so_far is not None:
        if not choice.so_far.startswith(claim.so_far):
            claim.oddity = "text that a later event takes back"
        claim.so_far = choice.so_far
    claim.text += choice.text or ""
    message = choice.message or choice.delta
    if message:
        others = [name for name, value in message if value and name not in COVERED]
        if others or message.role not in (None, "assistant"):
            claim.oddity = others[0] if others else "another role than the assistant's"
        claim.text += message.content or ""
        claim.reasoning += message.reasoning_content or ""
        for number, call in enumerate(message.tool_calls or []):
            key = number if choice.message or call.index is None else call.index
            name, arguments = claim.calls.get(key, ("", ""))
            claim.calls[key] = Call(name + (call.function.name or ""), arguments + (call.function.arguments or ""))
    claim.finish_reason = choice.finish_reason
    claim.receipt = choice.receipt or piece.receipt
    if choice is piece.choices[0]:
        listed = {"prompt_ids": piece.input_ids, "output_ids": piece.output_ids}
        claim.ids |= {name: ids for name, ids in listed.items() if ids is not None}
