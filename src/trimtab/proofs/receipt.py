"""What a server states about one answer. Nothing in it is believed until it has been replayed."""

from datetime import date

from pydantic import Field

from trimtab.engine.lossy_config import Data, LossyConfig
from trimtab.engine.request import GenerationRequest, Stops, TokenId
from trimtab.engine.sampling import SamplingParams
from trimtab.proofs.toploc import Bits

FORMAT_VERSION = 1
CHUNK = 32  # decoding steps in one proof


class EngineRecord(Data):
    name: str
    context: int = Field(ge=1)
    setting: LossyConfig | None = None  # None if the model ran exactly
    thresholds: str | None = None  # a digest of the setting's thresholds
    # These change no result.
    version: str | None = None
    kernels: str | None = None
    threads: int | None = None
    drafts: bool | None = None


class Receipt(GenerationRequest):
    """A request, within the bounds that a server sets, and its answer."""

    prompt_ids: list[TokenId] = Field(min_length=1)
    sampler: SamplingParams
    stop: Stops = Field(default_factory=list)
    format_version: int = Field(ge=1, le=FORMAT_VERSION)
    model_sha256: str = Field(pattern="^([0-9a-f]{64})?$")
    engine: EngineRecord
    day: date  # a chat template may print it
    output_ids: list[TokenId]
    prompt_proof: str | None  # a null one is let through, so that the verdict can name its chunk
    output_proofs: list[str | None]

    @property
    def run_ids(self) -> list[int]:
        """The tokens that have states. The last output token is sampled, and never run."""
        return self.prompt_ids + self.output_ids[:-1]


def chunks_of(bits: Bits, prompt_tokens: int) -> list[Bits]:
    """Cut states, [tokens, hidden], as the TOPLOC library does: the prompt's, and then decoding steps' in groups."""
    return [bits[:prompt_tokens], *(bits[first : first + CHUNK] for first in range(prompt_tokens, len(bits), CHUNK))]
