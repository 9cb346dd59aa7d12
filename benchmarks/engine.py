"""Measures the engine beside llama.cpp on the same GGUF files, with runs alternating. Prints JSON lines.

A first round warms up, and chooses the faster of llama.cpp with flash attention and without. The peer is
llama-cpp-python, or for decoding and prefill, `--llama-bench` if that is given.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import llama_cpp
import numpy as np
from engines import THREADS, Ours, Peer
from runs import peak_bytes, python, report

from trimtab.engine.costs import bytes_per_token
from trimtab.engine.speeds import measure_bandwidth
from trimtab.formats.gguf.header import read_gguf
from trimtab.text.gguf_tokenizer import GgufTokenizer

CONTEXT = 2304
PREFILL = 512


class Work(NamedTuple):
    sequences: int
    depth: int  # tokens that each has before the timing
    steps: int
    tokens: int  # for each sequence, in a step


WORK = {"decode": Work(1, 0, 32, 1), "prefill": Work(1, 0, 1, PREFILL), "batch": Work(16, 32, 8, 1)}
WORK["deep"] = Work(1, 8192 - 16, 16, 1)  # up to the end of SmolLM2's context
ONE_TOKEN = f"""
import json, sys, llama_cpp
model = llama_cpp.Llama(
    sys.argv[1], n_ctx={CONTEXT}, n_threads={THREADS}, n_threads_batch={THREADS}, flash_attn=True, verbose=False
)
print(json.dumps(model(sys.argv[2], max_tokens=1)), flush=True)
"""


def alternate(ours: Callable[[], float], peers: list[Callable[[], float]], rounds: int, best: Callable = max) -> dict:
    """Return the medians of both sides' figures, and of each round's ratio."""
    ours()
    peer = best(peers, key=lambda peer: peer())
    pairs = [(ours(), peer()) for _ in range(rounds)]
    ratios = sorted(one / other for one, other in pairs)
    medians = map(statistics.median, (*zip(*pairs, strict=True), ratios))
    return dict(zip(("ours", "peer", "ratio"), medians, strict=True), ratio_range=[ratios[0], ratios[-1]])


def tokens_per_second(engine: Ours | Peer, texts: np.ndarray, work: Work) -> float:
    engine.rewind(work.depth)
    steps = [step.tolist() for step in np.hsplit(texts[:, work.depth :], work.steps)]
    time.sleep(0.05)  # until the last contender's threads stop spinning
    started = time.perf_counter()
    for step in steps:
        engine.feed(step)
    return texts[:, work.depth :].size / (time.perf_counter() - started)


def llama_bench(program: Path, file: Path, work: Work, flash_attention: int) -> float:
    """A short test goes first, in place of its own warm-up, which would read the whole prompt twice."""
    counts = ("-n", f"4,{work.steps}", "-p", 0) if work.tokens == 1 else ("-p", f"32,{work.tokens}", "-n", 0)
    flags = ("-m", file, "-t", THREADS, "-fa", flash_attention, "-r", 1, "--no-warmup", "-o", "json", *counts)
    printed = subprocess.run([program, *map(str, flags)], check=True, capture_output=True).stdout
    return json.loads(printed)[-1]["avg_ts"]


def speed(file: Path, ids: list[int], work: Work, rounds: int, program: Path | None) -> dict:
    length = work.depth + work.steps * work.tokens
    texts = np.reshape(ids[: work.sequences * length], (-1, length))
    shared = (file, length, work.sequences)
    by_program = program and work in (WORK["decode"], WORK["prefill"])
    engines = [Ours(*shared)] if by_program else [Ours(*shared), Peer(*shared), Peer(*shared, flash_attention=False)]
    for engine in engines if work.depth else ():
        engine.feed(texts[:, : work.depth].tolist())
    ours, *peers = (partial(tokens_per_second, engine, texts, work) for engine in engines)
    if by_program:
        peers = [partial(llama_bench, program, file, work, flash_attention) for flash_attention in (1, 0)]
    figures = alternate(ours, peers, rounds)
    if work.sequences == work.tokens == 1:
        moved = bytes_per_token(engines[0].engine.model, work.depth, "f16")
        against_memory = alternate(lambda: moved * ours(), [partial(measure_bandwidth, THREADS)], rounds)
        figures["bandwidth"] = against_memory["peer"]
        figures["bandwidth_share"] = against_memory["ratio"]
        figures["bandwidth_share_range"] = against_memory["ratio_range"]
    return figures


def one_token(file: Path, prompt: str) -> list[tuple]:
    flags = ("--raw", "--max-tokens", 1, "--threads", THREADS, "--context", CONTEXT, "--json")
    return [("-m", "trimtab", "run", file, f"--prompt={prompt}", *flags), ("-c", ONE_TOKEN, file, prompt)]


def first_token(file: Path, rounds: int) -> dict:
    ours, peer = (lambda program=program: python(*program).first_seconds for program in one_token(file, "The sky is"))
    return alternate(ours, [peer], rounds, min)


def memory(file: Path, text: str) -> dict:
    ours, peer = (peak_bytes(*program) for program in one_token(file, text[:PREFILL]))
    return {"ours": ours, "peer": peer, "ratio": ours / peer, "over_the_file": ours / file.stat().st_size}


def widen(file: Path, out: Path) -> Path:
    """Write the same weights as float32, by the format's own library."""
    reader = gguf.GGUFReader(file)
    writer = gguf.GGUFWriter(out, reader.fields["general.architecture"].contents(), use_temp_file=True)
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.")):
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def log_probs(engine: Ours | Peer, ids: list[int], rows: int) -> np.ndarray:
    found = []
    for row in range(rows):
        engine.rewind(0)
        logits = engine.feed([ids[row * PREFILL : (row + 1) * PREFILL]], every=True)
        logits = logits - logits.max(-1, keepdims=True)
        found.append(logits - np.log(np.exp(logits).sum(-1, keepdims=True)))
    return np.concatenate(found)


def kl(expected: np.ndarray, actual: np.ndarray) -> float:
    return float((np.exp(expected) * (expected - actual)).sum(-1, dtype=float).mean())


def accuracy(file: Path, ids: list[int]) -> dict:
    """Return the KL from the same weights in float32."""
    with tempfile.TemporaryDirectory() as folder:
        exact = log_probs(Peer(widen(file, Path(folder) / "f32.gguf"), PREFILL, flash_attention=False), ids, 2)
    engines = Ours(file, PREFILL), Ours(file, PREFILL, kv_cache="int8"), Peer(file, PREFILL, flash_attention=False)
    ours, int8, peer = (kl(exact, log_probs(engine, ids, 2)) for engine in engines)
    return {"ours": ours, "with_int8_kv_cache": int8, "peer": peer, "ratio": ours / peer}


def check_fit(file: Path) -> dict:
    """Return `fit`'s estimates over a real run's figures."""
    shared = (file, "--threads", THREADS, "--context", 1024, "--json")
    [estimate] = python("-m", "trimtab", "fit", *shared).lines
    [short] = python("-m", "trimtab", "bench", *shared, "--prompt-tokens", 1, "--max-tokens", 64, "--repeats", 3).lines
    full = python("-m", "trimtab", "bench", *shared, "--prompt-tokens", 960, "--max-tokens", 64, "--repeats", 1)
    return {
        "memory": estimate["bytes_needed"] / full.lines[0]["peak_bytes"],
        "speed": estimate["decode_tokens_per_second"] / short["decode_tokens_per_second"],
        "full_context_speed": estimate["full_context_tokens_per_second"] / full.lines[0]["decode_tokens_per_second"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--work", nargs="+", required=True, choices=(*WORK, "start", "memory", "accuracy", "fit"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--llama-bench", type=Path)
    args = parser.parse_args()
    report(peer=llama_cpp.__version__, features=llama_cpp.llama_print_system_info().decode())
    text = args.text.read_text()[:60_000]
    for file in args.files:
        ids = GgufTokenizer(read_gguf(file)).encode(text)
        measures = {
            name: partial(speed, file, ids, work, args.rounds, args.llama_bench) for name, work in WORK.items()
        } | {
            "start": partial(first_token, file, args.rounds),
            "memory": partial(memory, file, text),
            "accuracy": partial(accuracy, file, ids),
            "fit": partial(check_fit, file),
        }
        for name in args.work:
            report(file=file.name, work=name, **measures[name]())


if __name__ == "__main__":
    main()
