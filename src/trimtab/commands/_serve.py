"""`trimtab serve`."""

import ipaddress
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from trimtab.commands.runtime import load, open_plan
from trimtab.commands.serve import ServeOptions, ServeResult
from trimtab.decider.loading import form_of, open_decider
from trimtab.engine.decoding import Decoder
from trimtab.errors import needs_extra
from trimtab.paths import expanded, file_sha256
from trimtab.proofs.receipt import EngineRecord
from trimtab.proofs.toploc import TOPK
from trimtab.server.scheduler import Scheduler
from trimtab.server.service import Prover, Service
from trimtab.terminal import note
from trimtab.values import bytes_of

if TYPE_CHECKING:
    from fastapi import FastAPI


def run(options: ServeOptions, on_ready: Callable[[str], object] | None) -> ServeResult:
    with needs_extra("serve"):
        from trimtab.server.hosting import hosting, listen
    api_key = options.api_key or os.environ.get("TRIMTAB_API_KEY")
    name = path.absolute().name if (path := expanded(options.model)).exists() else options.model
    with listen(options.host, options.port) as listener:
        if not api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            note("Anyone who can reach this address can use the model; --api-key demands a key.")
        serving = _deciding if form_of(options.model) else _writing
        with serving(options, name, api_key) as app, hosting(app, listener) as url:
            note(f"Serving {name} at {url}")
            (on_ready or _wait_for_ctrl_c)(url)
    return ServeResult(url=url)


@contextmanager
def _writing(options: ServeOptions, name: str, api_key: str | None) -> Iterator["FastAPI"]:
    from trimtab.server.app import make_app

    plan = open_plan(options)
    decoder, tokenizer = load(options, plan)
    prover = _prover(options, plan.file.path, decoder) if options.toploc_verification else None
    with Scheduler(decoder, options.parallel, keeps_states=bool(prover)) as scheduler:
        service = Service(name, decoder.engine, tokenizer, scheduler, options.parallel + options.max_queue, prover)
        yield make_app(service, api_key, bytes_of(options.max_body))


@contextmanager
def _deciding(options: ServeOptions, name: str, api_key: str | None) -> Iterator["FastAPI"]:
    from trimtab.decider.server import make_app

    usable = {"model", "threads", "host", "port", "api_key", "max_queue", "max_body"}
    usable |= {"context"} if form_of(options.model) == "gguf" else set()
    options.reject_if_set(
        *ServeOptions.model_fields.keys() - usable, because="A decider runs as it is stored, and writes no text"
    )
    decider = open_decider(options.model, threads=options.threads, context=options.context)
    yield make_app(name, decider, options.max_queue, api_key, bytes_of(options.max_body))


def _prover(options: ServeOptions, file: Path, decoder: Decoder) -> Prover:
    engine, topk = decoder.engine, options.toploc_verification_topk or TOPK
    if topk > engine.hparams.hidden:
        note(f"A state has only {engine.hparams.hidden} values, so a fingerprint takes them all.")
    record = EngineRecord(
        name="trimtab",
        context=engine.context,
        setting=decoder.setting,
        thresholds=decoder.shortcuts.digest if decoder.shortcuts else None,
        version=version("trimtab"),
        kernels=engine.kernels,
        threads=engine.threads,
        drafts=bool(decoder.drafter),
    )
    return Prover(file_sha256(file), record, topk)


def _wait_for_ctrl_c(url: str) -> None:
    with suppress(KeyboardInterrupt):
        threading.Event().wait()
