"""`trimtab route`: fit the rule by which a small model sends a prompt on to a large one, and measure it."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from trimtab.commands.engine_options import model_name
from trimtab.commands.gating import PublishingOptions
from trimtab.data.files import read_data
from trimtab.engine.confidence import ConfidenceRule
from trimtab.engine.loading import open_gguf
from trimtab.engine.memory import check_memory, weight_bytes
from trimtab.engine.predictor import GgufPredictor
from trimtab.errors import InputError
from trimtab.evaluate.accuracy import score
from trimtab.evaluate.criteria import NO_PLAIN_TASK
from trimtab.evaluate.exam import Exam
from trimtab.evaluate.examples import Examples
from trimtab.evaluate.problems import choose_records
from trimtab.evaluate.publishing import Draft, publish_if_passed
from trimtab.evaluate.summary import UNKNOWN_CALIBRATION
from trimtab.evaluate.tasks import open_task
from trimtab.evaluate.verdict import InconclusiveResult, Limits, judge_task, task_doubt
from trimtab.options import MOST_THREADS, RUNNABLE, THREADS, TextOptions
from trimtab.routing.file import Member, Route
from trimtab.routing.fitting import against_random, curve, fit_rule
from trimtab.routing.outcomes import AnswerOutcome, Pair
from trimtab.routing.problems import FEWEST_PROBLEMS, check_enough, split_unseen
from trimtab.routing.result import Fit, RouteResult, render_route
from trimtab.routing.timing import time_route
from trimtab.system.machine import cores, free_memory
from trimtab.system.outputs import check_free
from trimtab.system.partials import scratch_folder
from trimtab.system.paths import expanded
from trimtab.system.private import SeenRecords
from trimtab.system.progress import overall
from trimtab.system.terminal import note
from trimtab.text.reasoning import Effort
from trimtab.values import Amount, Location, Name, Names


class RouteOptions(PublishingOptions, TextOptions):
    small: Name = Field(description=f"The model that answers first. {RUNNABLE}")
    large: Name = Field(description="The model that hard prompts are sent on to, named like SMALL.")
    holdout: Names = Field(default=[], description="Data to judge the route on. By default half of --data is held out.")
    max_drop: Amount = Field(
        default="2%",
        description="The most problems that may be lost against the large model, less those gained: a count (4) "
        "or a percentage.",
    )
    problems: int | None = Field(
        default=None,
        ge=FEWEST_PROBLEMS,
        description="Prompts to fit the rule on, and as many to judge it on. By default 200.",
    )
    max_tokens: int | None = Field(
        default=None,
        ge=1,
        description="The most tokens in an answer. By default 384, or more where the reference is long.",
    )
    reasoning_effort: Effort | None = Field(
        default=None, description="How hard the models reason when they answer. none turns reasoning off."
    )
    threads: int | None = Field(default=None, ge=1, le=MOST_THREADS, description=THREADS)
    out: Location = Field(description="The route file to write. The HTML report goes beside it.")


def route(options: RouteOptions) -> RouteResult | InconclusiveResult:
    """Fit a rule on some records, measure it on others, and publish it if it passes.

    Neither model was calibrated on any of them. Problems on which no route could pass give an `InconclusiveResult`.
    """
    with overall("prepare", "fit", "gate") as steps:
        check_free(options.out, *filter(Path.is_dir, map(expanded, (options.small, options.large))))
        data = read_data(options.data, options.columns)
        holdout = read_data(options.holdout, options.columns)
        small, large = _open_models(options)
        seen = SeenRecords(small.seen | large.seen)
        if seen.has_unreadable:
            note(UNKNOWN_CALIBRATION)
        parts = split_unseen(data, holdout, seen)
        task = open_task(options.task, options.judge, options.judge_model, parts[1])
        if not task:
            raise InputError(f"A route is fitted to marked answers, and {NO_PLAIN_TASK}.")
        fitting_records, held_out_records = (choose_records(records, task, options.problems) for records in parts)
        check_enough(len(fitting_records), len(held_out_records))
        records = fitting_records + held_out_records
        pair = Pair(small, large, task, records, options.max_tokens, options.reasoning_effort, options.sequence_length)

        limits = Limits(max_drop=options.max_drop)
        exam = pair.examine_large(held_out_records)
        doubt = task_doubt(limits, exam.evidence)
        if doubt and not options.force:
            return InconclusiveResult.of([doubt])

        steps.begin("fit")
        fitting = [
            outcome for outcome in pair.outcomes(pair.examine_large(fitting_records)) if outcome.attempt.is_marked
        ]
        held_out = pair.outcomes(exam)
        check_enough(len(fitting), sum(outcome.attempt.is_marked for outcome in held_out))
        rule = fit_rule(fitting, limits.drop_share(len(held_out)) or 0, pair.max_tokens)
        file = Route(
            small=Member.of(options.small, small.name, small.identity, options.out),
            large=Member.of(options.large, large.name, large.identity, options.out),
            rule=rule,
            reasoning_effort=options.reasoning_effort,
        )
        steps.begin("gate")
        with scratch_folder(options.out) as work:
            staged = work / "unfinished"
            staged.write_text(file.model_dump_json(indent=2) + "\n", encoding="utf-8")
            result, examples = _measure(small, large, rule, fitting, held_out, exam, limits, options.threads or cores())
            draft = Draft(staged, result, examples, render_route)
            return publish_if_passed(draft, options.out, work, force=options.force, quotes_records=options.examples)


def _open_models(options: RouteOptions) -> tuple[GgufPredictor, GgufPredictor]:
    """Open both as they will be run: a checkpoint through its cached export. Replies must tell their names apart."""
    given = options.small, options.large
    names = list(map(model_name, given))
    if names[0] == names[1]:
        names = [f"small/{names[0]}", f"large/{names[1]}"]
    small, large = (
        GgufPredictor(open_gguf(model), name, options.threads) for model, name in zip(given, names, strict=True)
    )
    check_memory(small.model)
    check_memory(large.model)
    needed = weight_bytes(small.model) + weight_bytes(large.model)
    free = free_memory()
    if needed > free:
        raise InputError(
            f"A route holds both models, which need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB of memory is free; "
            "free some, or name smaller ones."
        )
    if small.identity == large.identity:
        raise InputError(f"{options.small} and {options.large} are the same model; name two different ones.")
    return small, large


def _measure(
    small: GgufPredictor,
    large: GgufPredictor,
    rule: ConfidenceRule,
    fitting: Sequence[AnswerOutcome],
    outcomes: Sequence[AnswerOutcome],
    exam: Exam,
    limits: Limits,
    threads: int,
) -> tuple[RouteResult, Examples]:
    """Time and judge the route on the held-out `outcomes`."""
    attempts = [outcome.routed(rule) for outcome in outcomes]
    marks = score(exam.task, attempts, exam.is_agreement, (large.generator.precision, small.generator.precision))
    marks.set_limit(limits.drop_share(marks.problems))
    held_out = [outcome for outcome in outcomes if outcome.attempt.is_marked]
    count = len(held_out)
    timing = time_route(small.model, large.model, rule, held_out, threads)
    kept = [outcome for outcome in fitting if not outcome.is_sent_on(rule)]
    random = against_random(rule, held_out)
    result = RouteResult(
        pays=random.ratio < 1 and timing.seconds < timing.seconds_large,
        small=small.name,
        large=large.name,
        rule=rule,
        sent_to_large=sum(outcome.is_sent_on(rule) for outcome in held_out) / count,
        task=marks,
        small_accuracy=sum(outcome.small_is_right for outcome in held_out) / count,
        random_sent_to_large=random.random_share,
        share_ratio=random.ratio,
        share_ratio_interval=random.interval,
        curve=[(point.sent / count, point.right / count) for point in reversed(curve(rule, held_out))],
        timing=timing,
        fit=Fit(
            problems=len(fitting),
            sent_to_large=1 - len(kept) / len(fitting),
            drop=sum(outcome.large_is_right - outcome.small_is_right for outcome in kept) / len(fitting),
        ),
    )
    result.decide(judge_task(limits, marks))
    return result, Examples(lost=[attempt for attempt in attempts if attempt.is_lost])
