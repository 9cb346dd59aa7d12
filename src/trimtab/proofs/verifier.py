"""Judges saved responses. All that needs no forward pass is checked first, and only what passes that is replayed."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Protocol

from pydantic import ValidationError

from trimtab.engine.grammar import Grammars
from trimtab.engine.lossy_config import LossyConfig
from trimtab.engine.request import GenerationRequest
from trimtab.errors import InputError, MissingExtra, reason
from trimtab.manifests import check_version
from trimtab.proofs.claims import Claim, Response
from trimtab.proofs.judging import EXACT, TOLERANT, judge_proofs, judge_request, judge_text, judge_tokens, judge_usage
from trimtab.proofs.receipt import FORMAT_VERSION, Receipt
from trimtab.proofs.replay import Replayer
from trimtab.proofs.verdict import Verdict
from trimtab.terminal import progress
from trimtab.text.vocabulary import Vocabulary


class SentRequest(Protocol):
    """The body that a client sent, as `server.requests` reads it."""

    @property
    def answers_per_billed_prompt(self) -> int: ...

    def generation_request(self, index: int, vocabulary: Vocabulary, day: date, seed: int) -> GenerationRequest: ...


@dataclass(frozen=True)
class Verifier:
    replayer: Replayer
    tolerant: bool
    allow_lossy: bool
    is_gguf: bool  # or the model was named as a checkpoint

    def judge(self, responses: list[Response], requests: Sequence[SentRequest]) -> tuple[list[Verdict], list[str]]:
        """Return a verdict for each answer, and what was taken on trust. Give each response's request, or none."""
        verdicts: list[Verdict] = []
        opened: list[tuple[Verdict, Receipt]] = []
        for response, sent in itertools.zip_longest(responses, requests):
            receipts = []
            for number, (index, claim) in enumerate(sorted(response.claims.items())):
                verdicts.append(verdict := Verdict(origin=claim.origin, index=index))
                if receipt := _open_receipt(verdict, claim):
                    self._judge_on_paper(verdict, receipt, claim, sent, number)
                    opened.append((verdict, receipt))
                    receipts.append(receipt)
            if len(receipts) == len(response.claims):
                judge_usage(verdicts[-len(receipts)], receipts, response, sent.answers_per_billed_prompt if sent else 1)
        if sound := [(verdict, receipt) for verdict, receipt in opened if verdict.passed]:
            self._judge_replays(sound)
        passed = [receipt for verdict, receipt in sound if verdict.passed]
        return verdicts, list(self._unchecked(passed, bool(requests)))

    def _judge_on_paper(
        self, verdict: Verdict, receipt: Receipt, claim: Claim, sent: SentRequest | None, number: int
    ) -> None:
        replayer, config = self.replayer, receipt.engine.setting
        if replayer.sha256 not in (None, receipt.model_sha256):
            cure = "" if self.is_gguf else " For another export give --quant, or for another engine --tolerant."
            return verdict.fail("model", f"The receipt names another model file, {receipt.model_sha256[:64]}.{cure}")
        if max(receipt.prompt_ids + receipt.output_ids) >= replayer.size:
            return verdict.fail("receipt", f"A token id is outside the model's {replayer.size:,}.")
        if len(receipt.run_ids) > min(replayer.context, receipt.engine.context):
            return verdict.fail("receipt", "The receipt has more tokens than the context holds.")
        if config and config != LossyConfig() and not self.allow_lossy:
            verdict.fail("lossy", f"The receipt names a lossy setting ({config.describe()}); --allow-lossy accepts it.")
        if sent:
            asked = sent.generation_request(number, replayer.vocabulary, receipt.day, receipt.sampler.seed)
            judge_request(verdict, receipt, asked)
        judge_text(verdict, receipt, claim, replayer.vocabulary)

    def _judge_replays(self, answers: list[tuple[Verdict, Receipt]]) -> None:
        limits, grammars = TOLERANT if self.tolerant else EXACT, Grammars(self.replayer.vocabulary, self.replayer.size)
        replays = self.replayer.replay([receipt for _, receipt in answers])
        for (verdict, receipt), replay in zip(progress(answers, "Verifying"), replays, strict=True):
            if isinstance(replay, InputError):
                verdict.fail("lossy", f"The receipt's setting cannot be replayed: {replay}")
                continue
            judge_proofs(verdict, receipt, replay, limits)
            try:
                judge_tokens(verdict, receipt, replay, grammars, limits.slack)
            except MissingExtra:
                raise
            except InputError as error:
                verdict.fail("token", f"The tokens cannot be picked as the receipt says. {error}")

    def _unchecked(self, receipts: list[Receipt], has_requests: bool) -> Iterator[str]:
        if receipts and not has_requests:
            yield "The prompt, sampler and seed were taken from the receipt; --request checks that they are yours."
            if any(receipt.grammar or receipt.logit_bias for receipt in receipts):
                yield "So was a schema or a logit bias, and those can force any text."
        full = [one.engine.context for one in receipts if len(one.run_ids) >= one.engine.context - 1]
        if full and (least := min(full)) < self.replayer.context:
            yield f"{len(full):,} answer(s) end at the server's own word for its context, as low as {least:,} tokens."
        if receipts and not self.replayer.sha256:
            yield "A checkpoint has no file's hash to compare."
        for config in dict.fromkeys(filter(None, (receipt.engine.setting for receipt in receipts))):
            yield f"A lossy setting was allowed: {config.describe()}."


def _open_receipt(verdict: Verdict, claim: Claim) -> Receipt | None:
    if not isinstance(claim.receipt, dict):
        cure = "A server adds them under --toploc-verification; save a stream as its chunks."
        verdict.fail("receipt", f"There is no receipt. {cure}")
        return None
    try:
        check_version("The receipt", claim.receipt, FORMAT_VERSION)
        return Receipt.model_validate(claim.receipt)
    except InputError as error:
        verdict.fail("receipt", str(error))
    except ValidationError as error:
        verdict.fail("receipt", f"The receipt is malformed ({reason(error)}).")
    return None
