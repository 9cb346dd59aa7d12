"""Results as people read them in a terminal."""

from pydantic import BaseModel
from rich.console import Console
from rich.table import Table

from trimtab.cli.show_gate import comparison_table, gate_lines
from trimtab.commands.bench import BenchResult
from trimtab.commands.cache import CacheResult
from trimtab.commands.export import BundleResult, ExportPlan, ExportResult
from trimtab.commands.fit import FitResult
from trimtab.commands.observe import ObserveResult
from trimtab.commands.run import RunResult
from trimtab.commands.shrink import CutResult, GgufPlanResult, GgufShrinkResult, PlanResult, SizesResult
from trimtab.commands.train import TrainResult
from trimtab.commands.tune import TuneResult
from trimtab.commands.verify import VerifyResult
from trimtab.decider.show import decision_lines
from trimtab.evaluate.result import GateResult
from trimtab.evaluate.sizes import sizes_table, smallest_passing
from trimtab.evaluate.verdict import InconclusiveResult, Judged, Published
from trimtab.formats.gguf.presets import types_by_layer
from trimtab.prune.plan import UNMEASURED, Plan
from trimtab.routing.result import RouteResult
from trimtab.sae.show import feature_lines
from trimtab.system.tables import Line, new_table
from trimtab.system.terminal import note, printable


def show(result: BaseModel, details: bool = False) -> None:
    for file in result.files if isinstance(result, SizesResult) else ():
        show(file, details)
        print()
    lines = feature_lines(result) + decision_lines(result)
    if isinstance(result, ObserveResult):
        lines.append(f"Observed {result.calibration_tokens:,} tokens: {result.out}")
    if isinstance(result, PlanResult):
        lines += _plan(result.plan)
    shows_tables = details or not isinstance(result, GateResult)  # a dry run has nothing else to show
    if isinstance(result, ExportPlan) and result.types and (details or type(result) is ExportPlan):
        lines += _types(result)
    if isinstance(result, GgufPlanResult) and shows_tables:
        lines += [*_types(result), _frontier(result)]
    if isinstance(result, CutResult):
        lines += [UNMEASURED, f"Model: {result.out}"]
    if isinstance(result, TrainResult | GgufShrinkResult) and result.training:
        lines.append(result.training.describe())
    if isinstance(result, GateResult):
        lines += gate_lines(result, details, should_match=not isinstance(result, TrainResult) or result.has_teacher)
    if isinstance(result, RouteResult):
        lines += [*result.describe(), result.headline()]
    if isinstance(result, SizesResult):
        lines += _sizes(result)
    elif isinstance(result, Judged):
        lines += _verdict(result)
    if isinstance(result, BundleResult):
        lines += [result.describe(), *(decision_lines(result.gate) if result.gate else ())]
    if isinstance(result, ExportResult) and not isinstance(result, Judged):
        lines.append(f"Wrote {result.bytes / 1e6:,.1f} MB of {result.quant} weights: {result.out}")
    if isinstance(result, ExportResult | GgufShrinkResult):
        lines += _companions(result)
    if isinstance(result, RunResult) and result.ending == "context":
        note("The answer ends here because the context is full.")
    if isinstance(result, BenchResult):
        lines += _bench(result)
    if isinstance(result, BenchResult | TuneResult) and result.layers:
        lines += ["The share of each projection's inputs, and of the tokens, that was skipped:", _work(result)]
    if isinstance(result, TuneResult):
        lines += [result.describe(), f"Model: {result.out}", f"Report: {result.report}"]
    if isinstance(result, FitResult):
        lines += _fit(result)
    if isinstance(result, VerifyResult):
        lines += _verdicts(result)
    if isinstance(result, CacheResult):
        lines += result.lines()
    console = Console(markup=False, highlight=False, emoji=False)
    for line in lines:
        console.print(printable(line) if isinstance(line, str) else line, soft_wrap=isinstance(line, str))


def _verdict(result: Judged) -> list[str]:
    lines = [result.describe_verdict()]
    if isinstance(result, InconclusiveResult):
        lines.append("The run stopped before its long work. --force runs it and publishes anyway.")
    elif isinstance(result, Published) and not result.out:
        lines.append("Nothing was published. --force publishes it anyway.")
    elif isinstance(result, Published):
        lines.append(f"{'Route' if isinstance(result, RouteResult) else 'Model'}: {result.out}")
    if result.report:
        lines.append(f"Report: {result.report}")
    if isinstance(result, Published) and result.card:
        lines.append(f"Card: {result.card}")
    return lines


def _companions(result: ExportResult | GgufShrinkResult) -> list[str]:
    labels = {"For Ollama": result.modelfile, "For images": result.mmproj}
    return [f"{label}: {path}" for label, path in labels.items() if path]


def _sizes(result: SizesResult) -> list[Line]:
    gated = [file for file in result.files if isinstance(file, GateResult)]
    if not gated:
        return []
    return [comparison_table(sizes_table(gated)), smallest_passing(gated), f"Report: {result.report}"]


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
    failed = [
        f"{verdict.origin}, answer {verdict.index}: {verdict.reason}"
        for verdict in result.verdicts
        if not verdict.passed
    ]
    count = f"{len(result.verdicts) - len(failed):,} of {len(result.verdicts):,} answers verified."
    if result.passed and not result.request_checked:
        count += " That shows who wrote them, but not that they answer your request."
    return [*failed, *result.unchecked, f"{'Failed' if failed else 'Passed'}: {count}"]


def _work(result: BenchResult | TuneResult) -> Table:
    table = new_table("Layer", *result.layers[0].sparsity, "Tokens", "Experts run")
    for index, layer in enumerate(result.layers):
        shares = (f"{share:.0%}" for share in (*layer.sparsity.values(), layer.skipped))
        table.add_row(str(index), *shares, f"{layer.experts:.1f}")
    return table


def _fit(result: FitResult) -> list[Line]:
    machine = result.machine
    table = new_table("", "File", "Memory", "Fits", "Tokens/s at first", "With the context full")
    for quant, estimate in result.quants.items():
        speeds = (
            f"{speed:.1f}" for speed in (estimate.decode_tokens_per_second, estimate.full_context_tokens_per_second)
        )
        table.add_row(
            quant,
            f"{estimate.file_bytes / 1e6:,.0f} MB",
            f"{estimate.bytes_needed / 1e9:.2f} GB",
            "yes" if estimate.fits else "no",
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
    axes = {"layers": "Layers", "experts": "Experts", "neurons": "Neurons", "vocabulary": "Tokens"}
    if not result.plan.experts:
        del axes["experts"]
    table = new_table("MB", "KL", "", *axes.values())
    for point in result.frontier:
        kind = "estimate" if point.estimated else "measured"
        if point.chosen:
            kind += ", chosen"
        counts = (f"{getattr(point, axis):,}" for axis in axes)
        table.add_row(f"{point.bytes / 1e6:,.1f}", f"{point.kl:.4f}", kind, *counts)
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
