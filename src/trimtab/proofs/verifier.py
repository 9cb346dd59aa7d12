"""Compares each receipt with what was asked, with what was said, and with what the model computes.

All that needs no forward pass is checked first, and only what passes that is replayed.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Protocol

from pydantic import ValidationError

from trimtab.engine.grammar import Grammars
from trimtab.engine.request import GenerationRequest, LogitsProcessor, finish_of
from trimtab.errors import InputError, MissingExtra, reason
from trimtab.proofs import legacy
from trimtab.proofs.claims import Claim, SavedResponse
from trimtab.proofs.receipt import CHUNK, FORMAT_VERSION, Receipt, chunks_of
from trimtab.proofs.replay import Replay, Replayer
from trimtab.proofs.toploc import TOPK, ProofCheck, check_encoded, to_bits
from trimtab.proofs.verdict import Verdict
from trimtab.system.manifests import check_version
from trimtab.system.progress import progress
from trimtab.text.chat import BaseTokenizer


@dataclass(frozen=True)
class Tolerances:
    exp_mismatches: int  # of TOPK values
    mant_err_mean: float
    mant_err_median: float
    slack: float  # by which each logit may be off

    def broken_by(self, found: ProofCheck, values: int) -> list[str]:
        figures = (
            ("exponent mismatches", found.exp_mismatches, self.exp_mismatches * values // TOPK),
            ("mean mantissa error", found.mant_err_mean, self.mant_err_mean),
            ("median mantissa error", found.mant_err_median, self.mant_err_median),
        )
        return [f"{name} {value:.3g}, limit {limit:g}" for name, value, limit in figures if value > limit]


# The engine's states have the same bits everywhere. The sampler's logarithms are NumPy's, whose last bit does not.
EXACT = Tolerances(0, 0, 0, slack=1e-4)
TOLERANT = Tolerances(38, 10, 8, slack=0.5)


class SentRequest(Protocol):
    """The body that a client sent, as `server.requests` reads it."""

    def generation_request(self, index: int, vocabulary: BaseTokenizer, day: date, seed: int) -> GenerationRequest: ...

    def as_chat(self) -> legacy.SentChat | None: ...


@dataclass(frozen=True)
class Verifier:
    replayer: Replayer
    tolerant: bool
    allow_lossy: bool
    is_gguf: bool  # or the model was named as a checkpoint

    def judge(self, responses: list[SavedResponse], requests: Sequence[SentRequest]) -> tuple[list[Verdict], list[str]]:
        """Return a verdict for each answer, and what was taken on trust. Give each response's request, or none."""
        verdicts: list[Verdict] = []
        opened: list[tuple[Verdict, Receipt]] = []
        for response, sent in itertools.zip_longest(responses, requests):
            receipts = []
            answers_per_prompt = getattr(sent, "n", 1)  # OpenAI bills a prompt once for its n answers
            for number, (index, claim) in enumerate(sorted(response.claims.items())):
                verdict = Verdict(origin=claim.origin, index=index)
                verdicts.append(verdict)
                receipt = _open_receipt(verdict, claim)
                if receipt:
                    self._judge_on_paper(verdict, receipt, claim, sent, number)
                    opened.append((verdict, receipt))
                    receipts.append(receipt)
            if len(receipts) == len(response.claims):
                judge_usage(verdicts[-len(receipts)], receipts, response, answers_per_prompt)
        sound = [(verdict, receipt) for verdict, receipt in opened if verdict.passed]
        if sound:
            self._judge_replays(sound)
        passed = [receipt for verdict, receipt in sound if verdict.passed]
        return verdicts, list(self._unchecked(passed, bool(requests)))

    def _judge_on_paper(
        self, verdict: Verdict, receipt: Receipt, claim: Claim, sent: SentRequest | None, number: int
    ) -> None:
        replayer = self.replayer
        lossy = receipt.engine.lossy
        if replayer.sha256 not in (None, receipt.model_sha256):
            cure = "" if self.is_gguf else " For another export give --quant, or for another engine --tolerant."
            return verdict.fail("model", f"The receipt names another model file, {receipt.model_sha256[:64]}.{cure}")
        if max(receipt.prompt_ids + receipt.output_ids) >= replayer.size:
            return verdict.fail("receipt", f"A token id is outside the model's {replayer.size:,}.")
        if len(receipt.run_ids) > min(replayer.context, receipt.engine.context):
            return verdict.fail("receipt", "The receipt has more tokens than the context holds.")
        if lossy and not self.allow_lossy:
            verdict.fail("lossy", f"The receipt names a lossy setting ({lossy}); --allow-lossy accepts it.")
        vocabulary = replayer.vocabulary_for(receipt)
        if sent:
            judge_request(verdict, receipt, sent, number, vocabulary)
        judge_text(verdict, receipt, claim, vocabulary)

    def _judge_replays(self, answers: list[tuple[Verdict, Receipt]]) -> None:
        limits = TOLERANT if self.tolerant else EXACT
        grammars_of = functools.cache(lambda vocabulary: Grammars(vocabulary, self.replayer.size))
        answers = sorted(answers, key=lambda answer: answer[1].arithmetic)  # each loads the model once
        replays = self.replayer.replay([receipt for _, receipt in answers])
        for (verdict, receipt), replay in zip(progress(answers, "Verifying"), replays, strict=True):
            if isinstance(replay, InputError):
                verdict.fail("lossy", f"The receipt's setting cannot be replayed: {replay}")
                continue
            judge_proofs(verdict, receipt, replay, limits)
            grammars = grammars_of(self.replayer.vocabulary_for(receipt))
            try:
                judge_tokens(verdict, receipt, replay, grammars, limits.slack)
            except MissingExtra:
                raise
            except InputError as error:
                verdict.fail("token", f"The tokens cannot be picked as the receipt says. {error}")

    def _unchecked(self, receipts: list[Receipt], has_requests: bool) -> Iterator[str]:
        if receipts and not has_requests:
            yield (
                "Not checked: that the prompt, tools, sampling and seed are the ones that you sent. "
                "They were taken from the receipt; --request checks them."
            )
            if any(receipt.grammar or receipt.logit_bias for receipt in receipts):
                yield "So was a schema or a logit bias, and those can force any text."
        full = [receipt.engine.context for receipt in receipts if len(receipt.run_ids) >= receipt.engine.context - 1]
        least = min(full, default=self.replayer.context)
        if least < self.replayer.context:
            yield f"{len(full):,} answer(s) end at the server's own word for its context, as low as {least:,} tokens."
        if receipts and not self.replayer.sha256:
            yield "A checkpoint has no file's hash to compare."
        for lossy in dict.fromkeys(filter(None, (receipt.engine.lossy for receipt in receipts))):
            yield f"A lossy setting was allowed: {lossy}."


def _open_receipt(verdict: Verdict, claim: Claim) -> Receipt | None:
    if claim.error:
        verdict.fail("receipt", f"The server sent an error, and no receipt: {claim.error[:200]!r}")
        return None
    if not isinstance(claim.receipt, dict):
        cure = "A server adds them under --toploc-verification; save a stream to its end."
        verdict.fail("receipt", f"There is no receipt. {cure}")
        return None
    try:
        check_version("The receipt", claim.receipt, FORMAT_VERSION)
        receipt = Receipt.model_validate(claim.receipt)
        if not legacy.has_later_keys(receipt):
            return receipt
        verdict.fail("receipt", f"The receipt is malformed (its keys need format {legacy.FIRST_WITH_CHAT_FORMATS}).")
    except InputError as error:
        verdict.fail("receipt", str(error))
    except ValidationError as error:
        verdict.fail("receipt", f"The receipt is malformed ({reason(error)}).")
    return None


def judge_request(
    verdict: Verdict, receipt: Receipt, sent: SentRequest, number: int, vocabulary: BaseTokenizer
) -> None:
    chat = sent.as_chat()
    if chat is None:
        asked = sent.generation_request(number, vocabulary, receipt.day, receipt.sampler.seed)
    elif legacy.ignored_reasoning(chat, receipt):
        fields = "chat_template_kwargs, reasoning_effort and reasoning_budget_tokens"
        reason = f"The receipt has format {receipt.format_version}, whose server ignores the request's {fields}."
        return verdict.fail("request", reason)
    else:
        asked = legacy.chat_as_served(chat, number, receipt, vocabulary)
    if receipt.chat_format and receipt.chat_format.inline_reasoning:  # which is the server's choice
        asked = asked.with_inline_reasoning()

    differing = [name for name, value in asked if value != getattr(receipt, name)]
    if "sampler" in differing:
        differing.remove("sampler")
        differing += [name for name, value in vars(asked.sampler).items() if value != getattr(receipt.sampler, name)]
    if differing:
        chunk = 0 if "prompt_ids" in differing else None
        verdict.fail("request", f"The receipt differs from the request in {', '.join(differing)}.", chunk)


def judge_text(verdict: Verdict, receipt: Receipt, claim: Claim, vocabulary: BaseTokenizer) -> None:
    output = receipt.detokenizer(vocabulary, receipt.engine.context)
    for token in receipt.output_ids:
        if output.ending:
            return verdict.fail("text", f"The answer goes on past its end, at token {len(output.token_ids)}.")
        output.add(token)
    if not output.ending:
        return verdict.fail("text", "The answer was cut short: no end token, stop string or limit ends it.")
    finish = finish_of if receipt.chat_format else legacy.finish_without_format
    text, calls, finish_reason, reasoning = finish(receipt, output)
    text = vocabulary.echo(receipt.prompt_ids) + text if receipt.echo else text
    if (claim.text, claim.reasoning, list(claim.calls.values())) != (text, reasoning, calls):
        verdict.fail("text", "The response's text, reasoning or tool calls are not what the receipt's token ids spell.")
    if claim.oddity:
        verdict.fail("text", f"The response holds what no receipt covers: {claim.oddity}.")
    if claim.finish_reason != finish_reason:
        verdict.fail("text", f"The response's finish reason should be {finish_reason}.")
    if any(ids != getattr(receipt, name) for name, ids in claim.ids.items()):
        verdict.fail("text", "The response's token ids are not the receipt's.")


def judge_usage(verdict: Verdict, receipts: list[Receipt], response: SavedResponse, answers_per_prompt: int) -> None:
    read = sum(len(receipt.prompt_ids) for receipt in receipts) // answers_per_prompt
    written = sum(len(receipt.output_ids) for receipt in receipts)
    limits = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    if any(sum(max(0, getattr(usage, name)) for usage in response.billed.values()) > limits[name] for name in limits):
        verdict.fail("usage", f"The usage counts more than the receipts' {read:,} and {written:,} tokens.")


def judge_proofs(verdict: Verdict, receipt: Receipt, replay: Replay, limits: Tolerances) -> None:
    chunks = chunks_of(to_bits(replay.states), len(receipt.prompt_ids))
    proofs = [receipt.prompt_proof, *receipt.output_proofs]
    if len(proofs) != len(chunks):
        problem = "missing" if len(proofs) < len(chunks) else "extra"
        reason = f"A proof is {problem}: there are {len(proofs)}, and these tokens have {len(chunks)}."
        verdict.fail("proof", reason, min(len(proofs), len(chunks)))
    for number, (bits, proof) in enumerate(zip(chunks, proofs, strict=False)):
        found = check_encoded(bits, proof or "")
        verdict.proofs.append(found)
        first = CHUNK * (number - 1)
        part = f"output tokens {first} to {first + len(bits) - 1}" if number else "the prompt"
        if not found:
            verdict.fail("proof", f"The proof of chunk {number} ({part}) is null or malformed.", number)
            continue
        broken = limits.broken_by(found, min(TOPK, bits.size))
        if broken:
            verdict.fail("proof", f"Chunk {number} ({part}) has other states: {'; '.join(broken)}.", number)


def judge_tokens(verdict: Verdict, receipt: Receipt, replay: Replay, grammars: Grammars, slack: float) -> None:
    processor = LogitsProcessor(receipt, grammars)
    for place, (token, logits) in enumerate(zip(receipt.output_ids, replay.logits, strict=False)):
        if not receipt.sampler.could_sample(processor.process(logits), len(receipt.prompt_ids) + place, token, slack):
            verdict.wrong_tokens.append(place)
            chunk = 1 + place // CHUNK
            reason = f"Output token {place}, in chunk {chunk}, is not the one that this sampler and seed pick."
            verdict.fail("token", reason, chunk)
            if receipt.grammar:  # which may have no way on from here
                return
        processor.advance(token)
