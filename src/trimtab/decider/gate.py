"""`trimtab gate`, for a decider."""

import sys
from collections.abc import Sequence
from pathlib import Path

from trimtab.commands.gate import GateOptions
from trimtab.decider import loading as opening
from trimtab.decider.decider import Decider
from trimtab.decider.device.files import ORACLE, ROWS_FILE, Oracle, Results, kind_and_length
from trimtab.decider.device.fixtures import make_oracle
from trimtab.decider.device.judging import judge_graphs, judge_results, judge_runs
from trimtab.decider.files import read_requests
from trimtab.decider.parity import DecisionGateResult
from trimtab.errors import InputError
from trimtab.evaluate.report import render_page
from trimtab.manifests import read_manifest
from trimtab.outputs import check_free, publish_text
from trimtab.paths import expanded


def applies(options: GateOptions) -> bool:
    if _is_results(options.candidate) or (form := opening.form_of(options.candidate)) == "bundle":
        return True
    return bool(form and opening.form_of(options.original))


def run(options: GateOptions) -> DecisionGateResult:
    options.reject_if_set(
        "max_kl", "generate", "sae", "field", because="A decider is judged by fixed limits on its requests"
    )
    source, folder = opening.find_checkpoint(options.original), _folder_of_rows(options.data)
    if options.out:
        check_free(options.out, source.folder)
    if folder or _is_results(options.candidate):
        options.reject_if_set("tokens", because="Rows that were cut for a device are judged whole")

    def oracle(longest: int, candidate: Decider | None = None) -> Oracle:
        if folder:
            stored = read_manifest(folder / ORACLE, Oracle, "trimtab device rows")
            if stored.fingerprint != opening.fingerprint(source):
                raise InputError(f"The rows were not cut from {options.original}; name the checkpoint that they were.")
            if candidate:
                candidate.layout.check(stored.sample)
            return stored
        requests, original = read_requests(options.data), opening.open_checkpoint(source, options.device)
        if candidate:
            candidate.layout.check(original.layout.sample(requests))
        return make_oracle(original, requests, longest, options.tokens)

    if _is_results(options.candidate):
        results = read_manifest(expanded(options.candidate), Results, "trimtab device run")
        longest = max((kind_and_length(one.file)[1] for one in results.runs), default=sys.maxsize)
        result = judge_results(oracle(longest), results, folder)
    elif (form := opening.form_of(options.candidate)) == "bundle":
        bundle = opening.open_bundle(options.candidate)
        bundle.check(strictly=False)
        result = judge_graphs(oracle(bundle.host.context, bundle.decider), bundle.host, bundle.head)
    else:
        candidate = opening.open_decider(options.candidate, options.device if form == "checkpoint" else "cpu")
        expected = oracle(candidate.backbone.context, candidate)
        result = judge_runs(expected, {"the candidate": candidate.outcomes(expected.rows, "Running the candidate")})
    if options.out:
        title = " against ".join(Path(name).absolute().name for name in (options.candidate, options.original))
        page = render_page("decider/templates/decisions.html.jinja", title=title, result=result)
        result.report = str(publish_text(page, options.out))
    return result


def _is_results(name: str) -> bool:
    path = expanded(name)
    return path.suffix.lower() == ".json" and not path.is_dir()


def _folder_of_rows(names: Sequence[str]) -> Path | None:
    """A file of rows stands for its folder."""
    paths = {path.parent if ROWS_FILE.fullmatch(path.name) else path for path in map(expanded, names)}
    return folder if len(paths) == 1 and (folder := paths.pop()).is_dir() else None
