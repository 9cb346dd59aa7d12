"""Compares a receipt with what was asked, with what was said, and with what the model computes."""

from dataclasses import dataclass

from trimtab.engine.grammar import Grammars
from trimtab.engine.request import GenerationRequest, LogitsProcessor, finish_of
from trimtab.proofs.claims import Claim, Response
from trimtab.proofs.receipt import CHUNK, Receipt, chunks_of
from trimtab.proofs.replay import Replay
from trimtab.proofs.toploc import TOPK, ProofCheck, check_encoded, to_bits
from trimtab.proofs.verdict import Verdict
from trimtab.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Limits:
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
EXACT = Limits(0, 0, 0, slack=1e-4)
TOLERANT = Limits(38, 10, 8, slack=0.5)


def judge_request(verdict: Verdict, receipt: Receipt, sent: GenerationRequest) -> None:
    differing = [name for name, value in sent if value != getattr(receipt, name)]
    if "sampler" in differing:
        differing.remove("sampler")
        differing += [name for name, value in vars(sent.sampler).items() if value != getattr(receipt.sampler, name)]
    if differing:
        chunk = 0 if "prompt_ids" in differing else None
        verdict.fail("request", f"The receipt differs from the request in {', '.join(differing)}.", chunk)


def judge_text(verdict: Verdict, receipt: Receipt, claim: Claim, vocabulary: Vocabulary) -> None:
    output = receipt.detokenizer(vocabulary, receipt.engine.context)
    for token in receipt.output_ids:
        if output.ending:
            return verdict.fail("text", f"The answer goes on past its end, at token {len(output.token_ids)}.")
        output.add(token)
    if not output.ending:
        return verdict.fail("text", "The answer was cut short: no end token, stop string or limit ends it.")
    text, calls, finish_reason = finish_of(receipt, output)
    if (claim.text, list(claim.calls.values())) != (text, calls):
        verdict.fail("text", "The response's text or tool calls are not what the receipt's token ids spell.")
    if claim.oddity:
        verdict.fail("text", f"The response holds what no receipt covers: {claim.oddity}.")
    if claim.finish_reason != finish_reason:
        verdict.fail("text", f"The response's finish reason should be {finish_reason}.")
    if any(ids != getattr(receipt, name) for name, ids in claim.ids.items()):
        verdict.fail("text", "The response's token ids are not the receipt's.")


def judge_usage(verdict: Verdict, receipts: list[Receipt], response: Response, answers_per_prompt: int) -> None:
    read = sum(len(one.prompt_ids) for one in receipts) // answers_per_prompt
    written = sum(len(one.output_ids) for one in receipts)
    limits = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    if any(sum(max(0, getattr(one, name)) for one in response.billed.values()) > limits[name] for name in limits):
        verdict.fail("usage", f"The usage counts more than the receipts' {read:,} and {written:,} tokens.")


def judge_proofs(verdict: Verdict, receipt: Receipt, replay: Replay, limits: Limits) -> None:
    chunks = chunks_of(to_bits(replay.states), len(receipt.prompt_ids))
    proofs = [receipt.prompt_proof, *receipt.output_proofs]
    if len(proofs) != len(chunks):
        problem = "missing" if len(proofs) < len(chunks) else "extra"
        reason = f"A proof is {problem}: there are {len(proofs)}, and these tokens have {len(chunks)}."
        verdict.fail("proof", reason, min(len(proofs), len(chunks)))
    for number, (bits, proof) in enumerate(zip(chunks, proofs, strict=False)):
        verdict.proofs.append(found := check_encoded(bits, proof or ""))
        first = CHUNK * (number - 1)
        part = f"output tokens {first} to {first + len(bits) - 1}" if number else "the prompt"
        if not found:
            verdict.fail("proof", f"The proof of chunk {number} ({part}) is null or malformed.", number)
        elif broken := limits.broken_by(found, min(TOPK, bits.size)):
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
