"""Measures drafting and tuning against the engine's plain decoding, with runs alternating. Prints JSON lines."""

import argparse
import inspect
import itertools
import statistics
import tempfile
import textwrap
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from runs import python, report

import trimtab
from trimtab.commands.runtime import load
from trimtab.corpus.passages import passages
from trimtab.engine.decoding import Decoder, Drafts
from trimtab.engine.drafting import Drafter, Lookup
from trimtab.engine.sampling import Sampler

THREADS, DECODED, ROUNDS = 2, 128, 3
SAMPLER = Sampler(temperature=0.7, min_p=0.05)  # `run`'s defaults
FREE_WRITING = (
    "Write a short story about a lighthouse keeper.",
    "Explain why the seasons change.",
    "What should I think about before getting a dog?",
)


def repeating(text: str) -> list[str]:
    first, second = (" ".join(passage.split())[:700] for passage in itertools.islice(passages(text), 1, 3))
    return [
        f"Repeat this text word for word:\n\n{first}",
        f"Correct the punctuation of this text, and change nothing else:\n\n{second}",
        f"Rename `text` to `source` in this function, and print all of it:\n\n{inspect.getsource(textwrap.indent)}",
    ]


def open_decoder(file: Path, **options: object):
    return load(trimtab.RunOptions(model=file, prompt="", threads=THREADS, context=1024, **options))


def race(work: str, plain: Decoder, other: Callable[[], Decoder], tokenizer, prompts) -> None:
    """A ratio is of tokens per second after the prefill. Each run has a new drafter, which has learnt nothing."""
    ratios, counts = [], Drafts()
    for seed, prompt in itertools.product(range(ROUNDS), prompts):
        ids, speeds = tokenizer.encode_prompt([{"role": "user", "content": prompt}]), []
        for decoder in plain, other():
            tokens = decoder.decode(decoder.engine.rewind_for(ids), replace(SAMPLER, seed=seed), counts)
            next(tokens)
            started = time.perf_counter()
            answer = itertools.takewhile(lambda token: token not in tokenizer.stop_ids, tokens)
            speeds.append(len(list(itertools.islice(answer, DECODED))) / (time.perf_counter() - started))
        ratios.append(speeds[1] / speeds[0])
    by_prompt = [round(statistics.median(ratios[number :: len(prompts)]), 2) for number in range(len(prompts))]
    report(work=work, ratio=statistics.median(ratios), by_prompt=by_prompt, **vars(counts))


def lookup(file: Path, args: argparse.Namespace) -> None:
    plain, tokenizer = open_decoder(file, draft="off")
    for work, prompts in ("repeating", repeating(args.text.read_text())), ("free writing", FREE_WRITING):
        race(f"lookup, {work}", plain, lambda: replace(plain, drafter=Drafter(Lookup())), tokenizer, prompts)


def smaller(file: Path, args: argparse.Namespace) -> None:
    plain, tokenizer = open_decoder(file, draft="off")
    race("a smaller model", plain, lambda: open_decoder(file, draft=args.draft)[0], tokenizer, FREE_WRITING)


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
        race("tuned, free writing", plain, lambda: tuned, tokenizer, FREE_WRITING)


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
