"""What every server has around its own routes: who may call, the errors, `/health`, `/metrics` and `/v1/models`."""

import time
from collections.abc import Callable

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trimtab.errors import InputError
from trimtab.server.access import Access
from trimtab.server.wire import as_json, refusal


def frame(
    routes: APIRouter,
    name: str,
    context: int,
    load: Callable[[], tuple[int, int]],
    access: Access,
    metrics: CollectorRegistry,
) -> FastAPI:
    """Return an app around the routes. `load` counts the answers that are running, and those that wait."""

    async def refuse(request: Request, error: Exception) -> Response:
        return Response(status_code=400) if isinstance(error, ClientDisconnect) else refusal(error)

    handled = dict.fromkeys((HTTPException, ValidationError, InputError, ClientDisconnect, Exception), refuse)
    app = FastAPI(
        openapi_url=None,
        exception_handlers=handled,  # type: ignore[arg-type]
        dependencies=[Depends(access.check_caller)],
    )
    created = int(time.time())
    model = {"id": name, "object": "model", "created": created, "owned_by": "trimtab", "max_model_len": context}

    ProcessCollector(registry=metrics)
    Gauge("trimtab_requests_running", "Answers that are running.", registry=metrics).set_function(lambda: load()[0])
    Gauge("trimtab_requests_waiting", "Answers that wait.", registry=metrics).set_function(lambda: load()[1])
    app.add_middleware(_counting, Counter("trimtab_responses", "Responses.", ["route", "status"], registry=metrics))

    @routes.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        running, waiting = load()
        return as_json({"status": "ok", "running": running, "waiting": waiting})

    @routes.get("/v1/models")
    async def models() -> Response:
        return as_json({"object": "list", "data": [model]})

    @routes.get("/v1/models/{wanted:path}")
    async def one_model(wanted: str) -> Response:
        if wanted != name:
            raise HTTPException(404, f"There is no such model; this server has {name}.")
        return as_json(model)

    app.include_router(routes, dependencies=[Depends(access.check_key)])
    return app


def _counting(app: ASGIApp, responses: Counter) -> ASGIApp:
    async def counting_app(scope: Scope, receive: Receive, send: Send) -> None:
        async def counting_send(message: Message) -> None:
            if message["type"] == "http.response.start":  # by route, since clients could make up any number of paths
                responses.labels(getattr(scope.get("route"), "path", ""), message["status"]).inc()
            await send(message)

        await app(scope, receive, counting_send)

    return counting_app
