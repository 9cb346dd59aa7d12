"""`trimtab features audit`."""

from dataclasses import replace
from itertools import compress

from trimtab.errors import InputError
from trimtab.evaluate.report import render_page
from trimtab.layerwise.loading import check_vocabulary, open_model
from trimtab.layerwise.workspace import scratch, state_budget
from trimtab.models.provenance import seen_records
from trimtab.outputs import check_free, publish_text
from trimtab.sae.examples import rows_of, users_tokens
from trimtab.sae.inputs import open_auditor, open_examples
from trimtab.sae.options import FeaturesAuditOptions
from trimtab.sae.results import FeaturesAuditResult


def run(options: FeaturesAuditOptions) -> FeaturesAuditResult:
    if options.out:
        check_free(options.out)
    original, candidate = (open_model(name, options.device) for name in (options.original, options.candidate))
    check_vocabulary(original, candidate)
    examples = open_examples(options, original)
    chosen = examples.sample(options.tokens, without=seen_records(candidate.checkpoint.source))
    if not any(counted := users_tokens(chosen)):
        raise InputError("Too little text: the candidate was calibrated on all of it; add records to --data.")
    flags = iter(counted)
    rows = [replace(row, scored=tuple(own and next(flags) for own in row.scored)) for row in rows_of(chosen)]
    labels = compress((label for example in chosen for label in example.labels), counted)
    auditor = open_auditor(options, original, candidate)
    with scratch(state_budget(options.state_memory, original.device)):
        audit = auditor.audit(rows, [examples.topics[label] if label >= 0 else None for label in labels])
    result = FeaturesAuditResult(**dict(audit))
    if options.out:
        title = f"Features of {original.checkpoint.source.public_name} in {candidate.checkpoint.source.public_name}"
        page = render_page("sae/templates/audit.html.jinja", title=title, result=result)
        result.report = str(publish_text(page, options.out))
    return result
