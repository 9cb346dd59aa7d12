"""What every route shares: the body's limit, errors in OpenAI's shape, and noticing that a client has left."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from fastapi import Request, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from trimtab.errors import InputError, TooLong, reason
from trimtab.server.service import Busy
from trimtab.system.terminal import note

CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "rate_limit_exceeded"}
TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


async def read_body(request: Request, most: int) -> bytes:
    body = bytearray()
    stated = int(request.headers.get("content-length", 0))
    if stated <= most:
        async for part in request.stream():
            body += part
            if len(body) > most:
                break
    if max(stated, len(body)) > most:
        raise HTTPException(413, f"The body is over {most:,} bytes; shorten it, or raise --max-body.")
    return bytes(body)


def explain(error: Exception) -> tuple[int, dict[str, Any]]:
    """Return the HTTP status of an error, and its body in OpenAI's shape."""
    error.__traceback__ = None  # its frames hold the whole request, in a cycle that is seldom collected
    param = None
    if isinstance(error, HTTPException):
        status = error.status_code
        message = error.detail
    elif isinstance(error, Busy):
        status = 429
        message = "The queue is full; try again shortly."
    elif isinstance(error, ValidationError):
        status = 400
        message = f"The request is not valid ({reason(error)}); correct it."
        param = next(map(str, error.errors()[0]["loc"]), None)
    elif isinstance(error, InputError):
        status = 400
        message = str(error)
    else:
        note(f"A request failed: {type(error).__name__}: {reason(error)}")
        status = 500
        message = "The server failed to answer; its log says why."
    code = "context_length_exceeded" if isinstance(error, TooLong) else CODES.get(status)
    kind = TYPES.get(status, "invalid_request_error")
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def refusal(error: Exception) -> Response:
    status, body = explain(error)
    return as_json(body, status, {"Retry-After": "1"} if status in (429, 503) else None)


def as_json(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


def event(*values: dict[str, Any]) -> str:
    """Return the values as server-sent events."""
    return "".join(
        (f"event: {value['type']}\n" if "type" in value else "") + f"data: {json.dumps(value)}\n\n" for value in values
    )


class WhileConnected(Response):
    """A response whose work stops when the client leaves, even if nothing has been sent to it yet."""

    def __init__(self, work: Callable[[Send], Awaitable[Response | None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(watch)
            try:
                response = await self._work(send)
            except Exception as error:
                response = refusal(error)
            if response:
                await response(scope, receive, send)
            group.cancel_scope.cancel()
