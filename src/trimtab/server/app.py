"""The routes that generate text."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.responses import StreamingResponse
from starlette.types import Send

from trimtab.server import requests
from trimtab.server.access import Access, bearer_token
from trimtab.server.frame import frame
from trimtab.server.replies import ChatReply, CompletionReply, Reply, SglangReply
from trimtab.server.responses_reply import ResponsesReply
from trimtab.server.responses_request import ResponsesRequest
from trimtab.server.service import Service, Update
from trimtab.server.tokens import token_routes
from trimtab.server.wire import WhileConnected, as_json, event, explain, read_body

EVENT_STREAM = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
ROUTES: dict[str, tuple[type[requests.ApiRequest], type[Reply]]] = {
    "/v1/chat/completions": (requests.ChatRequest, ChatReply),
    "/v1/completions": (requests.CompletionRequest, CompletionReply),
    "/v1/responses": (ResponsesRequest, ResponsesReply),
    "/generate": (requests.SglangRequest, SglangReply),
}


def make_app(service: Service, access: Access, most_bytes: int) -> FastAPI:
    last = service.models[-1]  # it takes whatever a route's small model cannot
    context = last.scheduler.engine.context
    routes = token_routes(last.tokenizer, context, most_bytes, service.check_token_ids)

    def load() -> tuple[int, int]:
        running = sum(len(model.scheduler.running) for model in service.models)
        return running, max(0, service.admitted - running)

    async def generate(request: Request) -> Response:
        kind, reply = ROUTES[request.scope["route"].path]
        body = await run_in_threadpool(kind.model_validate_json, await read_body(request, most_bytes))
        return WhileConnected(partial(_answer, service, body, bearer_token(request), reply))

    for path in ROUTES:
        routes.post(path)(generate)
    return frame(routes, service.name, context, load, access, service.metrics.registry)


async def _answer(
    service: Service, request: requests.ApiRequest, key: str, kind: type[Reply], send: Send
) -> Response | None:
    async with service.answering(request, key) as job, aclosing(job.updates()) as updates:
        reply = kind(job.model, job.sequences, request)
        if request.stream:
            await StreamingResponse(_events(reply, updates), headers=EVENT_STREAM).stream_response(send)
            return None
        lasts = [update async for update in updates if update.is_last]
    return as_json(reply.whole(sorted(lasts, key=lambda update: update.number)))


async def _events(reply: Reply, updates: AsyncIterator[Update]) -> AsyncIterator[str]:
    """Yield server-sent events. Once they have begun, an error can only be one more."""
    try:
        yield event(*reply.opening())
        async for update in updates:
            pieces = reply.pieces(update)
            if pieces:
                yield event(*pieces)
        yield event(*reply.closing())
    except Exception as error:
        yield event(reply.failure(explain(error)[1]))
    yield "data: [DONE]\n\n"
