"""The rows that a device is given, cut from a float32 oracle so that an app needs no tokenizer."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import cycle, islice

from trimtab.decider.decider import Decider
from trimtab.decider.device.files import Oracle
from trimtab.decider.device.negative_control import find_red_arm
from trimtab.decider.layout import Layout, Row, within
from trimtab.decider.parity import is_near_tie
from trimtab.decider.schema import Request
from trimtab.errors import InputError

FIRST_ROWS = {"rows": None, "cpu": 120, "precision": 40}  # by the kind of file
TIMED_QUESTIONS, TIMED_TOKENS = 5, (300, 1000)
NEAR = 0.9  # a real row stands for a timed length if it is this near


def sorted_by_fit(rows: Sequence[Row], longest: int) -> tuple[list[Row], list[str]]:
    """The rows that fit, and the keys of the others."""
    if twice := [key for key, count in Counter(row.key for row in rows).items() if count > 1]:
        raise InputError(f"Two questions have the key {twice[0][:80]!r}; give their requests other ids.")
    if not (fitting := [row for row in rows if len(row.ids) <= longest]):
        raise InputError(f"No row of --data fits in {longest:,} tokens; export longer --lengths, or shorten the text.")
    return fitting, [row.key for row in rows if len(row.ids) > longest]


def make_oracle(decider: Decider, requests: Sequence[Request], longest: int, tokens: int | None = None) -> Oracle:
    """Of the rows that fit, or the first `tokens` of those."""
    rows, too_long = sorted_by_fit(decider.layout.all_rows(requests), min(longest, decider.backbone.context))
    answers = decider.probabilities(rows := within(rows, tokens) if tokens else rows, "Running the oracle")
    probabilities = {row.key: answer.tolist() for row, answer in zip(rows, answers, strict=True)}
    red_arm, red_row, answer = find_red_arm(decider, rows, probabilities)
    return Oracle(
        sample=decider.layout.sample(requests),
        fit_no_graph=too_long,
        rows=[*rows, red_row],
        probabilities=probabilities | {red_row.key: answer},
        red_arm=red_arm,
    )


def rows_of(oracle: Oracle, kind: str, length: int, broken: Collection[str] = ()) -> list[Row]:
    """What the file `<kind>_L<length>.json` holds."""

    def is_added(key: str) -> bool:
        if kind == "precision":
            return key in broken
        return key == oracle.red_arm.key or is_near_tie(oracle.probabilities[key])

    fitting = [row for row in oracle.rows if len(row.ids) <= length]
    first = {row.key for row in fitting[: FIRST_ROWS[kind]]} - {oracle.red_arm.key}
    return [row for row in fitting if row.key in first or is_added(row.key)]


def timing_rows(layout: Layout, requests: Sequence[Request]) -> Iterator[tuple[str, list[Row], bool]]:
    """Each set's name, its rows, and whether they had to be built."""
    request = next((one for one in requests if len(one.questions) >= TIMED_QUESTIONS), requests[0])
    five = islice(cycle(layout.rows(request)), TIMED_QUESTIONS)
    yield "five questions", _timed(*five), len(request.questions) < TIMED_QUESTIONS
    rows = layout.all_rows(requests)
    for tokens in TIMED_TOKENS:
        real = [row for row in rows if NEAR * tokens <= len(row.ids) <= tokens]
        yield f"{tokens} tokens", _timed(real[0] if real else _stretched(layout, rows, tokens)), not real


def _timed(*rows: Row) -> list[Row]:
    return [row.model_copy(update={"key": f"timing/{number}"}) for number, row in enumerate(rows, 1)]


def _stretched(layout: Layout, rows: Sequence[Row], tokens: int) -> Row:
    """The shortest question, after as much of the states as makes up the length."""
    row = min(rows, key=lambda row: len(row.ids) - layout.state_length(row))
    question = row.ids[layout.state_length(row) :]
    text = [token for one in rows[:tokens] for token in one.ids[1 : layout.state_length(one)]] or layout.text(".")
    ids = [row.ids[0], *islice(cycle(text), max(0, tokens - 1 - len(question))), *question]
    return Row(key=row.key, ids=ids, decide=len(ids) - 1, opts=[place + len(ids) - len(row.ids) for place in row.opts])
