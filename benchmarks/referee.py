"""Scores checkpoints, GGUFs and MLX's folders against their original, each in its own library and none of trimtab.

    python benchmarks/referee.py ORIGINAL CANDIDATE [CANDIDATE ...] --data FILE [--solve N]

A .jsonl file has a `question` and an `answer` on each line, and only the answer is scored, behind the chat template.
Any other file is scored as text, in windows of 512 tokens. Checkpoints run in float32. Each candidate gets a JSON line,
where `kl` is the mean KL(original || candidate) in nats. GGUFs need llama-cpp-python.
"""

import argparse
import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512
FIXED_DATE = "'January 01, 2026'"  # for a chat template that prints today's


class Sequence(NamedTuple):
    ids: list[int]
    context: int  # how many of its first tokens are not scored


def load_tokenizer(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    if tokenizer.chat_template:
        tokenizer.chat_template = re.sub(r"strftime_now\(.*?\)", FIXED_DATE, tokenizer.chat_template)
    return tokenizer


def read_problems(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def prompt_of(problem, tokenizer):
    chat = [{"role": "user", "content": problem["question"]}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)


def all_sequences(path, tokenizer):
    def ids_of(text):
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    if path.suffix == ".jsonl":
        for problem in read_problems(path):
            prompt = ids_of(prompt_of(problem, tokenizer))
            yield Sequence([*prompt, *ids_of(problem["answer"]), tokenizer.eos_token_id], len(prompt))
    else:
        ids = ids_of(path.read_text())
        for window in range(len(ids) // WINDOW):
            yield Sequence(ids[window * WINDOW :][:WINDOW], 1)


def first_sequences(path, tokenizer, tokens):
    """Yield whole sequences until they score that many tokens."""
    for sequence in all_sequences(path, tokenizer):
        if tokens <= 0:
            return
        tokens -= len(sequence.ids) - sequence.context
        yield sequence


class Checkpoint:
    def __init__(self, name):
        self.model, loading = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
        if any(loading.values()):
            raise SystemExit(f"transformers does not load {name} as it is: {loading}")
        self.parameters = self.model.num_parameters()

    @torch.no_grad()
    def log_probs(self, sequence):
        """Return [scored tokens, vocabulary]."""
        [logits] = self.model(torch.tensor([sequence.ids[:-1]])).logits
        return logits[sequence.context - 1 :].log_softmax(-1)


class MlxModel:
    """Its weights are decoded first, since MLX's quantized products are very slow on a CPU."""

    def __init__(self, name):
        import mlx_blas  # noqa: F401

        # isort: split
        import mlx.core as mx
        from mlx_lm.utils import dequantize_model, load_model

        self.array = mx.array
        model, _ = load_model(Path(name))
        model.set_dtype(mx.float32)
        self.model = dequantize_model(model)

    def log_probs(self, sequence):
        [logits] = torch.from_numpy(np.array(self.model(self.array([sequence.ids[:-1]]))))
        return logits[sequence.context - 1 :].log_softmax(-1)


def is_mlx(name):
    config = Path(name, "config.json")
    return config.exists() and "quantization" in json.loads(config.read_text())


def weight_bytes(folder):
    return sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))


def compare(candidate, sequences, expected):
    kls = []
    agreements = []
    for sequence, original in zip(sequences, expected, strict=True):
        predicted = torch.as_tensor(candidate.log_probs(sequence))
        kls.append((original.exp() * (original - predicted)).sum(-1))
        agreements.append(original.argmax(-1) == predicted.argmax(-1))
    kls = torch.cat(kls)
    return {"kl": kls.mean().item(), "top1": torch.cat(agreements).float().mean().item(), "tokens": len(kls)}


def count_solved(model, problems, tokenizer):
    """Count the greedy answers whose last number is the reference's."""

    def last_number(text):
        numbers = re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))
        return [float(number) for number in numbers[-1:]]

    answers = model.answer([prompt_of(problem, tokenizer) for problem in problems])
    references = [problem["answer"] for problem in problems]
    return sum(last_number(answer) == last_number(right) for answer, right in zip(answers, references, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("original")
    parser.add_argument("candidates", nargs="+")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--solve", type=int, default=0, help="have each GGUF answer this many of the last problems")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    tokenizer = load_tokenizer(args.original)
    sequences = list(first_sequences(args.data, tokenizer, args.tokens))
    original = Checkpoint(args.original)
    expected = [original.log_probs(sequence) for sequence in sequences]
    parameters = original.parameters
    del original

    for name in args.candidates:
        if name.endswith(".gguf"):
            from referee_llama import Gguf

            candidate = Gguf(name, tokenizer, expected[0].shape[1], args.threads)
            figures = {"bytes": Path(name).stat().st_size}
            if args.solve:
                figures["solved"] = count_solved(candidate, read_problems(args.data)[-args.solve :], tokenizer)
        elif is_mlx(name):
            candidate = MlxModel(name)
            figures = {"bytes": weight_bytes(name)}
        else:
            candidate = Checkpoint(name)
            figures = {"bytes": weight_bytes(name), "parameters_kept": candidate.parameters / parameters}
        print(json.dumps({"candidate": name} | compare(candidate, sequences, expected) | figures), flush=True)
        del candidate


if __name__ == "__main__":
    main()
