"""Reads request bodies that a client saved, for `verify`."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trimtab.data.json_files import read_values
from trimtab.errors import InputError, reason
from trimtab.proofs.claims import SavedResponse
from trimtab.server.requests import ApiRequest, ChatRequest, CompletionRequest, SglangRequest
from trimtab.server.responses_request import ResponsesRequest


def read_requests(path: Path, responses: list[SavedResponse]) -> list[ApiRequest]:
    """Return the saved request of each response. One may stand for all."""
    requests = []
    for origin, body in read_values(path):
        try:
            requests.append(_kind_of(body).model_validate(body))
        except ValidationError as error:
            raise InputError(f"{origin}: not a request ({reason(error)}); save the body that was sent.") from None
    if len(requests) == 1:
        requests *= len(responses)
    asked = [request.count for request in requests]
    given = [len(response.claims) for response in responses]
    if len(asked) != len(given) or not all(map(SavedResponse.could_answer, responses, asked)):
        raise InputError(
            f"{path} asks for {sum(asked):,} answers in {len(asked):,} requests, which do not line up with the "
            f"{sum(given):,} in {len(given):,} responses; give one request, or one for each response in order."
        )
    return requests


def _kind_of(body: Any) -> type[ApiRequest]:
    """Tell from a saved body's fields which route it was sent to."""
    fields = {key for key, value in body.items() if value is not None} if isinstance(body, dict) else set()
    if "input" in fields and "messages" not in fields:
        return ResponsesRequest
    if "messages" in fields or not fields & {"prompt", "text", "input_ids"}:
        return ChatRequest
    return CompletionRequest if "prompt" in fields else SglangRequest
