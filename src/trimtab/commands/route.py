"""`trimtab route`: fit the rule by which a small model sends a prompt on to a large one, and measure it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from trimtab.commands.engine_options import model_name
from trimtab.data.files import read_data
from trimtab.data.splits import distinct
from trimtab.engine.confidence import Rule
from trimtab.engine.loading import open_gguf
from trimtab.engine.model import check_memory, weight_bytes
from trimtab.engine.predictor import GgufPredictor
from trimtab.errors import InputError
from trimtab.evaluate.accuracy import Attempt, drop_limit, score
from trimtab.evaluate.marking import Marker, TaskName, check_task
from trimtab.machine import cores, free_memory
from trimtab.options import MOST_THREADS, RUNNABLE, TextOptions
from trimtab.outputs import check_free, publish_text
from trimtab.paths import expanded
from trimtab.routing.file import Member, Route
from trimtab.routing.fitting import against_random, curve, fit_rule
from trimtab.routing.outcomes import Exam, Outcome
from trimtab.routing.problems import FEWEST_PROBLEMS, check_enough, split_problems
from trimtab.routing.result import Fit, RouteResult, render_route
from trimtab.routing.timing import Timing, time_route
from trimtab.text.reasoning import Effort
from trimtab.values import Amount, Location, Name, Names


class RouteOptions(TextOptions):
    small: Name = Field(description=f"The model that answers first. {RUNNABLE}")
    large: Name = Field(description="The model that hard prompts are sent on to, named likewise.")
    holdout: Names = Field(default=[], description="Data to report on, in place of half of --data. Repeats.")
    task: Annotated[TaskName | Marker, BeforeValidator(check_task)] = Field(
        description="How answers are marked: exact, contains, number, choice or json."
    )
    max_drop: Amount = Field(
        default="2%", description="The most problems lost, less those gained, against the large model: like 4 or 2%."
    )
    problems: int | None = Field(
        default=None, ge=FEWEST_PROBLEMS, description="Prompts to fit on, and as many to report on. By default 200."
    )
    max_tokens: int | None = Field(
        default=None, ge=1, description="An answer's most tokens. By default 384, or more if a reference is long."
    )
    reasoning_effort: Effort | None = Field(
        default=None, description="none turns thinking off, and low, medium or high turn it on."
    )
    threads: int | None = Field(default=None, ge=1, le=MOST_THREADS, description="By default, one for each core.")
    out: Location = Field(description="The route file to write. The HTML report goes beside it.")


def route(options: RouteOptions) -> RouteResult:
    """Fit a rule on some records, and measure it on others. Neither model was calibrated on any of them."""
    check_free(options.out, *filter(Path.is_dir, map(expanded, (options.small, options.large))))
    data, holdout = (distinct(read_data(names, options.columns)) for names in (options.data, options.holdout))
    small, large = _open_models(options)
    parts = split_problems(data, holdout, small.seen | large.seen, options.task, options.problems)
    exam = Exam(small, large, [*parts[0], *parts[1]], options.max_tokens, options.reasoning_effort)

    fitting, held_out = (exam.outcomes(records, options.task) for records in parts)
    check_enough(len(fitting), len(held_out))
    limit = drop_limit(options.max_drop, len(held_out))
    rule = fit_rule(fitting, limit, exam.max_tokens)
    timing = time_route(small.model, large.model, rule, held_out, options.threads or cores())
    result, lost = _judge(small, large, rule, fitting, held_out, options.task, limit, timing)

    file = Route(
        small=Member.of(options.small, small.name, small.identity, options.out),
        large=Member.of(options.large, large.name, large.identity, options.out),
        rule=rule,
        reasoning_effort=options.reasoning_effort,
    )
    out = publish_text(file.model_dump_json(indent=2) + "\n", options.out)
    result.out, result.report = str(out), str(publish_text(render_route(result, lost), out.with_suffix(".html")))
    return result


def _open_models(options: RouteOptions) -> tuple[GgufPredictor, GgufPredictor]:
    """Open both as they will be run: a checkpoint through its cached export. Replies must tell their names apart."""
    given = options.small, options.large
    names = list(map(model_name, given))
    if names[0] == names[1]:
        names = [f"small/{names[0]}", f"large/{names[1]}"]
    small, large = (
        GgufPredictor(open_gguf(one), name, options.threads) for one, name in zip(given, names, strict=True)
    )
    check_memory(small.model)
    check_memory(large.model)
    if (needed := weight_bytes(small.model) + weight_bytes(large.model)) > (free := free_memory()):
        raise InputError(
            f"A route holds both models, which need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB of memory is free; "
            "free some, or name smaller ones."
        )
    if small.identity == large.identity:
        raise InputError(f"{options.small} and {options.large} are the same model; name two different ones.")
    return small, large


def _judge(
    small: GgufPredictor,
    large: GgufPredictor,
    rule: Rule,
    fitting: Sequence[Outcome],
    held_out: Sequence[Outcome],
    task: TaskName | Marker,
    limit: float,
    timing: Timing,
) -> tuple[RouteResult, list[Attempt]]:
    """Return the result, and the held-out problems that the route lost."""
    sent, count = [one.is_sent_on(rule) for one in held_out], len(held_out)
    attempts = [
        one.attempt._replace(candidate=one.attempt.original) if is_sent_on else one.attempt
        for one, is_sent_on in zip(held_out, sent, strict=True)
    ]
    precisions = large.generator.precision, small.generator.precision
    marks, lost = score(task, attempts, held_out[0].is_agreement, limit, precisions)
    kept = [one for one in fitting if not one.is_sent_on(rule)]
    random = against_random(rule, held_out)
    result = RouteResult(
        passed=marks.drop <= limit,
        pays=random.ratio < 1 and timing.seconds < timing.seconds_large,
        small=small.name,
        large=large.name,
        rule=rule,
        sent_to_large=sum(sent) / count,
        task=marks,
        small_accuracy=sum(one.small_is_right for one in held_out) / count,
        random_sent_to_large=random.random_share,
        share_ratio=random.ratio,
        share_ratio_interval=random.interval,
        curve=[(point.sent / count, point.right / count) for point in reversed(curve(rule, held_out))],
        timing=timing,
        fit=Fit(
            problems=len(fitting),
            sent_to_large=1 - len(kept) / len(fitting),
            drop=sum(one.large_is_right - one.small_is_right for one in kept) / len(fitting),
        ),
    )
    return result, lost
