"""What every server has around its own routes: the key, the errors, `/health` and `/v1/models`."""

import hmac
import time
from collections.abc import Callable

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from trimtab.errors import InputError
from trimtab.server.wire import as_json, refusal


def frame(
    routes: APIRouter, name: str, context: int, load: Callable[[], tuple[int, int]], api_key: str | None
) -> FastAPI:
    """Return an app around the routes. `load` counts the answers that are running, and those that wait."""

    async def authorize(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), (api_key or "").encode()):
            raise HTTPException(401, "The API key is missing or wrong; send it as `Authorization: Bearer KEY`.")

    async def refuse(request: Request, error: Exception) -> Response:
        return Response(status_code=400) if isinstance(error, ClientDisconnect) else refusal(error)

    handled = dict.fromkeys((HTTPException, ValidationError, InputError, ClientDisconnect), refuse)
    app = FastAPI(openapi_url=None, exception_handlers=handled)  # type: ignore[arg-type]
    created = int(time.time())
    model = {"id": name, "object": "model", "created": created, "owned_by": "trimtab", "max_model_len": context}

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

    app.include_router(routes, dependencies=[Depends(authorize)] if api_key else [])
    return app
