"""The routes that generate text."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from datetime import date
from functools import partial
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.types import Send

from trimtab.server import requests
from trimtab.server.frame import frame
from trimtab.server.replies import ChatReply, CompletionReply, Json, Reply, SglangReply
from trimtab.server.service import Service, Update
from trimtab.server.wire import WhileConnected, as_json, read_body, send_events

ReplyMaker = Callable[[Service, Any, Any], Reply]

ROUTES: dict[str, tuple[type[requests.Request], ReplyMaker]] = {
    "/v1/chat/completions": (requests.ChatRequest, ChatReply),
    "/v1/completions": (requests.CompletionRequest, CompletionReply),
    "/generate": (requests.SglangRequest, SglangReply),
}


def make_app(service: Service, api_key: str | None, most_bytes: int) -> FastAPI:
    routes = APIRouter()

    def load() -> tuple[int, int]:
        running = len(service.scheduler.running)
        return running, max(0, service.admitted - running)

    def add(path: str, kind: type[requests.Request], reply: ReplyMaker) -> None:
        @routes.post(path)
        async def generate(request: Request) -> Response:
            body = kind.model_validate_json(await read_body(request, most_bytes))
            return WhileConnected(partial(_answer, service, body, reply))

    for path, (kind, reply) in ROUTES.items():
        add(path, kind, reply)
    return frame(routes, service.name, service.scheduler.engine.context, load, api_key)


async def _answer(service: Service, request: requests.Request, make_reply: ReplyMaker, send: Send) -> Response | None:
    with service.room_for(request):
        sequences = await run_in_threadpool(service.prepare, request, day := date.today())
        reply = make_reply(service, sequences, request)
        async with aclosing(service.updates(request, sequences, day)) as updates:
            if request.stream:
                await send_events(_pieces(reply, updates), send)
                return None
            lasts = [update async for update in updates if update.is_last]
    return as_json(reply.whole(sorted(lasts, key=lambda update: update.number)))


async def _pieces(reply: Reply, updates: AsyncIterator[Update]) -> AsyncIterator[Json]:
    for opening in reply.opening():
        yield opening
    async for update in updates:
        if piece := reply.piece(update):
            yield piece
    for closing in reply.closing():
        yield closing
