"""What a server states about one answer. Nothing in it is believed until it has been replayed."""

from datetime import date

from pydantic import Field

from trimtab.engine.lossy_config import Data, LossyConfig
from trimtab.engine.request import GenerationRequest, TokenId
from trimtab.proofs.toploc import Bits, encode_proof

FORMAT_VERSION = 1
CHUNK = 32  # decoding steps in one proof


class EngineRecord(Data):
    name: str
    context: int = Field(ge=1)
    setting: LossyConfig | None = None  # None if the model ran exactly
    thresholds: str | None = None  # a digest of the setting's
    # These change no result.
    version: str | None = None
    kernels: str | None = None
    threads: int | None = None
    drafts: bool | None = None


class Receipt(GenerationRequest):
    format_version: int = Field(ge=1, le=FORMAT_VERSION)
    model_sha256: str = Field(pattern="^([0-9a-f]{64})?$")
    engine: EngineRecord
    day: date  # a chat template may print it
    output_ids: list[TokenId]
    prompt_proof: str | None  # a null one is let through, so that the verdict can name its chunk
    output_proofs: list[str | None]

    @property
    def run_ids(self) -> list[int]:
        """The tokens that have states. The last output token is picked, and never run."""
        return self.prompt_ids + self.output_ids[:-1]


def chunks_of(bits: Bits, prompt_tokens: int) -> list[Bits]:
    """As the TOPLOC library cuts them: the prompt's states, and then the decoding steps' in groups."""
    return [bits[:prompt_tokens], *(bits[first : first + CHUNK] for first in range(prompt_tokens, len(bits), CHUNK))]


def make_receipt(
    order: GenerationRequest, output_ids: list[int], bits: Bits, model_sha256: str, engine: EngineRecord, day: date
) -> Receipt:
    first, *rest = map(encode_proof, chunks_of(bits, len(order.prompt_ids)))
    return Receipt(
        **dict(order),
        format_version=FORMAT_VERSION,
        model_sha256=model_sha256,
        engine=engine,
        day=day,
        output_ids=output_ids,
        prompt_proof=first,
        output_proofs=list(rest),
    )
