"""`trimtab decide ask` and `trimtab decide eval`."""

import json
from collections.abc import Iterable
from pathlib import Path

from trimtab.decider.calibration import Quality, quality
from trimtab.decider.files import read_requests
from trimtab.decider.loading import open_decider
from trimtab.decider.options import DecideAskOptions, DecideEvalOptions
from trimtab.decider.results import DecideAskResult, DecideEvalResult
from trimtab.outputs import check_free, publish_text
from trimtab.terminal import counted


def ask(options: DecideAskOptions) -> DecideAskResult:
    if options.out:
        check_free(options.out)
    requests, decider = read_requests(options.data), open_decider(options.decider, options.device, options.threads)
    for request in requests:
        decider.rows(request)
    responses = list(map(decider.respond, counted(requests, "Answering", f"/{len(requests):,}")))
    return DecideAskResult(
        responses=responses,
        answers=responses[0].answers if len(responses) == 1 else None,
        out=_write_lines((one.model_dump() for one in responses), options.out),
    )


def evaluate(options: DecideEvalOptions) -> DecideEvalResult:
    if options.out:
        check_free(options.out)
    requests = read_requests(options.data, labelled=True)
    decider = open_decider(options.decider, options.device, options.threads)
    rows = decider.layout.all_rows(requests)
    questions = [question for request in requests for question in request.questions.values()]
    answers = decider.probabilities(rows, "Answering")

    def quality_of(*types: str) -> Quality:
        pairs = [(answer, one.right or 0) for answer, one in zip(answers, questions, strict=True) if one.type in types]
        return quality(*zip(*pairs, strict=True))

    types = sorted({question.type for question in questions})
    lines = (
        {"key": row.key, "label": question.label, "probabilities": dict(zip(question.keys, answer, strict=True))}
        for row, question, answer in zip(rows, questions, answers, strict=True)
    )
    return DecideEvalResult(
        **dict(quality_of(*types)),
        types={type: quality_of(type) for type in types},
        out=_write_lines(lines, options.out),
    )


def _write_lines(values: Iterable[object], out: Path | None) -> str | None:
    return str(publish_text("".join(json.dumps(value) + "\n" for value in values), out)) if out else None
