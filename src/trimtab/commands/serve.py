"""`trimtab serve`: a model, a route or a decider behind an HTTP API."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from trimtab.commands.engine_options import (
    INLINE_REASONING,
    ROUTABLE,
    DecodingOptions,
    load_stage,
    model_name,
    open_stages,
)
from trimtab.errors import InputError, needs_extra
from trimtab.system.terminal import note
from trimtab.values import Name, OneOrMore, Size, bytes_of, listed

if TYPE_CHECKING:
    from fastapi import FastAPI

    from trimtab.server.access import Access


def _origin(text: str) -> str:
    """Return an origin as browsers send it."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*?#@,\s]+", origin):
        raise ValueError(f"{text!r} is not an origin; write one with no path, like http://localhost:3000")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _host(text: str) -> str:
    """Return a host's name, without any port."""
    found = re.fullmatch(r"(\*|[\w.-]+?)\.?(:\d+)?", text.lower(), re.ASCII)
    if not found:
        raise ValueError(f"{text!r} is not a host's name; write one with no scheme or path, like llm.example.com")
    return found[1]


def _keys(given: list[str] | str | None) -> list[str] | str | None:
    if given is not None and not all(listed(given)):
        raise ValueError("a key is empty; give one with some characters")
    return given


class ServeOptions(DecodingOptions):
    model: Name = Field(description=ROUTABLE)
    host: str = Field(default="127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="The port to listen on. 0 takes any free one.")
    api_key: Annotated[list[str] | str | None, AfterValidator(_keys)] = Field(
        default=None, repr=False, description="A bearer token that clients may send. By default $TRIMTAB_API_KEY."
    )
    no_api_key: bool = Field(default=False, description="Serve with no key, even where other machines can connect.")
    allowed_host: Annotated[list[Annotated[str, AfterValidator(_host)]], OneOrMore] = Field(
        default=[], description="Answer requests for this host name too, such as a proxy's. * allows any."
    )
    cors_origin: Annotated[list[str], OneOrMore, AfterValidator(lambda texts: list(map(_origin, texts)))] = Field(
        default=[], description="Let web pages from this origin call the server. * allows any."
    )
    parallel: int = Field(default=8, ge=1, le=256, description="The most answers that are decoded together.")
    max_queue: int = Field(default=64, ge=0, description="The most answers that wait for a slot. More get a 429.")
    max_body: Size = Field(default="2MB", description="The largest request body. A larger one gets a 413.")
    inline_reasoning: bool = Field(default=False, description=INLINE_REASONING)
    toploc_verification: bool = Field(default=False, description="Add a receipt and fingerprints to each answer.")
    toploc_verification_topk: int | None = Field(
        default=None, ge=1, description="Values in a TOPLOC fingerprint. By default 128, which receipts always take."
    )

    @model_validator(mode="after")
    def _check_topk(self) -> Self:
        if self.toploc_verification_topk and not self.toploc_verification:
            raise InputError("--toploc-verification-topk is for fingerprints; give --toploc-verification too.")
        return self

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.api_key and self.no_api_key:
            raise InputError("--no-api-key asks for an open server; leave it or --api-key out.")
        return self

    def accepted_keys(self) -> list[str]:
        inherited = "" if self.no_api_key else os.environ.get("TRIMTAB_API_KEY", "")
        return listed(self.api_key or inherited or [])


class ServeResult(BaseModel):
    url: str


def serve(options: ServeOptions, on_ready: Callable[[str], object] | None = None) -> ServeResult:
    """Answer over HTTP until Ctrl-C. Or, given `on_ready`, call it with the URL, and serve until it returns."""
    with needs_extra("serve"):
        from trimtab.server.access import Access
        from trimtab.server.hosting import hosting, listen, wait_for_ctrl_c

    access = Access(options.accepted_keys(), options.allowed_host, options.cors_origin, options.host)
    name = model_name(options.model)
    with (
        listen(options.host, options.port, may_be_reached=bool(access.keys) or options.no_api_key) as listener,
        _app(options, name, access) as app,
        hosting(app, listener, options.cors_origin) as url,
    ):
        note(f"Serving {name} at {url}")
        (on_ready or wait_for_ctrl_c)(url)
    return ServeResult(url=url)


@contextmanager
def _app(options: ServeOptions, name: str, access: "Access") -> Iterator["FastAPI"]:
    from trimtab.decider import server as decider_server
    from trimtab.decider.loading import form_of, open_decider
    from trimtab.proofs.receipt import Prover
    from trimtab.routing.file import is_route
    from trimtab.server.app import make_app
    from trimtab.server.service import ServedModel, Service

    form = None if is_route(options.model) else form_of(options.model)
    if form:
        usable = {"model", "revision", "threads", "max_queue", "max_body"}
        usable |= {"host", "port", "api_key", "no_api_key", "allowed_host", "cors_origin"}
        unusable = ServeOptions.model_fields.keys() - (usable | {"context"} if form == "gguf" else usable)
        options.reject_if_set(*unusable, because="A decider runs as it is stored, and writes no text")
        decider = open_decider(options.model, threads=options.threads, context=options.context)
        yield decider_server.make_app(name, decider, options.max_queue, access, bytes_of(options.max_body))
        return
    models = []
    for stage in open_stages(options):
        decoder, tokenizer = load_stage(options, stage)
        prover = (
            Prover.of(decoder, stage.model, options.toploc_verification_topk) if options.toploc_verification else None
        )
        models.append(ServedModel(stage.name, decoder, tokenizer, options.parallel, prover, stage.rule))
    with Service(name, models, options.parallel + options.max_queue, options.inline_reasoning) as service:
        yield make_app(service, access, bytes_of(options.max_body))
