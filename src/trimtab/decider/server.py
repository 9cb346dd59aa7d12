"""Serves Kev's route, `POST /v1/systemone`. One request is answered at a time, on all the threads."""

from functools import partial

import anyio
from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CollectorRegistry
from pydantic import ValidationError
from starlette.types import Send

from trimtab.decider import schema
from trimtab.decider.decider import Decider
from trimtab.errors import InputError
from trimtab.server.access import Access
from trimtab.server.frame import frame
from trimtab.server.service import Busy
from trimtab.server.wire import WhileConnected, as_json, explain, read_body

UNPROCESSABLE = 422


def make_app(name: str, decider: Decider, max_queue: int, access: Access, most_bytes: int) -> FastAPI:
    routes = APIRouter()
    turn = anyio.Lock()

    def load() -> tuple[int, int]:
        return int(turn.locked()), turn.statistics().tasks_waiting

    async def answer(body: bytes, send: Send) -> Response:
        if sum(load()) > max_queue:
            raise Busy
        try:
            async with turn:
                request = await anyio.to_thread.run_sync(schema.DecisionRequest.model_validate_json, body)
                return as_json((await anyio.to_thread.run_sync(decider.respond, request)).model_dump())
        except (ValidationError, InputError) as error:
            return as_json(explain(error)[1], UNPROCESSABLE)

    @routes.post("/v1/systemone")
    async def systemone(request: Request) -> Response:
        return WhileConnected(partial(answer, await read_body(request, most_bytes)))

    return frame(routes, name, decider.backbone.context, load, access, CollectorRegistry())
