"""The rows that a device is given, cut from a float32 oracle so that an app needs no tokenizer."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from importlib.metadata import version
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from trimtab.decider.decider import Decider
from trimtab.decider.device.files import (
    MANIFEST,
    ORACLE,
    TIMING,
    Hashed,
    Oracle,
    Rows,
    RowsManifest,
    TimingFile,
    TimingRows,
    hashes,
)
from trimtab.decider.device.negative_control import NO_CONTROL, control_prefix, find_negative_control
from trimtab.decider.layout import DecisionRow, Layout, within
from trimtab.decider.parity import is_near_tie
from trimtab.decider.schema import DecisionRequest
from trimtab.errors import InputError
from trimtab.system.terminal import note

if TYPE_CHECKING:
    from trimtab.decider.device.host import Host

FIRST_ROWS = {"rows": None, "cpu": 120, "precision": 40}  # by the kind of file
TIMED_QUESTIONS = 5
TIMED_TOKENS = (300, 1000)
NEAR = 0.9  # a real row stands for a timed length if it is this near


def split_by_length(rows: Sequence[DecisionRow], longest: int) -> tuple[list[DecisionRow], list[str]]:
    """Return the rows of at most `longest` tokens, and the keys of the others."""
    twice = [key for key, count in Counter(row.key for row in rows).items() if count > 1]
    if twice:
        raise InputError(f"Two questions have the key {twice[0][:80]!r}; give their requests other ids.")
    fitting = [row for row in rows if len(row.ids) <= longest]
    if not fitting:
        raise InputError(f"No row of --data fits in {longest:,} tokens; export longer --lengths, or shorten the text.")
    return fitting, [row.key for row in rows if len(row.ids) > longest]


def make_oracle(
    decider: Decider, requests: Sequence[DecisionRequest], longest: int, tokens: int | None = None
) -> Oracle:
    """Run the decider on the rows that fit, or on the first `tokens` of those, and add a negative control."""
    rows, too_long = split_by_length(decider.layout.all_rows(requests), min(longest, decider.backbone.context))
    rows = within(rows, tokens) if tokens else rows
    if all(len(row.opts) < 2 for row in rows):
        raise InputError(NO_CONTROL)
    answers = decider.probabilities(rows, "Running the oracle")
    probabilities = {row.key: answer.tolist() for row, answer in zip(rows, answers, strict=True)}
    control, control_row, answer = find_negative_control(decider, rows, probabilities)
    return Oracle(
        sample=decider.layout.sample(requests),
        fit_no_graph=too_long,
        rows=[*rows, control_row],
        probabilities=probabilities | {control_row.key: answer},
        red_arm=control,
    )


def possible_keys(layout: Layout, requests: Sequence[DecisionRequest], longest: int) -> set[str]:
    """Return every key that the oracle of these requests could have, without running it."""
    keys = {row.key for row in split_by_length(layout.all_rows(requests), longest)[0]}
    prefix = control_prefix(keys)
    return keys | {prefix + key for key in keys}


def rows_of(oracle: Oracle, kind: str, length: int, broken: Collection[str] = ()) -> list[DecisionRow]:
    """Return the rows that the file `<kind>_L<length>.json` holds."""

    def is_added(key: str) -> bool:
        if kind == "precision":
            return key in broken
        return key == oracle.red_arm.key or is_near_tie(oracle.probabilities[key])

    fitting = [row for row in oracle.rows if len(row.ids) <= length]
    first = {row.key for row in fitting[: FIRST_ROWS[kind]]} - {oracle.red_arm.key}
    return [row for row in fitting if row.key in first or is_added(row.key)]


def cut_files(oracle: Oracle, host: "Host", broken: Collection[str]) -> dict[str, Rows]:
    return {
        f"{kind}_L{length}.json": Rows(L=length, pad_id=host.pad_id, rows=rows_of(oracle, kind, length, broken))
        for kind in FIRST_ROWS
        for length in host.graphs
    }


def write_files(
    folder: Path, rows: dict[str, Rows], timing: TimingFile, oracle: Oracle, sources: dict[str, dict[str, Hashed]]
) -> None:
    contents: dict[str, BaseModel] = {**rows, TIMING: timing, ORACLE: oracle}
    folder.mkdir()
    for name, content in contents.items():
        (folder / name).write_text(content.model_dump_json(ensure_ascii=True))
    written = hashes(map(folder.joinpath, contents))
    manifest = RowsManifest(
        trimtab_version=version("trimtab"), files=written, sources=sources, fit_no_graph=oracle.fit_no_graph
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2, ensure_ascii=True))


def timing_file(host: "Host", layout: Layout, requests: Sequence[DecisionRequest]) -> TimingFile:
    sets = []
    for name, rows, synthetic in _timing_rows(layout, requests):
        tokens = max(len(row.ids) for row in rows)
        if tokens > host.context:
            note(f"The timing rows of {name} fit no graph, and are left out.")
        else:
            length = host.shortest(tokens).length
            sets.append(TimingRows(L=length, pad_id=host.pad_id, rows=rows, name=name, synthetic=synthetic))
    return TimingFile(sets=sets)


def _timing_rows(layout: Layout, requests: Sequence[DecisionRequest]) -> Iterator[tuple[str, list[DecisionRow], bool]]:
    """Yield each set's name, its rows, and whether they are synthetic."""
    request = next((request for request in requests if len(request.questions) >= TIMED_QUESTIONS), requests[0])
    five = islice(cycle(layout.rows(request)), TIMED_QUESTIONS)
    yield "five questions", _timed(*five), len(request.questions) < TIMED_QUESTIONS
    rows = layout.all_rows(requests)
    for tokens in TIMED_TOKENS:
        real = [row for row in rows if NEAR * tokens <= len(row.ids) <= tokens]
        yield f"{tokens} tokens", _timed(real[0] if real else _stretched(layout, rows, tokens)), not real


def _timed(*rows: DecisionRow) -> list[DecisionRow]:
    return [row.model_copy(update={"key": f"timing/{number}"}) for number, row in enumerate(rows, 1)]


def _stretched(layout: Layout, rows: Sequence[DecisionRow], tokens: int) -> DecisionRow:
    """Build a row of `tokens` tokens: the shortest question, after as much of the states as it takes."""
    row = min(rows, key=lambda row: len(row.ids) - layout.state_length(row))
    question = row.ids[layout.state_length(row) :]
    text = [token for row in rows[:tokens] for token in row.ids[1 : layout.state_length(row)]] or layout.text(".")
    ids = [row.ids[0], *islice(cycle(text), max(0, tokens - 1 - len(question))), *question]
    return DecisionRow(
        key=row.key, ids=ids, decide=len(ids) - 1, opts=[place + len(ids) - len(row.ids) for place in row.opts]
    )
