"""`trimtab features audit`."""

from dataclasses import replace
from itertools import compress

from trimtab.commands.features.inputs import choice_of, open_examples
from trimtab.commands.features.options import FeaturesAuditOptions
from trimtab.commands.features.results import FeaturesAuditResult
from trimtab.commands.inputs import Model, check_vocabulary, open_model
from trimtab.commands.options import SaeOptions
from trimtab.commands.record import original_layers, seen_records
from trimtab.commands.workspace import scratch, state_budget
from trimtab.corpus.examples import rows_of, users_tokens
from trimtab.errors import InputError
from trimtab.features.audit import Auditor, matching_site
from trimtab.features.finding import find_saes
from trimtab.features.sites import width_at
from trimtab.outputs import check_free, publish_text
from trimtab.parity.report import render_page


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
    with scratch(state_budget(options, original.device)):
        audit = auditor.audit(rows, [examples.topics[label] if label >= 0 else None for label in labels])
    result = FeaturesAuditResult(**dict(audit))
    if options.out:
        title = f"Features of {original.checkpoint.source.public_name} in {candidate.checkpoint.source.public_name}"
        page = render_page("features/templates/audit.html.jinja", title=title, result=result)
        result.report = str(publish_text(page, options.out))
    return result


def open_auditor(options: SaeOptions, original: Model, candidate: Model) -> Auditor:
    kept = original_layers(original.checkpoint, candidate.checkpoint)
    saes = find_saes(choice_of(options), original.checkpoint)
    matches = [matching_site(file.layout.site, kept) for file in saes]
    for file, match in zip(saes, matches, strict=True):
        if match and width_at(candidate.checkpoint, match) != width_at(original.checkpoint, file.layout.site):
            raise InputError("The two models differ in width; name a candidate that was made from the original.")
    return Auditor(original.stream, candidate.stream, saes, matches, original.tokenizer.decode)
