"""`trimtab gate`, for a decider."""

from collections.abc import Sequence
from pathlib import Path

from trimtab.commands.decisions import opening
from trimtab.commands.options import GateOptions
from trimtab.decisions.decider import Decider
from trimtab.decisions.files import read_requests
from trimtab.decisions.layout import within
from trimtab.device.files import ORACLE, Oracle, Results, kind_and_length
from trimtab.device.fixtures import make_oracle, sorted_by_fit
from trimtab.device.judging import judge_graphs, judge_outcomes, judge_results
from trimtab.errors import InputError
from trimtab.manifests import read_manifest
from trimtab.outputs import check_free, publish_text
from trimtab.parity.decisions import DecisionGateResult
from trimtab.parity.report import render_page
from trimtab.paths import expanded
from trimtab.terminal import note


def applies(options: GateOptions) -> bool:
    if _is_results(options.candidate) or (form := opening.form_of(options.candidate)) == "bundle":
        return True
    return bool(form and opening.form_of(options.original))


def run(options: GateOptions) -> DecisionGateResult:
    options.refuse("A decider is judged by fixed limits on its requests", "max_kl", "generate", "sae", "field")
    if options.out:
        check_free(options.out)
    if _is_results(options.candidate):
        options.refuse("Results are judged whole", "tokens")
        results = read_manifest(expanded(options.candidate), Results, "trimtab device run")
        longest = max((kind_and_length(one.file)[1] for one in results.runs), default=None)
        result = judge_results(_oracle(options, longest), results)
    elif opening.form_of(options.candidate) == "bundle":
        bundle = opening.open_bundle(options.candidate)
        bundle.check(strictly=False)
        result = judge_graphs(_oracle(options, bundle.host.context, bundle.decider), bundle.host, bundle.head)
    else:
        device = options.device if opening.form_of(options.candidate) == "checkpoint" else "cpu"
        candidate = opening.open_decider(options.candidate, device)
        oracle = _oracle(options, candidate.backbone.context, candidate)
        result = judge_outcomes(oracle, candidate.outcomes(oracle.rows, "Running the candidate"))
    if options.out:
        title = " against ".join(Path(name).absolute().name for name in (options.candidate, options.original))
        page = render_page("parity/templates/decisions.html.jinja", title=title, result=result)
        result.report = str(publish_text(page, options.out))
    return result


def _is_results(name: str) -> bool:
    path = expanded(name)
    return path.suffix.lower() == ".json" and not path.is_dir()


def _oracle(options: GateOptions, longest: int | None, candidate: Decider | None = None) -> Oracle:
    source = opening.find_checkpoint(options.original)
    if stored := _stored(options.data):
        options.refuse("Rows that were cut are judged whole", "tokens")
        if stored.fingerprint != opening.fingerprint(source):
            raise InputError(f"The rows were not cut from {options.original}; name the checkpoint that they were.")
        return stored
    requests = read_requests(options.data)
    decider = opening.open_checkpoint(source, options.device)
    if candidate:
        candidate.check_rows_match(decider, requests)
    longest = min(longest or decider.backbone.context, decider.backbone.context)
    rows, too_long = sorted_by_fit(decider.layout.all_rows(requests), longest)
    if too_long:
        note(f"Leaving out {len(too_long):,} rows of over {longest:,} tokens, such as {too_long[0]}.")
    return make_oracle(decider, within(rows, options.tokens) if options.tokens else rows, "")


def _stored(names: Sequence[str]) -> Oracle | None:
    if len(names) == 1 and (folder := expanded(names[0])).is_dir():
        return read_manifest(folder / ORACLE, Oracle, "trimtab device rows")
    return None
