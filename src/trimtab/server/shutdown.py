"""Lets answers under way finish when the server stops, and tells every other client so in OpenAI's shape."""

import asyncio
import time

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trimtab.server.wire import event, explain, refusal

STOPPING = HTTPException(503, "The server is shutting down; try again when it is back.")


class GracefulShutdown:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._under_way = 0
        self._is_stopping = False

    def drain(self, seconds: float) -> None:
        """Refuse new requests from now on, and wait up to `seconds` for the others. Call it off the event loop."""
        self._is_stopping = True
        deadline = time.monotonic() + seconds
        while self._under_way and time.monotonic() < deadline:
            time.sleep(0.01)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last: Message = {}

        async def watched(message: Message) -> None:
            nonlocal last
            await send(message)
            last = message

        self._under_way += 1
        try:
            await (refusal(STOPPING) if self._is_stopping else self._app)(scope, receive, watched)
        except asyncio.CancelledError:  # uvicorn ends what is left after the drain
            if not last:
                await refusal(STOPPING)(scope, receive, send)
            elif last.get("more_body"):
                await send({"type": "http.response.body", "body": event(explain(STOPPING)[1]).encode()})
            raise
        finally:
            self._under_way -= 1
