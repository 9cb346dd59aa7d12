"""`trimtab verify`: whether a server's answers came from the model that it names."""

from typing import Self

from pydantic import BaseModel, Field, model_validator

from trimtab.errors import InputError
from trimtab.gguf.types import Quant
from trimtab.options import MOST_THREADS, RUNNABLE, RevisionOptions
from trimtab.proofs.verdict import Verdict
from trimtab.values import Location, Name


class VerifyOptions(RevisionOptions):
    model: Name = Field(description=RUNNABLE)
    response: Location = Field(description="A response with its receipt, a saved stream, or a JSON Lines log of them.")
    request: Location | None = Field(default=None, description="The body that was sent, or one for each response.")
    tolerant: bool = Field(default=False, description="Use the TOPLOC paper's limits, for answers of other engines.")
    allow_lossy: bool = Field(default=False, description="Accept a lossy engine setting that a receipt names.")
    quant: Quant | None = Field(default=None, description="What a checkpoint was served as: f16, q8_0 or q4_0.")
    threads: int | None = Field(default=None, ge=1, le=MOST_THREADS, description="By default, one for each core.")

    @model_validator(mode="after")
    def _check_quant(self) -> Self:
        if self.quant and self.tolerant:
            raise InputError("--tolerant runs a model as it is stored; leave --quant out.")
        return self


class VerifyResult(BaseModel):
    passed: bool
    verdicts: list[Verdict]  # one for each answer
    unchecked: list[str]  # what was taken on trust, in sentences


def verify(options: VerifyOptions) -> VerifyResult:
    """Replay the answers that a server gave, and judge by their receipts whether this model wrote them."""
    from trimtab.engine.loading import open_gguf
    from trimtab.models.gguf_source import is_gguf
    from trimtab.proofs.claims import read_responses
    from trimtab.proofs.replay import EngineReplayer, Replayer
    from trimtab.proofs.verifier import Verifier
    from trimtab.server.saved import read_requests

    responses = read_responses(options.response)
    requests = read_requests(options.request, [len(one.claims) for one in responses]) if options.request else []
    if options.tolerant and not is_gguf(options.model):
        from trimtab.commands.replay import LayerwiseReplayer

        replayer: Replayer = LayerwiseReplayer(options.model, options.threads)
    else:
        replayer = EngineReplayer(open_gguf(options.model, options.quant), options.threads)
    verifier = Verifier(replayer, options.tolerant, options.allow_lossy, is_gguf(options.model))
    verdicts, unchecked = verifier.judge(responses, requests)
    return VerifyResult(passed=all(one.passed for one in verdicts), verdicts=verdicts, unchecked=unchecked)
