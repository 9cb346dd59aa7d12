"""What a server states about one answer, and how it proves that. Nothing is believed until it has been replayed."""

import json
from dataclasses import asdict, dataclass
from datetime import date
from importlib.metadata import version
from typing import NamedTuple, Self

from pydantic import Field

from trimtab.engine.decoding import Decoder
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.lossy_config import Data, KVType, LossyConfig
from trimtab.engine.request import GenerationRequest, Stops, TokenId
from trimtab.engine.sampling import SamplingParams
from trimtab.engine.sequence import Sequence
from trimtab.proofs.toploc import TOPK, Bits, check_encoded, encode_proof, to_bits
from trimtab.system.terminal import note

FORMAT_VERSION = 4
# A format version fixes the arithmetic: these types run from their own bits, and the others are widened to Q8_0.
NATIVE_TYPES = {"F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"}
NATIVE_TYPES |= {"Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"}
NATIVE_TYPES |= {"IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"}
CHUNK = 32  # decoding steps in one proof


class EngineRecord(Data):
    name: str
    context: int = Field(ge=1)
    setting: LossyConfig | None = None  # None if the model ran exactly
    thresholds: str | None = None  # a digest of the setting's thresholds
    kv_cache: KVType = "f16"
    # These change no result.
    version: str | None = None
    kernels: str | None = None
    threads: int | None = None
    drafts: bool | None = None

    @property
    def lossy(self) -> str:
        """What was traded for speed or memory, in words. It is empty if the model ran exactly."""
        traded = []
        if self.setting and self.setting != LossyConfig():
            traded.append(self.setting.describe())
        if self.kv_cache == "int8":
            traded.append("an int8 KV cache")
        return ", ".join(traded)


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
    def arithmetic(self) -> tuple[int, KVType]:
        return self.format_version, self.engine.kv_cache

    @property
    def run_ids(self) -> list[int]:
        """The tokens that have states. The last output token is sampled, and never run."""
        return self.prompt_ids + self.output_ids[:-1]


def chunks_of(bits: Bits, prompt_tokens: int) -> list[Bits]:
    """Cut states, [tokens, hidden], as the TOPLOC library does: the prompt's, and then decoding steps' in groups."""
    return [bits[:prompt_tokens], *(bits[first : first + CHUNK] for first in range(prompt_tokens, len(bits), CHUNK))]


class ProofEvidence(NamedTuple):
    receipt: Receipt
    fingerprints: list[str | None]  # by output token. Only the first and the last have one
    validation: str | None  # JSON


@dataclass(frozen=True)
class Prover:
    model_sha256: str
    engine: EngineRecord
    topk: int  # the values in a fingerprint

    @classmethod
    def of(cls, decoder: Decoder, model: GgufModel, topk: int | None) -> Self:
        engine = decoder.engine
        topk = topk or TOPK
        if topk > engine.hparams.hidden:
            note(f"A state has only {engine.hparams.hidden} values, so a fingerprint takes them all.")
        record = EngineRecord(
            name="trimtab",
            context=engine.context,
            setting=decoder.lossy_config,
            thresholds=decoder.lossy.digest if decoder.lossy else None,
            kv_cache=engine.kv_cache,
            version=version("trimtab"),
            kernels=engine.kernels,
            threads=engine.threads,
            drafts=bool(decoder.drafter),
        )
        return cls(model.file.sha256(), record, topk)

    def evidence(self, sequence: Sequence, day: date, to_validate: str | None) -> ProofEvidence:
        """Return the evidence for a finished sequence, and free its states."""
        assert sequence.states is not None
        bits = to_bits(sequence.states)
        sequence.states = None
        first = len(sequence.request.prompt_ids) - 1
        fingerprints = [
            encode_proof(bits[place], self.topk) if place in (first, len(bits) - 1) else None
            for place in range(first, len(bits))
        ]
        prompt_proof, *output_proofs = map(encode_proof, chunks_of(bits, first + 1))
        receipt = Receipt(
            **dict(sequence.request),
            format_version=FORMAT_VERSION,
            model_sha256=self.model_sha256,
            engine=self.engine,
            day=day,
            output_ids=sequence.output.token_ids,
            prompt_proof=prompt_proof,
            output_proofs=list(output_proofs),
        )
        return ProofEvidence(
            receipt, fingerprints, self._validate(bits[: first + 1], to_validate) if to_validate else None
        )

    def _validate(self, bits: Bits, fingerprint: str) -> str | None:
        """Compare with the replay's last two states, since the answer's last token may have been replayed too."""
        checks = [check_encoded(state, fingerprint, self.topk) for state in bits[-2:]]
        nearest = min(filter(None, checks), key=lambda found: (found.exp_mismatches, found.mant_err_mean), default=None)
        return json.dumps(asdict(nearest)) if nearest else None
