"""`trimtab shrink --to gguf`."""

import hashlib
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from trimtab.commands.publishing import Draft, gate_and_publish
from trimtab.commands.shrink import GgufPlanResult, GgufShrinkResult, ShrinkOptions
from trimtab.commands.shrink.distillation import Distillation
from trimtab.commands.shrink.job import Job
from trimtab.compress.compressor import Compressor, Cut
from trimtab.compress.planner import Planner, Recipe
from trimtab.compress.sizes import FileSizes
from trimtab.compress.smallest import Outcome, smallest_size
from trimtab.compress.timing import announce_time
from trimtab.data.calibration import keys_of
from trimtab.data.records import Record
from trimtab.data.rows import digest
from trimtab.data.splits import set_aside
from trimtab.evaluate.card import gate_section, gguf_card
from trimtab.evaluate.examples import Examples
from trimtab.evaluate.gate import Gate
from trimtab.evaluate.report import render_report
from trimtab.evaluate.training import Training
from trimtab.evaluate.verdict import InconclusiveResult
from trimtab.formats.gguf.convert.conversion import Conversion, check_is_checkpoint
from trimtab.formats.gguf.convert.vocabulary import vocabulary_keys
from trimtab.formats.gguf.digest import seal
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.gguf.write.writer import GgufWriter
from trimtab.layerwise import ranks
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.loading import Model
from trimtab.models.card import gguf_origin
from trimtab.models.provenance import gguf_record
from trimtab.pipeline.predictors import check_gateable, open_gguf_predictor, quant_beside
from trimtab.prune.budget import gguf_disk_bytes
from trimtab.prune.plan import EFFORTS, FrontierPoint
from trimtab.prune.record import layer_views
from trimtab.quantize.sensitivity import measure_sensitivity
from trimtab.system.terminal import countdown, note
from trimtab.values import bytes_of

FIRST_AIM = 0.04  # the KL at which a search for --max-drop alone starts


def shrink_to_gguf(options: ShrinkOptions) -> GgufShrinkResult | GgufPlanResult | InconclusiveResult:
    # Read every input, and refuse what can be refused before any long work.
    check_is_checkpoint(options.model)
    job = Job(options)
    effort = EFFORTS[options.effort]
    checkpoint = job.checkpoint
    source = job.checkpoint.source
    out = job.out
    whole = Conversion(checkpoint)
    vocabulary = vocabulary_keys(source, checkpoint.config.vocab_size)
    FileSizes(whole, job.constraints, vocabulary, {}).check(options.size)  # first, since making rows can be long
    size = bytes_of(options.size) if options.size else 0
    splits, judged = (job.splits, []) if size else set_aside(job.splits)
    job.make_rows(splits, quant_beside(8 * size / checkpoint.parameters), whole.context)
    judge = _judge(job, judged) if out and not size else None
    seen = job.seen | keys_of(judge.rows) if judge else job.seen
    distillation = Distillation(job, splits, effort.distillation * job.budget) if effort.distillation else None
    seen = seen.union(keys_of(distillation.rows.each()) if distillation else ())
    keys = gguf_origin(source) | gguf_record(source, job.calibration.tokens, seen)
    sizes = FileSizes(whole, job.constraints, vocabulary, keys)
    sizes.check(options.size)
    whole.note_losses()
    if out:
        check_gateable(whole.preset_header("f16", vocabulary), min(size, sizes.most) or sizes.least)
    inconclusive = job.stop_early()
    if inconclusive:
        return inconclusive

    needed = gguf_disk_bytes(
        checkpoint, job.calibration.tokens, min(size, sizes.most) or sizes.most * effort.files // 2
    )
    more = [digest(distillation.rows.each())] if distillation else []
    with ranks.joined(job.model.device), job.workspace(needed, {"size", "max_kl"}, *more) as work:
        # Measure, and spend the bytes.
        pruner = job.pruner(work)
        journal = Journal(work)
        announce_time(pruner, work, files=1 if size else effort.files)
        sensitivity = measure_sensitivity(job.model.layerwise, job.calibration, whole, journal)
        planner = Planner(pruner, sizes, sensitivity, keys)
        compressor = Compressor(job.model.layerwise, job.calibration, sensitivity, journal, effort.scales)

        def write(recipe: Recipe) -> Path:
            """Cut, repair and round, a layer at a time. A file that is already there is not made again."""
            note(f"Plan: {recipe.describe()}")
            name = "file-" + hashlib.sha256(repr((recipe.plan.describe(), recipe.types)).encode()).hexdigest()[:12]
            file = work / f"{name}.gguf"
            writer = GgufWriter(file, recipe.header, discards=ranks.rank() > 0)
            compressor.write(recipe.export, writer, name, Cut(pruner, recipe.plan) if recipe.plan.cuts else None)
            if not ranks.rank():
                seal(file)
            return file

        aim = FIRST_AIM if options.max_kl is None else options.max_kl
        recipe, tried = (
            _smallest(planner, write, partial(_measure, judge, job.model), aim, effort.files) if judge else (None, [])
        )
        recipe = recipe or planner.recipe(size or planner.size_for(aim), is_ceiling=bool(size))
        plan = recipe.plan
        point = recipe.point.model_copy(update={"chosen": True})
        planned = GgufPlanResult(
            plan=plan,
            parameters_kept=plan.share_kept,
            calibration_tokens=job.calibration.tokens,
            bytes=point.bytes,
            types=recipe.types,
            estimated_kl=point.kl,
            frontier=sorted([point, *tried, *planner.frontier(point.bytes)], key=lambda one: one.bytes),
        )
        if out is None or job.gate is None:
            return planned
        file = write(recipe)
        if ranks.rank():
            return planned
        file, training = distillation.run(recipe.export, file) if distillation else (file, None)

        # Gate, and publish if it passes.
        kept = [pruner.select(plan, index) for index in plan.kept_layers]
        views = layer_views(pruner.observations, kept) if plan.cuts else []
        title = f"{job.original.name}, shrunk"
        description = f"{plan.describe()} It was calibrated on {job.calibration.tokens:,} tokens."
        draft = Draft(
            path=file,
            gate=partial(_measure_last, job, job.gate, file, out.name, planned, training),
            report=partial(
                render_report, title=title, summary=description, layers=views, file=read_gguf(file), training=training
            ),
            card=lambda result: gguf_card(source, result.bytes, description, gate_section(result)),
        )
        return gate_and_publish(draft, out, options)


def _judge(job: Job, records: list[Record]) -> Gate:
    """Return the gate that the files of a search go through. It marks answers only if they are limited."""
    criteria = replace(job.criteria, generate=0)
    max_drop = criteria.limits.max_drop
    if not (max_drop and job.gate):
        criteria = replace(criteria, task=None)
    elif not max_drop.endswith("%"):  # a count is one of the last gate's problems
        share = f"{100 * int(max_drop) / len(job.gate.problems):f}%"
        criteria = replace(criteria, limits=replace(criteria.limits, max_drop=share))
    return Gate(job.original, records, criteria)


def _smallest(
    planner: Planner,
    write: Callable[[Recipe], Path],
    measure: Callable[[Path], tuple[float, Outcome]],
    aim: float,
    files: int,
) -> tuple[Recipe, list[FrontierPoint]]:
    """Return the smallest file that `measure` finds within the limits, and the others that were made."""
    made = dict[int, tuple[Recipe, float]]()
    announce = countdown("File", files)

    def attempt(size: int) -> Outcome:
        announce(f"{size / 1e6:,.1f} MB")
        recipe = planner.recipe(size)
        file = write(recipe)
        kl, outcome = ranks.broadcast((0.0, Outcome(False, None)) if ranks.rank() else measure(file))
        made[size] = recipe, kl
        return outcome

    best, _ = made.pop(smallest_size(planner.size_for, attempt, aim, files))
    return best, [recipe.point.model_copy(update={"kl": kl, "estimated": False}) for recipe, kl in made.values()]


def _measure(judge: Gate, model: Model, file: Path) -> tuple[float, Outcome]:
    """Measure a file of the search. Its figures only steer, so they count however few the records are."""
    measured = judge.measure_staged(open_gguf_predictor(file, original=model), file, timed=False)
    result = measured.result
    task = result.task
    drop = f" and a drop of {task.drop:.1%}" if task else ""
    note(f"KL {result.kl:.4f}{drop} on the validation records")
    drops_too_much = task is not None and task.max_drop is not None and task.drop > task.max_drop
    is_within = not (measured.faults or drops_too_much)
    if result.max_kl is None:
        return result.kl, Outcome(is_within, None)
    # The gate will read other rows, so the whole interval has to be under the limit.
    room = result.max_kl / max(result.kl_interval[1] if result.kl_interval else math.inf, 1e-9)
    if room < 1:
        return result.kl, Outcome(False, room)
    return result.kl, Outcome(True, room) if is_within else Outcome(False, None)


def _measure_last(
    job: Job, gate: Gate, file: Path, name: str, planned: GgufPlanResult, training: Training | None
) -> tuple[GgufShrinkResult, Examples]:
    seconds = time.monotonic() - job.started
    measured = gate.measure_staged(open_gguf_predictor(file, name, job.model), file)
    measured.result.calibration_records = len(job.calibration.records)
    result = GgufShrinkResult(**dict(planned) | dict(measured.result), training=training, seconds_before_gate=seconds)
    result.frontier = _scaled_to_measured(planned.frontier, result.kl)
    return result, measured.examples


def _scaled_to_measured(frontier: list[FrontierPoint], kl: float) -> list[FrontierPoint]:
    """Give the chosen point its measured KL, and multiply every estimate by what that one's was off by."""
    estimate = next(point.kl for point in frontier if point.chosen)
    points = []
    for point in frontier:
        if point.chosen:
            points.append(point.model_copy(update={"kl": kl, "estimated": False}))
        elif not point.estimated:
            points.append(point)
        elif estimate > 0:
            points.append(point.model_copy(update={"kl": point.kl * kl / estimate}))
    return points
