"""The routes that turn text into token ids and back. They take vLLM's fields and llama.cpp's."""

from collections.abc import Callable

from fastapi import APIRouter, Depends, Request, Response
from pydantic import AliasChoices, Field
from starlette.concurrency import run_in_threadpool

from trimtab.engine.request import TokenId
from trimtab.errors import InputError
from trimtab.server.requests import Body
from trimtab.server.wire import as_json, read_body
from trimtab.text.gguf_tokenizer import GgufTokenizer

MOST_CHARACTERS = 250_000  # or ids. A harness tokenizes whole documents, so the context is no limit here


class Tokenize(Body):
    text: str = Field(max_length=MOST_CHARACTERS, validation_alias=AliasChoices("prompt", "content"))
    add_special: bool | None = Field(default=None, validation_alias=AliasChoices("add_special_tokens", "add_special"))
    prompt: str | None = None  # vLLM's name, under which BOS is added by default


class Detokenize(Body):
    tokens: list[TokenId] = Field(max_length=MOST_CHARACTERS)


def token_routes(tokenizer: GgufTokenizer, context: int, most_bytes: int, check: Callable[[], None]) -> APIRouter:
    """Return a router with these routes. `check` runs before each of them, and may refuse it."""
    routes = APIRouter()
    checked = [Depends(check)]

    @routes.post("/tokenize", dependencies=checked)
    async def tokenize(request: Request) -> Response:
        body = Tokenize.model_validate_json(await read_body(request, most_bytes))
        adds = body.prompt is not None if body.add_special is None else body.add_special
        ids = await run_in_threadpool(tokenizer.encode if adds else tokenizer.encode_piece, body.text)
        return as_json({"tokens": ids, "count": len(ids), "max_model_len": context})

    @routes.post("/detokenize", dependencies=checked)
    async def detokenize(request: Request) -> Response:
        ids = Detokenize.model_validate_json(await read_body(request, most_bytes)).tokens
        if max(ids, default=0) >= len(tokenizer.tokens):
            raise InputError(f"A token id is outside the model's {len(tokenizer.tokens):,}; use its own tokenizer.")
        return as_json(dict.fromkeys(("prompt", "content"), await run_in_threadpool(tokenizer.decode, ids)))

    @routes.get("/tokenizer_info", dependencies=checked)
    async def tokenizer_info() -> Response:
        return as_json({**tokenizer.named, "chat_template": tokenizer.chat_template})

    return routes
