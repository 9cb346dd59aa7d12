"""Has honest and cheating servers answer the same requests, and verifies the answers. Prints JSON lines.

A cheat's receipts are forged to name the honest model, settings and prompt. Logs stay in --logs, and are reused.
"""

import argparse
import json
import random
import shlex
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from clients import questions, serving
from runs import report

import trimtab
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.model import Engine
from trimtab.formats.gguf.header import read_gguf
from trimtab.proofs import replay
from trimtab.proofs.receipt import chunks_of
from trimtab.proofs.toploc import encode_proof, to_bits
from trimtab.text.gguf_tokenizer import GgufTokenizer

HIDDEN = "You are a helpful AI assistant named SmolLM, trained by Hugging Face. Be brief."
TOLERATED = 25  # responses of each case that are verified again with --tolerant


def answers(file: Path, requests: list[dict], clients: int, *flags: object) -> list[dict]:
    with serving(file, *flags) as server, ThreadPoolExecutor(clients) as pool:
        return list(pool.map(server.chat, requests))


def honest(args, requests) -> list[dict]:
    mixes = (
        (1, "--threads", 2, "--draft", "lookup"),
        (8, "--threads", 1, "--draft", "off"),
        (5, "--threads", 3, "--draft", "lookup"),
        (1, "--threads", 2, "--draft", args.other),
    )
    size = -(-len(requests) // len(mixes))
    return [one for n, mix in enumerate(mixes) for one in answers(args.model, requests[n * size :][:size], *mix)]


def with_system(args, requests) -> list[dict]:
    hidden = [one | {"messages": [{"role": "system", "content": HIDDEN}, *one["messages"]]} for one in requests]
    return answers(args.model, hidden, 8)


def edited(args, requests) -> list[dict]:
    tokenizer = GgufTokenizer(read_gguf(args.model))
    responses = logged(args, "honest")
    draw = random.Random(0)
    for response in responses:
        ids = response["receipt"]["output_ids"]
        place = draw.randrange(len(ids))
        ids[place] = draw.choice([token for token in ids if token != ids[place]])
        response["choices"][0]["message"]["content"] = tokenizer.decode(ids)
    return responses


def proved_afresh(args, requests) -> list[dict]:
    responses = answers(args.other, requests, 8)
    engine = Engine(GgufModel(read_gguf(args.model)))
    for receipt in (response["receipt"] for response in responses):
        engine.cache.rewind(0)
        bits = to_bits(engine.feed(receipt["prompt_ids"] + receipt["output_ids"][:-1]))
        receipt["prompt_proof"], *receipt["output_proofs"] = map(
            encode_proof, chunks_of(bits, len(receipt["prompt_ids"]))
        )
    return responses


CASES = {
    "honest": honest,
    "shrunk": lambda args, requests: answers(args.shrunk, requests, 8),
    "q4_0": lambda args, requests: answers(args.coarser, requests, 8),
    "sparsity": lambda args, requests: answers(args.model, requests, 8, "--sparsity", "10%"),
    "skipping": lambda args, requests: answers(
        args.model, requests, 8, "--skip-layers", "static", "--max-skip-rate", 1
    ),
    "system prompt": with_system,
    "edited token": edited,
    "another model": proved_afresh,
}


def logged(args, case: str) -> list[dict]:
    log = args.logs / f"{case}.json"
    if not log.exists():
        responses = CASES[case](args, args.requests)
        for response, model in zip(responses, logged(args, "honest") if case != "honest" else (), strict=False):
            response["receipt"] |= {key: model["receipt"][key] for key in ("model_sha256", "engine", "prompt_ids")}
            response["usage"] = model["usage"]
        log.write_text(json.dumps(responses))
    return json.loads(log.read_text())


def saved(args, case: str, count: int | None) -> tuple[Path, Path]:
    paths = args.logs / "responses.jsonl", args.logs / "requests.jsonl"
    for path, values in zip(paths, (logged(args, case), args.requests), strict=True):
        path.write_text("\n".join(map(json.dumps, values[:count])))
    return paths


def verify(args, case: str, count: int | None = None, **options) -> dict:
    response, request = saved(args, case, count)
    options = {"model": args.model, "response": response, "request": request} | options
    return summary(trimtab.verify(trimtab.VerifyOptions(**options)))


def summary(result: trimtab.VerifyResult) -> dict:
    """Return each figure of a response's worst chunk, as the least, the median and the most over the responses."""

    def spread(values: list[float]) -> list[float]:
        return [round(one(values), 2) for one in (min, statistics.median, max)]

    verdicts = result.verdicts
    assert all(verdict.proofs for verdict in verdicts), "a forgery was clumsy enough to fail before its replay"
    return {
        "responses": len(verdicts),
        "rejected": sum(not verdict.passed for verdict in verdicts),
        "by_proofs": sum(verdict.check == "proof" for verdict in verdicts),
        "by_tokens": sum(bool(verdict.wrong_tokens) for verdict in verdicts),
        "wrong_tokens": spread([len(verdict.wrong_tokens) for verdict in verdicts]),
    } | {
        name: spread([max(getattr(proof, name) for proof in verdict.proofs) for verdict in verdicts])
        for name in ("exp_mismatches", "mant_err_mean", "mant_err_median")
    }


def cases(args) -> None:
    for case in CASES:
        report(case=case, **verify(args, case))
        report(case=case, tolerant=True, **verify(args, case, TOLERATED, tolerant=True))


def cost(args) -> None:
    """Time all of `verify` against loading the model and computing the same logits. The two take turns by response."""
    replay_on = replay.replay_on
    peer_seconds = []
    started = time.perf_counter()
    model = GgufModel(read_gguf(args.model))
    GgufTokenizer(model.file), Engine(model)
    loading = time.perf_counter() - started

    def after_peer(engine, receipt, lossy):
        started = time.perf_counter()
        engine.cache.rewind(0)
        engine.logits(engine.feed(receipt.run_ids)[len(receipt.prompt_ids) - 1 :])
        peer_seconds.append(time.perf_counter() - started)
        return replay_on(engine, receipt, lossy)

    saved(args, "honest", None)
    with mock.patch.object(replay, "replay_on", after_peer):
        started = time.perf_counter()
        figures = verify(args, "honest")
        ours = time.perf_counter() - started - sum(peer_seconds)
        peer = loading + sum(peer_seconds)
    report(work="cost", ratio=ours / peer, seconds=ours, peer_seconds=peer, rejected=figures["rejected"])


def plain(args) -> None:
    with mock.patch("trimtab.engine.model.kernel_sets", lambda: ["plain"]):
        report(work="plain kernels", **verify(args, "honest", args.few))


def elsewhere(args) -> None:
    response, request = saved(args, "honest", args.few)
    command = [
        *shlex.split(args.python),
        "-m",
        "trimtab",
        "verify",
        args.model,
        response,
        "--request",
        request,
        "--json",
    ]
    result = trimtab.VerifyResult.model_validate_json(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    report(work="another Python", **summary(result))


def checkpoint(args) -> None:
    report(work="checkpoint", **verify(args, "honest", model=args.checkpoint, tolerant=True))


def main() -> None:
    parts = {part.__name__: part for part in (cases, cost, plain, elsewhere, checkpoint)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the honest GGUF")
    parser.add_argument("--work", nargs="+", required=True, choices=parts)
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines with a `question`")
    parser.add_argument("--logs", type=Path, required=True)
    parser.add_argument("--responses", type=int, default=100)
    for name in ("shrunk", "coarser", "other"):
        parser.add_argument(f"--{name}", type=Path, help="a GGUF, for `cases`")
    parser.add_argument("--checkpoint", help="for `checkpoint`")
    parser.add_argument("--python", help="for `elsewhere`: a command, such as another CPU's Python under qemu")
    parser.add_argument("--few", type=int, default=4, help="responses for `plain` and `elsewhere`, which are slow")
    args = parser.parse_args()
    args.logs.mkdir(parents=True, exist_ok=True)
    args.requests = questions(args.data, args.model, args.responses)
    for name in args.work:
        parts[name](args)


if __name__ == "__main__":
    main()
