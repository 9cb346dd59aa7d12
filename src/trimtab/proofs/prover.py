"""The server's side of a proof: from a finished sequence's states to its receipt and fingerprints."""

import json
from dataclasses import asdict, dataclass
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple, Self

from trimtab.engine.decoding import Decoder
from trimtab.engine.sequence import Sequence
from trimtab.paths import file_sha256
from trimtab.proofs.receipt import FORMAT_VERSION, EngineRecord, Receipt, chunks_of
from trimtab.proofs.toploc import TOPK, Bits, check_encoded, encode_proof, to_bits
from trimtab.terminal import note


class Evidence(NamedTuple):
    receipt: Receipt
    fingerprints: list[str | None]  # by output token. Only the first and the last have one
    validation: str | None  # JSON


@dataclass(frozen=True)
class Prover:
    model_sha256: str
    engine: EngineRecord
    topk: int  # the values in a fingerprint

    @classmethod
    def of(cls, decoder: Decoder, file: Path, topk: int | None) -> Self:
        engine, topk = decoder.engine, topk or TOPK
        if topk > engine.hparams.hidden:
            note(f"A state has only {engine.hparams.hidden} values, so a fingerprint takes them all.")
        record = EngineRecord(
            name="trimtab",
            context=engine.context,
            setting=decoder.lossy_config,
            thresholds=decoder.lossy.digest if decoder.lossy else None,
            version=version("trimtab"),
            kernels=engine.kernels,
            threads=engine.threads,
            drafts=bool(decoder.drafter),
        )
        return cls(file_sha256(file), record, topk)

    def evidence(self, sequence: Sequence, day: date, to_validate: str | None) -> Evidence:
        """Return the evidence for a finished sequence, and free its states."""
        assert sequence.states is not None
        bits, sequence.states = to_bits(sequence.states), None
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
        return Evidence(receipt, fingerprints, self._validate(bits[: first + 1], to_validate) if to_validate else None)

    def _validate(self, bits: Bits, fingerprint: str) -> str | None:
        """Compare with the replay's last two states, since the answer's last token may have been replayed too."""
        checks = [found for state in bits[-2:] if (found := check_encoded(state, fingerprint, self.topk))]
        nearest = min(checks, key=lambda found: (found.exp_mismatches, found.mant_err_mean), default=None)
        return json.dumps(asdict(nearest)) if nearest else None
