"""Results as people read them in a terminal."""

from pydantic import BaseModel
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trimtab.commands.bench import BenchResult
from trimtab.commands.cache import CacheResult
from trimtab.commands.export import BundleResult, ExportPlan, ExportResult
from trimtab.commands.fit import FitResult
from trimtab.commands.observe import ObserveResult
from trimtab.commands.run import RunResult
from trimtab.commands.shrink import CutResult, GgufPlanResult, GgufShrinkResult, PlanResult, ShrinkResult
from trimtab.commands.train import TrainResult
from trimtab.commands.tune import TuneResult
from trimtab.commands.verify import VerifyResult
from trimtab.decider.show import decision_lines
from trimtab.evaluate.accuracy import TaskResult
from trimtab.evaluate.answers import Answer, Generation
from trimtab.evaluate.verdict import GateResult, as_rival, meaning, negative_control_line, other_text, verdict
from trimtab.gguf.presets import types_by_layer
from trimtab.prune.plan import UNMEASURED, Plan
from trimtab.routing.result import RouteResult
from trimtab.sae.show import audit_lines, feature_lines
from trimtab.tables import Line, new_table
from trimtab.terminal import note, printable


def show(result: BaseModel) -> None:
    lines = feature_lines(result) + decision_lines(result)
    if isinstance(result, ObserveResult):
        lines.append(f"Observed {result.calibration_tokens:,} tokens: {result.out}")
    if isinstance(result, PlanResult):
        lines += _plan(result.plan)
    if type(result) is ExportPlan or (isinstance(result, ExportPlan) and result.quant == "mixed" and result.types):
        lines += _types(result)
    if isinstance(result, GgufPlanResult):
        lines += [*_types(result), _frontier(result)]
    if isinstance(result, CutResult):
        lines += [UNMEASURED, f"Model: {result.out}"]
    if isinstance(result, TrainResult | GgufShrinkResult) and result.training:
        lines.append(result.training.describe())
    if isinstance(result, GateResult):
        if result.generation:
            lines += [_answers(result.generation), result.generation.describe()]
        if result.features:
            lines += audit_lines(result.features)
        lines.append(_rivals(result) if result.rivals else _figures(result))
        if not isinstance(result, TrainResult):  # which may be meant to differ from its original
            lines.append(meaning(result))
        lines += other_text(result)
        lines.append(negative_control_line(result.red_arm))
        if result.task and result.task.keys:
            lines.append(_by_key(result.task))
        lines += [*(result.task.describe() if result.task else []), verdict(result)]
        if isinstance(result, ShrinkResult | TrainResult) or (isinstance(result, ExportResult) and not result.out):
            lines.append(f"Model: {result.out}" if result.out else "No model was published.")
        if result.report:
            lines.append(f"Report: {result.report}")
    if isinstance(result, GgufShrinkResult) and result.card:
        lines.append(f"Card: {result.card}")
    if isinstance(result, BundleResult):
        lines += [result.describe(), *(decision_lines(result.gate) if result.gate else ())]
    if isinstance(result, ExportResult) and result.out:
        lines.append(f"Wrote {result.bytes / 1e6:,.1f} MB of {result.quant} weights: {result.out}")
    if isinstance(result, RunResult) and result.ending == "context":
        note("The answer ends here because the context is full.")
    if isinstance(result, BenchResult):
        lines += _bench(result)
    if isinstance(result, BenchResult | TuneResult) and result.layers:
        lines += ["The share of each projection's inputs, and of the tokens, that was skipped:", _work(result)]
    if isinstance(result, TuneResult):
        lines += [result.describe(), f"Model: {result.out}", f"Report: {result.report}"]
    if isinstance(result, RouteResult):
        lines += [*result.describe(), result.headline(), result.verdict()]
        lines += [f"Route: {result.out}", f"Report: {result.report}"]
    if isinstance(result, FitResult):
        lines += _fit(result)
    if isinstance(result, VerifyResult):
        lines += _verdicts(result)
    if isinstance(result, CacheResult):
        lines += result.lines()
    console = Console(markup=False, highlight=False, emoji=False)
    for line in lines:
        console.print(printable(line) if isinstance(line, str) else line, soft_wrap=isinstance(line, str))


def _bench(result: BenchResult) -> list[str]:
    lines = [
        f"Medians on {result.threads} threads, with the {result.kernels} kernels:",
        f"  prefill of {result.prompt_tokens} tokens: {result.prefill_tokens_per_second:.1f} tokens/s",
        f"  decoding {result.decoded_tokens} more: {result.decode_tokens_per_second:.1f} tokens/s, "
        f"{result.decode_bytes_per_second / 1e9:.1f} GB/s, "
        f"{result.bandwidth_share:.0%} of the {result.bandwidth_bytes_per_second / 1e9:.1f} GB/s of a plain read",
    ]
    if result.drafted_tokens:
        lines.append(f"  {result.accepted_tokens} of {result.drafted_tokens} drafted tokens were accepted")
    if result.drafted_tokens or result.setting:
        lines.append("  fewer bytes were really read: GB/s counts every active weight for every token")
    return [*lines, f"Peak memory: {result.peak_bytes / 1e9:.2f} GB"]


def _verdicts(result: VerifyResult) -> list[str]:
    failed = [f"{one.origin}, answer {one.index}: {one.reason}" for one in result.verdicts if not one.passed]
    count = f"{len(result.verdicts) - len(failed):,} of {len(result.verdicts):,} answers verified."
    return [*failed, *result.unchecked, f"{'Failed' if failed else 'Passed'}: {count}"]


def _work(result: BenchResult | TuneResult) -> Table:
    table = new_table("Layer", *result.layers[0].sparsity, "Tokens", "Experts run")
    for index, layer in enumerate(result.layers):
        shares = (f"{share:.0%}" for share in (*layer.sparsity.values(), layer.skipped))
        table.add_row(str(index), *shares, f"{layer.experts:.1f}")
    return table


def _fit(result: FitResult) -> list[Line]:
    machine, table = (
        result.machine,
        new_table("", "File", "Memory", "Fits", "Tokens/s at first", "With the context full"),
    )
    for quant, one in result.quants.items():
        speeds = (f"{speed:.1f}" for speed in (one.decode_tokens_per_second, one.full_context_tokens_per_second))
        table.add_row(
            quant,
            f"{one.file_bytes / 1e6:,.0f} MB",
            f"{one.bytes_needed / 1e9:.2f} GB",
            "yes" if one.fits else "no",
            *speeds,
        )
    return [
        f"{machine.threads} threads, {machine.memory_bytes / 1e9:.2f} GB of memory, the {machine.kernels[0]} kernels, "
        f"and a measured {machine.bandwidth_bytes_per_second / 1e9:.1f} GB/s.",
        f"Estimates for a context of {result.context:,} tokens; `trimtab bench` measures:",
        table,
        *result.advice,
    ]


def _plan(plan: Plan) -> list[str]:
    lines = [plan.describe()]
    lines += [f"  {name} are ranked by the score '{axis.score}'" for name, axis in plan.cuts.items()]
    if plan.removed_layers:
        lines.append(f"  layers removed: {', '.join(map(str, plan.removed_layers))}")
    return lines


def _frontier(result: GgufPlanResult) -> Table:
    table = new_table("MB", "KL", "", "Layers", *["Experts"] * bool(result.plan.experts), "Neurons", "Tokens")
    for one in result.frontier:
        counts = one.layers, *[one.experts] * bool(result.plan.experts), one.neurons, one.vocabulary
        kind = ("estimate" if one.estimated else "measured") + (", chosen" if one.chosen else "")
        table.add_row(f"{one.bytes / 1e6:,.1f}", f"{one.kl:.4f}", kind, *(f"{count:,}" for count in counts))
    return table


def _types(plan: ExportPlan | GgufPlanResult) -> list[Line]:
    outer, roles, rows = types_by_layer(plan.types)
    table = new_table("Layer", *(role.removesuffix("_exps").split("_")[1] for role in roles))
    for layer, row in enumerate(rows):
        table.add_row(str(layer), *row)
    summary = (
        f"{', '.join(f'{name} is {type}' for name, type in outer.items())}. The file takes {plan.bytes / 1e6:,.1f} MB"
    )
    return [
        table,
        summary + ("." if plan.estimated_kl is None else f", with an estimated KL of {plan.estimated_kl:.3f}."),
    ]


def _figures(result: GateResult) -> Table:
    table = new_table("", "KL", "95% interval", "p99", "Top-1", "Near-ties", "Perplexity", "Tokens")
    for name, figures in [("all", result), *(result.domains.items() if len(result.domains) > 1 else ())]:
        table.add_row(
            Text(printable(name)),
            f"{figures.kl:.4f}",
            "{:.3f}-{:.3f}".format(*figures.kl_interval) if figures.kl_interval else "none",
            f"{figures.kl_p99:.2f}",
            f"{figures.top1:.1%}",
            f"{figures.near_ties:.1%}",
            f"{figures.perplexity_original:.3g} to {figures.perplexity:.3g}",
            str(figures.tokens),
        )
    return table


def _rivals(result: GateResult) -> Table:
    table = new_table("", "MB", "KL", "Top-1", result.task.measure.capitalize() if result.task else "", "Tokens/s")
    table.add_row(
        "original", f"{result.bytes_original / 1e6:,.1f}", "", "", f"{result.task.original:.1%}" if result.task else ""
    )
    for one in (as_rival(result), *result.rivals):
        table.add_row(
            Text(printable(one.name)),
            f"{one.bytes / 1e6:,.1f}",
            f"{one.kl:.4f}",
            f"{one.top1:.1%}",
            f"{one.task.candidate:.1%}" if one.task else "",
            f"{one.decode_tokens_per_second:.1f}" if one.decode_tokens_per_second else "",
        )
    return table


def _by_key(task: TaskResult) -> Table:
    table = new_table("JSON key", "Problems", "Original", "Candidate")
    for key, one in task.keys.items():
        table.add_row(Text(printable(key)), str(one.problems), f"{one.original:.1%}", f"{one.candidate:.1%}")
    return table


def _answers(generation: Generation) -> Table:
    def cell(answer: Answer) -> Text:
        faults = (" (loops)" if answer.loops else "") + (" (never stops)" if answer.never_stops else "")
        return Text.assemble(printable(answer.text), (faults, "red"))

    table = new_table("Prompt", "Original", "Candidate")
    for pair in generation.answers:
        table.add_row(Text(printable(pair.prompt)), cell(pair.original), cell(pair.candidate), end_section=True)
    return table
