"""`trimtab verify`: whether a server's answers came from the model that it names."""

from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING, Self

from pydantic import BaseModel, Field, model_validator

from trimtab.commands.engine_options import ROUTABLE
from trimtab.errors import InputError
from trimtab.formats.gguf.types import Quant
from trimtab.options import MOST_THREADS, THREADS, ModelOptions
from trimtab.proofs.verdict import Verdict
from trimtab.system.paths import expanded
from trimtab.values import Location, Name

if TYPE_CHECKING:
    from trimtab.proofs.claims import SavedResponse
    from trimtab.proofs.verifier import SentRequest


class VerifyOptions(ModelOptions):
    model: Name = Field(description=ROUTABLE)
    response: Location = Field(description="A response with its receipt, a saved stream, or a JSON Lines log of them.")
    request: Location | None = Field(
        default=None, description="The request body that was sent, or one for each response."
    )
    tolerant: bool = Field(
        default=False, description="Use the TOPLOC paper's thresholds, for the answers of other engines."
    )
    allow_lossy: bool = Field(default=False, description="Accept a lossy engine setting that a receipt names.")
    quant: Quant | None = Field(default=None, description="The type that a checkpoint was served in. By default q8_0.")
    threads: int | None = Field(default=None, ge=1, le=MOST_THREADS, description=THREADS)

    @model_validator(mode="after")
    def _check_quant(self) -> Self:
        if self.quant and self.tolerant:
            raise InputError("--tolerant runs a model as it is stored; leave --quant out.")
        return self


class VerifyResult(BaseModel):
    passed: bool
    verdicts: list[Verdict]  # one for each answer
    request_checked: bool  # or the answers may be to other prompts than were sent
    unchecked: list[str]  # what was taken on trust, in sentences


def verify(options: VerifyOptions) -> VerifyResult:
    """Replay the answers that a server gave, and judge by their receipts whether this model wrote them."""
    from trimtab.engine.loading import open_gguf
    from trimtab.models.gguf_source import is_gguf
    from trimtab.proofs.claims import read_responses
    from trimtab.proofs.replay import EngineReplayer, Replayer
    from trimtab.proofs.verifier import Verifier
    from trimtab.routing.file import is_route
    from trimtab.server.saved import read_requests

    responses = read_responses(options.response)
    requests = read_requests(options.request, responses) if options.request else []
    if is_route(options.model):
        return _verify_route(options, responses, requests)
    if options.tolerant and not is_gguf(options.model):
        from trimtab.commands.replay import LayerwiseReplayer

        replayer: Replayer = LayerwiseReplayer(options.model, options.threads)
    else:
        replayer = EngineReplayer(open_gguf(options.model, options.quant), options.threads)
    verifier = Verifier(replayer, options.tolerant, options.allow_lossy, is_gguf(options.model))
    verdicts, unchecked = verifier.judge(responses, requests)
    return _result(verdicts, unchecked, options)


def _verify_route(
    options: VerifyOptions, responses: list["SavedResponse"], requests: Sequence["SentRequest"]
) -> VerifyResult:
    """Judge each response by the model that its receipt names. One that names neither fails against the large one."""
    from trimtab.proofs.replay import EngineReplayer
    from trimtab.proofs.verifier import Verifier
    from trimtab.routing.file import read_route

    options.reject_if_set("quant", "allow_lossy", because="A route's models run exactly, as they were fitted")
    path = expanded(options.model)
    route = read_route(path)
    models = {member: member.open(path) for member in (route.small, route.large)}

    def is_small(response: "SavedResponse") -> bool:
        receipt = next(iter(response.claims.values())).receipt
        return isinstance(receipt, dict) and receipt.get("model_sha256") == route.small.sha256

    writers = [route.small if is_small(response) else route.large for response in responses]
    judged = {}
    unchecked = ["Which of the route's models should have answered was taken on trust."]
    for member in dict.fromkeys(writers):
        verifier = Verifier(EngineReplayer(models[member], options.threads), options.tolerant, False, is_gguf=True)
        own = [writer == member for writer in writers]
        found, trusted = verifier.judge(list(compress(responses, own)), list(compress(requests, own)))
        judged[member] = iter(found)
        unchecked = unchecked + [line for line in trusted if line not in unchecked]
    verdicts = [
        next(judged[writer]) for response, writer in zip(responses, writers, strict=True) for _ in response.claims
    ]
    return _result(verdicts, unchecked, options)


def _result(verdicts: list[Verdict], unchecked: list[str], options: VerifyOptions) -> VerifyResult:
    passed = all(verdict.passed for verdict in verdicts)
    return VerifyResult(passed=passed, verdicts=verdicts, request_checked=bool(options.request), unchecked=unchecked)
