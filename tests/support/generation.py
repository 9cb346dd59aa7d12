"""Runs `run` and `chat` through the Python interface."""

import trimtab


def run(file, **options):
    pieces = []
    defaults = {"prompt": "the river", "max_tokens": 30, "seed": 1, "threads": 1}
    result = trimtab.run(trimtab.RunOptions(model=file, **defaults | options), pieces.append)
    assert "".join(pieces) == result.text
    return result


def chat(file, turns, on_text=lambda text: None, **options):
    return trimtab.chat(
        trimtab.ChatOptions(model=file, max_tokens=4, seed=1, threads=1, **options), turns, on_text
    ).answers
