"""`trimtab gate`."""

from pydantic import Field

from trimtab.decider.parity import DecisionGateResult
from trimtab.evaluate.verdict import GateResult
from trimtab.options import MODEL, RUNNABLE, DataOptions
from trimtab.sae.options import SAE, SaeOptions
from trimtab.values import Location, Name, Names


class GatingOptions(DataOptions):
    max_kl: float | None = Field(default=None, ge=0, description="Fail if the mean KL, in nats, is above this.")
    generate: int = Field(default=0, ge=0, description="Also answer this many held-out prompts with each model.")


class GateOptions(SaeOptions, GatingOptions):
    sae: Names = Field(default=[], description=f"{SAE} The features that faded are then reported.")
    original: Name = Field(description=MODEL)
    candidate: Name = Field(description=f"{RUNNABLE} For a decider, also a LiteRT bundle or a device's results.")
    tokens: int | None = Field(default=None, ge=1, description="Tokens to score. By default 4096, or a decider's all.")
    out: Location | None = Field(default=None, description="The HTML report to write.")


def gate(options: GateOptions) -> GateResult | DecisionGateResult:
    """Measure how far the candidate is from the original, on records that it was not calibrated on.

    Deciders are compared by their answers to requests, and give a `DecisionGateResult`.
    """
    from trimtab.decider.gate import applies, gate_decider

    if applies(options.original, options.candidate):
        because = "A decider is judged by fixed limits on its requests"
        options.reject_if_set("max_kl", "generate", "sae", "field", because=because)
        return gate_decider(
            options.original, options.candidate, options.data, options.tokens, options.device, options.out
        )
    from trimtab.commands._gate import run

    return run(options)
