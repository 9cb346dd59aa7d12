"""Measures drafting and tuning against the engine's plain decoding, with the two taking turns. Prints JSON lines."""

import argparse
import copy
import fnmatch
import inspect
import itertools
import statistics
import tempfile
import textwrap
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

from runs import python, report

import trimtab
from trimtab.commands.runtime import load
from trimtab.data.passages import passages
from trimtab.engine.decoding import Decoder, Drafts
from trimtab.engine.drafting import Drafter
from trimtab.engine.sampling import Sampler

THREADS, DECODED, TURN, ROUNDS = 2, 128, 16, 3
SAMPLER = Sampler(temperature=0.7, min_p=0.05)  # `run`'s defaults
PROSE = topics["objects"]  # of Python's manual
FREE_WRITING = (
    "Write a short story about a lighthouse keeper.",
    "Explain why the seasons change.",
    "What should I think about before getting a dog?",
)


def repeating(text: str, function: Callable) -> list[str]:
    first, second = (" ".join(passage.split())[:700] for passage in itertools.islice(passages(text), 1, 3))
    name = next(iter(inspect.signature(function).parameters))
    return [
        f"Repeat this text word for word:\n\n{first}",
        f"Correct the punctuation of this text, and change nothing else:\n\n{second}",
        f"Rename `{name}` to `source` in this function, and print all of it:\n\n{inspect.getsource(function)}",
    ]


def open_decoder(file: Path, **options: object):
    return load(trimtab.RunOptions(model=file, prompt="", threads=THREADS, context=1024, **options))


def plain_twin(decoder: Decoder) -> Decoder:
    """On the same weights, since two copies in a virtual machine's memory can differ in speed by a seventh."""
    twin = copy.copy(decoder.engine)
    twin.cache = twin.new_cache()
    return Decoder(twin)


def afresh(decoder: Decoder) -> Decoder:
    """With a drafter that has learnt nothing."""
    return replace(decoder, drafter=Drafter(decoder.drafter._source)) if decoder.drafter else decoder


def race(work: str, plain: Decoder, other: Decoder, tokenizer, prompts) -> None:
    """`copied` is the share of the answers' 4-grams that the prompt has."""
    ratios, copied, counts = [], [], Drafts()
    for seed, prompt in itertools.product(range(ROUNDS), prompts):
        ids, sampler = tokenizer.encode_prompt([{"role": "user", "content": prompt}]), replace(SAMPLER, seed=seed)
        streams = [side.decode(side.engine.cache.rewind_for(ids), sampler, counts) for side in (plain, afresh(other))]
        answers, seconds = in_turns(streams, tokenizer.stop_ids)
        ratios.append(len(answers[1]) / seconds[1] / (len(answers[0]) / seconds[0]))
        known = set(four_grams(ids))
        copied += [gram in known for gram in four_grams(answers[1])]
    by_prompt = [round(statistics.median(ratios[number :: len(prompts)]), 2) for number in range(len(prompts))]
    figures = {"ratio": statistics.median(ratios), "by_prompt": by_prompt, "copied": statistics.mean(copied)}
    report(work=work, **figures, **vars(counts))


def in_turns(streams, stop_ids) -> tuple[list[list[int]], list[float]]:
    """Each one's tokens after the prefill, and their time. The turns are short, since a machine's speed drifts."""
    for stream in streams:
        next(stream)
    streams = [itertools.takewhile(lambda token: token not in stop_ids, stream) for stream in streams]
    answers, seconds = [[] for _ in streams], [0.0 for _ in streams]
    for _, side in itertools.product(range(DECODED // TURN), range(len(streams))):
        started = time.perf_counter()
        answers[side] += itertools.islice(streams[side], TURN)
        seconds[side] += time.perf_counter() - started
    return answers, seconds


def four_grams(ids: list[int]) -> list[tuple[int, ...]]:
    return [tuple(ids[first : first + 4]) for first in range(len(ids) - 3)]


def lookup(file: Path, args: argparse.Namespace) -> None:
    drafting, tokenizer = open_decoder(file)
    works = {
        "repeating --text": repeating(args.text.read_text(), textwrap.indent),
        "repeating plain prose": repeating(PROSE, fnmatch.filter),
        "free writing": FREE_WRITING,
    }
    for work, prompts in works.items():
        race(f"lookup, {work}", plain_twin(drafting), drafting, tokenizer, prompts)


def smaller(file: Path, args: argparse.Namespace) -> None:
    drafting, tokenizer = open_decoder(file, draft=args.draft)
    race("a smaller model", plain_twin(drafting), drafting, tokenizer, FREE_WRITING)


def tune(file: Path, args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        out = (args.keep_in or Path(scratch)) / f"tuned-{file.name}"
        flags = "--data", args.text, "--max-kl", 0.1, "--threads", THREADS, "--out", out, "--json"
        run = python("-m", "trimtab", "tune", file, *flags)
        [result] = run.lines
        for trial in result["trials"]:
            report(**trial | {"setting": {name: value for name, value in trial["setting"].items() if value}})
        report(work="tune", seconds=run.seconds, kl=result["kl"], speedup=result["speedup"])
        (plain, tokenizer), (tuned, _) = (open_decoder(one, draft="off") for one in (file, out))
        race("tuned, free writing", plain, tuned, tokenizer, FREE_WRITING)


def main() -> None:
    parts = {part.__name__: part for part in (lookup, smaller, tune)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--work", nargs="+", required=True, choices=parts)
    parser.add_argument("--draft", type=Path, help="the GGUF for `smaller`")
    parser.add_argument("--keep-in", type=Path, help="a folder in which to leave the tuned files")
    args = parser.parse_args()
    for file, name in itertools.product(args.files, args.work):
        report(file=file.name)
        parts[name](file, args)


if __name__ == "__main__":
    main()
