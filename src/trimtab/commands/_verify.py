"""`trimtab verify`. All that needs no forward pass is checked first, and only what passes that is replayed."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from trimtab.commands.replay import LayerwiseReplayer, OnEngine, Replayer
from trimtab.commands.verify import VerifyOptions, VerifyResult
from trimtab.data.json_files import read_values
from trimtab.engine.grammar import Grammars
from trimtab.engine.lossy_config import LossyConfig
from trimtab.engine.request import LogitsProcessor
from trimtab.errors import InputError, MissingExtra, reason
from trimtab.gguf.header import is_gguf
from trimtab.manifests import check_version
from trimtab.proofs.claims import Claim, Response, read_responses
from trimtab.proofs.judging import EXACT, TOLERANT, judge_proofs, judge_request, judge_text, judge_tokens
from trimtab.proofs.receipt import FORMAT_VERSION, Receipt
from trimtab.proofs.verdict import Verdict
from trimtab.server.requests import OpenAiRequest, Request, kind_of
from trimtab.terminal import progress

Sent = tuple[Request, int]  # and which of its answers


def run(options: VerifyOptions) -> VerifyResult:
    responses = read_responses(options.response)
    sent = _read_requests(options.request, responses) if options.request else None
    replayer: Replayer = (LayerwiseReplayer if options.tolerant and not is_gguf(options.model) else OnEngine)(options)
    answers: list[tuple[Verdict, Receipt | None]] = []
    for response in responses:
        first = len(answers)
        for index, claim in sorted(response.claims.items()):
            verdict = Verdict(origin=claim.origin, index=index)
            asked = sent[len(answers)] if sent else None
            if receipt := _open_receipt(verdict, claim):
                _judge_on_paper(verdict, receipt, claim, asked, replayer, options)
            answers.append((verdict, receipt))
        _judge_usage(response, answers[first:], sent[first] if sent else None)
    if sound := [(verdict, receipt) for verdict, receipt in answers if receipt and verdict.passed]:
        _judge_replays(sound, replayer, options)
    verdicts = [verdict for verdict, _ in answers]
    unchecked = _unchecked([receipt for verdict, receipt in sound if verdict.passed], replayer, options)
    return VerifyResult(passed=all(one.passed for one in verdicts), verdicts=verdicts, unchecked=list(unchecked))


def _read_requests(path: Path, responses: list[Response]) -> list[Sent]:
    requests = []
    for origin, body in read_values(path):
        try:
            requests.append(kind_of(body).model_validate(body))
        except ValidationError as error:
            raise InputError(f"{origin}: not a request ({reason(error)}); save the body that was sent.") from None
    requests *= len(responses) if len(requests) == 1 else 1
    asked, given = [request.count for request in requests], [len(response.claims) for response in responses]
    if asked != given:
        raise InputError(
            f"{path} asks for {sum(asked):,} answers in {len(asked):,} requests, which do not line up with the "
            f"{sum(given):,} in {len(given):,} responses; give one request, or one for each response in order."
        )
    return [(request, index) for request in requests for index in range(request.count)]


def _open_receipt(verdict: Verdict, claim: Claim) -> Receipt | None:
    if not isinstance(stated := claim.receipt, dict):
        verdict.fail(
            "receipt",
            "There is no receipt. A server adds them under --toploc-verification; save a stream as its chunks.",
        )
    else:
        try:
            check_version("The receipt", stated, FORMAT_VERSION)
            return Receipt.model_validate(stated)
        except InputError as error:
            verdict.fail("receipt", str(error))
        except ValidationError as error:
            verdict.fail("receipt", f"The receipt is malformed ({reason(error)}).")
    return None


def _judge_on_paper(
    verdict: Verdict, receipt: Receipt, claim: Claim, sent: Sent | None, replayer: Replayer, options: VerifyOptions
) -> None:
    if replayer.sha256 not in (None, receipt.model_sha256):
        cure = "" if is_gguf(options.model) else " For another export give --quant, or for another engine --tolerant."
        return verdict.fail("model", f"The receipt names another model file, {receipt.model_sha256[:64]}.{cure}")
    if max(receipt.prompt_ids + receipt.output_ids) >= replayer.size:
        return verdict.fail("receipt", f"A token id is outside the model's {replayer.size:,}.")
    if len(receipt.run_ids) > min(replayer.context, receipt.engine.context):
        return verdict.fail("receipt", "The receipt has more tokens than the context holds.")
    if (setting := receipt.engine.setting) and setting != LossyConfig() and not options.allow_lossy:
        verdict.fail("lossy", f"The receipt names a lossy setting ({setting.describe()}); --allow-lossy accepts it.")
    if sent:
        request, index = sent
        judge_request(verdict, receipt, request.order(index, replayer.vocabulary, receipt.day, receipt.sampler.seed))
    judge_text(verdict, receipt, claim, replayer.vocabulary)


def _judge_usage(response: Response, answers: list[tuple[Verdict, Receipt | None]], sent: Sent | None) -> None:
    receipts = [receipt for _, receipt in answers if receipt]
    if len(receipts) < len(answers):
        return
    billed = response.billed.values()
    read, written = sum(len(one.prompt_ids) for one in receipts), sum(len(one.output_ids) for one in receipts)
    read //= sent[0].n if sent and isinstance(sent[0], OpenAiRequest) else 1  # a prompt counts once
    limits = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    if any(sum(max(0, getattr(one, name)) for one in billed) > most for name, most in limits.items()):
        answers[0][0].fail("usage", f"The usage counts more than the receipts' {read:,} and {written:,} tokens.")


def _judge_replays(answers: list[tuple[Verdict, Receipt]], replayer: Replayer, options: VerifyOptions) -> None:
    limits, grammars = TOLERANT if options.tolerant else EXACT, Grammars(replayer.vocabulary, replayer.size)
    replays = replayer.replay([receipt for _, receipt in answers])
    for (verdict, receipt), replay in zip(progress(answers, "Verifying"), replays, strict=True):
        if isinstance(replay, InputError):
            verdict.fail("lossy", f"The receipt's setting cannot be replayed: {replay}")
            continue
        judge_proofs(verdict, receipt, replay, limits)
        try:
            judge_tokens(verdict, receipt, replay, LogitsProcessor(receipt, grammars), limits)
        except MissingExtra:
            raise
        except InputError as error:
            verdict.fail("token", f"The tokens cannot be picked as the receipt says. {error}")


def _unchecked(receipts: list[Receipt], replayer: Replayer, options: VerifyOptions) -> Iterator[str]:
    if receipts and not options.request:
        yield "The prompt, sampler and seed were taken from the receipt; --request checks that they are yours."
        if any(receipt.grammar or receipt.logit_bias for receipt in receipts):
            yield "So was a schema or a logit bias, and those can force any text."
    full = [one.engine.context for one in receipts if len(one.run_ids) >= one.engine.context - 1]
    if full and min(full) < replayer.context:
        yield f"{len(full):,} answer(s) end at the server's own word for its context, as low as {min(full):,} tokens."
    if receipts and not replayer.sha256:
        yield "A checkpoint has no file's hash to compare."
    for setting in dict.fromkeys(filter(None, (receipt.engine.setting for receipt in receipts))):
        yield f"A lossy setting was allowed: {setting.describe()}."
