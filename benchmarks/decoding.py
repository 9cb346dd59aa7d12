"""Measures speculative decoding and tuning against plain decoding, with the two taking turns. Prints JSON lines."""

import argparse
import fnmatch
import inspect
import itertools
import statistics
import tempfile
import textwrap
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from pathlib import Path
from pydoc_data.topics import topics

from runs import python, report

import trimtab
from trimtab.commands.engine_options import load
from trimtab.data.passages import passages
from trimtab.engine.decoding import Decoder
from trimtab.engine.request import GenerationRequest
from trimtab.engine.sampling import SamplingParams
from trimtab.engine.scheduler import Scheduler
from trimtab.engine.speculative import Drafter

THREADS = 2
DECODED = 128
TURN = 16
ROUNDS = 3
SAMPLING = SamplingParams(temperature=0.7, min_p=0.05)  # `run`'s defaults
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


def afresh(decoder: Decoder) -> Decoder:
    """Return the decoder with a drafter that has learnt nothing."""
    return replace(decoder, drafter=Drafter(decoder.drafter._proposer)) if decoder.drafter else decoder


def race(work: str, other: Decoder, tokenizer, prompts, plain: Decoder | None = None) -> None:
    """Report the speed against plain decoding, and as `copied` the share of the answers' 4-grams that the prompt has.

    By default both run on the same weights, since two copies in a virtual machine can differ in speed by a seventh.
    """
    ratios = []
    copied = []
    drafted = 0
    accepted = 0
    for seed, prompt in itertools.product(range(ROUNDS), prompts):
        ids = tokenizer.encode_prompt([{"role": "user", "content": prompt}], None, date.today())
        request = GenerationRequest(prompt_ids=ids, sampler=replace(SAMPLING, seed=seed), max_tokens=1 + DECODED)
        schedulers = [Scheduler(side, tokenizer) for side in (plain or Decoder(other.engine), afresh(other))]
        theirs, ours = in_turns(schedulers, request)
        speeds = [(len(one.output.token_ids) - 1) / one.decode_seconds for one in (theirs, ours)]
        ratios.append(speeds[1] / speeds[0])
        drafted = drafted + ours.drafted_tokens
        accepted = accepted + ours.accepted_tokens
        known = set(four_grams(ids))
        copied += [gram in known for gram in four_grams(ours.output.token_ids[1:])]
    by_prompt = [round(statistics.median(ratios[number :: len(prompts)]), 2) for number in range(len(prompts))]
    figures = {"ratio": statistics.median(ratios), "by_prompt": by_prompt, "copied": statistics.mean(copied)}
    report(work=work, **figures, drafted=drafted, accepted=accepted)


def in_turns(schedulers: list[Scheduler], request: GenerationRequest) -> list:
    """Return each scheduler's finished sequence. The turns are short, since a machine's speed drifts."""
    sequences = [scheduler.new_sequence(request) for scheduler in schedulers]
    for scheduler, sequence in zip(schedulers, sequences, strict=True):
        scheduler.waiting.append(sequence)
    for length in range(1, 1 + DECODED + TURN, TURN):
        for scheduler, sequence in zip(schedulers, sequences, strict=True):
            while not sequence.is_finished and len(sequence.output.token_ids) < length:
                scheduler.step()
    return sequences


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
        race(f"lookup, {work}", drafting, tokenizer, prompts)


def smaller(file: Path, args: argparse.Namespace) -> None:
    drafting, tokenizer = open_decoder(file, draft=args.draft)
    race("a smaller model", drafting, tokenizer, FREE_WRITING)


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
        race("tuned, free writing", tuned, tokenizer, FREE_WRITING, plain)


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
