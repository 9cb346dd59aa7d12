"""Measures the engine beside llama-cpp-python on the same GGUF files, with runs alternating. Prints JSON lines.

llama.cpp is timed with flash attention on and off, and the faster counts.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from engines import CONTEXT, THREADS, Ours, Peer
from runs import peak_bytes, python, report

from trimtab.gguf.header import read_gguf
from trimtab.text.gguf_tokenizer import GgufTokenizer

PREFILL, DECODED, DEPTH, ROUNDS = 512, 32, 2048, 5
ONE_TOKEN = f"""
import json, sys, llama_cpp
model = llama_cpp.Llama(
    sys.argv[1], n_ctx={CONTEXT}, n_threads={THREADS}, n_threads_batch={THREADS}, flash_attn=True, verbose=False
)
print(json.dumps(model(sys.argv[2], max_tokens=1)), flush=True)
"""


def alternate(work: str, file: Path, contenders: list[Callable[[], float]], best: Callable = max) -> None:
    """Report the first contender, ours, against the best of the others. The ratio is the median of each round's."""
    rounds = [[measure() for measure in contenders] for _ in range(1 + ROUNDS)][1:]
    ours, *peers = zip(*rounds, strict=True)
    peer = best(peers, key=statistics.median)
    ratios = sorted(one / other for one, other in zip(ours, peer, strict=True))
    medians = {"ours": statistics.median(ours), "peer": statistics.median(peer), "ratio": statistics.median(ratios)}
    report(file=file.name, work=work, **medians, ratio_range=[ratios[0], ratios[-1]])


def tokens_per_second(engine: Ours | Peer, start: int, batches: list[list[int]]) -> float:
    engine.rewind(start)
    time.sleep(0.05)  # until the last contender's threads stop spinning
    started = time.perf_counter()
    for batch in batches:
        engine.feed(batch)
    return sum(map(len, batches)) / (time.perf_counter() - started)


def speed(file: Path, ids: list[int], work: str) -> None:
    engines, start = [Ours(file), Peer(file), Peer(file, flash_attention=False)], DEPTH if work == "deep" else 0
    for engine in engines if start else ():
        engine.feed(ids[:start])
    batches = [ids[:PREFILL]] if work == "prefill" else [[token] for token in ids[start : start + DECODED]]
    alternate(work, file, [partial(tokens_per_second, engine, start, batches) for engine in engines])


def one_token(file: Path, prompt: str) -> list[tuple]:
    flags = ("--raw", "--max-tokens", 1, "--threads", THREADS, "--context", CONTEXT, "--json")
    return [("-m", "trimtab", "run", file, f"--prompt={prompt}", *flags), ("-c", ONE_TOKEN, file, prompt)]


def start_up(file: Path, text: str) -> None:
    timers = [lambda program=program: python(*program).first_seconds for program in one_token(file, "The sky is")]
    alternate("first token", file, timers, min)
    ours, peer = (peak_bytes(*program) for program in one_token(file, text[: 4 * PREFILL]))
    report(file=file.name, work="peak memory", ours=ours, peer=peer, ratio=ours / peer)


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
        logits = engine.feed(ids[row * PREFILL : (row + 1) * PREFILL], every=True)
        logits = logits - logits.max(-1, keepdims=True)
        found.append(logits - np.log(np.exp(logits).sum(-1, keepdims=True)))
    return np.concatenate(found)


def kl(expected: np.ndarray, actual: np.ndarray) -> float:
    return float((np.exp(expected) * (expected - actual)).sum(-1, dtype=float).mean())


def accuracy(file: Path, ids: list[int]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        exact = log_probs(Peer(widen(file, Path(folder) / "f32.gguf"), flash_attention=False), ids, 2)
    ours, peer = (kl(exact, log_probs(engine, ids, 2)) for engine in (Ours(file), Peer(file, flash_attention=False)))
    report(file=file.name, work="KL to float32", ours=ours, peer=peer, ratio=ours / peer)


def check_fit(file: Path) -> None:
    shared = (file, "--threads", THREADS, "--context", 1024, "--json")
    [estimate] = python("-m", "trimtab", "fit", *shared).lines
    [short] = python("-m", "trimtab", "bench", *shared, "--prompt-tokens", 1, "--max-tokens", 64, "--repeats", 3).lines
    full = python("-m", "trimtab", "bench", *shared, "--prompt-tokens", 960, "--max-tokens", 64, "--repeats", 1)
    report(
        file=file.name,
        work="fit's estimate over a real run",
        memory=estimate["bytes_needed"] / full.lines[0]["peak_bytes"],
        speed=estimate["decode_tokens_per_second"] / short["decode_tokens_per_second"],
        full_context_speed=estimate["full_context_tokens_per_second"] / full.lines[0]["decode_tokens_per_second"],
        bandwidth_share=short["bandwidth_share"],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument(
        "--work", nargs="+", required=True, choices=("decode", "prefill", "deep", "start", "accuracy", "fit")
    )
    args = parser.parse_args()
    report(peer=llama_cpp.__version__, features=llama_cpp.llama_print_system_info().decode())
    text = args.text.read_text()[:20_000]
    for file in args.files:
        ids = GgufTokenizer(read_gguf(file)).encode(text)
        others = {
            "start": partial(start_up, file, text),
            "accuracy": partial(accuracy, file, ids),
            "fit": partial(check_fit, file),
        }
        for work in args.work:
            others.get(work, partial(speed, file, ids, work))()


if __name__ == "__main__":
    main()
