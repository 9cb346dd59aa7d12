"""Whether the engine strays further than llama.cpp from a mixture of experts' weights in float32, along long answers.

    python benchmarks/bias.py MOE.gguf --data data/gsm8k-heldout.jsonl

The engine writes greedy answers. All three then read the same ids, and llama.cpp runs the float32 file. Each figure is
a mean over the answers, with its standard error.
"""

import argparse
import ctypes
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import llama_cpp
import numpy as np
from engine import widen
from engines import Ours, Peer
from runs import report

from trimtab.engine.decoding import Decoder
from trimtab.engine.lossy import Tally
from trimtab.engine.request import GenerationRequest
from trimtab.engine.scheduler import Scheduler
from trimtab.formats.gguf.header import read_gguf
from trimtab.text.gguf_tokenizer import GgufTokenizer

CONTEXT = 768
ANSWER_TOKENS = 384

GGML = llama_cpp.llama_cpp._lib
GGML.ggml_get_name.restype = ctypes.c_char_p
GGML.ggml_get_data.restype = ctypes.POINTER(ctypes.c_int32)


class Reading(NamedTuple):
    log_probs: np.ndarray  # [the answer's tokens, vocabulary]
    experts: np.ndarray  # [the answer's tokens, layers], as bits


def log_softmax(logits):
    logits = logits - logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def our_reading(engine, prompt, answer):
    engine.cache.rewind(0)
    engine.feed(prompt[:-1])
    tally = Tally(engine.hparams.depth)
    states = []
    experts = []
    for token in [prompt[-1], *answer[:-1]]:
        states.append(engine.feed([token], tally=tally)[0])
        experts.append([layer.chosen for layer in tally.core])
        for layer in tally.core:
            layer.chosen = 0
    return Reading(log_softmax(engine.logits(np.array(states))), np.array(experts, np.uint64))


class WatchedPeer:
    def __init__(self, file, hparams, flash_attention):
        self._hparams = hparams
        self._watcher = llama_cpp.ggml_backend_sched_eval_callback(self._watch)
        self._peer = Peer(file, CONTEXT, flash_attention=flash_attention, watcher=self._watcher)
        self._experts = []

    def reading(self, prompt, answer):
        self._peer.rewind(0)
        self._peer.feed([prompt[:-1]])
        self._experts = []
        logits = self._peer.feed([[prompt[-1], *answer[:-1]]], every=True)
        return Reading(log_softmax(logits), np.stack(self._experts, 1))

    def _watch(self, address, is_asking, _):
        tensor = ctypes.c_void_p(address)
        is_ranking = GGML.ggml_get_name(tensor).startswith(b"ffn_moe_argsort")
        if is_ranking and not is_asking:
            shape = GGML.ggml_nrows(tensor), self._hparams.experts
            chosen = np.ctypeslib.as_array(GGML.ggml_get_data(tensor), shape)[:, : self._hparams.active]
            self._experts.append((1 << chosen.astype(np.uint64)).sum(1))
        return is_ranking


def figures(exact, actual, ends, active):
    odds = np.exp(exact.log_probs)
    shift = actual.log_probs - exact.log_probs
    kls = -(odds * shift).sum(-1)
    return {
        "kl": kls.mean(),
        "kl_in_second_half": kls[len(kls) // 2 :].mean(),
        "other_first_choice": np.mean(exact.log_probs.argmax(-1) != actual.log_probs.argmax(-1)),
        "other_experts": np.bitwise_count(actual.experts & ~exact.experts).mean() / active,
        "entropy_shift": ((odds * exact.log_probs) - np.exp(actual.log_probs) * actual.log_probs).sum(-1).mean(),
        "end_token_shift": shift[:, ends].mean(),
    }


def summary(rows):
    columns = {name: np.array([row[name] for row in rows], float) for name in rows[0]}
    return {name: [values.mean(), values.std(ddof=1) / len(values) ** 0.5] for name, values in columns.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--problems", type=int, default=24)
    args = parser.parse_args()

    tokenizer = GgufTokenizer(read_gguf(args.file))
    questions = [json.loads(line)["question"] for line in args.data.read_text().splitlines()[: args.problems]]
    prompts = [tokenizer.encode_prompt([{"role": "user", "content": question}]) for question in questions]
    engine = Ours(args.file, CONTEXT).engine
    requests = (GenerationRequest(prompt_ids=prompt, max_tokens=ANSWER_TOKENS) for prompt in prompts)
    answers = [done.output.token_ids for done in Scheduler(Decoder(engine), tokenizer, len(prompts)).generate(requests)]

    hparams = engine.hparams
    peer = WatchedPeer(args.file, hparams, flash_attention=True)
    rows = {"ours": [], "peer": []}
    with tempfile.TemporaryDirectory() as folder:
        float32 = WatchedPeer(widen(args.file, Path(folder) / "f32.gguf"), hparams, flash_attention=False)
        for prompt, answer in zip(prompts, answers, strict=True):
            exact = float32.reading(prompt, answer)
            readings = {"ours": our_reading(engine, prompt, answer), "peer": peer.reading(prompt, answer)}
            for name, reading in readings.items():
                rows[name].append(figures(exact, reading, sorted(tokenizer.stop_ids), hparams.active))
    for name in rows:
        report(engine=name, tokens=sum(map(len, answers)), **summary(rows[name]))


if __name__ == "__main__":
    main()
