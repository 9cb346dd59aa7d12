"""`trimtab gate`, for a decider."""

import sys
from collections.abc import Sequence
from pathlib import Path

from trimtab.decider import loading
from trimtab.decider.decider import Decider
from trimtab.decider.device.files import ORACLE, ROWS_FILE, Oracle, Results, kind_and_length
from trimtab.decider.device.fixtures import make_oracle, possible_keys
from trimtab.decider.device.judging import check_keys, judge_graphs, judge_results, judge_runs
from trimtab.decider.files import read_requests
from trimtab.decider.parity import DecisionGateResult
from trimtab.errors import InputError
from trimtab.evaluate.report import render_page
from trimtab.system.manifests import read_manifest
from trimtab.system.outputs import check_free, publish_text
from trimtab.system.paths import expanded


def applies(original: str, candidate: str) -> bool:
    if _is_results(candidate):
        return True
    form = loading.form_of(candidate)
    return form == "bundle" or bool(form and loading.form_of(original))


def gate_decider(
    original: str,
    candidate: str,
    data: Sequence[str],
    tokens: int | None,
    device: str,
    out: Path | None,
    encoding: str | None,
) -> DecisionGateResult:
    """Judge a checkpoint, a GGUF, a bundle or a device's results against the original in float32."""
    source = loading.find_checkpoint(original)
    folder = _folder_of_rows(data)
    if out:
        check_free(out, source.folder)
    if tokens and (folder or _is_results(candidate)):
        raise InputError("Rows that were cut for a device are judged whole; leave --tokens out.")

    def oracle(longest: int, judged: Decider | Results) -> Oracle:
        if folder:
            stored = read_manifest(folder / ORACLE, Oracle, "trimtab device rows")
            if stored.fingerprint != loading.fingerprint(source):
                raise InputError(f"The rows were not cut from {original}; name the checkpoint that they were.")
            if isinstance(judged, Decider):
                judged.layout.check(stored.sample)
            return stored
        requests = read_requests(data, encoding)
        reference = loading.open_checkpoint(source, device)
        if isinstance(judged, Decider):
            judged.layout.check(reference.layout.sample(requests))
        else:
            check_keys(judged, possible_keys(reference.layout, requests, longest))
        return make_oracle(reference, requests, longest, tokens)

    if _is_results(candidate):
        results = read_manifest(expanded(candidate), Results, "trimtab device run")
        longest = max((kind_and_length(run.file)[1] for run in results.runs), default=sys.maxsize)
        result = judge_results(oracle(longest, results), results, folder)
    elif (form := loading.form_of(candidate)) == "bundle":
        bundle = loading.open_bundle(candidate)
        bundle.check(strictly=False)
        result = judge_graphs(oracle(bundle.host.context, bundle.decider), bundle.host, bundle.head)
    else:
        decider = loading.open_decider(candidate, device if form == "checkpoint" else "cpu")
        expected = oracle(decider.backbone.context, decider)
        result = judge_runs(expected, {"the candidate": decider.outcomes(expected.rows, "Running the candidate")})
    if out:
        title = " against ".join(Path(name).absolute().name for name in (candidate, original))
        page = render_page("decider/templates/decisions.html.jinja", title=title, result=result)
        result.report = str(publish_text(page, out))
    return result


def _is_results(name: str) -> bool:
    path = expanded(name)
    return path.suffix.lower() == ".json" and not path.is_dir()


def _folder_of_rows(names: Sequence[str]) -> Path | None:
    """Return the one folder of a device's rows that is named, if any. A file of rows stands for its folder."""
    paths = {path.parent if ROWS_FILE.fullmatch(path.name) else path for path in map(expanded, names)}
    return next((path for path in paths if len(paths) == 1 and path.is_dir()), None)
