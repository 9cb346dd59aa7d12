"""Exports a decider as a GGUF: the pipeline's job, with the head among its keys and requests for its calibration."""

from dataclasses import replace

from trimtab.data.calibration import Calibration
from trimtab.data.rows import Row
from trimtab.decider.device.fixtures import split_by_length
from trimtab.decider.files import read_requests
from trimtab.decider.head import HEAD, Head
from trimtab.decider.layout import Layout, within
from trimtab.layerwise.loading import open_model
from trimtab.models.source import Source
from trimtab.pipeline.budget import token_budget
from trimtab.pipeline.job import Job


def read_head(source: Source) -> Head | None:
    path = source.folder / HEAD
    return Head.read(path) if path.exists() else None


def as_decider_job(job: Job, head: Head) -> Job:
    job = replace(job, metadata=head.metadata)
    if not job.data.files:
        return job
    model = open_model(job.model, job.device)
    layout = Layout(model.tokenizer.encode_piece, head.settings.delimiter_token_ids, head.settings.delimiter_tokens)
    requests = read_requests(job.data.files, job.data.format.encoding)
    fitting, _ = split_by_length(layout.all_rows(requests), model.row_maker.context)
    rows = []
    for request in within(fitting, token_budget(job.data.tokens, model)):
        scored = (False,) + (True,) * (len(request.ids) - 1)
        rows.append(Row(tuple(request.ids), scored))
    return replace(job, data=replace(job.data, files=[], calibration=Calibration(rows, [])))
